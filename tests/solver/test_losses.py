"""A kind of target is one class: losses that the solver has never seen, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import blobs

import cbm_jax as cbm
from cbm_jax.solver.losses import Loss, Sigmoids, Softmax, Targets
from cbm_jax.solver.nec import heads_at_nec
from cbm_jax.solver.path import descend
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.training_set import Options


class SquaredError(Loss):
    def read(self, y, row_weights, class_weight):
        return Targets(np.arange(y.shape[1]), y.T, row_weights * np.ones(y.T.shape))

    def value_and_residual(self, logits, targets, weights):
        return (weights * (logits - targets) ** 2).sum() / 2, weights * (logits - targets)

    def variances(self, logits, weights):
        return weights

    def null_bias(self, frequencies):
        return frequencies

    def probabilities(self, logits):
        return logits

    def decide(self, logits):
        return logits


class ScaledSoftmax(Softmax):
    def __init__(self, scale):
        self.scale = scale

    def value_and_residual(self, logits, targets, weights):
        return super().value_and_residual(logits, targets, self.scale * weights)

    def variances(self, logits, weights):
        return super().variances(logits, self.scale * weights)


RNG = np.random.default_rng(0)
# Centred columns with XᵀX = N·I, on which the elastic net shrinks each least-squares weight alone.
X = np.linalg.qr(np.c_[np.ones(600), RNG.normal(size=(600, 40))])[0][:, 1:] * np.sqrt(600)
Y = X @ RNG.laplace(scale=0.2, size=(40, 5)) + RNG.normal(size=(600, 5)) + [-3, -1, 0, 1, 3]


def closed_form(lam, l1_ratio=0.99):
    plain = Y.T @ X / 600
    return np.sign(plain) * np.maximum(abs(plain) - lam * l1_ratio, 0) / (1 + lam * (1 - l1_ratio))


def solve(X, y, lam, **options):
    problem = Problem.of(X, y, Options(tol=1e-3, **options))
    return problem.head(next(descend(problem, [lam])))


def test_a_new_loss_has_its_closed_form_on_every_backend(backend):
    head = solve(X, Y, 0.2, l1_ratio=0.7, own_loss=SquaredError())
    expected = closed_form(0.2, 0.7)
    assert 5 < head.nec < 35
    np.testing.assert_allclose(head.weight, expected, atol=3e-4)
    np.testing.assert_allclose(head.predict(X), X @ expected.T + Y.mean(axis=0), atol=5e-3)


def test_a_new_loss_gets_exact_nec_cross_validation_and_a_head_for_jit():
    (head,) = heads_at_nec(X, Y, 4, own_loss=SquaredError()).values()
    sizes = abs(Y.T @ X)
    np.testing.assert_array_equal(head.weight != 0, sizes >= np.sort(sizes, axis=None)[-20])
    jitted = jax.jit(lambda head, X: head.predict(X))(head, jnp.asarray(X))
    np.testing.assert_allclose(jitted, X @ head.weight.T + head.bias, atol=1e-5)

    cv = cbm.cv_path(X, Y, [99, 0.03], folds=2, own_loss=SquaredError())
    without_concepts = [Y[cv.folds == f] - Y[cv.folds != f].mean(axis=0) for f in (0, 1)]
    assert cv.mean[0] == pytest.approx(np.square(without_concepts).mean() / 2, rel=1e-4)
    np.testing.assert_allclose(cv.best.weight, closed_form(0.03), atol=1e-3)


def test_a_subclass_does_not_run_as_its_parent_in_c_nor_as_an_instance_with_other_numbers():
    data = blobs()
    for scale in (2, 4):
        scaled = solve(*data, 0.04, own_loss=ScaledSoftmax(scale))
        np.testing.assert_allclose(scaled.weight, solve(*data, 0.04 / scale).weight, atol=3e-3)


def test_two_kinds_of_target_at_once_are_refused():
    with pytest.raises(cbm.CbmError, match="Leave out multilabel"):
        solve(X, Y, 0.2, multilabel=True, own_loss=SquaredError())


def test_a_fold_cannot_take_the_last_yes_or_the_last_no_of_a_label():
    targets = np.array([[1, 0, 0, 0, 0, 0], [1, 1, 0, 1, 0, 1], [0, 1, 1, 0, 1, 1.0]])
    weights = np.ones((3, 6))
    weights[1, 4] = 0  # unknown
    kept = np.array([0, 1, 0, 1, 1, 0], bool)
    assert np.flatnonzero(Sigmoids().indispensable(targets, weights, kept)).tolist() == [0, 2]
