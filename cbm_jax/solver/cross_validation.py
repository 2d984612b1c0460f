"""Fitting again with some rows left out, to choose the penalty or to see how firm a head is.

`cv_path` chooses λ and the L1 ratio by cross-validation, as glmnet does (Friedman et al. 2010).
`stability` counts how often each concept is chosen (Meinshausen and Bühlmann 2010). Whichever rows
are left out, every class keeps some to be fitted on.
"""

import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from cbm_jax import devices, progress
from cbm_jax.data.checks import encode_labels
from cbm_jax.data.splits import stratified_fold, stratified_holdout
from cbm_jax.errors import CbmError, NecWarning, some, warn
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import checked_lambdas, nec_targets, require_positive
from cbm_jax.solver.nec import MIN_RATIO
from cbm_jax.solver.nec_search import by_search
from cbm_jax.solver.path import descend, least_lambda, paper_lambdas
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.pruning import prune_head
from cbm_jax.solver.solution import Solution
from cbm_jax.solver.training_set import Options, TrainingSet

NEVER_HELD_OUT = -1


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
    data = TrainingSet.of(X, y, settings)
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
            total += (data.loss.errors(logits, targets) * data.weights[..., at]).sum()
        return float(devices.gather_hosts(total).sum() / data.weights.sum())

    return share_wrong


@dataclass(frozen=True, eq=False, kw_only=True)
class Stability:
    """How often each class chose each concept.

    Attributes:
        frequency: classes × concepts, the share of the resamples in which that weight was not zero.
            Near 1, the reason is firm. Concepts that stand in for each other share their frequency.
        head: fitted in the same way on all rows. It names the classes and concepts.
        resamples: how many there were.
    """

    frequency: np.ndarray = field(repr=False)
    head: Head
    resamples: int


def stability(
    X: Any,
    y: Any,
    nec: int | None = None,
    *,
    lam: float | None = None,
    resamples: int = 20,
    groups: Any = None,
    seed: int = 0,
    **options: Any,
) -> Stability:
    """Fit a head on random halves of the rows, and count how often each weight is used.

    Of two concepts that nearly always come together, a sparse head picks one almost by chance.
    This tells such reasons from firm ones. `options` are those of `elastic_net_path`.

    Args:
        nec: the number of weights a class in every head. It is 5 unless `lam` is given.
        lam: in place of `nec`, the strength of the penalty.
        resamples: how many halves. Each has half of every class.
        groups: a name for each row, such as its patient's. A group is taken or left whole.
        seed: for drawing the halves.

    Examples:
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(300, 6))
        >>> found = cbm.stability(X, X[:, :3].argmax(axis=1), nec=1, resamples=5)
        >>> found.frequency[0].tolist()
        [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
    """
    if nec is not None and lam is not None:
        raise CbmError("Give nec or lam, not both.")
    if not isinstance(resamples, numbers.Integral) or resamples < 2:
        raise CbmError(f"resamples must be a whole number from 2 up, but is {resamples!r}.")
    if lam is not None:
        require_positive("lam", lam)
    if np.ndim(nec):
        raise CbmError(f"nec must be one number here, but is {nec!r}.")
    (target,) = nec_targets(5 if nec is None else nec)
    settings = Options(**options)
    data = TrainingSet.of(X, y, settings)
    group = group_of_rows(groups, len(data.table))

    def fit(problem: Problem) -> Head:
        if lam is not None:
            return problem.head(next(descend(problem, [lam])))
        count = target * len(problem.classes)
        return prune_head(
            problem, next(by_search(problem, [count], MIN_RATIO * problem.lam_max)), target
        )

    problem = Problem(data, settings)
    head, counts, sparsest = fit(problem), np.zeros(problem.free.shape), np.inf
    with progress.track("Resampling", resamples) as advance:
        for own_seed in np.random.SeedSequence(seed).generate_state(resamples).tolist():
            resampled = fit(problem.reweighted(half_of_rows(data, group, own_seed)))
            counts += resampled.weight != 0
            sparsest = min(sparsest, resampled.nec)
            advance(1)
    if lam is None and min(sparsest, head.nec) < target:
        warn(
            f"NEC {target} was not always reached: one head has {min(sparsest, head.nec):.2f} "
            "concepts a class. Ask for a smaller NEC.",
            NecWarning,
        )
    return Stability(frequency=counts / resamples, head=head, resamples=resamples)


def group_of_rows(groups: Any, rows: int) -> np.ndarray | None:
    return None if groups is None else encode_labels(groups, rows, "groups")[1]


def assign_folds(data: TrainingSet, folds: Any, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """Each row's fold, counted from 0. `folds` is their number, or a name for each row's."""
    rows = len(data.table)
    if np.ndim(folds):
        if groups is not None:
            raise CbmError("folds already names each row's fold. Leave out groups.")
        fold = encode_labels(folds, rows, "folds")[1].astype(np.int64)
        count = int(fold.max()) + 1
    elif isinstance(folds, numbers.Integral) and (count := int(folds)) >= 2:
        fold, strata = np.full(rows, NEVER_HELD_OUT), data.loss.strata(data.targets)
        for index in range(count):
            fold[stratified_fold(strata, index, count, seed, groups)] = index
    else:
        raise CbmError(f"folds must be 2 or more, or name a fold for each row, but is {folds!r}.")

    for index in range(count):
        fold[_indispensable(data, fold == index, groups)] = NEVER_HELD_OUT
    filled = np.unique(fold[(fold != NEVER_HELD_OUT) & (data.row_weights() > 0)])
    if len(filled) < 2:
        raise CbmError(
            "Fewer than two folds have rows that can be held out. Each class needs rows in "
            "several folds, and with groups, in several groups."
        )
    if len(filled) < count:
        warn(f"Only {len(filled)} of the {count} folds have rows that can be held out.")
    tested_in = sum(data.reweighted(fold == index).frequencies() != 0 for index in filled)
    if not np.ndim(folds) and len(rare := data.classes[tested_in < len(filled)]):
        warn(
            f"The class {some(rare.tolist())} is too rare to be held out in each of {len(filled)} "
            "folds, so the curve says little about it. Use fewer folds, or more examples."
        )
    elif len(untested := data.classes[tested_in == 0]):
        warn(f"The class {some(untested.tolist())} lies in one fold, so it is never held out.")
    return np.where(np.isin(fold, filled), np.searchsorted(filled, fold), NEVER_HELD_OUT)


def half_of_rows(data: TrainingSet, groups: np.ndarray | None, seed: int) -> np.ndarray:
    """Marks a random half of each class's rows, or of its groups."""
    left_out = stratified_holdout(data.loss.strata(data.targets), 0.5, seed, groups)
    return ~left_out | _indispensable(data, left_out, groups)


def _indispensable(
    data: TrainingSet, left_out: np.ndarray, groups: np.ndarray | None
) -> np.ndarray:
    """Those of the rows `left_out` that the loss cannot do without, with their groups."""
    needed = data.loss.indispensable(data.targets, data.weights, ~left_out)
    return needed if groups is None else np.isin(groups, groups[needed])
