"""From a solution that is a little too dense to a head with an exact number of weights."""

from dataclasses import replace

import numpy as np

from cbm_jax.solver.head import Head
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.solution import Params, Solution

_SPARE_ROUNDS = 20


def prune_head(problem: Problem, solution: Solution, nec: int) -> Head:
    """The paper's head: `solution` less its smallest weights."""
    head = problem.head(solution)
    dropped = np.where(strongest(problem, solution, nec), 0, head.weight)
    # The bias takes over what the dropped weights gave on average: nothing, if X is centred.
    bias = head.bias + np.einsum("ck,k->c", dropped, problem.data.mean)
    return replace(head, weight=head.weight - dropped, bias=bias.astype(head.bias.dtype))


def strongest(
    problem: Problem, solution: Solution, nec: int, per_class: bool = False
) -> np.ndarray:
    """Marks the weights that pruning keeps: the forced ones, and then the largest."""
    size = problem.penalty(1).size(np.asarray(solution.params.weight))
    return _largest(np.where(problem.forced, np.inf, size), nec, per_class)


def refit_head(problem: Problem, source: Solution, nec: int, per_class: bool) -> Head:
    """Solve without the L1 term on the largest weights of `source`, overall or of each class.

    Where that leaves a shortfall, the concepts with the steepest gradient join one at a time, as
    in matching pursuit.
    """
    support, (weight, bias) = strongest(problem, source, nec, per_class), source.params
    solution = problem.start_at(Params(np.asarray(weight) * support, bias), source.lam)
    for _ in range(nec + _SPARE_ROUNDS):
        full = support.sum() == nec * len(support)
        solution = problem.solve(solution, source.lam, support, rough=not full)
        used = np.asarray(solution.params.weight) != 0
        steepness = problem.pull(solution) * ~used
        newcomers = _largest(steepness, 1, per_class=True)
        grown = _largest(np.where(used, np.inf, steepness * newcomers), nec, per_class)
        if (grown == support).all():
            break
        support = grown
    head = problem.head(
        problem.solve(solution, source.lam, np.asarray(solution.params.weight) != 0)
    )
    variant = (*head.variant, "refit", *["per_class"] * per_class)
    return replace(head, source_nec=source.nonzeros / len(support), variant=variant)


def _largest(size: np.ndarray, nec: int, per_class: bool) -> np.ndarray:
    """Marks the largest non-zero sizes, `nec` a class. Of equals, the earliest stays."""
    rows = size if per_class else size.reshape(1, -1)
    keep = np.zeros(rows.shape, bool)
    for row, kept in zip(rows, keep, strict=True):
        nonzero = np.flatnonzero(row)
        order = np.argsort(-row[nonzero], kind="stable")
        kept[nonzero[order[: nec * len(size) // len(rows)]]] = True
    return keep.reshape(size.shape)
