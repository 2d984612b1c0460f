"""Nesterov momentum at one gradient an iteration, with restarts and adaptive damping."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from cbm_jax.solver.newton import NewtonState

_FIRST_DAMPING = 1.3
_SAMPLING_MARGIN = 1.04
_DAMPING_PER_CURVATURE = 0.85
_NOISE = 25  # a rise of the objective below this many epsilons, relative, is rounding


class Point(NamedTuple):
    params: Any
    gradient: Any


class MomentumState(NamedTuple):
    best: Point  # the last point that was accepted
    value: Any  # the objective there
    accepted: Any  # whether that is the point just evaluated
    velocity: Point  # the change that led to it
    count: Any  # steps since the last restart
    ahead: Point  # where the last step began
    damping: Any
    inner: NewtonState


def accelerate(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """Take `inner`'s step from a point ahead, and tell it how much `damping` to use.

    The gradient there is extrapolated with the parameters, which is exact for a quadratic and
    saves a pass. `update` also takes the objective's `value`; if that has risen, it goes back,
    drops the momentum and damps harder. So read the answer from `state.best`, not from the
    parameters, which are always a proposal that has yet to be judged.
    """

    def init(params: np.ndarray) -> MomentumState:
        zeros = np.zeros_like(params)
        here, scalar = Point(params, zeros), params.dtype.type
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
        gradient: Array,
        state: MomentumState,
        params: Array,
        *,
        value: Array,
        **extra: Any,
    ) -> tuple[Array, MomentumState]:
        here, first = Point(params, gradient), jnp.isinf(state.value)
        accepted = value <= state.value * (1 + _NOISE * jnp.finfo(value.dtype).eps)
        best = optax.tree.where(accepted, here, state.best)
        velocity = optax.tree.where(first, state.velocity, optax.tree.sub(best, state.best))

        step = optax.tree.sub(here, state.ahead)
        modelled = state.inner.response
        turned = (modelled * velocity.params).sum() < 0  # O'Donoghue and Candès 2015
        count = jnp.where(accepted & ~turned, state.count + ~first, 0)
        momentum = count.astype(value.dtype) / (count + 3)
        seen = (step.params * step.gradient).sum() / (step.params * modelled).sum()
        damping = _next_damping(state, momentum, jnp.nan_to_num(seen, posinf=0), accepted)

        ahead = optax.tree.add_scale(best, momentum, velocity)
        updates, inner_state = inner.update(
            ahead.gradient, state.inner, ahead.params, damping=damping, **extra
        )
        proposal = optax.apply_updates(ahead.params, updates)
        value = jnp.where(accepted, value, state.value)
        state = MomentumState(best, value, accepted, velocity, count, ahead, damping, inner_state)
        return proposal - params, state

    return optax.GradientTransformationExtraArgs(init, update)


def _next_damping(state: MomentumState, momentum: Array, seen: Array, accepted: Array) -> Array:
    """`seen` is the true curvature along the last step, as a multiple of the blocks'."""
    # The Hessian is at most twice its block diagonal, so this much keeps the momentum stable.
    stable = _SAMPLING_MARGIN * (1 + 2 * momentum) / (1 + momentum)
    after_a_fall = jnp.where(state.damping > 2, 0.7, 0.97)
    after_a_rise = jnp.where(state.count == 0, 2, 1.1)  # was the step itself to blame?
    inherited = state.damping * jnp.where(accepted, after_a_fall, after_a_rise)
    needed = jnp.minimum(_DAMPING_PER_CURVATURE * seen, 10 * state.damping)
    return jnp.maximum(jnp.maximum(stable, inherited), needed)
