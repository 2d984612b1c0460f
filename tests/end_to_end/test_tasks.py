"""From published tables to reports: categorical concepts, and several labels an image."""

import csv
import json

import numpy as np
import pytest
from helpers import needs_torch
from PIL import Image

import cbm_jax

pytestmark = [needs_torch, pytest.mark.slow]
TINTS = {"red": (200, 40, 40), "green": (40, 200, 40), "blue": (40, 40, 200)}
QUICK = ("--nec", 2, "--set", "train.epochs=40", "--set", "train.learning_rate=0.02")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """A table for each split. A slide is ripe if red, and else fresh or stale by its light."""
    import tiny_models

    root, rng = tmp_path_factory.mktemp("lab"), np.random.default_rng(0)
    (root / "slides").mkdir()
    for split, count in (("train", 48), ("val", 18), ("test", 18)):
        rows = [["slide", "state", "findings", "stain_colour", "bright"]]
        for i in range(count):
            tint, is_bright = list(TINTS)[i % 3], i % 2
            pixels = np.multiply(TINTS[tint], 0.5 + 0.7 * is_bright) + rng.normal(0, 9, (32, 32, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                root / f"slides/{split}{i}.png"
            )
            state = "ripe" if tint == "red" else ["stale", "fresh"][is_bright]
            findings = "|".join(["Rust"] * (tint == "red") + ["Glare"] * is_bright)
            rows.append([f"{split}{i}", state, findings, tint, ["no", "yes"][is_bright]])
        (root / f"{split}.csv").write_text("\n".join(map(",".join, rows)))
    tables = '["train.csv", "val.csv", "test.csv"]'
    (root / "lab.toml").write_text(
        f'images = {tables}\nmethod = "supervised"\n'
        f"[embed]\nbackbone = '{tiny_models.vision(root / 'backbone')}'\n"
        '[table]\nfolder = "slides"\nimage = "slide"\nconcepts = ["stain_colour", "bright"]\n'
    )
    return root


def test_one_command_leads_from_the_tables_to_each_attributes_figures(cbm, lab, tmp_path):
    out, red = tmp_path / "run", lab / "slides" / "test0.png"
    printed = cbm("run", lab / "lab.toml", "--set", "table.label=state", "--out", out, *QUICK).out
    attributes = json.loads((out / "metrics.json").read_text())["attributes"]
    assert [(row["name"], row["values"]) for row in attributes["each"]] == [
        ("stain colour", 3),
        ("bright", 2),
    ]
    assert attributes["macro_f1"] > 0.9
    assert "stain colour" in printed
    assert "balanced accuracy" in printed
    assert "mean of 2" in (out / "report.html").read_text(encoding="utf-8")

    assert cbm("explain", out, red).out.count("stain colour") == 1
    assert ": stale (" in cbm("explain", out, red, "--on", "stain colour: blue", "--as-scores").out
    correction = ("explain", out, lab / "slides" / "test2.png", "--on", "stain colour: red")
    overwritten = cbm(*correction, "--as-scores").out
    assert "stain colour: red (100%)" in overwritten
    assert ": ripe (" in overwritten
    weighed = cbm(*correction).out  # red speaks for ripe, whether or not that decides it
    assert f"which as evidence adds {'+' if ': ripe (' in weighed else '-'}" in weighed
    both = ("--on", "stain colour: blue", "--on", "stain colour: red")
    assert "one value at a time" in cbm("explain", out, red, *both, status=2).err
    assert "corrected attributes" in cbm("correct", out).out


def test_several_labels_lead_to_an_explanation_of_each(cbm, lab, tmp_path):
    out, glaring_rust = tmp_path / "run", lab / "slides" / "test3.png"
    images = [word for split in ("train", "test") for word in ("--images", lab / f"{split}.csv")]
    settings = ("--set", "table.label=findings", "--set", "table.separator=|", "--out", out)
    command = ("run", lab / "lab.toml", *images, *settings)
    refused = cbm(*command, "--method", "cdm", "--concepts", lab / "lab.toml", status=2)
    assert "cdm needs one class an image" in refused.err
    assert not out.exists()

    assert "average precision" in cbm(*command, *QUICK).out
    metrics = json.loads((out / "metrics.json").read_text())
    assert [(row["label"], row["positives"]) for row in metrics["labels"]] == [
        ("Glare", 9),
        ("Rust", 6),
    ]
    assert metrics["auroc"] > 0.95
    assert f"its AUROC is {metrics['auroc']:.3f}" in (out / "report.html").read_text("utf-8")

    options = ("--flip", "--format", "csv", "--figures", tmp_path / "figures")
    rows = list(csv.DictReader(cbm("explain", out, glaring_rust, *options).out.splitlines()))
    assert [(row["label"], row["present"]) for row in rows] == [("Glare", "True"), ("Rust", "True")]
    assert rows[0]["flip_off"] == "bright"
    assert rows[1]["flip_on"] in ("stain colour: blue", "stain colour: green")
    assert (tmp_path / "figures" / "test3.png.Rust.png").exists()
    plain = cbm("explain", out, lab / "slides" / "test1.png").out
    assert ": Glare (" in plain
    assert ": not Rust (" in plain


def test_imported_labels_are_kept_and_tested_on_another_store(cbm, planted, tmp_path):
    arrays = planted | {f"y_{s}": planted[f"C_{s}"][:, :2].astype(float) for s in ("train", "test")}
    arrays["y_test"][::7, 0] = np.nan
    np.savez(tmp_path / "data.npz", **arrays)
    for _ in range(2):  # the second time adds to the same store
        cbm("import", tmp_path / "data.npz", "--store", tmp_path / "store")
    np.testing.assert_array_equal(
        cbm_jax.load_data(tmp_path / "store").test.labels, arrays["y_test"]
    )
    cbm("train", "--store", tmp_path / "store", "--out", tmp_path / "run", *QUICK)
    shifted = cbm("evaluate", tmp_path / "run", "--shifted", tmp_path / "store")
    assert "AUROC" in shifted.out
    assert json.loads((tmp_path / "run" / "shifted.json").read_text())[0]["auroc"] > 0.95
