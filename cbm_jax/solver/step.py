"""One step of the solver on a working set, the same on every kind of device.

A step has three layers, which this file defines from the inside out:

1. A block solver minimises all classes' small quadratic elastic nets together. `fista` serves NumPy
   and JAX arrays, and `coordinate_descent` JAX's. `native/` has the latter in C.
2. `proximal_newton` sets those problems up from the Hessian's blocks (Lee et al. 2014).
3. `accelerate` adds Nesterov momentum at one gradient a step, with restarts and adaptive damping.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from cbm_jax.data.table import Moments
from cbm_jax.solver.arrays import AnyArray, namespace
from cbm_jax.solver.penalty import GroupPenalty, Penalty
from cbm_jax.solver.solution import Criterion, Params, Point
from cbm_jax.solver.working_set import Curvature, SampledMoments, WorkingSet

_FISTA_ITERATIONS = 48
_UNROLL = 4
_MOST_SWEEPS = 200

FIRST_DAMPING = 1.3
_SAMPLING_MARGIN = 1.04
_DAMPING_PER_CURVATURE = 0.85
_NOISE = 25  # a rise of the objective below this many epsilons, relative, is rounding

# Each Newton step is solved to this share of the current violation. Momentum amplifies the rest.
_STEP_ACCURACY = 0.04


Slots = Float[Array, "classes slots"]


class BlockProblem(NamedTuple):
    """Minimise `gradient·d + damping/2·dᵀ·block·d + penalty(weight + d)` over the change `d`."""

    weight: Slots
    gradient: Slots
    block: Float[Array, "classes slots slots"]
    damping: Array
    penalty: Penalty
    accuracy: Array  # the violation that is small enough, for solvers that can stop early


# Returns the new weights, and the quadratic's gradient there.
BlockSolver = Callable[[BlockProblem], tuple[Slots, Slots]]


def fista(problem: BlockProblem) -> tuple[Slots, Slots]:
    """A fixed number of accelerated proximal steps, each of them one batched product.

    They are taken in the metric of the block's diagonal, times a bound on the largest eigenvalue
    of the block's correlations. A class's momentum restarts whenever it points uphill.
    """
    weight, gradient, block, damping, penalty, _ = problem
    xp = namespace(weight)
    diagonal = xp.einsum("cjj->cj", block)
    scale = xp.where(diagonal > 0, diagonal, xp.inf) ** -0.5
    correlations = block * scale[:, :, None] * scale[:, None, :]
    eigenvalue = xp.square(correlations @ correlations).sum(axis=(1, 2)) ** 0.25
    metric = xp.where(diagonal > 0, damping * eigenvalue[:, None] * diagonal, 1)
    together = (0, 1) if isinstance(penalty, GroupPenalty) else 1

    def slope(at: Slots) -> Slots:
        if xp is jnp:  # as a sum, XLA fuses the product with the rest of the iteration
            return gradient + damping * (block * (at - weight)[:, None, :]).sum(axis=2)
        return gradient + damping * (block @ (at - weight)[:, :, None])[:, :, 0]

    def iterate(_: Any, state: tuple[Slots, Slots, Array]) -> tuple[Slots, Slots, Array]:
        last, ahead, count = state
        new = penalty.minimise(metric * ahead - slope(ahead), metric)
        uphill = (metric * (ahead - new) * (new - last)).sum(axis=together, keepdims=True) > 0
        count = xp.where(uphill, 0, count + 1)
        return new, new + count / (count + 3) * (new - last), count

    state = (weight, weight, xp.zeros_like(weight[:, :1]))
    if xp is jnp:
        state = jax.lax.fori_loop(0, _FISTA_ITERATIONS, iterate, state, unroll=_UNROLL)
    else:
        for iteration in range(_FISTA_ITERATIONS):
            state = iterate(iteration, state)
    return state[0], slope(state[0])


def coordinate_descent(problem: BlockProblem) -> tuple[Slots, Slots]:
    """Cyclic sweeps until the `accuracy` is reached: few operations, in loops that suit a CPU."""
    # Slots come first here, so that one slot of every class is a run of memory.
    block, damping = problem.block.transpose(1, 2, 0), problem.damping
    penalty = replace(
        problem.penalty, factor=problem.penalty.factor.T, allowed=problem.penalty.allowed.T
    )
    diagonal = damping * jnp.diagonal(block).T
    diagonal = jnp.where(diagonal > 0, diagonal, 1)
    width = jnp.max(penalty.allowed.any(axis=1) * jnp.arange(1, len(block) + 1))

    def coordinate(j: Array, point: tuple[Array, Array]) -> tuple[Array, Array]:
        weight, gradient = point
        at_j = partial(
            jax.lax.dynamic_index_in_dim, index=j, keepdims=False, allow_negative_indices=False
        )
        of_slot = replace(penalty, factor=at_j(penalty.factor), allowed=at_j(penalty.allowed))
        new = of_slot.minimise(at_j(diagonal) * at_j(weight) - at_j(gradient), at_j(diagonal))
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
        return (violation > problem.accuracy) & (sweeps < _MOST_SWEEPS)

    start = (jnp.array(0), (problem.weight.T, problem.gradient.T), jnp.array(jnp.inf, block.dtype))
    weight, gradient = jax.lax.while_loop(unfinished, sweep, start)[1]
    return weight.T, gradient.T


class NewtonState(NamedTuple):
    response: Any  # the undamped blocks times the last step: the gradient's change, as modelled


def proximal_newton(solve_blocks: BlockSolver) -> optax.GradientTransformationExtraArgs:
    """Step to the minimum of the loss's quadratic model plus the penalty.

    Parameters are laid out as on a `WorkingSet`. `update` takes the `curvature`, the `penalty`,
    and the `accuracy` to which `solve_blocks` should minimise the model. The blocks ignore how
    classes compete, so the step can be up to twice too long unless `damping` scales them up.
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
        damping: Array,
        **_: Any,
    ) -> tuple[Array, NewtonState]:
        xp, weight, bias_gradient = namespace(params), params[:, :-1], gradient[:, -1]
        centred = gradient[:, :-1] - curvature.centre * bias_gradient[:, None]
        problem = BlockProblem(weight, centred, curvature.block, damping, penalty, accuracy)
        new, slope = solve_blocks(problem)
        step = new - weight
        bias_step = -bias_gradient / (damping * curvature.mass) - (curvature.centre * step).sum(1)
        response = xp.column_stack([slope - gradient[:, :-1], -bias_gradient]) / damping
        return xp.column_stack([step, bias_step]), NewtonState(response)

    return optax.GradientTransformationExtraArgs(init, update)


