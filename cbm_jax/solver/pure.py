"""One solve as a pure function, for `jax.jit` and `jax.vmap`."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from cbm_jax.data.table import Moments, Table
from cbm_jax.errors import CbmError
from cbm_jax.solver.arrays import namespace
from cbm_jax.solver.device_rounds import MOST_STEPS, RoundLimits, RoundSize, run_round
from cbm_jax.solver.device_rows import Blocks, DeviceRows
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import require_positive
from cbm_jax.solver.losses import Softmax
from cbm_jax.solver.path import LONGEST_STRIDE
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.problem import MARGIN
from cbm_jax.solver.solution import Criterion, Params, Point
from cbm_jax.solver.step import FIRST_DAMPING
from cbm_jax.solver.working_set import sample_size

_APPROACH_STEPS = 6  # at each λ on the way down to the one asked for
_UNUSUAL_SCALE_MARGIN = 0.5  # finishing the bias moves the weights' gradient too
_EFFORT = 2  # the sample for the curvature cannot grow here, so it starts larger
_ABSENT = 1e-12  # stands for the frequency of a class that has no weight


class _Progress(NamedTuple):
    point: Point
    lam: Array  # of the last round
    steps: Array
    damping: Array
    finished: Array


def elastic_net(
    X: Any,
    y: Any,
    lam: Any,
    *,
    n_classes: int,
    l1_ratio: Any = 0.99,
    tol: Any = 1e-2,
    sample_weight: Any = None,
    init: Head | None = None,
    max_iter: int = 1000,
    max_nonzeros: int = 128,
) -> Head:
    """Solve the multinomial elastic net at one λ, as a pure function of arrays.

    It solves what `elastic_net_path` solves, and can stand inside `jax.jit` and `jax.vmap`: map it
    over `lam`, `l1_ratio` or `sample_weight` to solve many problems at once on one copy of `X`.
    Traced values cannot be checked, and nothing can warn, so read `converged`. It is false after
    bad input, such as a NaN in `X`. Gradients do not flow through the solve.

    Args:
        X: examples × concepts.
        y: a class for each row, from 0 to `n_classes` − 1.
        lam: the strength of the penalty.
        n_classes: how many classes there are. It is static.
        l1_ratio: the L1 term's share of the penalty, above 0 and at most 1.
        tol: the bound on the head's `kkt`.
        sample_weight: a weight for each row. Zeros leave rows out, as a fold does.
        init: a head to start from, such as the solution at a nearby λ.
        max_iter: the most steps.
        max_nonzeros: the most weights that one class can have. It is static, and a solution that
            outgrows it is not `converged`.

    Returns:
        A `Head` of JAX arrays.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> X = jax.random.normal(jax.random.key(0), (200, 6))
        >>> y = X[:, :3].argmax(axis=1)
        >>> solve = jax.vmap(lambda lam: cbm.elastic_net(X, y, lam, n_classes=3))
        >>> heads = solve(jnp.array([0.5, 0.1]))
        >>> heads.nec.tolist(), heads.converged.tolist()
        ([0.0, 1.0], [True, True])
    """
    (X, origin), y = _about_an_origin(X), _as_labels(y, n_classes)
    if X.ndim != 2 or y.shape != X.shape[:1] or not X.size:
        raise CbmError(
            f"X must be rows × concepts and y one label a row, not {X.shape}, {y.shape}."
        )
    if sample_weight is not None and jnp.shape(sample_weight) != y.shape:
        raise CbmError(
            f"sample_weight has shape {jnp.shape(sample_weight)}, and X has {len(X)} rows."
        )
    if init is not None and init.weight.shape != (n_classes, X.shape[1]):
        raise CbmError(f"init's weights are {init.weight.shape}, not {(n_classes, X.shape[1])}.")
    settings = {"lam": lam, "l1_ratio": l1_ratio, "tol": tol, "max_iter": max_iter}
    for name, value in (settings | {"max_nonzeros": max_nonzeros}).items():
        if np.ndim(value):
            raise CbmError(f"{name} must be one number. To solve at several, use jax.vmap.")
        if not isinstance(value, jax.core.Tracer):
            require_positive(name, np.asarray(value).item(), 1 if name == "l1_ratio" else np.inf)

    weights = np.ones(len(X)) if sample_weight is None else sample_weight
    start = None if init is None else Params(init.weight, init.bias)
    dtype = np.float64 if X.dtype == np.float64 else np.float32
    # One type for each number, however it was given, so that one compilation serves them all.
    weights, *numbers = (namespace(n).asarray(n, dtype) for n in (weights, lam, l1_ratio, tol))
    arguments = jax.lax.stop_gradient((X, origin, y, weights, start, *numbers, max_iter))
    head = _solve(*arguments, n_classes=n_classes, capacity=min(max_nonzeros, X.shape[1]))
    return head if sample_weight is None else replace(head, variant=("weighted",))


def _about_an_origin(X: Any) -> tuple[Array, Array]:
    """X for JAX, and what was subtracted from it first, so that rounding it loses no digits."""
    if isinstance(X, jax.Array) or np.ndim(X) != 2 or not Table.of(X).is_rounded:
        return jnp.asarray(X), jnp.zeros(np.shape(X)[1:], jnp.float32)
    origin = np.mean(given := np.asarray(X, float), axis=0).astype(np.float32)
    return jnp.asarray(given - origin, jnp.float32), jnp.asarray(origin)


def _as_labels(y: Any, n_classes: int) -> Array:
    if isinstance(n_classes, jax.core.Tracer) or n_classes < 2:
        raise CbmError("n_classes must be a Python integer, at least 2. Under jit, make it static.")
    labels = y if isinstance(y, jax.Array) else np.asarray(y)
    if labels.dtype.kind not in "biu":
        raise CbmError(
            f"y must hold integers, not {labels.dtype}. elastic_net_path takes other labels."
        )
    if isinstance(labels, np.ndarray) and ((labels < 0) | (labels >= n_classes)).any():
        raise CbmError(
            f"y must be from 0 to {n_classes - 1}, not {labels.min()} to {labels.max()}."
        )
    return jnp.asarray(labels, jnp.int32)


@partial(jax.jit, static_argnames=("n_classes", "capacity"))
def _solve(
    X: Array,
    origin: Array,
    y: Array,
    weights: Array,
    init: Params | None,
    lam: Array,
    l1_ratio: Array,
    tol: Array,
    max_iter: Array,
    *,
    n_classes: int,
    capacity: int,
) -> Head:
    dtype = lam.dtype.type
    is_valid = ((y >= 0) & (y < n_classes) & (weights >= 0)).all() & (lam > 0)
    is_valid &= (l1_ratio > 0) & (l1_ratio <= 1)
    weights /= weights.sum()
    centre, std = _moments(X, dtype)
    moments = Moments(origin + centre, std)
    blocks, loss = Blocks.of(len(X), max(X.shape[1], n_classes)), Softmax()
    rounded = blocks.rounded(X, centre)
    rows = DeviceRows(X, centre, rounded, *blocks.arrange(y, weights), loss)
    frequencies, criterion = loss.frequencies(y, weights, n_classes), Criterion.for_steps(moments)

    def penalty_at(lam: Array) -> Penalty:
        return Penalty(lam * l1_ratio, lam * (1 - l1_ratio))

    def shift(weight: Array) -> Array:
        return (weight * moments.mean).sum(axis=1)

    margin = jnp.where(criterion.is_certificate, MARGIN, _UNUSUAL_SCALE_MARGIN)
    goal = jnp.minimum(1, 2 * l1_ratio) * margin * tol * lam
    size = RoundSize(capacity, sample_size(capacity, _EFFORT))

    def next_round(last: _Progress) -> _Progress:
        here = jnp.maximum(lam, LONGEST_STRIDE * last.lam)
        most = jnp.where(here < last.lam, _APPROACH_STEPS, MOST_STEPS)
        limits = RoundLimits(goal, jnp.minimum(most, max_iter - last.steps), last.damping)
        point, report = run_round(rows, moments, last.point, penalty_at(here), limits, size)
        steps = last.steps + jnp.maximum(report.steps, here > lam)
        # A round with nothing to do is one whose slots are full while weights wait to enter.
        settled = ~(report.summary.violation > goal) | (report.steps == 0)
        finished = ((here == lam) & settled) | (steps >= max_iter) | jnp.isnan(here)
        return _Progress(point, here, steps, report.damping, finished)

    if init is None:
        bias = loss.null_bias(jnp.maximum(frequencies, _ABSENT))
        start = rows.exact_pass(Params(jnp.zeros((n_classes, X.shape[1]), dtype), bias))
    else:
        weight, bias = (jnp.asarray(array, dtype) for array in init)
        start = rows.exact_pass(Params(weight, bias + shift(weight)))
    # At any solution, the largest gradient tells about what λ it belongs to.
    start_lam = abs(start.gradient.weight).max() / l1_ratio
    first = _Progress(start, start_lam, jnp.int32(0), dtype(FIRST_DAMPING), ~is_valid)
    end = jax.lax.while_loop(lambda progress: ~progress.finished, next_round, first)

    point = jax.lax.cond(criterion.is_certificate, lambda point: point, rows.finish_bias, end.point)
    weight, bias = point.params.weight, point.params.bias - shift(point.params.weight)
    certificate = Criterion.certificate(moments.mean)
    violation = certificate.violation(point.params, point.gradient, penalty_at(lam))
    # Rounding the bias moves its gradient, and with it the weights' if X is far from centred.
    size_of_terms = jnp.linalg.norm(jnp.column_stack([weight * moments.mean, bias]), axis=1)
    rounding = jnp.finfo(dtype).eps / 2 * size_of_terms * frequencies * (1 - frequencies)
    violation += rounding.max() * jnp.maximum(1, abs(moments.mean).max())
    kkt = jnp.where(is_valid, violation / lam, jnp.nan)
    solved: dict[str, Any] = {
        "weight": weight,
        "bias": bias,
        "lam": lam,
        "l1_ratio": l1_ratio,
        "kkt": kkt,
        "converged": kkt <= tol,
        "steps": end.steps,
        "source_nec": (weight != 0).sum() / n_classes,
    }
    return Head(classes=np.arange(n_classes), **solved)


def _moments(X: Any, dtype: Any) -> Any:
    """`Moments` of JAX arrays, about the first row, so a constant column's deviation is zero."""
    origin = X[0].astype(dtype)
    return Moments(origin + (X - origin).mean(axis=0), (X - origin).std(axis=0))
