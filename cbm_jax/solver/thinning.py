"""The gradient of every weight, from only the large entries of the residual.

That gradient is the residual (classes × rows) times X. With many classes, nearly all of a row's
residual is in a few of them, and a product that leaves out the rest is many times as fast.

- To choose a working set, small entries are kept at random and scaled up, which is unbiased.
  That pass may read X rounded to bfloat16.
- For a certificate they are cut. By Cauchy–Schwarz, what was cut adds to a weight's gradient at
  most its norm times that of the concept's column. A zero weight that this bound leaves in doubt
  gets its exact gradient, so the certificate is that of the dense product.
"""

from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from cbm_jax.solver.solution import Params, Point, Purpose
from cbm_jax.solver.step import Proposal
from cbm_jax.solver.training_set import TrainingSet
from cbm_jax.solver.working_set import WorkingSet

# The typical error of a gradient, and the typical bound on it, as shares of the L1 term.
_SAMPLING_ERROR = 0.01
_CUTTING_BOUND = 0.1
_ROUNDING_MARGIN = 1.01
_PILOT_ROWS = 256
_MOST_IN_DOUBT = 1 / 8  # of one class's weights

# What a row costs, where the dense product costs 1 for each class.
_COST_OF_AN_ENTRY = 1.5
_COST_OF_A_PASS = 15
_LEAST_GAIN = 2  # below this, the further steps that an estimate causes take it all back


class ThinnedPass(NamedTuple):
    loss: Any
    on_slots: np.ndarray  # the gradient on the working set, from the whole residual
    estimate: np.ndarray  # of every weight's gradient
    left_out: np.ndarray  # for each class, the norm of the entries that were


class ThinningPasses(Protocol):
    def on_slots(self, chosen: WorkingSet, params: np.ndarray) -> Proposal: ...

    def thinned(
        self, chosen: WorkingSet, params: np.ndarray, threshold: float, at_random: bool
    ) -> ThinnedPass: ...


class Thinning:
    """Its results depend on the arguments alone, so a resumed search repeats an unbroken one."""

    def __init__(self, data: TrainingSet) -> None:
        self._data = data

    def evaluate(
        self, passes: ThinningPasses, params: Params, in_use: WorkingSet, purpose: Purpose
    ) -> Point | None:
        """A point that serves the purpose, or `None` if the dense product would be as fast."""
        overhead = _COST_OF_A_PASS * (2 if purpose.certify else 1)
        most_entries = (len(params.bias) / _LEAST_GAIN - overhead) / _COST_OF_AN_ENTRY
        if most_entries < 1 or not purpose.penalty.l1:
            return None
        on_slots = in_use.gather(params)
        threshold, entries = self._threshold(in_use, on_slots, purpose)
        if entries > most_entries:
            return None
        loss, exact, estimate, left_out = passes.thinned(
            in_use, on_slots, threshold, at_random=not purpose.certify
        )
        gradient = Params(estimate, exact[:, -1])
        if purpose.certify:
            in_doubt = (params.weight != 0) | self._could_enter(gradient, left_out, purpose)
            if in_doubt.mean(axis=1).max() > _MOST_IN_DOUBT:
                return None
            in_use = WorkingSet.of_nonzeros(in_doubt)
            exact = passes.on_slots(in_use, in_use.gather(params)).gradient
        estimate[in_use.used.nonzero()[0], in_use.members[in_use.used]] = exact[:, :-1][in_use.used]
        return Point(params, loss, gradient, purpose)

    def _could_enter(self, gradient: Params, left_out: np.ndarray, purpose: Purpose) -> np.ndarray:
        """Marks the weights that the bound does not prove to be optimal at zero."""
        penalty = purpose.penalty
        error = np.outer(_ROUNDING_MARGIN * left_out, self._column_norms)
        error += np.outer(abs(gradient.bias), abs(self._data.moments.mean))  # see `Criterion`
        pull = penalty.pull(gradient.weight) + penalty.size(error * penalty.allowed)
        return pull > penalty.l1 * penalty.factor

    def _threshold(
        self, in_use: WorkingSet, params: np.ndarray, purpose: Purpose
    ) -> tuple[float, float]:
        """The largest threshold whose error is small enough, and the entries it leaves in a row.

        Both are estimated from a few rows. A bad estimate costs time, and nothing else.
        """
        pilot, x = self._pilot
        logits = (params[:, None, :-1] @ x[in_use.members])[:, 0] + params[:, -1:]
        residual = pilot.loss.value_and_residual(logits, pilot.targets, pilot.weights)[1]
        sizes, rows = np.sort(abs(residual), axis=None).astype(float), len(self._data.table)
        sums, squares = np.cumsum(sizes), np.cumsum(sizes**2)
        if purpose.certify:
            share, variances = _CUTTING_BOUND, rows * squares
        else:
            share, variances = _SAMPLING_ERROR, sizes * sums - squares
        allowed = (share * purpose.penalty.l1 / self._data.std.max()) ** 2
        last = max(np.searchsorted(variances, allowed * sizes.size / rows) - 1, 0)
        by_luck = 0 if purpose.certify or not sizes[last] else sums[last] / sizes[last]
        return float(sizes[last]), (sizes.size - 1 - last + by_luck) / x.shape[1]

    @cached_property
    def _pilot(self) -> tuple[TrainingSet, np.ndarray]:
        """A few rows, and their centred values as concepts × rows."""
        rows = np.random.default_rng(0).permutation(len(self._data.table))[:_PILOT_ROWS]
        pilot = self._data.take(np.sort(rows))
        return pilot, np.ascontiguousarray((pilot.table.to_array() - pilot.centre).T)

    @cached_property
    def _column_norms(self) -> np.ndarray:
        table = self._data.table
        mean, std = table.moments
        return (np.sqrt(len(table)) * np.hypot(std, mean - self._data.centre)).astype(np.float32)
