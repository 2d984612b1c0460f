"""One round as a pure function: working set, curvature, steps and certificate.

Every loop in it has a static bound. The steps that a round does not need are skipped by a
conditional, so one compilation serves rounds of any length.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from cbm_jax.data.table import Moments
from cbm_jax.solver.blocks import fista
from cbm_jax.solver.curvature import Curvature
from cbm_jax.solver.device.rows import DeviceRows, Logits
from cbm_jax.solver.either import AnyArray
from cbm_jax.solver.momentum import MomentumState
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.solution import Gauge, Point, Summary
from cbm_jax.solver.step import Subproblem, optimizer, step
from cbm_jax.solver.working_set import Ranking, WorkingSet

MOST_STEPS = 32
_SPARE_SLOTS = 24


class RoundSize(NamedTuple):
    """What a round's compiled code depends on, beside the shape of the data."""

    capacity: int  # slots for each class
    samples: int  # rows for each class's curvature


class Request(NamedTuple):
    goal: AnyArray  # the violation on the working set at which to stop
    most: AnyArray  # steps, up to `MOST_STEPS`
    damping: AnyArray  # to start with


class Report(NamedTuple):
    """The scalars that go back to the host."""

    summary: Summary
    steps: Array
    damping: Array


class _Walk(NamedTuple):
    """The latest proposal with its logits, loss and gradient, and the optimiser's state."""

    params: Array
    logits: Logits
    loss: Array
    gradient: Array
    state: MomentumState
    steps: Array
    finished: Array


def _widths(ranking: Ranking) -> Array:
    """Passes are dense, so spare slots are nearly free, and they save rounds."""
    return 2 * ranking.in_use + _SPARE_SLOTS


def run_round(
    rows: DeviceRows,
    moments: Moments,
    start: Point,
    penalty: Penalty,
    request: Request,
    size: RoundSize,
) -> tuple[Point, Report]:
    ranking = Ranking.of(start, penalty)
    chosen = WorkingSet.choose(ranking, _widths(ranking), size.capacity)
    logits = rows.rough_logits(start.params)
    sampled = rows.sampled_moments(logits, chosen.members, size.samples)
    subproblem = Subproblem(
        Curvature.of(sampled, chosen, moments.std),
        *chosen.restrict(penalty, Gauge.for_steps(moments)),
    )

    def judge(walk: _Walk) -> tuple[Array, MomentumState, Array]:
        with jax.default_matmul_precision("highest"):
            proposal, state, violation = step(
                fista, subproblem, walk.state, walk.params, walk.loss, walk.gradient
            )
        return proposal, state, (violation <= request.goal) | (walk.steps >= request.most)

    def move_to(proposal: Array, walk: _Walk) -> _Walk:
        change = proposal - walk.params
        logits, remainder, shift = rows.move(walk.logits, chosen.scatter(change))
        loss = walk.loss + ((walk.gradient * change).sum() + remainder)
        gradient = walk.gradient + chosen.gather(shift)
        return _Walk(proposal, logits, loss, gradient, walk.state, walk.steps + 1, walk.finished)

    def advance(_: Array, walk: _Walk) -> _Walk:
        proposal, state, finished = jax.lax.cond(
            walk.finished, lambda: (walk.params, walk.state, walk.finished), lambda: judge(walk)
        )
        walk = walk._replace(state=state, finished=finished)
        return jax.lax.cond(finished, lambda _, walk: walk, move_to, proposal, walk)

    params, gradient = chosen.gather(start.params), chosen.gather(start.gradient)
    state = optimizer(fista).init(params)._replace(damping=request.damping)
    walk = _Walk(params, logits, start.loss, gradient, state, jnp.int32(0), jnp.bool_(False))
    walk = jax.lax.fori_loop(0, MOST_STEPS + 1, advance, walk)

    end = rows.exact_pass(chosen.scatter(walk.state.best.params))
    return end, Report(Summary.of(end, penalty, moments), walk.steps, walk.state.damping)