class Iterate(NamedTuple):
    """Parameters and their gradient, or a change in both."""

    params: AnyArray
    gradient: AnyArray

    def plus(self, factor: AnyArray, other: "Iterate") -> "Iterate":
        return Iterate(self.params + factor * other.params, self.gradient + factor * other.gradient)


class MomentumState(NamedTuple):
    best: Iterate  # the last one that was accepted
    value: AnyArray  # the objective there
    accepted: AnyArray  # whether that is the one just evaluated
    velocity: Iterate  # the change that led to it
    count: AnyArray  # steps since the last restart
    ahead: Iterate  # where the last step began
    damping: AnyArray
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

    def init(params: AnyArray) -> MomentumState:
        zeros = np.zeros(params.shape, params.dtype)
        here, scalar = Iterate(params, zeros), params.dtype.type
        return MomentumState(
            best=here,
            value=scalar(np.inf),
            accepted=np.True_,
            velocity=Iterate(zeros, zeros),
            count=scalar(0),
            ahead=here,
            damping=scalar(FIRST_DAMPING),
            inner=inner.init(params),
        )

    def update(
        gradient: AnyArray, state: MomentumState, params: AnyArray, *, value: AnyArray, **extra: Any
    ) -> tuple[AnyArray, MomentumState]:
        xp = namespace(params)
        here, first = Iterate(params, gradient), xp.isinf(state.value)
        accepted = value <= state.value + _NOISE * xp.finfo(params.dtype).eps * abs(state.value)
        best = _either(accepted, here, state.best)
        velocity = _either(first, state.velocity, best.plus(-1, state.best))

        step = here.plus(-1, state.ahead)
        modelled = state.inner.response
        turned = (modelled * velocity.params).sum() < 0  # O'Donoghue and Candès 2015
        count = xp.where(accepted & ~turned, state.count + ~first, 0)
        momentum = count / (count + 3)
        seen = (step.params * step.gradient).sum() / (step.params * modelled).sum()
        damping = _next_damping(state, momentum, xp.where(xp.isfinite(seen), seen, 0), accepted)

        ahead = best.plus(momentum, velocity)
        updates, inner_state = inner.update(
            ahead.gradient, state.inner, ahead.params, damping=damping, **extra
        )
        value = xp.where(accepted, value, state.value)
        state = MomentumState(best, value, accepted, velocity, count, ahead, damping, inner_state)
        return ahead.params + updates - params, state

    return optax.GradientTransformationExtraArgs(init, update)


