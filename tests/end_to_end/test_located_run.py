"""`located-cbm` from photos to explanations, with tiny pretrained models."""

import csv
import io
import json

import numpy as np
import pytest
from helpers import paint_images

import cbm_jax

pytest.importorskip("transformers")

import tiny_encoders
import tiny_models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::cbm_jax.CbmWarning")]

LISTS = {"blue": ["blue sky", "sea"], "green": ["green sky", "moss"], "red": ["red sky", "brick"]}


def test_from_photos_to_placed_reasons(cbm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paint_images(tmp_path / "photos/train", 20)
    paint_images(tmp_path / "photos/test", 6)
    rows = [(name, c, "ground" * ("sky" not in c)) for name, own in LISTS.items() for c in own]
    (tmp_path / "concepts.csv").write_text("\n".join(["class,concept,part", *map(",".join, rows)]))
    photos = sorted(path.relative_to(tmp_path / "photos") for path in tmp_path.rglob("*.png"))
    header = ["path", *(concept for _, concept, _ in rows)]
    marks = [[str(p), *(str(int(name in p.parts)) for name, _, _ in rows)] for p in photos]
    marks[0][marks[0].index("1")] = "0"  # a within-class AUC needs a label that varies in a class
    (tmp_path / "truth.csv").write_text("\n".join(map(",".join, [header, *marks])))
    (tmp_path / "places.csv").write_text(
        "\n".join(["path,part,x,y", *(f"{p},sky,0.5,0.5" for p in photos)])
    )
    models = [
        "--backbone",
        tiny_models.vision(tmp_path / "b"),
        "--detector",
        tiny_models.owl(tmp_path / "d"),
    ]
    models += ["--set", f"encode.model={tiny_encoders.siglip(tmp_path / 'e')}"]
    common = [
        "--method",
        "located-cbm",
        "--nec",
        1,
        "--set",
        "train.epochs=30",
        "--set",
        "train.ridge=1",
    ]

    out = cbm(
        *(
            "run",
            "--images",
            "photos",
            "--concepts",
            "concepts.csv",
            "--out",
            "a",
            *models,
            *common,
        ),
        *("--truth", "truth.csv", "--places", "places.csv"),
    ).out
    assert "on 6 validation images" in " ".join(out.split())
    judged = json.loads((tmp_path / "a/metrics.json").read_text())["faithfulness"]
    assert (judged["images"], judged["concepts"], judged["pointing_centre"]) == (18, 6, 1)
    assert judged["auc"] > 0.9

    model, test = cbm_jax.load("a"), cbm_jax.load_data("a").test
    assert model.parts.tolist() == [0, 1] * 3  # as the concept file says
    photo = tmp_path / "photos" / test.image_name(test.rows[0])
    np.testing.assert_allclose(
        model.locate(model.embed([photo])).maps, model.locate(test[:1]).maps, atol=1e-2
    )
    cbm("train", "--store", "a/store", "--out", "b2", *common)  # no truth; the store has the parts
    np.testing.assert_array_equal(cbm_jax.load("b2").logits(test), model.logits(test))
    assert "On 18 test images" in cbm("evaluate", "a", "--shifted", "a/store").out

    (row,) = csv.DictReader(
        io.StringIO(cbm("explain", "a", photo, "--format", "csv", "--figures", "f").out)
    )
    assert {"probability_1", "x_1", "y_1"} <= row.keys()
    assert (tmp_path / "f" / f"{photo.name}.png").exists()
    correction = ["explain", "a", photo, "--on", "brick", "--as-evidence"]
    assert "as evidence adds" in cbm(*correction[:-1]).out  # by default, and from the store
    assert "as evidence" not in cbm(*correction[:-1], "--as-scores").out
    assert "as evidence" in cbm("correct", "a").out
    assert "“brick” was set to present, which as evidence adds" in cbm(*correction).out

    audit = json.loads(cbm("audit", "a", "--json", "--hide-in-photos").out)
    assert set(audit["anec"]["1"]) == {"model", "random", "control", "class_lists"}
    assert audit["verdict"][-1].startswith("What to try next")

    rows = {
        "located": {"method": "located-cbm"},
        "pooled": {"method": "vlg-cbm", "train.labels": "class-blind"},
    }
    settings = {"head.nec": [1], "train.epochs": 30}
    summary = cbm_jax.compare("a/store", rows, "compared", seeds=[0], settings=settings).summary
    assert [("auc" in row, "pointing" in row) for row in summary] == [(True, True), (True, False)]
    assert "within-class AUC" in (tmp_path / "compared/comparison.md").read_text()

    # A file goes through the backbone, and is explained as it is from the store.
    cbm(
        "grid",
        "compared",
        "--image",
        photo,
        "--image",
        test.image_name(test.rows[0]),
        "--out",
        "g.svg",
    )
    drawn = (tmp_path / "g.svg").read_text()
    (why,) = cbm_jax.load("compared/models/located/seed-0").explain(test[:1])
    assert (drawn.count("<image"), drawn.count(f"{why.reasons[0].text}<") >= 2) == (4, True)
    assert cbm_jax.diff("a", "compared/models/pooled/seed-0").images == 18
