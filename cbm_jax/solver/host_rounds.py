"""Rounds that the host drives: it takes each step, and asks for a pass over the rows in between.

They serve CPUs, and rows that must be streamed through an accelerator.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np

from cbm_jax.solver.arrays import AnyArray
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.solution import (
    Params,
    Point,
    Purpose,
    RoundResult,
    Safeguards,
    Schedule,
    Summary,
)
from cbm_jax.solver.step import Iterate, MomentumState, Proposal, Subproblem, fista, optimizer
from cbm_jax.solver.training_set import TrainingSet
from cbm_jax.solver.working_set import Ranking, SampledMoments, WorkingSet, sample_size

_SPARE_SLOTS = 8
_WEIGHTS_PER_SPARE_SLOT = 4
_RISE = 3e-6  # of the objective, relative, beyond which it is not rounding
_ROUGH_RISE = 1e-3  # the same, where it is an estimate
_MOST_SAMPLED_ROUNDS = 10  # at one λ
_MOST_ROUNDED_ROUNDS = 2  # a λ that needs more is ill-conditioned, and rounding may be in the way
_LIKELY_LAST = 1.2  # times the goal: from a violation this small, the next step should reach it


class Passes(Protocol):
    """Passes over one `TrainingSet`, by XLA or by native kernels. Results are NumPy's."""

    def __init__(self, data: TrainingSet) -> None: ...

    def reweighted(self, data: TrainingSet) -> Self:
        """For the same rows with other weights, without another copy of them."""

    def over_rounded_rows(self, chosen: WorkingSet, params: np.ndarray) -> Self | None:
        """Faster passes, over fewer digits of the rows, if any suit these weights."""

    def capacity(self, width: int) -> int:
        """The slots to give a working set whose widest class needs `width`."""

    def dense(self, params: Params, purpose: Purpose | None = None) -> Point:
        """The loss, and its gradient in every weight: exact, unless a `purpose` needs less."""

    def on_slots(self, chosen: WorkingSet, params: np.ndarray) -> Proposal:
        """The loss, and its gradient on the working set."""

    def moments(
        self, chosen: WorkingSet, params: np.ndarray, count: int
    ) -> tuple[SampledMoments, Proposal | None]:
        """For the curvature, from about `count` rows a class; and `on_slots`, if that is free."""

    def step(
        self, subproblem: Subproblem, state: MomentumState, proposal: Proposal
    ) -> tuple[np.ndarray, MomentumState, AnyArray]:
        """`step.step`, with the block solver that suits these passes."""


class _Oracle(NamedTuple):
    """The loss on a working set, plus the affine function that makes it true at one point."""

    passes: Passes
    chosen: WorkingSet
    seen: Proposal  # by `passes`, at that point
    true: Proposal

    def at(self, params: np.ndarray) -> Proposal:
        return self.corrected(self.passes.on_slots(self.chosen, params))

    def corrected(self, proposal: Proposal) -> Proposal:
        params, loss, gradient = proposal
        level, tilt = self.true.loss - self.seen.loss, self.true.gradient - self.seen.gradient
        loss = loss + level + np.vdot(tilt, params - self.true.params)
        return Proposal(params, loss, gradient + tilt)


class Carried(NamedTuple):
    """What one round hands to the next at the same λ."""

    velocity: Params  # dense
    since_restart: float
    damping: float
    rounds: int


