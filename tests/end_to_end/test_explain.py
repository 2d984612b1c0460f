"""`cbm explain` on pictures, against the model on the store's arrays of the same pictures."""

import csv
import functools
import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import paint_images
from PIL import Image

from cbm_jax import GatedExplanation, Reason
from cbm_jax.cli import main
from cbm_jax.report.decision_figure import draw_decision
from cbm_jax.report.explanations import Decision, Flipped, as_csv, as_terminal
from cbm_jax.runs.reopening import Run

ODD = ["<script>", "</script>", "$x$", "=1+1", "[bold]"]
CONCEPTS = {"blue": ["sky", "sea"], "green": ["leaf", "moss"], "red": ["rose", "brick"]}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    pytest.importorskip("transformers")
    import tiny_encoders
    import tiny_models

    root = tmp_path_factory.mktemp("explain")
    (root / "concepts.json").write_text(json.dumps(CONCEPTS))
    images, backbone = paint_images(root / "images", 10), tiny_models.vision(root / "backbone")
    encoders = {name: getattr(tiny_encoders, name)(root / name) for name in ("clip", "siglip")}

    @functools.cache
    def call(method, mode="crops"):
        out, encoder = root / f"{method}-{mode}", encoders["siglip" if method == "labo" else "clip"]
        changes = [f"encode.model={encoder}", f"encode.mode={mode}", "encode.grid=2"]
        changes += [f"embed.backbone={backbone}"] if method == "probe" else ["train.epochs=60"]
        own = ["--store", out / "store", "--method", method, *(f"--set={c}" for c in changes)]
        for command in (
            ["embed", "--images", images, "--concepts", root / "concepts.json"],
            ["train", "--out", out, "--nec", 2],
        ):
            with pytest.raises(SystemExit, match="0"):
                main([str(arg) for arg in [*command, *own]])
        return Run(out), images

    return call


def stored_inputs(run, images, records):
    ids = [str(images / name) for name in run.store.rows["id"].to_pylist()]
    return run.test.with_(rows=np.array([ids.index(record["image"]) for record in records]))


@pytest.mark.parametrize(
    "how",
    [["probe"], ["labo"], ["cf-cbm"], ["cf-cbm", "tokens"]],
    ids=" ".join,
)
@pytest.mark.slow
def test_a_folder_is_explained_as_the_stores_rows_are(cbm, train, how):
    run, images = train(*how)
    records = json.loads(cbm("explain", run.path, images, "--format", "json").out)
    assert len(records) == 30
    expected = run.model.explain(stored_inputs(run, images, records))
    assert [record["label"] for record in records] == [each.label for each in expected]
    logits = [record["logit"] for record in records]
    np.testing.assert_allclose(logits, [each.logit for each in expected], atol=0.01)
    parts = [
        [r["bias"], r["remainder"], *(x["contribution"] for x in r["reasons"])] for r in records
    ]
    np.testing.assert_allclose(list(map(sum, parts)), logits, atol=1e-3)


@pytest.mark.parametrize(("method", "head"), [("labo", {"nec": "dense"}), ("cf-cbm", {})])
def test_setting_and_flipping(cbm, train, method, head):
    run, images = train(method)
    first, second = run.model.concepts[:2]
    files = [images / colour / "000.png" for colour in CONCEPTS]
    options = ["--on", first.upper(), "--off", second, *(f"--nec={nec}" for nec in head.values())]
    records = json.loads(cbm("explain", run.path, *files, *options, "--flip", "--format=json").out)
    inputs, values = stored_inputs(run, images, records), {first: True, second: False}
    expected = run.model.logits(inputs, values=values, **head).max(axis=1)
    assert not np.allclose(expected, run.model.logits(inputs, **head).max(axis=1), atol=0.01)
    np.testing.assert_allclose([record["logit"] for record in records], expected, atol=0.01)

    records = json.loads(cbm("explain", run.path, *files, "--to", "Red", "--format=json").out)
    inputs = stored_inputs(run, images, records)
    flips = {i: r["flip"]["values"] for i, r in enumerate(records) if r["flip"]["values"]}
    assert flips
    assert {run.model.predict(inputs, values=flip)[i] for i, flip in flips.items()} == {"red"}
    shown = cbm("explain", run.path, *files, "--flip").out
    assert ("greedy" in shown, "fewest" in shown) == (method == "cf-cbm", method == "labo")


