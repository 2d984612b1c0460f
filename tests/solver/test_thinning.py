"""A thinned residual gives the certificate of the dense one, and an unbiased estimate."""

import runpy

import numpy as np
import pytest
from helpers import SHARED, blobs, judge

import cbm_jax as cbm
from cbm_jax.solver import thinning
from cbm_jax.solver.history import History
from cbm_jax.solver.native import library
from cbm_jax.solver.native.passes import NativePasses
from cbm_jax.solver.nec import heads_at_nec
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.solution import Params, Purpose
from cbm_jax.solver.training_set import Options, TrainingSet
from cbm_jax.solver.working_set import WorkingSet

pytestmark = pytest.mark.skipif(not library.available(), reason="the native kernels are not built")


@pytest.fixture(autouse=True)
def thinned_passes(monkeypatch):
    """Thins and rounds even where that does not pay. The list says which passes drew at random."""
    monkeypatch.setenv("CBM_JAX_SOLVER", "cpu")
    for name, value in {
        "_COST_OF_A_PASS": 0,
        "_COST_OF_AN_ENTRY": 0.1,
        "_MOST_IN_DOUBT": 1,
    }.items():
        monkeypatch.setattr(thinning, name, value)
    monkeypatch.setattr("cbm_jax.solver.native.passes._LEAST_ROUNDED_ELEMENTS", 0)
    made, thinned = [], NativePasses.thinned

    def recorded(*arguments, at_random):
        made.append(at_random)
        return thinned(*arguments, at_random)

    monkeypatch.setattr(NativePasses, "thinned", recorded)
    return made


def heavy_tailed_problem(seed):
    """Some columns are Student's t, skewed or rarely set, and the last classes have two rows."""
    rng = np.random.default_rng(seed)
    X, y = blobs(rows=1500, concepts=150, classes=24, seed=seed, signal=rng.uniform(0.4, 1))
    y[:8] = 24 + np.arange(8) // 2
    X[:, :20] += rng.standard_t(2, (1500, 20))
    X[:, 20:30] = np.exp(2 * X[:, 20:30])
    X[:, 30:40] = X[:, 30:40] > 2.3
    return (X / np.maximum(X.std(axis=0), 0.01) + rng.uniform(-2, 2, 150)).astype(np.float32), y


@pytest.mark.parametrize("seed", range(12))
def test_the_certificate_is_the_judges(monkeypatch, thinned_passes, seed):
    monkeypatch.setattr(thinning, "_CUTTING_BOUND", [0.1, 0.5, 2][seed % 3])
    X, y = heavy_tailed_problem(seed)
    weights = np.random.default_rng(seed).exponential(size=len(y)) if seed % 2 else None
    nonnegative = seed % 4 == 1
    heads = cbm.elastic_net_path(X, y, [0.01, 3e-3], sample_weight=weights, nonnegative=nonnegative)
    assert set(thinned_passes) == {True, False}
    for head in heads:
        assert head.converged
        assert head.kkt == pytest.approx(judge(X, y, head, weights, nonnegative).kkt, abs=3e-4)
        if weights is None and SHARED.exists():
            certify = runpy.run_path(SHARED / "tools" / "certify.py")["certify"]
            assert certify(X, y, head.weight, head.bias, head.lam).kkt <= 0.01


@pytest.mark.parametrize("options", [{}, {"grouped": True}, {"multilabel": True}])
def test_a_violation_among_the_entries_that_were_cut_is_found(monkeypatch, options):
    monkeypatch.setattr(thinning, "_CUTTING_BOUND", 3)
    X, y = heavy_tailed_problem(0)
    y = y[:, None] == np.arange(24) if "multilabel" in options else y
    problem = Problem.of(X, y, Options(**options))
    params = problem.solve(problem.null, problem.lam_max / 4, rough=True).params
    penalty = problem.penalty(problem.lam_max / 5)

    def violations(purpose):
        gradient = problem.rounds.evaluate(params, purpose).gradient
        return penalty.violation(params.weight, gradient.weight)

    true, purpose = violations(None), Purpose(penalty, certify=True)
    np.testing.assert_allclose(violations(purpose), true, atol=1e-4 * penalty.l1)
    monkeypatch.setattr(thinning, "_ROUNDING_MARGIN", 0)  # as if nothing had been cut
    assert (true - violations(purpose)).max() > 0.01 * penalty.l1


@pytest.mark.filterwarnings("ignore::cbm_jax.ConvergenceWarning")
def test_a_head_that_runs_out_of_steps_has_its_true_kkt():
    X, y = heavy_tailed_problem(0)
    (head,) = cbm.elastic_net_path(X, y, [3e-3], max_iter=2)
    assert not head.converged
    assert head.kkt == pytest.approx(judge(X, y, head).kkt, abs=3e-4)


@pytest.mark.parametrize("kernels", library.available())
@pytest.mark.parametrize("streamed", [False, True])
def test_each_build_cuts_and_samples_as_numpy_would(monkeypatch, kernels, streamed):
    monkeypatch.setenv("CBM_JAX_KERNELS", kernels)
    monkeypatch.setenv("CBM_JAX_MEMORY_MB", "1" if streamed else "")
    X, y = blobs(rows=2201, concepts=139, classes=21)
    rng, threshold = np.random.default_rng(0), 0.05 / len(y)
    weight = (rng.normal(size=(21, 139)) * (rng.random((21, 139)) < 0.03)).astype(np.float32)
    chosen, params = WorkingSet.of_nonzeros(weight), Params(weight, np.zeros(21, np.float32))
    data = TrainingSet.of(X, y, Options())
    residual = data.loss.value_and_residual(params.logits(X.T), y, data.weights)[1]
    size, passes = abs(residual), NativePasses(data)
    small = residual * (size <= threshold)

    cut = passes.thinned(chosen, chosen.gather(params), threshold, at_random=False)
    np.testing.assert_allclose(cut.estimate, (residual - small) @ X, atol=1e-6)
    np.testing.assert_allclose(cut.left_out, np.linalg.norm(small, axis=1), rtol=1e-4)
    np.testing.assert_allclose(cut.on_slots[:, :-1], chosen.by_slot(residual @ X), atol=1e-6)
    np.testing.assert_allclose(passes.dense(params).gradient.weight, residual @ X, atol=1e-6)
    null = data.loss.value_and_residual(np.zeros_like(residual), y, data.weights)[1]
    without = passes.dense(params._replace(weight=0 * weight))
    np.testing.assert_allclose(without.gradient.weight, null @ X, atol=1e-6)
    assert without.loss == pytest.approx(np.log(21))

    drawn = passes.thinned(chosen, chosen.gather(params), threshold, at_random=True)
    deviation = np.sqrt((abs(small) * (threshold - abs(small))) @ X**2)
    assert np.sqrt(np.mean(((drawn.estimate - residual @ X) / deviation) ** 2)) == pytest.approx(
        1, abs=0.2
    )


def test_a_resumed_search_ends_with_the_very_same_heads():
    (X, y), saved = heavy_tailed_problem(1), []
    history = History(on_solved=lambda history: saved.append(history.to_arrays()))
    expected = heads_at_nec(X, y, (3, 8), history=history)
    for arrays in saved[:-1:2]:
        resumed = heads_at_nec(X, y, (3, 8), history=History(arrays))
        np.testing.assert_array_equal(resumed[8].weight, expected[8].weight)
