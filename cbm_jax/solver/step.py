"""One compiled step of the solver, on a working set."""

import jax
import optax
from jaxtyping import Array

from cbm_jax.solver.curvature import Curvature
from cbm_jax.solver.loss import Params
from cbm_jax.solver.momentum import MomentumState, accelerate
from cbm_jax.solver.newton import proximal_newton
from cbm_jax.solver.penalty import Penalty

# Each Newton step is solved to this share of the current violation. Momentum amplifies the rest.
_STEP_ACCURACY = 0.15

OPTIMIZER = accelerate(proximal_newton())


def largest_violation(params: Params, gradient: Params, penalty: Penalty) -> Array:
    of_weights = penalty.violation(params.weight, gradient.weight).max()
    return abs(gradient.bias).max().clip(of_weights)


@jax.jit
def step(
    curvature: Curvature,
    penalty: Penalty,
    state: MomentumState,
    params: Array,
    loss: Array,
    gradient: Array,
) -> tuple[Array, MomentumState, Array]:
    """Judge `params`. Returns the next proposal, the state, and the violation at `params`."""
    here, slope = (Params(array[:, :-1], array[:, -1]) for array in (params, gradient))
    violation = largest_violation(here, slope, penalty)
    updates, state = OPTIMIZER.update(
        gradient,
        state,
        params,
        value=loss + penalty.value(here.weight),
        curvature=curvature,
        penalty=penalty,
        accuracy=_STEP_ACCURACY * violation,
    )
    return optax.apply_updates(params, updates), state, violation