def test_a_messy_folder(cbm, train, tmp_path, monkeypatch):
    run, images = train("probe")
    monkeypatch.chdir(tmp_path)
    for name, colour in (("=a/x.PNG", "red"), ("=a/deeper/x.PNG", "blue")):
        (tmp_path / name).parent.mkdir()
        shutil.copy(images / colour / "000.png", name)
    for name in ("broken.jpg", "notes.txt", ".DS_Store"):
        (tmp_path / "=a" / name).write_text("not a picture")
    result = cbm("explain", run.path, "=a", "=a/x.PNG", "--format=csv", "--figures", "figures")
    rows = list(csv.DictReader(result.out.splitlines()))
    assert [(row["image"], row["label"]) for row in rows] == [
        ("'=a/deeper/x.PNG", "blue"),
        ("'=a/x.PNG", "red"),
    ]
    assert "broken.jpg is not a readable image" in result.err
    assert "notes.txt" in result.err
    assert "DS_Store" not in result.err
    for name, channel in (("x.PNG.png", 0), ("deeper/x.PNG.png", 2)):
        figure = np.asarray(Image.open(tmp_path / "figures" / name).convert("RGB"))
        assert figure[100:400, 50:400].mean(axis=(0, 1)).argmax() == channel

    (tmp_path / "empty").mkdir()
    for arguments, message in (
        (["=a/broken.jpg"], "None of the pictures"),
        (["nowhere.jpg"], "does not exist"),
        (["empty"], "holds no pictures"),
        (["=a", "--on", "feature 1", "--off", "Feature 1"], "both --on and --off"),
        (["=a", "--on", "feture 1"], "Did you mean 'feature 1'"),
        (["=a", "--to", "mauve"], "no class 'mauve'"),
        (["=a", "--nec", "7"], "no head at NEC 7"),
        (["=a", "--nec", "2,3"], "one number"),
        (["=a", "--figures", "=a/notes.txt"], "is a file"),
    ):
        assert message in cbm("explain", run.path, *arguments, status=2).err


@pytest.fixture
def odd_decision(tmp_path):
    explanation = GatedExplanation(
        **{"label": "=$y$", "probability": 0.5, "logit": 5, "remainder": 0, "bias": 0},
        reasons=tuple(Reason(concept=name, score=1, weight=1, contribution=1) for name in ODD),
        **{"level": "low", "uncertainty": 0, "active": ("$z$",)},
        patches=(("top left",), ("top right",), ("bottom left",), ("=$w$", *"abcdefghij")),
    )
    return Decision(tmp_path / "a.png", explanation, Flipped("@b", {"=1+1": True}))


def test_odd_names_stay_text(odd_decision, capsys):
    from cbm_jax.cli.options import show

    show(as_terminal(odd_decision))
    shown = capsys.readouterr().out
    assert [name for name in ODD if name not in shown] == []
    (row,) = csv.DictReader(as_csv([odd_decision]).splitlines())
    assert [row[f"concept_{i + 1}"].lstrip("'") for i in range(5)] == ODD
    assert (row["flip_label"], row["flip_on"], row["flip_count"]) == ("'@b", "'=1+1", "1")
    assert not [cell for cell in row.values() if cell.startswith(("=", "@"))]


def test_attributes_are_drawn_on_their_patches(odd_decision, tmp_path):
    def places(frame):
        draw_decision(
            odd_decision.explanation, Image.new("RGB", (200, 100)), frame, tmp_path / "a.svg"
        )
        texts = ElementTree.parse(tmp_path / "a.svg").findall(".//{*}text")
        return {t.text: np.array([t.get("x", 0), t.get("y", 0)], float) for t in texts}

    whole, centre = places("whole"), places("centre")
    assert {
        *ODD,
        "=$y$ (50.0%)",
        "=$w$",
    } <= set(whole)
    assert f"and {len({*'abcdefghij'} - set(whole))} more" in whole
    for at, aspect in ((whole, 2), (centre, 1)):
        across, down = at["top right"] - at["top left"], at["bottom left"] - at["top left"]
        assert (across[1], down[0]) == pytest.approx((0, 0), abs=1)
        assert across[0] == pytest.approx(aspect * down[1], rel=0.02)
        assert down[1] > 0
    assert centre["top left"][0] > whole["top left"][0] + 100
