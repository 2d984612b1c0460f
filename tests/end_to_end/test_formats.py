"""Every released format opens, whole. Add a folder for a new format; never change an old one."""

import json
import shutil

import numpy as np
import pytest
from helpers import ROOT

import cbm_jax
from cbm_jax.data.places import Boxes
from cbm_jax.io.store import store
from cbm_jax.io.store.annotations import read_labels
from cbm_jax.runs import run_folder
from cbm_jax.runs.config import read_config
from cbm_jax.runs.reopening import SAMPLE_STORE

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def saved(request, tmp_path):
    """A copy of a run, its store and two more runs beside it, with the arrays expected of them."""
    run = shutil.copytree(request.param, tmp_path / "saved") / "run"
    return run, dict(np.load(request.param / "expected.npz"))


def test_the_current_formats_have_a_fixture():
    for pattern, module in (("manifest.json", store), ("run.json", run_folder)):
        kept = {json.loads(file.read_text())["version"] for file in FIXTURES.rglob(pattern)}
        assert kept >= set(range(1, module.FORMAT_VERSION + 1))


@pytest.mark.parametrize("method", ["located-cbm", "cem", "pcbm"])
def test_runs_of_format_3_keep_their_logits_calibration_and_familiarity(method):
    folder = FIXTURES / "runs-of-format-3"
    model, expected = cbm_jax.load(folder / method), np.load(folder / "expected.npz")
    inputs = expected[next(iter(model.input_shapes))]
    for name in ("logits", "predict_proba", "unfamiliar"):
        found = getattr(model, name)(inputs)
        np.testing.assert_allclose(found, expected[f"{method} {name}"], atol=1e-4)


def test_the_store_holds_what_was_put_in(saved):
    run, expected = saved
    opened = store.Store(run / "store")
    features, labels, detections, crops = opened.entries(
        "features", "labels", "detections", "crops"
    )
    boxes = Boxes.from_table(detections.table("boxes"))
    assert opened.classes == ["ant", "bee", "cat"]
    np.testing.assert_array_equal(opened.labels, expected["labels"])
    np.testing.assert_array_equal(features.array("features"), expected["features"])
    np.testing.assert_array_equal(read_labels(labels).present.toarray(), expected["imported"])
    np.testing.assert_allclose(np.column_stack(boxes), expected["boxes"], rtol=1e-6)
    np.testing.assert_array_equal(
        crops.array("features"), expected["features"][expected["crop_rows"]]
    )


def test_the_run_predicts_and_evaluates_as_it_did(cbm, saved):
    run, expected = saved
    model = cbm_jax.load(run)
    for nec in (1, 2):
        logits = model.logits(expected["features"][60:], nec)
        np.testing.assert_allclose(logits, expected[f"logits_{nec}"], atol=1e-4)
    before = json.loads((run / "metrics.json").read_text())
    cbm("evaluate", run, "--no-baselines")
    after = json.loads((run / "metrics.json").read_text())
    assert all(after[key] == before[key] for key in ("anec", "val_anec", "heads", "concepts"))


def test_gated_and_dense_models_predict_as_they_did(saved):
    run, expected = saved
    opened = store.Store(run / "store")
    (whole,), (patches,), (truth,) = map(opened.entries, ("embeddings", "patches", "truth"))
    X, gated = whole.array("features")[60:], cbm_jax.load(run.with_name("gated"))
    found = {
        "gated": gated.logits(X, patches.array("patches")[60:]),
        "dense": cbm_jax.load(run.with_name("dense")).logits(X, "dense"),
        "truth": truth.array("values"),
    }
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], atol=1e-3)


def test_a_recipe_keeps_its_entrys_name():
    """Otherwise every existing store would be computed again."""
    recipe = read_config(None, {"preset": "light"}).backbone.recipe() | {"dtype": "float16"}
    assert store.Store(SAMPLE_STORE).plan("features", recipe).finished()
