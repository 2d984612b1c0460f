"""Solving at one λ: rounds of accelerated Newton steps on a working set, each then certified."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array

from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, ConvergenceWarning, warn
from cbm_jax.solver.curvature import Curvature, estimate_curvature
from cbm_jax.solver.design import Design
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import ClassWeight, classes_and_weights, require_positive
from cbm_jax.solver.loss import Params, loss_and_gradient, loss_and_slot_gradient
from cbm_jax.solver.momentum import MomentumState, Point, accelerate
from cbm_jax.solver.newton import proximal_newton
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.working_set import WorkingSet

# Steps in each round. The first is short, because a new λ moves the support and the curvature.
_ROUNDS = (3, 12, 25)
# Stop a little inside the tolerance, so that a judge with more bits agrees.
_MARGIN = 0.95
# Each Newton step is solved to this share of the current violation. Momentum amplifies the rest.
_STEP_ACCURACY = 0.05

_OPTIMIZER = accelerate(proximal_newton())


class Solution(NamedTuple):
    """A point with its dense gradient, from which any λ can be certified or started."""

    params: Params
    loss: float
    gradient: Params
    lam: float
    kkt: float

    @property
    def nonzeros(self) -> int:
        return int(np.count_nonzero(self.params.weight))


class _Momentum(NamedTuple):
    """What one round hands to the next."""

    state: MomentumState
    working_set: WorkingSet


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
        self.moments = table.moments
        self.design = Design(table, labels, weights, len(self.classes))

        prior = np.log(np.bincount(labels, weights))
        zeros = np.zeros((len(prior), table.width), table.dtype)
        params = Params(zeros, (prior - prior.mean()).astype(table.dtype))
        loss, gradient = self.design.total(loss_and_gradient, params)
        urge = self.penalty(0.0).violation(zeros, gradient.weight) * (self.moments.std > 0)
        if not urge.any():
            raise CbmError(f"No column of {table.name} varies with the labels: nothing to fit.")
        self.lam_max = float(urge.max()) / options.l1_ratio
        self.null = Solution(params, loss, gradient, self.lam_max, 0.0)

    def penalty(self, lam: float, support: np.ndarray | None = None) -> Penalty:
        """The elastic net at `lam`; with a `support`, its ridge term alone, on that support."""
        ratio, lower = self.options.l1_ratio, 0.0 if self.options.nonnegative else -np.inf
        if support is None:
            return Penalty(lam * ratio, lam * (1 - ratio), lower)
        return Penalty(0.0, lam * (1 - ratio), lower, support)

    def evaluate(self, params: Params, lam: float) -> Solution:
        """A starting point at any `params`."""
        loss, gradient = self.design.total(loss_and_gradient, params)
        return Solution(params, loss, gradient, lam, np.inf)

    def solve(
        self,
        start: Solution,
        lam: float,
        support: np.ndarray | None = None,
        rough: bool = False,
    ) -> Solution:
        """The solution at `lam`. A `rough` one, from a single round, has about the right NEC."""
        penalty = self.penalty(lam, support)
        goal = _MARGIN * self.options.tol
        best = point = _certified(start.params, start.loss, start.gradient, penalty, lam)
        left = min(_ROUNDS[0], self.options.max_iter) if rough else self.options.max_iter
        rounds, momentum = iter(_ROUNDS), None
        while point.kkt > goal and left > 0:
            most = int(min(next(rounds, _ROUNDS[-1]), left))
            point, momentum, steps = self._round(point, penalty, goal * lam, most, momentum)
            best, left = point if rough or point.kkt < best.kkt else best, left - max(steps, 1)
        return best

    def _round(
        self, start: Solution, penalty: Penalty, goal: float, most: int, carried: _Momentum | None
    ) -> tuple[Solution, _Momentum, int]:
        chosen = WorkingSet.choose(start.params.weight, start.gradient.weight, penalty)
        params, gradient = chosen.gather(start.params), chosen.gather(start.gradient)
        curvature = estimate_curvature(
            self.design, chosen.for_pass(params), chosen.slots, self.moments
        )
        step = partial(_step, curvature, jax.device_put(chosen.restrict(penalty)))
        state = _resume(params, chosen, carried)
        loss = start.loss
        dense: Params | None = start.gradient

        for steps in range(most + 1):
            proposal, state, violation = step(state, params, loss, gradient)
            if steps == most or (steps and float(violation) <= goal):
                break
            params, dense = jax.device_get(proposal), None
            # A pass that is likely the round's last is made dense, to serve as its certificate.
            if steps == most - 1 or float(violation) <= 1.3 * goal or not chosen.sparse:
                loss, dense = self.design.total(loss_and_gradient, chosen.for_pass(params))
                gradient = chosen.gather(dense)
            else:
                loss, padded = self.design.total(loss_and_slot_gradient, chosen.for_pass(params))
                gradient = Params(padded.weight[:, : chosen.slots.shape[1]], padded.bias)

        state = jax.device_get(state)
        params = state.best.params
        if dense is None or not state.accepted:
            loss, dense = self.design.total(loss_and_gradient, chosen.for_pass(params))
        end = _certified(chosen.scatter(params), loss, dense, penalty, start.lam)
        return end, _Momentum(state, chosen), steps

    def head(self, solution: Solution) -> Head:
        """The public form of a solution, with a warning if it missed the tolerance."""
        converged = solution.kkt <= self.options.tol
        if not converged:
            warn(self._advice(solution), ConvergenceWarning)
        return Head(
            *solution.params,
            classes=self.classes,
            lam=solution.lam,
            l1_ratio=self.options.l1_ratio,
            kkt=solution.kkt,
            converged=converged,
            source_nec=solution.nonzeros / len(self.classes),
            variant=self.options.variant,
        )

    def _advice(self, solution: Solution) -> str:
        mean, std = (moment[self.moments.std > 0] for moment in self.moments)
        if (abs(mean) > 10 * std).any() or std.max() > 100 * std.min():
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


def _violation(params: Params, gradient: Params, penalty: Penalty) -> Any:
    of_weights = penalty.violation(params.weight, gradient.weight).max()
    return abs(gradient.bias).max().clip(of_weights)


def _certified(
    params: Params, loss: float, gradient: Params, penalty: Penalty, lam: float
) -> Solution:
    return Solution(params, loss, gradient, lam, float(_violation(params, gradient, penalty)) / lam)


def _resume(params: Params, chosen: WorkingSet, carried: _Momentum | None) -> MomentumState:
    """A fresh state, with the last round's momentum and damping moved onto the new slots."""
    state = _OPTIMIZER.init(params)
    if carried is None:
        return state
    last = carried.state
    moving, slope = (chosen.gather(carried.working_set.scatter(v)) for v in last.velocity)
    moving = moving._replace(weight=moving.weight * (params.weight != 0))
    return state._replace(velocity=Point(moving, slope), count=last.count, damping=last.damping)


@jax.jit
def _step(
    curvature: Curvature,
    penalty: Penalty,
    state: MomentumState,
    params: Params,
    loss: Array,
    gradient: Params,
) -> tuple[Params, MomentumState, Array]:
    """Judge `params`. Returns the next proposal, the state, and the best point's violation."""
    value = loss + penalty.value(params.weight)
    accuracy = _STEP_ACCURACY * _violation(params, gradient, penalty)
    updates, state = _OPTIMIZER.update(
        gradient,
        state,
        params,
        value=value,
        curvature=curvature,
        penalty=penalty,
        accuracy=accuracy,
    )
    return optax.apply_updates(params, updates), state, _violation(*state.best, penalty)
