"""The certificate by NumPy in float64: slow, but exact enough where float32 is not."""

import numpy as np

from cbm_jax import devices
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.solution import Gauge, Params
from cbm_jax.solver.training_set import TrainingSet

_MOST_NEWTON_STEPS = 4


def certify(
    data: TrainingSet, params: Params, penalty: Penalty, goal: float, finish_bias: bool
) -> tuple[float, np.ndarray]:
    """The largest violation at `params`, which are for X as given, and the bias that has it.

    With `finish_bias`, Newton's method moves the bias alone until the violation is within `goal`.
    A bias that it moved is float64, since rounding it would undo that.
    """
    gauge, weight = Gauge.certificate(data.mean), params.weight.astype(float)
    bias, best, shift = params.bias, (np.inf, params.bias), weight @ data.mean
    for _ in range(1 + finish_bias * _MOST_NEWTON_STEPS):
        centred = Params(weight, bias + shift)
        gradient, hessian = _derivatives(data, centred, finish_bias)
        violation = float(gauge.violation(centred, gradient, penalty)) + resolution(data, weight)
        if violation < best[0]:
            best = violation, bias
        if violation <= goal or violation > best[0] or not finish_bias:
            break
        bias = bias - np.linalg.lstsq(hessian, gradient.bias)[0]
    return best


def resolution(data: TrainingSet, weight: np.ndarray) -> float:
    """How far rounding in float64 leaves a gradient in doubt, for X as given.

    A logit is a small difference of terms as large as the columns' means, and its error enters a
    weight's gradient times such a mean again. The rows' errors are independent.
    """
    size = abs(data.mean)
    error = np.finfo(float).eps * (abs(weight) @ size).max()
    return float(error * size.max() / np.sqrt(len(data.table)))


def _derivatives(data: TrainingSet, params: Params, second: bool) -> tuple[Params, np.ndarray]:
    """On the centred rows, the loss's gradient and, if `second`, its Hessian in the biases."""
    classes = len(params.bias)
    sums = [np.zeros(params.weight.shape), np.zeros(classes), np.zeros((classes, classes))]
    for at, x in data.centred_batches():
        logits, weights = params.logits(x.T), data.weights[..., at]
        residual = data.loss.value_and_residual(logits, data.targets[..., at], weights)[1]
        sums[0] += residual @ x
        sums[1] += residual.sum(axis=1)
        if second:
            sums[2] += data.loss.bias_hessian(logits, weights)
    weight, bias, hessian = (devices.gather_hosts(part).sum(axis=0) for part in sums)
    return Params(weight, bias), hessian
