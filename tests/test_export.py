"""Exports, read as another tool would: with the manual's own PyTorch code."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT

from cbm_jax import load
from cbm_jax.data.importing import import_arrays
from cbm_jax.pipeline import exports
from cbm_jax.pipeline.reopening import Run

MANUAL = (ROOT / "docs" / "export.md").read_text(encoding="utf-8")


@pytest.fixture
def train(cbm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(store, method, *changes):
        changes += () if method in ("probe", "random") else ("epochs=3",)
        sets = [f"--set=train.{change}" for change in changes]
        cbm("train", "--store", store, "--out", "run", "--method", method, "--nec", "2,3", *sets)
        return load("run")

    return call


def in_pytorch(cbm, function):
    torch, names = pytest.importorskip("torch"), {}
    cbm("export", "run", "--out", "exported", "--no-activations")
    for block in re.findall(r"```py\n(.*?)```", MANUAL, re.DOTALL):
        exec(block, names)
    return lambda *arrays, **rest: names[function](*map(torch.tensor, arrays), **rest).numpy()


@pytest.mark.parametrize(
    ("method", "changes", "dense"),
    [
        ("supervised", ["hidden_layers=1"], False),
        ("lm4cv", [], False),
        ("probe", [], True),
        ("labo", [], True),
    ],
)
def test_heads_give_the_same_logits(cbm, train, scenes, method, changes, dense):
    model, logits = train(scenes.path, method, *changes), in_pytorch(cbm, "logits")
    X = Run(Path("run")).inputs(np.arange(50))["features"]
    np.testing.assert_allclose(logits(X), model.logits(X), atol=1e-3)
    for head in (2, 3, *["dense"] * dense):
        np.testing.assert_allclose(logits(X, head=head), model.logits(X, head), atol=1e-3)


@pytest.mark.parametrize(
    ("method", "changes"),
    [("cf-cbm", []), ("cdm", ["gates=false", "patches=true", "pool=mean"])],
)
def test_gates_give_the_same_logits(cbm, train, scenes, method, changes):
    train(scenes.path, method, *changes)
    record, inputs = Run(Path("run")).record, (scenes.features[:30], scenes.patches[:30])
    links = ["active", "or", "owners", "classes", None] if method == "cf-cbm" else [None]
    modes = ["draws", "probabilities", "threshold", "draws", "draws"]
    for link, mode in zip(links, modes, strict=False):
        record["model"]["network"]["link"], record["model"]["inference"]["mode"] = link, mode
        Path("run/run.json").write_text(json.dumps(record))
        shutil.rmtree("exported", ignore_errors=True)
        model, logits = load("run"), in_pytorch(cbm, "gated_logits")
        np.testing.assert_allclose(logits(*inputs), model.logits(*inputs), atol=1e-4)
    if method == "cf-cbm":
        np.testing.assert_allclose(logits(inputs[0]), model.logits(inputs[0]), atol=1e-4)


def test_the_csv_rebuilds_the_heads_and_keeps_names_as_text(cbm, train, planted, monkeypatch):
    concepts = ["=1+1", "<script>", 'a, "b"', *(f"part {k}" for k in range(9))]
    store = import_arrays(Path("store"), planted, concepts, ["=A1", "bee", "cat", "é"])
    model = train(store.path, "vlg-cbm")
    cbm("export", "run", "--out", "exported", "--no-activations")
    names = json.loads(Path("exported/model.json").read_text(encoding="utf-8"))
    assert (names["concepts"], names["classes"]) == (concepts, model.classes)

    def table():
        return list(csv.DictReader(Path("exported/weights.csv").read_text("utf-8").splitlines()))

    assert not [cell for row in table() for cell in row.values() if cell.startswith("=")]
    for nec, head in model.heads.items():
        found = np.zeros((4, 13), np.float32)
        for row in (row for row in table() if row["head"] == str(nec)):
            column = concepts.index(row["concept"].lstrip("'")) if row["term"] == "weight" else 12
            found[model.classes.index(row["class"].lstrip("'")), column] = row["value"]
        np.testing.assert_array_equal(found, np.column_stack([head.weight, head.bias]))

    assert "--overwrite" in cbm("export", "run", "--out", "exported", status=2).err
    shutil.rmtree("store")
    monkeypatch.setattr(exports, "_MOST_WEIGHTS", 10)
    warnings = cbm("export", "run", "--out", "exported", "--overwrite").err
    assert "folder is left out" in warnings
    assert "only the biases of head 3" in warnings
    assert len(table()) == 2 * 4 + 4 * 2
    assert not Path("exported/anec").exists()


def test_the_evaluators_folder_gives_the_runs_anec(cbm, train, planted_store, planted):
    torch = pytest.importorskip("torch")
    model = train(planted_store, "vlg-cbm")
    cbm("evaluate", "run", "--no-baselines")
    cbm("export", "run", "--out", "exported")
    files = {f.stem: torch.load(f, weights_only=True) for f in Path("exported/anec").iterdir()}
    assert [len(files[f"{s}_labels"]) for s in ("train", "val", "test")] == [360, 40, 200]
    assert files["val_labels"].dtype == torch.int64
    expected = model.concept_scores(planted["X_test"])
    np.testing.assert_allclose(files["test_activations"], expected, atol=1e-5)

    cbm("anec", "exported/anec", "--out", "again", "--nec", "2,3")
    own, again = (json.loads(Path(f, "metrics.json").read_text()) for f in ("run", "again"))
    assert again["anec"] == pytest.approx(own["anec"], abs=0.011)

    cbm("export", "run", "--out", "exported", "--overwrite", "--no-activations")
    assert not list(Path("exported/anec").iterdir())
