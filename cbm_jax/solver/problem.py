"""Solving at one λ: rounds of accelerated Newton steps on a working set, each then certified."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

import jax
import numpy as np

from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, ConvergenceWarning, warn
from cbm_jax.solver.curvature import estimate_curvature
from cbm_jax.solver.design import Design
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import ClassWeight, classes_and_weights, require_positive
from cbm_jax.solver.loss import Params, loss_and_gradient, loss_and_slot_gradient
from cbm_jax.solver.momentum import Point
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.step import OPTIMIZER, largest_violation, step
from cbm_jax.solver.working_set import WorkingSet

# Steps in each round. The first is short, because a new λ moves the support and the curvature.
_ROUNDS = (3, 15, 20)
_ROUGH_ROUNDS = (4, 3)
_ROUGH_KKT = 0.4
# True blocks never need this much damping for long: their sample has missed rows that matter, as
# happens with rare concepts. It is then enlarged for the rest of the path.
_SUSPECT_DAMPING = 2.5
_MOST_EFFORT = 64
# Stop a little inside the tolerance, so that a judge with more bits agrees.
_MARGIN = 0.95
# Where rounding could use that margin up, stop further in and have NumPy judge in float64.
_NOISY_MARGIN = 0.6


class Solution(NamedTuple):
    """A point with its dense gradient, from which any λ can be certified or started."""

    params: Params
    loss: float
    gradient: Params
    lam: float
    kkt: float
    steps: int = 0

    @property
    def nonzeros(self) -> int:
        return int(np.count_nonzero(self.params.weight))


class _Pass(NamedTuple):
    loss: float
    gradient: np.ndarray  # on the working set
    dense: Any  # the gradient in every weight, or `None`


class _Momentum(NamedTuple):
    """What one round hands to the next."""

    velocity: Params  # dense
    steps: int
    damping: float


@dataclass(frozen=True)
class Options:
    l1_ratio: float = 0.99
    tol: float = 1e-2
    max_iter: int = 1000
    nonnegative: bool = False
    sample_weight: Any = None
    class_weight: ClassWeight = None

    def __post_init__(self) -> None:
        require_positive("l1_ratio", self.l1_ratio, most=1)
        require_positive("tol", self.tol)
        require_positive("max_iter", self.max_iter)

    @property
    def variant(self) -> tuple[str, ...]:
        weighted = self.sample_weight is not None or self.class_weight is not None
        return ("nonnegative",) * self.nonnegative + ("weighted",) * weighted


class Problem:
    """One data set, placed on the devices once and solved at as many λ as needed."""

    def __init__(self, X: Any, y: Any, options: Options) -> None:
        table = Table.of(X)
        self.options = options
        self.classes, labels, weights = classes_and_weights(
            y, len(table), options.sample_weight, options.class_weight
        )
        prior = np.log(np.bincount(labels, weights))
        zeros = np.zeros((len(prior), table.width), table.dtype)
        params = Params(zeros, (prior - prior.mean()).astype(table.dtype))
        self._effort = 1
        self.moments = table.moments
        self.design = Design(table, labels, weights, len(self.classes))
        null = self.evaluate(params, np.inf)
        urge = self.penalty(0.0).violation(zeros, null.gradient.weight) * (self.moments.std > 0)
        if not urge.any():
            raise CbmError(f"No column of {table.name} varies with the labels: nothing to fit.")
        self.lam_max = float(urge.max()) / options.l1_ratio
        self.null = null._replace(lam=self.lam_max, kkt=0.0)

    def penalty(self, lam: float, support: np.ndarray | None = None) -> Penalty:
        """The elastic net at `lam`; with a `support`, its ridge term alone, on that support."""
        lam, ratio = float(lam), float(self.options.l1_ratio)
        lower = 0.0 if self.options.nonnegative else -np.inf
        if support is None:
            return Penalty(lam * ratio, lam * (1 - ratio), lower)
        return Penalty(0.0, lam * (1 - ratio), lower, support)

    def evaluate(self, params: Params, lam: float) -> Solution:
        """A starting point at any `params`."""
        chosen = WorkingSet.choose(params.weight, params.weight, self.penalty(0.0))
        loss, _, gradient = self._pass(chosen, chosen.gather(params), dense=True)
        return Solution(params, loss, gradient, lam, np.inf)

    def solve(
        self,
        start: Solution,
        lam: float,
        support: np.ndarray | None = None,
        rough: bool = False,
    ) -> Solution:
        """The solution at `lam`. A `rough` one, from a round or two, has about the right NEC."""
        penalty = self.penalty(lam, support)
        # Which weights are zero turns on the L1 term, so a small one needs a smaller error.
        scale = min(1, 2 * self.options.l1_ratio)
        best = point = _certified(start.params, start.loss, start.gradient, penalty, lam)
        taken, momentum = 0, None
        rounds = chain(_ROUNDS[start.lam == lam :], repeat(_ROUNDS[-1]))
        for most in _ROUGH_ROUNDS if rough else rounds:
            margin = _NOISY_MARGIN if self._is_noisy(point) else _MARGIN
            goal = scale * margin * self.options.tol
            left = math.ceil(self.options.max_iter) - taken
            if left <= 0 or point.kkt <= (scale * _ROUGH_KKT if rough and momentum else goal):
                break
            point, momentum, steps = self._round(
                point, penalty, goal * lam, min(most, left), momentum
            )
            best = point if rough or point.kkt < best.kkt else best
            taken += steps
            if steps == _ROUNDS[-1] and momentum.damping > _SUSPECT_DAMPING:
                self._effort = min(4 * self._effort, _MOST_EFFORT)
        if not rough and self._is_noisy(best):
            exact = self.design.float64_gradient(*best.params)
            best = best._replace(
                kkt=float(largest_violation(best.params, Params(*exact), penalty)) / lam
            )
        return best._replace(steps=taken + (start.steps if start.lam == lam else 0))

    def _is_noisy(self, point: Solution) -> bool:
        """Whether rounding could put the gradient off by more than the margin allows."""
        size = abs(self.moments.mean) + self.moments.std
        logit = 1 + (abs(point.params.weight) @ size + abs(point.params.bias)).max()
        noise = np.finfo(size.dtype).eps * max(size.max(), 1) * logit / math.sqrt(self.design.rows)
        return bool(noise > (1 - _MARGIN) * self.options.tol * point.lam)

    def _round(
        self, start: Solution, penalty: Penalty, goal: float, most: int, carried: _Momentum | None
    ) -> tuple[Solution, _Momentum, int]:
        """Up to `most` steps on one working set, with one estimate of the curvature."""
        chosen = WorkingSet.choose(start.params.weight, start.gradient.weight, penalty)
        params = chosen.gather(start.params)
        curvature = estimate_curvature(self.design, chosen, params, self.moments, self._effort)
        judge_and_step = partial(step, curvature, jax.device_put(chosen.restrict(penalty)))
        latest = _Pass(start.loss, chosen.gather(start.gradient), start.gradient)

        state = OPTIMIZER.init(params)
        if carried and carried.steps:
            # The gradient has to be extrapolated in the new slots too, which takes one more pass.
            velocity = chosen.gather(carried.velocity)
            behind = self._pass(chosen, params - velocity, dense=False)
            change = latest.gradient - behind.gradient
            state = state._replace(velocity=Point(velocity, change), count=carried.steps)
        if carried:
            state = state._replace(damping=carried.damping)

        for steps in range(most + 1):
            proposal, state, violation = judge_and_step(state, params, latest.loss, latest.gradient)
            if steps == most or (steps and float(violation) <= goal):
                break
            params = jax.device_get(proposal)
            # A pass that is likely the round's last is made dense, to serve as its certificate.
            latest = self._pass(chosen, params, steps == most - 1 or float(violation) <= 1.2 * goal)

        state = jax.device_get(state)
        if latest.dense is None or not state.accepted:
            latest = self._pass(chosen, state.best.params, dense=True)
        end = _certified(
            chosen.scatter(state.best.params), latest.loss, latest.dense, penalty, start.lam
        )
        return (
            end,
            _Momentum(chosen.scatter(state.velocity.params), state.count, state.damping),
            steps,
        )

    def _pass(self, chosen: WorkingSet, params: np.ndarray, dense: bool) -> _Pass:
        if dense or not chosen.sparse:
            loss, gradient = self.design.total(loss_and_gradient, chosen.for_logits(params))
            return _Pass(loss, chosen.gather(gradient), gradient)
        loss, on_slots = self.design.total(loss_and_slot_gradient, chosen.as_sparse(params))
        return _Pass(loss, on_slots, None)

    def head(self, solution: Solution) -> Head:
        """The public form of a solution, with a warning if it missed the tolerance."""
        converged = solution.kkt <= self.options.tol
        if not converged:
            warn(self._advice(solution), ConvergenceWarning)
        return Head(
            **solution.params._asdict(),
            classes=self.classes,
            lam=solution.lam,
            l1_ratio=self.options.l1_ratio,
            kkt=solution.kkt,
            converged=converged,
            steps=solution.steps,
            source_nec=solution.nonzeros / len(self.classes),
            variant=self.options.variant,
        )

    @property
    def badly_scaled(self) -> bool:
        mean, std = (moment[self.moments.std > 0] for moment in self.moments)
        return bool((abs(mean) > 10 * std).any() or std.max() > 100 * std.min())

    def _advice(self, solution: Solution) -> str:
        std = self.moments.std
        if self.badly_scaled:
            fix = "Standardise the columns of X, which are far from centred or differ in scale."
        elif self.options.tol * solution.lam < 10 * np.finfo(std.dtype).eps * std.max():
            fix = (
                f"That asks more than {std.dtype} resolves: raise tol or λ, or pass float64 data "
                "with jax_enable_x64."
            )
        else:
            fix = f"Raise max_iter (now {self.options.max_iter}) or tol."
        return (
            f"The solution at λ = {solution.lam:.3g} did not converge: its kkt is "
            f"{solution.kkt:.3g} and tol is {self.options.tol:g}. {fix}"
        )


def _certified(
    params: Params, loss: float, gradient: Params, penalty: Penalty, lam: float
) -> Solution:
    return Solution(
        params, loss, gradient, lam, float(largest_violation(params, gradient, penalty)) / lam
    )
