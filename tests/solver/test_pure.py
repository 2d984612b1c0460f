"""`elastic_net` under JAX's transformations, judged in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs, judge

import cbm_jax as cbm
from cbm_jax.solver import pure

X, Y = blobs()


def solve(X=X, y=Y, lam=0.01, **options):
    return cbm.elastic_net(X, y, lam, n_classes=5, **options)


@pytest.mark.slow
def test_one_jitted_vmap_solves_over_lambda_ratio_and_row_weights():
    lambdas, ratios = jnp.array([9.0, 0.05, 0.01, 0.001]), jnp.array([0.99, 0.5, 1.0, 0.99])
    weights = np.random.default_rng(0).integers(0, 3, (4, len(X))).astype(np.float32)
    mapped = jax.vmap(lambda lam, ratio, w: solve(lam=lam, l1_ratio=ratio, sample_weight=w))
    heads = jax.jit(mapped)(lambdas, ratios, weights)
    assert heads.converged.all()
    assert heads.nec[0] == 0 < heads.nec[2] < heads.nec[3]
    for index, own in enumerate(weights):
        head = jax.tree.map(lambda leaf, index=index: np.asarray(leaf[index]), heads)
        assert judge(X, Y, head, weights=own).kkt <= 0.01
        assert head.kkt == pytest.approx(judge(X, Y, head, weights=own).kkt, abs=1e-3)
    logits = jax.vmap(lambda head: head.logits(jnp.asarray(X)))(heads)
    np.testing.assert_allclose(logits[2], X @ heads.weight[2].T + heads.bias[2], atol=1e-4)
    with pytest.raises(cbm.CbmError, match="batch of heads"):
        heads.logits(X)


def test_it_is_the_solution_of_the_path_and_a_warm_start_saves_steps():
    cold, (expected,) = solve(), cbm.elastic_net_path(X, Y, [0.01])
    assert isinstance(cold.weight, jax.Array)
    assert judge(X, Y, cold).objective == pytest.approx(judge(X, Y, expected).objective, abs=2e-5)
    warm = solve(init=solve(lam=0.011))
    assert judge(X, Y, warm).kkt <= 0.01
    assert warm.steps < cold.steps / 2


@pytest.mark.parametrize(("scale", "offset"), [(1e-2, 0), (1, 30)])
def test_scale_and_offset_cost_no_steps(scale, offset):
    head = solve(X * scale + offset, lam=0.01 * scale, l1_ratio=1.0)
    assert head.converged
    assert judge(X * scale + offset, Y, head).kkt <= 0.01
    assert head.steps <= solve(l1_ratio=1.0).steps + 4


def test_the_types_of_numbers_cost_no_compilation(monkeypatch):
    expected = solve()
    monkeypatch.setattr(pure, "run_round", None)  # tracing again would fail
    head = solve(X.astype(float), lam=np.float64(0.01), sample_weight=np.ones(len(X), int))
    np.testing.assert_allclose(head.weight, expected.weight, atol=1e-3)


def test_what_cannot_be_checked_while_tracing_is_not_converged():
    assert not solve(np.where(np.arange(40) == 3, np.nan, X)).converged
    assert not solve(y=jnp.asarray(Y) + 1).converged
    assert not solve(lam=0.001, max_iter=2).converged


def test_a_solution_that_outgrows_its_static_bound_is_not_converged():
    head = jax.device_get(solve(lam=0.001, max_nonzeros=4))
    assert not head.converged
    assert head.kkt == pytest.approx(judge(X, Y, head).kkt, rel=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": Y + 1}, "from 0 to 4, not 1 to 5"),
        ({"y": Y / 2}, "must hold integers"),
        ({"y": Y[1:]}, "one label a row"),
        ({"lam": [0.1, 0.2]}, "jax.vmap"),
        ({"lam": -1}, "lam must be"),
        ({"sample_weight": np.ones(3)}, "sample_weight has shape"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(cbm.CbmError, match=message):
        solve(**options)
