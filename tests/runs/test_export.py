"""Exports, read as another tool would: with the manual's own PyTorch code."""

import csv
import json
import re
import shutil
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from planted_objects import plant_objects
from safetensors.numpy import load_file

from cbm_jax import ConceptData, ConceptModel, GatedModel, Head, fit, load
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.models.gated.inference import Inference
from cbm_jax.models.names import Names
from cbm_jax.models.records import Linear
from cbm_jax.models.sparse.model import Parts
from cbm_jax.models.sparse.scores import InterventionValues, Scoring
from cbm_jax.nn.concept_layer import ConceptLayer
from cbm_jax.nn.discovery import DiscoveryNetwork
from cbm_jax.runs import exports

MANUAL = (ROOT / "docs" / "export.md").read_text(encoding="utf-8")


@pytest.fixture
def train(cbm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(store):
        cbm("train", "--store", store, "--out", "run", "--nec", "2,3", "--set", "train.epochs=3")
        return load("run")

    return call


@pytest.fixture
def in_pytorch(cbm, tmp_path, monkeypatch):
    """Saves a model, exports it, and returns one of the manual's functions."""
    torch = pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)

    def call(model, function):
        model.save("run")
        cbm("export", "run", "--out", "exported", "--no-activations")
        names = {}
        for block in re.findall(r"```py\n(.*?)```", MANUAL, re.DOTALL):
            exec(block, names)
        return lambda *arrays, **rest: names[function](*map(torch.tensor, arrays), **rest).numpy()

    return call


@pytest.fixture
def noise():
    rng = np.random.default_rng(0)
    return lambda *shape: np.float32(rng.normal(size=shape))


@pytest.mark.parametrize(
    ("scaled", "widths"),
    [(True, [6, 5]), (True, [6, 7, 7, 5]), (False, [6, 5]), (True, [5])],
    ids=["linear", "hidden layers", "unit length", "no layer"],
)
def test_heads_give_the_same_logits(in_pytorch, noise, scaled, widths):
    layers = [{"weight": noise(out, into), "bias": noise(out)} for into, out in pairwise(widths)]
    facts = {"lam": 1, "l1_ratio": 1, "kkt": 0, "converged": True, "steps": 0, "source_nec": 5}
    heads = {n: Head(weight=noise(3, 5), bias=noise(3), classes=None, **facts) for n in (2, 5, 9)}
    parts = Parts(
        ConceptLayer.from_arrays(noise(widths[0]) if scaled else None, layers),
        Scoring(noise(5), np.float32([1, 2, 0, 3, 0.5])),
        InterventionValues(noise(5), noise(5)),
        heads,
        Linear(noise(5, 3).T, noise(3)),
    )
    model, X = ConceptModel(parts, Names(list("abcde"), [3, 5, 8])), noise(20, widths[0])
    logits = in_pytorch(model, "logits")
    np.testing.assert_allclose(logits(X), model.logits(X), atol=1e-3)
    for head in (2, "dense"):
        np.testing.assert_allclose(logits(X, head=head), model.logits(X, head), atol=1e-3)


def test_groups_and_thresholds_give_the_same_labels(in_pytorch, planted):
    X, C = planted["X_train"], planted["C_train"]
    values = np.column_stack([np.eye(4)[planted["y_train"]], C[:, :2]])
    groups = {"kind": [f"concept {k}" for k in (2, 0, 1, 3)]}
    data = ConceptData(labels=C[:, :3], features=X, concept_labels=values, concept_groups=groups)
    model = fit(data, "supervised", nec=2, epochs=3)
    logits = in_pytorch(model, "logits")(X)
    np.testing.assert_allclose(logits, model.logits(X), atol=1e-3)
    rows = csv.DictReader(Path("exported/weights.csv").read_text().splitlines())
    thresholds = [float(row["value"]) for row in rows if row["term"] == "threshold"]
    assert ((logits > thresholds) == model.predict(X)).mean() > 0.995
    assert load_file("exported/model.safetensors")["thresholds.2"] == pytest.approx(thresholds)


def test_a_located_model_gives_the_same_logits(in_pytorch):
    scenes, options = plant_objects(160), {"epochs": 20, "learning_rate": 5e-3, "ridge": 1.0}
    model = fit(scenes.data(), "located-cbm", nec=1, **options)
    logits = in_pytorch(model, "located_logits")(np.float32(scenes.tokens))
    np.testing.assert_allclose(logits, model.logits(scenes.tokens), atol=1e-3)


@pytest.mark.parametrize(
    ("levels", "gates", "link", "mode", "pool"),
    [
        (["high", "low"], True, "active", "draws", "max"),
        (["high", "low"], True, "or", "probabilities", "mean"),
        (["high", "low"], True, "owners", "threshold", "max"),
        (["high", "low"], True, "classes", "draws", "mean"),
        (["high"], True, None, "draws", "max"),
        (["low"], False, None, "draws", "max"),
    ],
)
def test_gates_give_the_same_logits(in_pytorch, noise, levels, gates, link, mode, pool):
    names = {level: list({"high": "xyz", "low": "abcde"}[level]) for level in levels}
    blocks = {
        level: {"centre": noise(6) / 5, "scale": np.array(2, np.float32), "texts": noise(k, 6)}
        | {"classifier": {"weight": noise(3, k), "bias": noise(3)}}
        | ({"gate": {"weight": noise(k, 6), "bias": noise(k)}} if gates else {})
        for level, k in zip(names, map(len, names.values()), strict=True)
    }
    network = DiscoveryNetwork.from_arrays(
        blocks, pool, link, np.float32(noise(3, 5) > 0) if link else None
    )
    every = Names([name for level in names.values() for name in level], [3, 5, 8])
    model = GatedModel(network, Inference(mode), every, 4 if "low" in levels else None)
    inputs = [noise(20, 6), noise(20, 4, 6)][: 1 + ("low" in levels)]
    logits = in_pytorch(model, "gated_logits")
    np.testing.assert_allclose(logits(*inputs), model.logits(*inputs), atol=1e-4)


def test_the_csv_rebuilds_the_heads_and_keeps_names_as_text(cbm, train, planted, monkeypatch):
    concepts = ["=1+1", "<script>", 'a, "b"', *(f"part {k}" for k in range(9))]
    store = import_arrays(Path("store"), planted, concepts, ["=A1", "bee", "cat", "é"])
    model = train(store.path)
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
    model = train(planted_store)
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