class HostRounds:
    """The steps see a stand-in for the rows: rounded ones and, where rows are plentiful, a sample.

    A linear term makes its gradient exact at the round's start (as in SVRG). The closing pass sees
    all rows, and if it is to certify, all their digits.
    """

    schedule = Schedule(rough=(5, 3), rough_kkt=0.1, first=4, later=30)

    def __init__(self, data: TrainingSet, passes: Passes) -> None:
        self.safeguards = Safeguards()
        self._moments, self._passes = data.moments, passes
        self.derivatives_in_float64 = data.derivatives_in_float64
        sample = data.sample()
        self._sample = type(passes)(sample) if sample else None

    def reweighted(self, data: TrainingSet) -> Self:
        return type(self)(data, self._passes.reweighted(data))

    def keep(self, array: AnyArray) -> AnyArray:
        return array

    def evaluate(self, params: Params, purpose: Purpose | None = None) -> Point:
        return self._passes.dense(params, purpose)

    def summarise(self, point: Point, penalty: Penalty, known: Summary) -> Summary:
        if point.only_for:  # the next round finds out
            return known._replace(violation=np.inf)
        return Summary.of(point, penalty, self._moments)

    def run(
        self,
        start: Point,
        known: Summary,
        purpose: Purpose,
        goal: float,
        most: int,
        carried: Carried | None,
    ) -> RoundResult:
        sample = None if self.safeguards.all_rows else self._sample
        penalty, rounds = purpose.penalty, carried.rounds + 1 if carried else 1
        may_round = rounds <= _MOST_ROUNDED_ROUNDS
        oracle, sampled = self._begin(start, purpose, sample, may_round)
        passes, chosen, here = oracle.passes, oracle.chosen, oracle.true
        subproblem = Subproblem.of(chosen, sampled, penalty, self._moments)

        state, end = _resume(oracle, carried), None
        for steps in range(most + 1):
            params, state, violation = passes.step(subproblem, state, here)
            # Only a pass that may be the last one has to certify.
            is_near = violation <= _LIKELY_LAST * goal
            closing = purpose if is_near else purpose._replace(certify=False)
            if steps == most or (steps and violation <= goal):
                break
            # The closing pass can judge the last step too, if it sees the rows as the steps do.
            is_alike = not sample and (may_round or closing.certify)
            if is_alike and (steps == most - 1 or is_near):
                end = self.evaluate(chosen.scatter(params), closing)
                here = Proposal(params, end.loss, chosen.gather(end.gradient))
                here = oracle.corrected(here) if end.is_estimate else here
            else:
                end, here = None, oracle.at(params)
        if end is None or not state.accepted:
            end = self.evaluate(chosen.scatter(state.best.params), closing)

        if sample and _has_risen(start, end, penalty):
            self.safeguards = self.safeguards._replace(all_rows=True)
            return self.run(start, known, purpose, goal, most, None)
        if rounds >= _MOST_SAMPLED_ROUNDS:
            self.safeguards = self.safeguards._replace(all_rows=True)
        momentum = Carried(
            chosen.scatter(state.velocity.params), state.count, state.damping, rounds
        )
        summary = Summary.of(end, penalty, self._moments)
        return RoundResult(end, summary, steps, state.damping, momentum)

    def _begin(
        self, start: Point, purpose: Purpose, sample: Passes | None, may_round: bool
    ) -> tuple[_Oracle, SampledMoments]:
        """The loss on a new working set, and the moments for its curvature."""
        passes, ranking = sample or self._passes, Ranking.of(start, purpose.penalty)
        widths = _widths(ranking)
        capacity = passes.capacity(int(widths.max()))
        chosen = WorkingSet.choose(ranking, widths, capacity)
        true = Proposal.at(start, chosen)
        if may_round:
            passes = passes.over_rounded_rows(chosen, true.params) or passes
        count = sample_size(capacity, self.safeguards.effort)
        sampled, seen = passes.moments(chosen, true.params, count)

        is_exact = passes is self._passes
        if start.only_for:  # the newcomers' gradient is an estimate
            if seen and not sample and (is_exact or not purpose.certify):
                true = seen
            elif purpose.certify:
                true = self._passes.on_slots(chosen, true.params)
        if is_exact:
            return _Oracle(passes, chosen, true, true), sampled
        return _Oracle(passes, chosen, seen or passes.on_slots(chosen, true.params), true), sampled


def _widths(ranking: Ranking) -> np.ndarray:
    """Each slot costs time here, so a class gets spare ones as far as weights want to enter."""
    most = _SPARE_SLOTS + ranking.in_use // _WEIGHTS_PER_SPARE_SLOT
    return ranking.in_use + ranking.violating.clip(_SPARE_SLOTS, most)


def _has_risen(start: Point, end: Point, penalty: Penalty) -> bool:
    before, after = (point.loss + penalty.value(point.params.weight) for point in (start, end))
    allowed = _ROUGH_RISE if start.is_estimate or end.is_estimate else _RISE
    return not after <= (1 + allowed) * before


def _resume(oracle: _Oracle, carried: Carried | None) -> MomentumState:
    start, chosen = oracle.true, oracle.chosen
    state = optimizer(fista).init(start.params)  # the same for every block solver
    if carried is None:
        return state
    if carried.since_restart:
        # The gradient has to be extrapolated in the new slots too, which takes one more pass.
        velocity = chosen.gather(carried.velocity)
        change = start.gradient - oracle.at(start.params - velocity).gradient
        state = state._replace(velocity=Iterate(velocity, change), count=carried.since_restart)
    return state._replace(damping=carried.damping)
