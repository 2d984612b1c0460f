"""Choosing λ and the L1 ratio by cross-validation, as glmnet does (Friedman et al. 2010)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from cbm_jax import devices
from cbm_jax.errors import CbmError
from cbm_jax.solver.folds import assign_folds, group_of_rows
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import Options, checked_lambdas, require_positive, training_set
from cbm_jax.solver.path import descend, least_lambda, paper_lambdas
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.solution import Solution

Measure = Literal["log_loss", "error"]

_STRETCH = 8  # how many λ a path is lengthened by at a time, and judged on
_CLEAR_FALL, _CLEAR_RISE = 1e-3, 0.02  # of the held-out loss, as shares of that of no concepts


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossValidation:
    """The held-out loss along a path, and the two heads that it recommends.

    The arrays have an entry for each λ. If `l1_ratio` was a sequence, they have a row for each of
    its values.

    Attributes:
        lambdas: the strengths of the penalty.
        mean: of the `measure` over the held-out rows. Lower is better.
        standard_error: of that mean, from its spread over the folds.
        nec: the mean number of weights a class, over the folds' heads.
        l1_ratio: as it was given.
        measure: `"log_loss"` or `"error"`.
        folds: each row's fold, or −1 for a row that its class could not spare.
        best: the head at the lowest mean, fitted on all rows.
        one_se: likewise at the largest λ whose mean is within one standard error of the lowest, at
            the same `l1_ratio`. It is sparser, and about as good.
    """

    lambdas: np.ndarray = field(repr=False)
    mean: np.ndarray = field(repr=False)
    standard_error: np.ndarray = field(repr=False)
    nec: np.ndarray = field(repr=False)
    l1_ratio: float | tuple[float, ...]
    measure: Measure
    folds: np.ndarray = field(repr=False)
    best: Head
    one_se: Head


def cv_path(
    X: Any,
    y: Any,
    lambdas: Iterable[float] | None = None,
    l1_ratio: float | Iterable[float] = 0.99,
    tol: float = 1e-2,
    *,
    folds: Any = 5,
    groups: Any = None,
    measure: Measure = "log_loss",
    seed: int = 0,
    **options: Any,
) -> CrossValidation:
    """Cross-validate the elastic-net path on `X`, as given.

    A fold is a weight of zero on its rows, so all folds share one copy of `X` and one compilation.
    Arguments that are not described here, `options` too, are those of `elastic_net_path`.

    Args:
        lambdas: by default the 50 of `elastic_net_path`, and more at the same ratio for as long as
            the held-out loss falls.
        l1_ratio: one value, or several to choose among. By default each has λ of its own.
        folds: how many, each with the same share of every class; or a fold's name for each row.
        groups: a name for each row, such as its patient's. A group stays within one fold.
        measure: `"log_loss"`, the cross-entropy, or `"error"`, the share of wrong answers. With
            `multilabel` either is a mean over the labels.
        seed: for dealing the rows into folds.

    Examples:
        >>> import numpy as np
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(300, 20))
        >>> y = (X[:, :3] + rng.normal(size=(300, 3))).argmax(axis=1)
        >>> cv = cbm.cv_path(X, y)
        >>> cv.mean.shape, cv.one_se.nec <= cv.best.nec
        ((50,), True)
    """
    if measure not in ("log_loss", "error"):
        raise CbmError(f'measure must be "log_loss" or "error", but is {measure!r}.')
    several = isinstance(l1_ratio, Iterable)
    ratios: list[Any] = list(l1_ratio) if isinstance(l1_ratio, Iterable) else [l1_ratio]
    for ratio in ratios or [l1_ratio]:
        require_positive("l1_ratio", ratio, most=1)
    given = None if lambdas is None else checked_lambdas(lambdas)
    settings = Options(l1_ratio=ratios[0], tol=tol, **options)
    data = training_set(X, y, settings)
    fold = assign_folds(data, folds, group_of_rows(groups, len(data.table)), seed)

    # With each fold's rows side by side, passes on a CPU skip those that have no weight.
    in_memory = not (data.table.on_device or data.table.mapped)
    order = np.argsort(fold, kind="stable") if in_memory else np.arange(len(fold))
    problem = Problem(data.take(order), settings)
    grid = np.array([given or paper_lambdas(problem.at_l1_ratio(ratio)) for ratio in ratios])
    held_out = [fold[order] == index for index in range(fold.max() + 1)]
    sizes = [problem.data.row_weights()[rows].sum() for rows in held_out]
    paths = [_FoldPaths(problem, rows, ratios, measure) for rows in held_out]
    curves = np.array([path.scores(grid) for path in paths])
    mean, nec = np.average(curves, axis=0, weights=sizes)
    while given is None and (further := _further_lambdas(problem, grid, mean)).size:
        curves = np.concatenate([curves, [path.scores(further) for path in paths]], axis=-1)
        grid, (mean, nec) = np.hstack([grid, further]), np.average(curves, axis=0, weights=sizes)

    variance = np.average(np.square(curves[:, 0] - mean), axis=0, weights=sizes)
    standard_error = np.sqrt(variance / (len(held_out) - 1))

    row = int(mean.min(axis=1).argmin())
    best = int(np.where(mean[row] == mean[row].min(), grid[row], 0).argmax())  # of equals, sparsest
    one_se = grid[row, mean[row] <= mean[row, best] + standard_error[row, best]].max()
    chosen = problem.at_l1_ratio(ratios[row])
    solutions = descend(chosen, sorted({float(one_se), float(grid[row, best])}, reverse=True))
    heads = [chosen.head(solution) for solution in solutions]
    shown = slice(None) if several else 0
    return CrossValidation(
        lambdas=grid[shown],
        mean=mean[shown],
        standard_error=standard_error[shown],
        nec=nec[shown],
        l1_ratio=tuple(ratios) if several else ratios[0],
        measure=measure,
        folds=fold,
        best=heads[-1],
        one_se=heads[0],
    )


def _further_lambdas(problem: Problem, grid: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """The next columns of `grid`, or none if the path has passed its minimum.

    Under uneven penalty factors or scales, the loss can lie flat before most concepts have had
    their turn. So a path that has not come to their λ goes on, unless its loss is clearly rising.
    """
    lowest, entries = mean.min(axis=0), problem.entry_lambdas()
    rise = (lowest[-_STRETCH:].min() - lowest[:-_STRETCH].min()) / lowest[0]
    is_early = grid[0, -1] > np.median(entries[entries > 0]) / 2
    further = grid[:, -1:] * (grid[:, 1:2] / grid[:, :1]) ** np.arange(1, _STRETCH + 1)
    goes_on = rise < (_CLEAR_RISE if is_early else -_CLEAR_FALL)
    return further[:, goes_on & (further[0] >= least_lambda(problem))]


class _FoldPaths:
    """One fold's path at each l1_ratio, fitted on the other rows. Each can be taken further."""

    def __init__(
        self, problem: Problem, held_out: np.ndarray, ratios: list[float], measure: Measure
    ) -> None:
        self._problem, self._held_out = problem, held_out
        self._scorer = _log_loss if measure == "log_loss" else _error
        self._ends: list[tuple[float, Solution | None]] = [(ratio, None) for ratio in ratios]

    def scores(self, grid: np.ndarray) -> np.ndarray:
        """The measure and the NEC at these next values of λ, each shaped like `grid`."""
        rest = self._problem.reweighted(~self._held_out)
        score = self._scorer(self._problem, self._held_out)
        curves = np.empty((2, *grid.shape))
        for row, (ratio, end) in enumerate(self._ends):
            at_ratio = rest.at_l1_ratio(ratio)
            for solution in descend(at_ratio, np.unique(grid[row])[::-1].tolist(), end):
                at_ratio.warn_unless_converged(solution)
                curves[0, row, grid[row] == solution.lam] = score(solution)
                curves[1, row, grid[row] == solution.lam] = solution.nonzeros / len(rest.classes)
            self._ends[row] = ratio, solution._replace(point=None)
        return curves


def _log_loss(problem: Problem, held_out: np.ndarray) -> Callable[[Solution], float]:
    data = problem.data.reweighted(held_out)
    rounds = problem.rounds.reweighted(data)
    return lambda solution: float(rounds.evaluate(solution.params).loss / data.weights.sum())


def _error(problem: Problem, held_out: np.ndarray) -> Callable[[Solution], float]:
    data = problem.data.reweighted(held_out).take(np.flatnonzero(held_out))

    def share_wrong(solution: Solution) -> float:
        params, total = jax.device_get(solution.params), np.zeros(())
        for at, rows in data.table.batches(devices.host_share(len(data.table))):
            logits, targets = params.logits((rows - data.centre).T), data.targets[..., at]
            wrong = abs((logits > 0) - targets) if data.multilabel else logits.argmax(0) != targets
            total += (wrong * data.weights[..., at]).sum()
        return float(devices.gather_hosts(total).sum() / data.weights.sum())

    return share_wrong
