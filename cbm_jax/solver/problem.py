"""Solving at one λ: round after round, until the certificate holds.

`rounds_for` chooses how the rounds run. Where their float32 is too coarse to be trusted, the
certificate is worked out again in float64.
"""

import math
import os
import time
from copy import copy
from dataclasses import replace
from itertools import chain, repeat
from typing import Any, Self

import jax
import numpy as np

from cbm_jax import devices, progress
from cbm_jax.errors import CbmError, ConvergenceWarning, warn
from cbm_jax.solver.device_rounds import DeviceRounds
from cbm_jax.solver.device_rows import fits
from cbm_jax.solver.head import Head
from cbm_jax.solver.history import History
from cbm_jax.solver.host_rounds import HostRounds
from cbm_jax.solver.native import library
from cbm_jax.solver.native.passes import NativePasses
from cbm_jax.solver.penalty import GroupPenalty, Penalty
from cbm_jax.solver.solution import Criterion, Params, Point, Purpose, Rounds, Solution, Summary
from cbm_jax.solver.training_set import Options, TrainingSet, penalty_factors
from cbm_jax.solver.xla_passes import XlaPasses

# Stop a little inside the tolerance, so that a judge with more bits agrees.
MARGIN = 0.95
# Where rounding could use that margin up, stop further in and judge in float64.
_NOISY_MARGIN = 0.6
_ROUGH_KKT = 0.4
# Finishing the bias can push the weights out of the tolerance. They then get a smaller goal.
_TIGHTENINGS = (1, 0.25, 0.06)
# True blocks never need this much damping for this long: their sample has missed rows that matter,
# as happens with rare concepts. It is then enlarged for the rest of the path.
_SUSPECT_DAMPING = 2.5
_SUSPECT_STEPS = 20
_MOST_EFFORT = 64
_LARGEST_ROUNDED_SHIFT = 16  # a bias that must undo more than this of the columns' means is float64

_MOST_NEWTON_STEPS = 4