def _either(condition: AnyArray, if_true: Iterate, if_false: Iterate) -> Iterate:
    xp = namespace(condition)
    return Iterate(*(xp.where(condition, *pair) for pair in zip(if_true, if_false, strict=True)))


def _next_damping(
    state: MomentumState, momentum: AnyArray, seen: AnyArray, accepted: AnyArray
) -> AnyArray:
    """`seen` is the true curvature along the last step, as a multiple of the blocks'."""
    xp = namespace(seen)
    # The Hessian is at most twice its block diagonal, so this much keeps the momentum stable.
    stable = _SAMPLING_MARGIN * (1 + 2 * momentum) / (1 + momentum)
    after_a_fall = xp.where(state.damping > 2, 0.7, 0.97)
    after_a_rise = xp.where(state.count == 0, 2, 1.1)  # was the step itself to blame?
    inherited = state.damping * xp.where(accepted, after_a_fall, after_a_rise)
    needed = xp.minimum(_DAMPING_PER_CURVATURE * seen, 10 * state.damping)
    return xp.maximum(xp.maximum(stable, inherited), needed).astype(momentum.dtype)


class Subproblem(NamedTuple):
    """What stays the same through a round, on its working set."""

    curvature: Curvature
    penalty: Penalty
    criterion: Criterion

    @classmethod
    def of(
        cls, chosen: WorkingSet, sampled: SampledMoments, penalty: Penalty, moments: Moments
    ) -> Self:
        """`moments` are those of the columns of X."""
        criterion = Criterion.for_steps(moments)
        factor = chosen.by_slot(penalty.factor).astype(criterion.offset.dtype)
        return cls(
            Curvature.of(sampled, chosen, moments.std),
            replace(penalty, factor=factor, allowed=chosen.by_slot(penalty.allowed)),
            criterion._replace(offset=chosen.by_slot(criterion.offset)),
        )


class Proposal(NamedTuple):
    """Parameters on the working set, with the loss and its gradient there."""

    params: AnyArray
    loss: AnyArray
    gradient: AnyArray

    @classmethod
    def at(cls, point: Point, chosen: WorkingSet) -> Self:
        return cls(chosen.gather(point.params), point.loss, chosen.gather(point.gradient))


def optimizer(solve_blocks: BlockSolver) -> optax.GradientTransformationExtraArgs:
    return accelerate(proximal_newton(solve_blocks))


def step(
    solve_blocks: BlockSolver, subproblem: Subproblem, state: MomentumState, proposal: Proposal
) -> tuple[AnyArray, MomentumState, AnyArray]:
    """Judge the proposal. Returns the next parameters, the state, and the proposal's violation."""
    params, loss, gradient = proposal
    curvature, penalty, criterion = subproblem
    here, slope = (Params(array[:, :-1], array[:, -1]) for array in (params, gradient))
    violation = criterion.violation(here, slope, penalty)
    updates, state = optimizer(solve_blocks).update(
        gradient,
        state,
        params,
        value=loss + penalty.value(here.weight),
        curvature=curvature,
        penalty=penalty,
        accuracy=_STEP_ACCURACY * violation,
    )
    return params + updates, state, violation
