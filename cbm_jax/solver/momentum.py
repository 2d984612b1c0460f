"""Nesterov momentum at one gradient an iteration, with restarts and adaptive damping."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from cbm_jax.solver.curvature import Curvature
from cbm_jax.solver.loss import Params

_FIRST_DAMPING = 1.3
# The Hessian is at most twice its block diagonal, and momentum is stable from 3/4 of that.
_SAFE_DAMPING = 1.7
_NOISE = 25  # a rise of the objective below this many epsilons, relative, is rounding


class Point(NamedTuple):
    params: Params
    gradient: Params


class MomentumState(NamedTuple):
    best: Point  # the last point that was accepted
    value: Any  # the objective there
    accepted: Any  # whether that is the point just evaluated
    velocity: Point  # the change that led to it
    count: Any  # steps since the last restart
    ahead: Point  # where the last step began
    damping: Any
    inner: optax.OptState


def accelerate(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Take `inner`'s step from a point ahead, and with its `curvature` damped.

    The gradient there is extrapolated with the parameters, which is exact for a quadratic and
    saves a pass. `update` also takes the objective's `value`; if that has risen, it goes back,
    drops the momentum and damps harder. So read the answer from `state.best`, not from the
    parameters, which are always a proposal that has yet to be judged.
    """

    def init(params: Params) -> MomentumState:
        zeros = jax.tree.map(np.zeros_like, params)
        here, scalar = Point(params, zeros), params.bias.dtype.type
        return MomentumState(
            best=here,
            value=scalar(np.inf),
            accepted=np.True_,
            velocity=Point(zeros, zeros),
            count=np.int32(0),
            ahead=here,
            damping=scalar(_FIRST_DAMPING),
            inner=inner.init(params),
        )

    def update(
        gradient: Params,
        state: MomentumState,
        params: Params,
        *,
        value: Array,
        curvature: Curvature,
        **extra: Any,
    ) -> tuple[Params, MomentumState]:
        here, first = Point(params, gradient), jnp.isinf(state.value)
        accepted = value <= state.value * (1 + _NOISE * jnp.finfo(value.dtype).eps)
        best = optax.tree.where(accepted, here, state.best)
        velocity = optax.tree.where(first, state.velocity, optax.tree.sub(best, state.best))

        step = optax.tree.sub(here, state.ahead)
        modelled = curvature.times(step.params)
        turned = optax.tree.vdot(modelled, velocity.params) < 0  # O'Donoghue and Candès 2015
        count = jnp.where(accepted & ~turned, state.count + ~first, 0)
        seen = optax.tree.vdot(step.params, step.gradient) / optax.tree.vdot(step.params, modelled)
        damping = _next_damping(state, jnp.nan_to_num(seen, posinf=0), accepted)

        ahead = optax.tree.add_scale(best, count.astype(value.dtype) / (count + 3), velocity)
        damped = curvature.scaled(damping)
        updates, inner_state = inner.update(
            ahead.gradient, state.inner, ahead.params, curvature=damped, **extra
        )
        proposal = optax.apply_updates(ahead.params, updates)
        value = jnp.where(accepted, value, state.value)
        state = MomentumState(best, value, accepted, velocity, count, ahead, damping, inner_state)
        return optax.tree.sub(proposal, params), state

    return optax.GradientTransformationExtraArgs(init, update)


def _next_damping(state: MomentumState, seen: Array, accepted: Array) -> Array:
    """`seen` is the true curvature along the last step, as a multiple of the blocks'."""
    relaxed = jnp.minimum(state.damping, jnp.maximum(_SAFE_DAMPING, state.damping / 2))
    raised = state.damping * jnp.where(state.count == 0, 2, 1.1)
    needed = jnp.minimum(_SAFE_DAMPING / 2 * seen, 10 * state.damping)
    return jnp.maximum(jnp.where(accepted, relaxed, raised), needed)
