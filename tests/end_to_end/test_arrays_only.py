"""From arrays alone, every method learns, and gives what the command gives."""

import json

import numpy as np
import pytest
from helpers import WITHOUT_TORCH, finish, start_python
from planted_scenes import TRAIN

import cbm_jax
from cbm_jax.io.store.importing import import_arrays

pytestmark = pytest.mark.slow

SETTINGS = {
    "vlg-cbm": {"epochs": 20},
    "supervised": {"epochs": 20, "scheme": "joint"},
    "cf-cbm": {"epochs": 20},
    "cdm": {"epochs": 20},
    "lf-cbm": {"epochs": 20, "activation_cutoff": -1, "fit_cutoff": -1},
    "labo": {"epochs": 20, "fraction": 1},
    "lm4cv": {"epochs": 20},
    "random": {},
    "probe": {},
}


@pytest.fixture(scope="module")
def from_arrays(scenes, tmp_path_factory):
    np.savez(file := tmp_path_factory.mktemp("arrays") / "data.npz", **scenes.arrays)
    program = WITHOUT_TORCH + "import sys, arrays_worker; arrays_worker.main(*sys.argv[1:])"
    arguments = ("-B", "-c", program, file, TRAIN, json.dumps(SETTINGS))
    process = start_python(*arguments, JAX_ENABLE_COMPILATION_CACHE="false")
    return json.loads(finish(process, timeout=900))


@pytest.fixture(scope="module")
def imported(scenes, tmp_path_factory):
    names = scenes.arrays["concepts"], scenes.arrays["classes"]
    return import_arrays(tmp_path_factory.mktemp("imported") / "store", scenes.for_import(), *names)


def test_no_file_is_written_and_pytorch_is_not_needed(from_arrays):
    assert (from_arrays["writes"], from_arrays["torch"]) == ([], False)


@pytest.mark.parametrize("method", SETTINGS)
def test_the_command_gives_the_same_model(cbm, scenes, from_arrays, imported, tmp_path, method):
    options = [f"--set=train.{key}={json.dumps(value)}" for key, value in SETTINGS[method].items()]
    options += ["--method", method, "--nec", "3,5", "--seed", 1, "--set=baselines=false"]
    cbm("run", "--store", imported.path, "--out", tmp_path, *options)
    model, test, theirs = (
        cbm_jax.load(tmp_path),
        scenes.splits().test,
        from_arrays["results"][method],
    )
    np.testing.assert_array_equal(model.logits(test), np.float32(theirs["logits"]))
    assert [[r.text for r in e.reasons] for e in model.explain(test[:20])] == theirs["reasons"]
    assert json.loads((tmp_path / "metrics.json").read_text()) == theirs["metrics"]
