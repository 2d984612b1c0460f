"""Finding the λ whose solution has a given number of non-zero weights, or a few more."""

import math
from collections.abc import Iterator

import numpy as np

from cbm_jax.solver.path import LONGEST_STRIDE, descend, least_lambda
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.solution import Solution

_SLACK = 0.05  # how far above its target a solution may be
_ROUGH_TRIES = 3  # near the target, before only certified solutions are trusted
_NARROWEST = 1e-3  # in log λ: the count jumps over the window here, as with duplicate columns
_SHORTEST_STRIDE = 0.04  # in log λ, on the way to where the next weight enters
_SURE_STRIDE = 0.08  # in log λ: this near a certified solution, the aim needs no rough check
_LAG = 0.25  # a rough count is behind the true one by about this share, times its kkt
# In log λ: over less, the error of a rough count would swamp the slope. The shorter one will do if
# the log of the count changes as much.
_BASELINE, _SHORT_BASELINE = 0.3, 0.12
_SLOPES = (0.3, 3.0)  # bounds on −d log(non-zeros) / d log λ
_AUTHORS_RATIO = 2 ** (15 / 149)


def on_paper_grid(problem: Problem, counts: list[int]) -> Iterator[Solution]:
    """For each rising count, the first solution on the authors' grid to reach it, or the last.

    Their code has 150 values of λ, from 0.1 down. The grid matters: a coarser one overshoots the
    count further, and what is pruned from there is less shrunk, and so more accurate.
    """
    floor = least_lambda(problem)
    steps = math.ceil(math.log(max(problem.lam_max / floor, 2), _AUTHORS_RATIO))
    solutions = descend(problem, [floor * _AUTHORS_RATIO**step for step in reversed(range(steps))])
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
        if solution.nonzeros == wanted < 1 / _SLACK:  # the window holds no other count
            solution = _least_shrunk(problem, solution, floor)
            trail.append((solution.lam, wanted))
        yield solution


def _least_shrunk(problem: Problem, solution: Solution, floor: float) -> Solution:
    """The solution with as many weights as this one, just before another enters.

    Where weights are few, a wide range of λ gives the same count, and the best fit is at its end.
    """
    stride, has_passed_it = -math.log(LONGEST_STRIDE), False
    while stride > _SHORTEST_STRIDE and solution.lam > floor:
        tried = problem.solve(solution, max(solution.lam * math.exp(-stride), floor))
        loses_certificate = solution.kkt <= problem.options.tol < tried.kkt
        if tried.nonzeros == solution.nonzeros and not loses_certificate:
            solution = tried
        else:
            has_passed_it = True
        stride /= 2 if has_passed_it else 1
    return solution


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
        if near_misses > _ROUGH_TRIES and dense and sparse < problem.lam_max:
            inset = (sparse / dense.lam) ** 0.2  # well inside, so that the bracket must shrink
            lam = min(max(lam, dense.lam * inset), sparse / inset)
        lam = min(lam, sparse * math.exp(-_NARROWEST / 2))
        lam = max(lam, LONGEST_STRIDE * solution.lam, dense.lam if dense else floor)
        near_misses += lam > LONGEST_STRIDE * solution.lam
        stride = math.log(solution.lam / lam)
        is_sure = abs(stride) <= _SURE_STRIDE and solution.kkt <= problem.options.tol
        if not is_sure:
            solution = problem.solve(solution, lam, rough=True)
        lag = math.copysign(_LAG, stride) * min(1, solution.kkt)
        count = round(solution.nonzeros * (1 + lag))
        if is_sure or wanted <= count <= most or lam <= floor or near_misses > _ROUGH_TRIES:
            solution = problem.solve(solution, lam)
            if (count := solution.nonzeros) < wanted:
                sparse = lam
            else:
                dense = solution
        trail.append((lam, count))
        if dense and (dense.nonzeros <= most or math.log(sparse / dense.lam) < _NARROWEST):
            return dense
        if sparse <= floor:
            return solution


def _aim(trail: list[tuple[float, int]], aim: float) -> float:
    """The λ at which the line through the last point and a distinct earlier one reaches `aim`."""
    lam, nonzeros = trail[-1]
    if not nonzeros:  # no line runs through it in logs: halve the gap to the nearest that has some
        return math.sqrt(lam * max((a for a, n in trail if n and a < lam), default=0.0))
    earlier = ((math.log(nonzeros / n), math.log(a / lam)) for a, n in reversed(trail) if n)
    slopes = (
        rise / run
        for rise, run in earlier
        if abs(run) > _BASELINE or min(abs(rise), abs(run)) > _SHORT_BASELINE
    )
    return lam * (nonzeros / aim) ** (1 / float(np.clip(next(slopes, 1.0), *_SLOPES)))
