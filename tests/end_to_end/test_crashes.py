"""Real processes are killed, run out of disk, or write at once. The same command then finishes."""

import json
import shutil
import signal
import sys

import numpy as np
import pytest
from helpers import needs_torch, paint_images

from cbm_jax import load
from cbm_jax.io.store.store import Store

if sys.platform == "win32":
    pytest.skip("needs fork and resource limits", allow_module_level=True)

import crash_worker

STAGES = ["import", *(pytest.param(stage, marks=needs_torch) for stage in ("embed", "annotate"))]


def contents(store):
    """The bytes of every finished entry."""
    entries = Store(store).entries("features", "labels", "detections", "crops")
    return {(e.name, file.name): file.read_bytes() for e in entries for file in e.path.iterdir()}


@pytest.fixture(scope="module", params=STAGES)
def stage(request, tmp_path_factory, planted):
    """A command less its store, what it makes undisturbed, and how many changes that takes."""
    root = tmp_path_factory.mktemp(request.param)
    if request.param == "import":
        np.savez(root / "a.npz", **{name: array[:40] for name, array in planted.items()})
        command = ["import", root / "a.npz"]
    else:
        import tiny_models

        command = [request.param, "--images", paint_images(root / "images", 28)]
        lists = {"blue": ["sky", "sea"], "green": ["leaf"], "red": ["rose"]}
        (root / "concepts.json").write_text(json.dumps(lists))
        if request.param == "embed":
            command += ["--backbone", tiny_models.vision(root / "model")]
        else:
            command += ["--detector", tiny_models.owl(root / "model")]
            command += ["--concepts", root / "concepts.json"]
    ended = crash_worker.start([*command, "--store", root / "out/store"], root / "out")()
    assert ended.status == 0, ended.log
    return command, contents(root / "out/store"), ended.changes


def test_a_killed_stage_resumes_to_the_same_bytes(cbm, tmp_path, stage):
    command, whole, changes = stage
    stride = 3 if command[0] == "import" else changes // 3 + 1  # they all write in the same way
    for moment in range(changes, 0, -stride):
        store = tmp_path / str(moment) / "store"
        ended = crash_worker.start([*command, "--store", store], store.parent, kill_at=moment)()
        assert ended.status == -signal.SIGKILL
        assert not Store.exists(store) or contents(store).items() <= whole.items()
        cbm(*command, "--store", store)
        assert contents(store) == whole
        assert not [*store.glob("*.partial"), *store.glob(".draft-*")]


def test_a_full_disk_stops_a_stage_with_a_message(cbm, tmp_path, stage):
    command, whole, _ = stage
    command = [*command, "--store", store := tmp_path / "out/store"]
    for most in (100, max(map(len, whole.values())) - 1):  # at the start, and at the last byte
        ended = crash_worker.start(command, store.parent, most_bytes=most)()
        assert (ended.status, "No room to write" in ended.log) == (2, True), ended.log
    assert list(store.glob("*.partial/0*"))
    cbm(*command)
    assert contents(store) == whole


def test_two_writers_at_once_make_one_store(tmp_path, stage):
    command, whole, _ = stage
    command = [*command, "--store", store := tmp_path / "out/store"]
    together = crash_worker.barrier(2)
    for wait in [crash_worker.start(command, store.parent, barrier=together) for _ in "ab"]:
        assert (ended := wait()).status == 0, ended.log
    assert contents(store) == whole


@pytest.fixture(scope="module")
def trained(tmp_path_factory, planted_store):
    """Likewise for a run, which trains and then evaluates."""
    out = tmp_path_factory.mktemp("trained") / "run"
    command = ["run", "--store", planted_store, "--nec", 2, "--set", "train.epochs=2"]
    command += ["--set", "baselines=false"]
    ended = crash_worker.start([*command, "--out", out], out)()
    assert ended.status == 0, ended.log
    return command, out, ended.changes


def assert_same_run(out, whole, features):
    np.testing.assert_array_equal(load(out).logits(features), load(whole).logits(features))
    ours, theirs = (json.loads((path / "metrics.json").read_text()) for path in (out, whole))
    assert ours["anec"] == theirs["anec"]


def test_a_killed_run_resumes_to_the_same_model(cbm, tmp_path, trained, planted):
    command, whole, changes = trained
    for moment in (changes // 3, 2 * changes // 3, changes):
        out = tmp_path / str(moment)
        ended = crash_worker.start([*command, "--out", out], out, kill_at=moment)()
        assert ended.status == -signal.SIGKILL
        cbm(*command, "--out", out)
        assert_same_run(out, whole, planted["X_test"])


def test_a_run_survives_a_failed_attempt_to_overwrite_it(tmp_path, trained, planted):
    command, whole, _ = trained
    out = shutil.copytree(whole, tmp_path / "run")
    command = [*command, "--out", out, "--seed", 1, "--overwrite"]
    assert crash_worker.start(command, out, kill_at=3)().status == -signal.SIGKILL
    assert_same_run(out, whole, planted["X_test"])
    ended = crash_worker.start(command, out, most_bytes=100)()
    assert ended.status == 2
    assert_same_run(out, whole, planted["X_test"])
