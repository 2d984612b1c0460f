"""The proximal Newton step in the metric of per-class Hessian blocks (Lee et al. 2014)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from cbm_jax.solver.curvature import Curvature
from cbm_jax.solver.loss import Params
from cbm_jax.solver.penalty import Penalty

_MOST_SWEEPS = 200

_Slots = Float[Array, "slots classes"]


def proximal_newton() -> optax.GradientTransformationExtraArgs:
    """Step to the minimum of the loss's quadratic model plus the penalty.

    `update` takes the `curvature` and the `penalty`, and solves all classes' small elastic nets
    together, by coordinate descent, until no violation in the model exceeds `accuracy`. The
    blocks ignore how classes compete, so the step can be up to twice too long: damp them.
    """

    def update(
        gradient: Params,
        state: optax.EmptyState,
        params: Params,
        *,
        curvature: Curvature,
        penalty: Penalty,
        accuracy: Array,
        **_: Any,
    ) -> tuple[Params, optax.EmptyState]:
        centred = gradient.weight - curvature.centre * gradient.bias[:, None]
        by_slot = penalty._replace(allowed=penalty.allowed.T)
        weight = _descend(params.weight.T, centred.T, curvature.block, by_slot, accuracy).T
        step = weight - params.weight
        bias_step = -gradient.bias / curvature.mass - (curvature.centre * step).sum(axis=1)
        return Params(step, bias_step), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _descend(
    weight: _Slots, gradient: _Slots, block: Array, penalty: Penalty, accuracy: Array
) -> _Slots:
    """Cyclic coordinate descent from `weight`, where the model's slope is `gradient`."""
    diagonal = jnp.diagonal(block).T
    inverse = jnp.where(diagonal > 0, 1 / (diagonal + penalty.l2), 0)
    width = jnp.max(penalty.allowed.any(axis=1) * jnp.arange(1, len(weight) + 1))

    def coordinate(j: Array, point: tuple[_Slots, _Slots]) -> tuple[_Slots, _Slots]:
        weight, gradient = point
        own = penalty._replace(allowed=penalty.allowed[j])
        new = own.pull(diagonal[j] * weight[j] - gradient[j]) * inverse[j]
        return weight.at[j].set(new), gradient + block[j] * (new - weight[j])

    def sweep(loop: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        sweeps, point, _ = loop
        point = jax.lax.fori_loop(0, width, coordinate, point)
        return sweeps + 1, point, penalty.violation(*point).max()

    def unfinished(loop: tuple[Array, Any, Array]) -> Array:
        sweeps, _, violation = loop
        return (violation > accuracy) & (sweeps < _MOST_SWEEPS)

    start = (jnp.array(0), (weight, gradient), jnp.array(jnp.inf, weight.dtype))
    return jax.lax.while_loop(unfinished, sweep, start)[1][0]
