"""Sharded, two-process and streamed runs against the plain one. No row count divides evenly."""

import json
import socket
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from helpers import ROOT, blobs, finish, judge, planted_arrays, start_python
from planted_scenes import plant_scenes

import cbm_jax
from cbm_jax.io.store.importing import import_arrays
from cbm_jax.solver.path import descend
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.training_set import Options

X, Y = blobs(rows=4999, concepts=300, classes=7, signal=0.12)
ORDER = np.argsort(Y, kind="stable")  # so that no device sees every class
X, Y = X[ORDER].astype(np.float16), Y[ORDER]
ARRAYS = planted_arrays(train=403, test=101)
CPU = {"JAX_PLATFORMS": "cpu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("scale")
    plant_scenes(path / "scenes")
    np.save(path / "X.npy", X)
    np.save(path / "y.npy", Y)
    import_arrays(path / "store", ARRAYS)
    finish(worker(path, "plain"))
    return path


def worker(folder, name, *options, **env):
    return start_python(ROOT / "tests" / "scale_worker.py", folder, name, *options, **CPU | env)


def facts(process):
    return json.loads(finish(process).splitlines()[-1])


def verdict(file):
    return judge(
        X, Y, SimpleNamespace(**np.load(file), classes=np.arange(7), lam=0.015, l1_ratio=0.99)
    )


def assert_agrees_with_the_plain_run(folder, name):
    for file in [folder / "plain-0.npz", *folder.glob(f"{name}-*.npz")]:
        assert verdict(file).kkt <= 0.01
        assert verdict(file).objective == pytest.approx(
            verdict(folder / "plain-0.npz").objective, abs=2e-5
        )
    scores = [
        cbm_jax.load(folder / run).concept_scores(ARRAYS["X_test"]) for run in (name, "plain")
    ]
    np.testing.assert_allclose(*scores, atol=1e-3)
    embeddings = np.random.default_rng(0).normal(size=(9, 4, 40))
    gated = [cbm_jax.load(folder / f"{run}-gated") for run in (name, "plain")]
    logits = [m.with_inference("probabilities").logits(embeddings[:, 0], embeddings) for m in gated]
    np.testing.assert_allclose(*logits, atol=1e-3)
    ours, plain = (
        json.loads((folder / run / "metrics.json").read_text()) for run in (name, "plain")
    )
    assert ours["accuracy"] == pytest.approx(plain["accuracy"], abs=0.021)
    assert ours["baselines"]["probe"] == pytest.approx(plain["baselines"]["probe"], abs=0.021)


@pytest.mark.parametrize("path", ["cpu", "accelerator"])
@pytest.mark.slow
def test_eight_devices(folder, path):
    found = facts(worker(folder, f"eight_{path}", JAX_NUM_CPU_DEVICES="8", CBM_JAX_SOLVER=path))
    assert found["devices"] == 8
    assert found["times_read"] < 4
    assert_agrees_with_the_plain_run(folder, f"eight_{path}")


@pytest.mark.slow
def test_streaming_reads_the_map_again_on_every_pass_in_small_pieces(folder):
    found = facts(worker(folder, "streamed", CBM_JAX_MEMORY_MB="0"))
    assert found["times_read"] > 10
    assert found["most_at_once"] <= 512
    assert_agrees_with_the_plain_run(folder, "streamed")


@pytest.mark.slow
def test_two_processes_each_read_only_their_rows(folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"JAX_NUM_CPU_DEVICES": "2", "no_proxy": "127.0.0.1"}
    hosts = [
        worker(folder, "two", "--coordinator", address, "--process", f"{i}/2", **env)
        for i in (0, 1)
    ]
    try:
        found = [facts(host) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [(f["devices"], f["rows"]) for f in found] == [(4, [0, 2498]), (4, [2499, 4998])]
    assert_agrees_with_the_plain_run(folder, "two")


def test_bfloat16_is_solved_as_the_numbers_that_it_holds(monkeypatch):
    monkeypatch.setenv("CBM_JAX_MEMORY_MB", "1")
    rounded = X.astype(ml_dtypes.bfloat16)
    (head,) = cbm_jax.elastic_net_path(rounded, Y, [0.015])
    assert judge(rounded, Y, head).kkt <= 0.01


@pytest.mark.parametrize(("sample_rows", "kept"), [(7 * 170, True), (7 * 3, False)])
def test_stepping_on_a_sample_is_certified_on_all_rows_or_given_up(monkeypatch, sample_rows, kept):
    monkeypatch.setattr("cbm_jax.solver.training_set._SAMPLE_ROWS", sample_rows)
    monkeypatch.setattr("cbm_jax.solver.training_set._SAMPLE_ROWS_OF_A_CLASS", 1)
    problem = Problem.of(X, Y, Options())
    assert len(problem.data.sample().table) == sample_rows
    *_, solution = descend(problem, [0.03])
    assert solution.nonzeros > 20
    assert judge(X, Y, problem.head(solution)).kkt <= 0.01
    assert problem.rounds.safeguards.all_rows != kept