class Problem:
    """One data set, placed on the devices once and solved at as many λ as needed.

    Attributes:
        free: marks the weights that can be other than zero, and `forced` those with no penalty.
        lam_max: the smallest λ at which every penalised weight is zero.
        null: the solution there.
    """

    def __init__(self, data: TrainingSet, options: Options, history: History | None = None) -> None:
        self.data, self.options, self._history = data, options, history
        self._last_spoke = time.monotonic()
        table, self.classes, self.moments = data.table, data.classes, data.moments
        shape = (len(self.classes), table.width)
        factor = penalty_factors(options, data)
        self.free = np.broadcast_to(np.isfinite(factor) & (self.moments.std > 0), shape)
        self.forced = self.free & (factor == 0)
        self._factor = np.where(np.isfinite(factor), factor, 1).astype(table.dtype)
        self.rounds = rounds_for(self.data)
        self._kept = self.rounds.keep(self._factor), self.rounds.keep(np.isfinite(factor))
        self._find_null()

    @classmethod
    def of(cls, X: Any, y: Any, options: Options, history: History | None = None) -> Self:
        return cls(TrainingSet.of(X, y, options), options, history)

    def reweighted(self, factors: np.ndarray) -> Self:
        """With each row's weight times its factor. X and the compiled code are shared.

        It is the problem of the centred columns, which has the same weights.
        """
        other = copy(self)
        other.data, other._history = self.data.centred().reweighted(factors), None
        other.moments = other.data.moments
        other.rounds = self.rounds.reweighted(other.data)
        other._find_null()
        return other

    def at_l1_ratio(self, l1_ratio: float) -> Self:
        other = copy(self)
        other.options = replace(self.options, l1_ratio=l1_ratio)
        other.lam_max = self.lam_max * self.options.l1_ratio / l1_ratio
        other.null = self.null._replace(lam=other.lam_max, kkt=np.inf)
        return other

    def penalty(self, lam: float, support: np.ndarray | None = None) -> Penalty:
        """The elastic net at `lam`; with a `support`, its ridge term alone, on that support."""
        number, ratio = self.data.table.dtype.type, self.options.l1_ratio
        l2, lower = number(lam * (1 - ratio)), number(0 if self.options.nonnegative else -np.inf)
        factor, allowed = self._kept
        if support is not None:
            return Penalty(number(0), l2, lower, factor, support)
        kind = GroupPenalty if self.options.grouped else Penalty
        return kind(number(lam * ratio), l2, lower, factor, allowed)

    def start_at(self, params: Params, lam: float) -> Solution:
        """Any parameters of the centred problem, as a start for `solve`."""
        return self._judged(self.rounds.evaluate(params), lam)._replace(kkt=np.inf)

    def pull(self, solution: Solution) -> np.ndarray:
        """How hard the loss pulls on each weight that is free."""
        point = self._point(solution)
        point = self.rounds.evaluate(point.params) if point.only_for else point
        gradient = np.asarray(point.gradient.weight)
        return jax.device_get(self.penalty(1)).pull(gradient) * self.free

    def entry_lambdas(self) -> np.ndarray:
        """For each concept, the λ at which it would enter if no other did. Zero if it never can."""
        penalised = self.free & ~self.forced
        pull = self.pull(self.null) * penalised / np.where(penalised, self._factor, 1)
        return pull.max(axis=0).astype(float) / self.options.l1_ratio

    def solve(
        self, start: Solution, lam: float, support: np.ndarray | None = None, rough: bool = False
    ) -> Solution:
        """The solution at `lam`. A `rough` one, from a round or two, has about the right NEC."""
        purpose = Purpose(penalty := self.penalty(lam, support), certify=not rough)
        if self._history is not None and (replayed := self._history.replay(lam, purpose)):
            solution, self.rounds.safeguards = replayed
            return solution
        point = self._point(start)
        summary, steps = start.summary, start.steps if start.lam == lam else 0
        if start.lam != lam or support is not None or start.kkt == np.inf:
            summary = self.rounds.summarise(point, penalty, summary)
        solution = Solution(
            point.params, point, summary, lam, float(summary.violation) / lam, steps
        )
        if rough:
            solution = self._roughly(solution, purpose)
        else:
            solution = self._exactly(solution, purpose, is_new=start.lam != lam)
        if self._history is not None:
            self._history.append(solution, self.rounds.safeguards, restricted=support is not None)
        return solution

    def head(self, solution: Solution) -> Head:
        """The public form of a solution, with a warning if it missed the tolerance."""
        self.warn_unless_converged(solution)
        return Head(
            **self.uncentred(solution)._asdict(),
            classes=self.classes,
            lam=solution.lam,
            l1_ratio=self.options.l1_ratio,
            kkt=solution.kkt,
            converged=solution.kkt <= self.options.tol,
            steps=solution.steps,
            source_nec=solution.nonzeros / len(self.classes),
            variant=self.options.variant,
            concepts=self.data.concepts,
            multilabel=self.options.multilabel,
            own_loss=self.options.own_loss,
        )

    def warn_unless_converged(self, solution: Solution) -> None:
        if not solution.kkt <= self.options.tol:
            warn(self._advice(solution), ConvergenceWarning)

    def uncentred(self, solution: Solution) -> Params:
        """The parameters for X as it was given, in NumPy."""
        weight, bias = map(np.array, solution.params)
        if solution.finished_bias is not None:
            return Params(weight, solution.finished_bias)
        shift = np.einsum("ck,k->c", weight, self.data.mean)
        is_small = abs(shift).max() < _LARGEST_ROUNDED_SHIFT
        return Params(weight, (bias - shift).astype(bias.dtype if is_small else float))

    @property
    def badly_scaled(self) -> bool:
        """Whether the columns differ so much in scale that one λ cannot suit them all."""
        std = self.moments.std[self.moments.std > 0]
        return bool(std.max() > 100 * std.min())

    def _find_null(self) -> None:
        self.null = self.start_at(self.data.null_params(), 1.0)
        self.lam_max = self._smallest_lam_without_newcomers()
        # The forced weights are solved to a share of λ_max, which in turn depends on them.
        for _ in range(2 * self.forced.any()):
            self.null = self.solve(self.null, self.lam_max, self.forced)
            self.lam_max = self._smallest_lam_without_newcomers()
        self.null = self._judged(self._point(self.null), self.lam_max)

    def _smallest_lam_without_newcomers(self) -> float:
        if not (largest := self.entry_lambdas().max()) > 0:
            which = "column" if self.options.penalty_factor is None else "penalised column"
            name = self.data.table.name
            raise CbmError(f"No {which} of {name} varies with the labels: nothing to fit.")
        return float(largest)

    def _point(self, solution: Solution) -> Point:
        point = solution.point
        return point if isinstance(point, Point) else self.rounds.evaluate(solution.params, point)

    def _judged(self, point: Point, lam: float, penalty: Penalty | None = None) -> Solution:
        on_host, penalty = jax.device_get((point, penalty or self.penalty(lam)))
        summary = Summary.of(on_host, penalty, self.moments)
        return Solution(point.params, point, summary, lam, float(summary.violation) / lam)

    def _goal(self, solution: Solution) -> float:
        """The `kkt` that steps aim at."""
        margin = _NOISY_MARGIN if self._is_noisy(solution) else MARGIN
        return self.options.l1_scale * self.options.tol * margin

    def _roughly(self, solution: Solution, purpose: Purpose) -> Solution:
        carried, scale = None, self.options.l1_scale
        for most in self.rounds.schedule.rough:
            most = min(most, math.ceil(self.options.max_iter))
            goal = max(self._goal(solution), scale * self.rounds.schedule.rough_kkt)
            solution, carried = self._round(solution, purpose, goal, most, carried)
            if solution.kkt <= scale * _ROUGH_KKT:
                break
        return solution

    def _exactly(self, solution: Solution, purpose: Purpose, is_new: bool) -> Solution:
        schedule, carried, tol = self.rounds.schedule, None, self.options.tol
        solution = best = self._confirmed(solution, purpose, up_to=tol)
        lengths = chain([schedule.first] * is_new, repeat(schedule.later))
        last_step = solution.steps + math.ceil(self.options.max_iter)
        for tightening in _TIGHTENINGS:
            while solution.kkt > (goal := tightening * self._goal(solution)):
                if (most := min(next(lengths), last_step - solution.steps)) <= 0:
                    break
                solution, carried = self._round(solution, purpose, goal, most, carried)
                solution = self._confirmed(solution, purpose, up_to=tol)
                best = solution if solution.kkt < best.kkt else best
            best = self._confirmed(best, purpose)._replace(steps=solution.steps)
            result = self._certified(best, purpose.penalty, best.kkt <= goal)
            if result.kkt <= tol or not best.kkt <= goal or self._is_too_far(best):
                break
        return result

    def _confirmed(self, solution: Solution, purpose: Purpose, up_to: float = np.inf) -> Solution:
        """With the true `kkt` in place of an estimate, unless that is above `up_to`."""
        if solution.kkt > up_to or self._point(solution).certifies(purpose.penalty):
            return solution
        point = self.rounds.evaluate(solution.params, purpose)
        return self._judged(point, solution.lam, purpose.penalty)._replace(steps=solution.steps)

    def _round(
        self, start: Solution, purpose: Purpose, goal: float, most: int, carried: Any
    ) -> tuple[Solution, Any]:
        point, summary, steps, damping, carried = self.rounds.run(
            self._point(start), start.summary, purpose, goal * start.lam, most, carried
        )
        if steps >= _SUSPECT_STEPS and damping > _SUSPECT_DAMPING:
            effort = min(4 * self.rounds.safeguards.effort, _MOST_EFFORT)
            self.rounds.safeguards = self.rounds.safeguards._replace(effort=effort)
        kkt = float(summary.violation) / start.lam
        steps = start.steps + max(steps, kkt > goal)  # so that even empty rounds come to an end
        end = Solution(point.params, point, summary, start.lam, kkt, steps)
        if time.monotonic() - self._last_spoke > progress.SECONDS_BETWEEN_LINES:
            nec = end.nonzeros / len(self.classes)
            progress.say(f"Solving at λ = {end.lam:.3g}: {nec:.1f} concepts a class, kkt {kkt:.2g}")
            self._last_spoke = time.monotonic()
        return end, carried

    def _certified(self, solution: Solution, penalty: Penalty, reached_goal: bool) -> Solution:
        """With the `kkt` of the problem as given, wherever the rounds' own may differ from it."""
        if Criterion.for_steps(self.moments).is_certificate and not self._is_noisy(solution):
            return solution
        violation, bias = self._in_float64(solution, jax.device_get(penalty), reached_goal)
        return solution._replace(kkt=violation / solution.lam, finished_bias=bias)

    def _in_float64(
        self, solution: Solution, penalty: Penalty, finish_bias: bool
    ) -> tuple[float, np.ndarray]:
        """The largest violation for X as given, and the bias that has it.

        With `finish_bias`, Newton's method moves the bias alone until the tolerance is met. A bias
        that it moved is float64, since rounding it would undo that.
        """
        (weight, bias), goal = self.uncentred(solution), MARGIN * self.options.tol * solution.lam
        criterion, weight = Criterion.certificate(self.data.mean), weight.astype(float)
        best, doubt = (np.inf, bias), _float64_doubt(self.data, weight)
        for _ in range(1 + finish_bias * _MOST_NEWTON_STEPS):
            centred = Params(weight, bias + weight @ self.data.mean)
            gradient, hessian = self.rounds.derivatives_in_float64(centred, finish_bias)
            violation = float(criterion.violation(centred, gradient, penalty)) + doubt
            if violation < best[0]:
                best = violation, bias
            if violation <= goal or violation > best[0] or not finish_bias:
                break
            bias = bias - np.linalg.lstsq(hessian, gradient.bias)[0]
        return best

    def _is_noisy(self, solution: Solution) -> bool:
        """Whether rounding could put the gradient off by more than the margin allows."""
        size = abs(self.moments.mean) + self.moments.std
        logit_error = np.finfo(size.dtype).eps * (1 + float(solution.summary.logit_size))
        noise = logit_error * max(size.max(), 1) / math.sqrt(len(self.data.table))
        return bool(noise > (1 - MARGIN) * self.options.tol * solution.lam)

    def _is_too_far(self, solution: Solution) -> bool:
        """Whether X is so far from zero that no bias in float64 is sure to pass the certificate."""
        doubt = _float64_doubt(self.data, np.asarray(solution.params.weight))
        return doubt * math.sqrt(len(self.data.table)) > self.options.tol * solution.lam

    def _advice(self, solution: Solution) -> str:
        std, centred_kkt = self.moments.std, float(solution.summary.violation) / solution.lam
        if centred_kkt <= self.options.tol and self._is_too_far(solution):
            column = abs(self.data.mean).argmax()
            fix = (
                f"Its weights are right (their kkt on centred columns is {centred_kkt:.2g}), but "
                f"float64 cannot certify a bias beside column {column}'s mean of "
                f"{self.data.mean[column]:.3g}. Subtract that mean."
            )
        elif self.badly_scaled:
            fix = "Standardise the columns of X, which differ in scale."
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


