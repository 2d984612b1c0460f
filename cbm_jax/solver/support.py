"""From a solution to a head with an exact number of non-zeros: by pruning, or by refitting."""

from dataclasses import replace

import numpy as np

from cbm_jax.solver.head import Head
from cbm_jax.solver.loss import Params
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.rounds import Solution

_SPARE_ROUNDS = 20


def prune_head(problem: Problem, solution: Solution, nec: int) -> Head:
    """The paper's head: `solution` less its smallest weights."""
    keep = _largest(abs(solution.params.weight), nec, per_class=False)
    weight, bias = _prune(problem, solution.params, keep)
    return replace(problem.head(solution), weight=weight, bias=bias)


def refit_head(problem: Problem, source: Solution, nec: int, per_class: bool) -> Head:
    """Solve without the L1 term on the largest weights of `source`, overall or of each class.

    Where that leaves a shortfall, the concepts with the steepest gradient join one at a time, as
    in matching pursuit.
    """
    support = _largest(abs(source.params.weight), nec, per_class)
    solution = problem.rounds.evaluate(_prune(problem, source.params, support), source.lam)
    for _ in range(nec + _SPARE_ROUNDS):
        full = support.sum() == nec * len(support)
        solution = problem.solve(solution, source.lam, support, rough=not full)
        used = solution.params.weight != 0
        steepness = abs(problem.penalty(0.0).pull(-solution.gradient.weight))
        steepness *= ~used & (problem.moments.std > 0)
        newcomers = _largest(steepness, 1, per_class=True)
        grown = _largest(np.where(used, np.inf, steepness * newcomers), nec, per_class)
        if (grown == support).all():
            break
        support = grown
    head = problem.head(problem.solve(solution, source.lam, solution.params.weight != 0))
    variant = (*head.variant, "refit", *["per_class"] * per_class)
    return replace(head, source_nec=source.nonzeros / len(support), variant=variant)


def _largest(size: np.ndarray, nec: int, per_class: bool) -> np.ndarray:
    """Marks the largest non-zero sizes, `nec` a class. Of equals, the earliest stays."""
    rows = size if per_class else size.reshape(1, -1)
    keep = np.zeros(rows.shape, bool)
    for row, marks in zip(rows, keep, strict=True):
        nonzero = np.flatnonzero(row)
        marks[nonzero[np.argsort(-row[nonzero], kind="stable")[: nec * len(size) // len(rows)]]] = (
            True
        )
    return keep.reshape(size.shape)


def _prune(problem: Problem, params: Params, keep: np.ndarray) -> Params:
    """The bias takes over what the dropped weights gave on average: nothing, if X is centred."""
    dropped = np.where(keep, 0, params.weight)
    return Params(params.weight - dropped, params.bias + dropped @ problem.moments.mean)
