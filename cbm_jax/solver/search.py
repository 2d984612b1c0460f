"""Finding the λ at which a solution has a given number of non-zero weights."""

import math
from collections.abc import Iterator

import numpy as np

from cbm_jax.solver.path import LONGEST_STRIDE, descend, least_lambda, paper_lambdas
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.solution import Solution

_SLACK = 0.05  # how far above its target a solution may be
_ROUGH_TRIES = 3  # near the target, before only certified solutions are trusted
_NARROWEST = 1e-3  # in log λ: the count jumps over the window here, as with duplicate columns
_BASELINE = 0.3  # in log λ: over less, the error of a rough count would swamp the slope
_SLOPES = (0.3, 3.0)  # bounds on −d log(non-zeros) / d log λ


def on_paper_grid(problem: Problem, counts: list[int]) -> Iterator[Solution]:
    """For each rising count, the first solution on the paper's grid to reach it, or the last.

    After the paper's 50 values of λ, the grid goes on at the same ratio to where its authors' code
    stops.
    """
    lambdas, floor = paper_lambdas(problem), least_lambda(problem)
    while lambdas[-1] > floor:
        lambdas.append(max(floor, lambdas[-1] * lambdas[1] / lambdas[0]))
    solutions = descend(problem, lambdas)
    solution = problem.null
    for wanted in counts:
        while solution.nonzeros < wanted and (following := next(solutions, None)):
            solution = following
        yield solution


def by_search(problem: Problem, counts: list[int], floor: float) -> Iterator[Solution]:
    """For each rising count, a solution just above it, or the one at λ = `floor` if none is.

    The count is close to a power of λ, so a secant in logs aims well. Solutions on the way are
    rough: only one that lands in the window is solved to the tolerance.
    """
    trail = [(problem.lam_max, problem.null.nonzeros)]
    solution = problem.null
    for wanted in counts:
        if solution.lam > floor or solution.nonzeros >= wanted:
            solution = _search(problem, solution, wanted, floor, trail)
        yield solution


def _search(
    problem: Problem, solution: Solution, wanted: int, floor: float, trail: list[tuple[float, int]]
) -> Solution:
    most = math.floor(wanted * (1 + _SLACK))
    aim = (wanted + most) / 2
    if wanted <= solution.nonzeros <= most:
        return solution
    # The closest certified solutions on either side. Rough ones could close a false bracket.
    sparse, dense = (
        (solution.lam, None) if solution.nonzeros < wanted else (problem.lam_max, solution)
    )
    near_misses = 0
    while True:
        lam = _aim(trail, aim)
        if near_misses > _ROUGH_TRIES and dense:  # well inside, so that the bracket must shrink
            inset = (sparse / dense.lam) ** 0.2
            lam = min(max(lam, dense.lam * inset), sparse / inset)
        lam = min(lam, sparse * math.exp(-_NARROWEST / 2))
        lam = max(lam, LONGEST_STRIDE * solution.lam, dense.lam if dense else floor)
        near_misses += lam > LONGEST_STRIDE * solution.lam
        solution = problem.solve(solution, lam, rough=True)
        if wanted <= solution.nonzeros <= most or lam <= floor or near_misses > _ROUGH_TRIES:
            solution = problem.solve(solution, lam)
            if solution.nonzeros < wanted:
                sparse = lam
            else:
                dense = solution
        trail.append((lam, solution.nonzeros))
        if dense and (dense.nonzeros <= most or math.log(sparse / dense.lam) < _NARROWEST):
            return dense
        if sparse <= floor:
            return solution


def _aim(trail: list[tuple[float, int]], aim: float) -> float:
    """The λ at which the line through the last point and a distinct earlier one reaches `aim`."""
    lam, nonzeros = trail[-1]
    if not nonzeros:  # no line runs through it in logs: halve the gap to the nearest that has some
        return math.sqrt(lam * max((a for a, n in trail if n and a < lam), default=0.0))
    earlier = ((math.log(a / lam), n) for a, n in reversed(trail) if n)
    slopes = (math.log(nonzeros / n) / gap for gap, n in earlier if abs(gap) > _BASELINE)
    return lam * (nonzeros / aim) ** (1 / float(np.clip(next(slopes, 1.0), *_SLOPES)))