def as_on_an_accelerator() -> bool:
    """By the device that JAX has, unless `CBM_JAX_SOLVER` says otherwise."""
    path = os.environ.get("CBM_JAX_SOLVER") or ("cpu" if devices.on_cpu() else "accelerator")
    if path not in ("accelerator", "cpu"):
        raise CbmError(f"CBM_JAX_SOLVER is {path!r}. Set it to accelerator or cpu, or unset it.")
    return path == "accelerator"


def rounds_for(data: TrainingSet) -> Rounds:
    if as_on_an_accelerator():
        return DeviceRounds(data) if fits(data) else HostRounds(data, XlaPasses(data))
    if data.loss.kernel and data.table.dtype == np.float32 and devices.mesh().size == 1:
        if library.chosen():
            return HostRounds(data, NativePasses(data))
        library.announce_if_not_built()
    return HostRounds(data, XlaPasses(data))


def _float64_doubt(data: TrainingSet, weight: np.ndarray) -> float:
    """How far rounding in float64 leaves a gradient in doubt, for X as given.

    A logit is a small difference of terms as large as the columns' means, and its error enters a
    weight's gradient times such a mean again. The rows' errors are independent.
    """
    size = abs(data.mean)
    error = np.finfo(float).eps * (abs(weight) @ size).max()
    return float(error * size.max() / np.sqrt(len(data.table)))
