"""The proximal Newton step in the metric of per-class Hessian blocks (Lee et al. 2014)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from cbm_jax.solver.curvature import Curvature
from cbm_jax.solver.penalty import Penalty

_MOST_SWEEPS = 200

_Slots = Float[Array, "slots classes"]


class NewtonState(NamedTuple):
    response: Any  # the undamped blocks times the last step: the gradient's change, as modelled


def proximal_newton() -> optax.GradientTransformationExtraArgs:
    """Step to the minimum of the loss's quadratic model plus the penalty.

    Parameters are laid out as on a `WorkingSet`. `update` takes the `curvature` and the `penalty`,
    and solves all classes' small elastic nets together, by coordinate descent, until no violation
    in the model exceeds `accuracy`. The blocks ignore how classes compete, so the step can be up
    to twice too long unless `damping` scales them up.
    """

    def init(params: Any) -> NewtonState:
        return NewtonState(np.zeros(params.shape, params.dtype))

    def update(
        gradient: Float[Array, "classes slots+1"],
        state: NewtonState,
        params: Float[Array, "classes slots+1"],
        *,
        curvature: Curvature,
        penalty: Penalty,
        accuracy: Array,
        damping: Array | float = 1.0,
        **_: Any,
    ) -> tuple[Array, NewtonState]:
        weight, bias_gradient = params[:, :-1], gradient[:, -1]
        centred = gradient[:, :-1] - curvature.centre * bias_gradient[:, None]
        by_slot = penalty._replace(allowed=penalty.allowed.T)
        new, slope = _descend(weight.T, centred.T, curvature.block, damping, by_slot, accuracy)
        step = new.T - weight
        bias_step = -bias_gradient / (damping * curvature.mass) - (curvature.centre * step).sum(1)
        response = jnp.column_stack([slope.T - gradient[:, :-1], -bias_gradient]) / damping
        return jnp.column_stack([step, bias_step]), NewtonState(response)

    return optax.GradientTransformationExtraArgs(init, update)


def _descend(
    weight: _Slots,
    gradient: _Slots,
    block: Array,
    damping: Array | float,
    penalty: Penalty,
    accuracy: Array,
) -> tuple[_Slots, _Slots]:
    """Cyclic coordinate descent. Returns the new `weight`, and the model's `gradient` there."""
    diagonal = damping * jnp.diagonal(block).T
    inverse = jnp.where(diagonal > 0, 1 / (diagonal + penalty.l2), 0)
    width = jnp.max(penalty.allowed.any(axis=1) * jnp.arange(1, len(weight) + 1))

    def coordinate(j: Array, point: tuple[_Slots, _Slots]) -> tuple[_Slots, _Slots]:
        weight, gradient = point
        at_j = partial(
            jax.lax.dynamic_index_in_dim, index=j, keepdims=False, allow_negative_indices=False
        )
        own = penalty._replace(allowed=at_j(penalty.allowed))
        new = own.pull(at_j(diagonal) * at_j(weight) - at_j(gradient)) * at_j(inverse)
        # Without the barrier, XLA would work `new` out again for every row of the gradient.
        new, change = jax.lax.optimization_barrier((new, damping * (new - at_j(weight))))
        weight = jax.lax.dynamic_update_index_in_dim(
            weight, new, j, 0, allow_negative_indices=False
        )
        return weight, gradient + at_j(block) * change

    def sweep(loop: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        sweeps, point, _ = loop
        point = jax.lax.fori_loop(0, width, coordinate, point)
        return sweeps + 1, point, penalty.violation(*point).max()

    def unfinished(loop: tuple[Array, Any, Array]) -> Array:
        sweeps, _, violation = loop
        return (violation > accuracy) & (sweeps < _MOST_SWEEPS)

    start = (jnp.array(0), (weight, gradient), jnp.array(jnp.inf, weight.dtype))
    return jax.lax.while_loop(unfinished, sweep, start)[1]
