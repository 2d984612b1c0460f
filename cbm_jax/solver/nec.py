"""Heads with an exact number of effective concepts (Srivastava, Yan and Weng 2024).

This takes two stages. `by_search` or `on_paper_grid` finds a λ whose solution has a few more
non-zero weights than are wanted. `prune_head` or `refit_head` then brings it to the exact number.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from cbm_jax.errors import CbmError, NecWarning, some, warn
from cbm_jax.solver.head import Head
from cbm_jax.solver.history import History
from cbm_jax.solver.inputs import ClassWeight, nec_targets, require_positive
from cbm_jax.solver.path import LONGEST_STRIDE, descend, least_lambda
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.solution import Params, Solution
from cbm_jax.solver.training_set import Options

NEC_TARGETS = (5, 10, 15, 20, 25, 30)
MIN_RATIO = 1e-4
_HEAVY_PRUNING = 1.1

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

_SPARE_ROUNDS = 20
_AUTHORS_RATIO = 2 ** (15 / 149)


def fit_at_nec(
    X: Any,
    y: Any,
    nec: int | Iterable[int] = NEC_TARGETS,
    l1_ratio: float = 0.99,
    tol: float = 1e-2,
    *,
    protocol: Literal["search", "paper"] = "search",
    min_ratio: float = MIN_RATIO,
    max_iter: int = 1000,
    refit: bool = False,
    per_class: bool = False,
    nonnegative: bool = False,
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
    multilabel: bool = False,
    penalty_factor: Any = None,
    grouped: bool = False,
    concepts: Sequence[str] | None = None,
    callback: Callable[[Head], object] | None = None,
) -> dict[int, Head]:
    """For each target, a head on `X`, as given, with exactly `target × classes` non-zero weights.

    Each is an elastic-net solution a little denser than its target, less its smallest weights.
    Arguments that are not described here are those of `elastic_net_path`.

    Args:
        nec: the targets.
        protocol: `"search"` looks for a solution at most 5% above each target; with under 20
            weights, for the one just before another weight enters. `"paper"` takes the first
            solution that reaches the target on the grid of the authors' code, which goes down to
            λ = 3e-6 on standardised columns. If none does, it takes the last one, as they do.
        min_ratio: the search stops at λ = `min_ratio` × λ_max.
        refit: solve again on the kept weights, without the L1 term.
        per_class: give every class exactly its share of the weights. Implies `refit`.
        callback: called with each head as soon as it is solved.

    Returns:
        The heads by target. A target that was not reached gets a warning. It is left out, unless
        the paper's protocol has a sparser head for it, whose `nec` then says what was reached.

    Examples:
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(200, 6))
        >>> heads = cbm.fit_at_nec(X, X[:, :3].argmax(axis=1), nec=(1, 2))
        >>> heads[2].nec, heads[2].converged
        (2.0, True)
    """
    return heads_at_nec(**locals())


def heads_at_nec(
    X: Any,
    y: Any,
    nec: int | Iterable[int],
    *,
    history: History | None = None,
    protocol: str = "search",
    min_ratio: float = MIN_RATIO,
    refit: bool = False,
    per_class: bool = False,
    callback: Callable[[Head], object] | None = None,
    **options: Any,
) -> dict[int, Head]:
    """`fit_at_nec`, with a `history` to resume from and to record in."""
    targets = nec_targets(nec)
    require_positive("min_ratio", min_ratio, most=1)
    if protocol not in ("search", "paper"):
        raise CbmError(f'protocol must be "search" or "paper", but is {protocol!r}.')
    if per_class and options.get("grouped"):
        raise CbmError(
            "With grouped=True every class has NEC weights already. Leave out per_class."
        )
    problem = Problem.of(X, y, Options(**options), history)

    targets = _possible(problem, targets, per_class)
    counts = [target * len(problem.classes) for target in targets]
    floor = min_ratio * problem.lam_max
    found = (
        on_paper_grid(problem, counts) if protocol == "paper" else by_search(problem, counts, floor)
    )

    heads, short = {}, []
    for target, count, solution in zip(targets, counts, found, strict=True):
        if solution.nonzeros < count:
            short.append(target)
            if protocol == "search":
                continue
        if refit or per_class:
            head = refit_head(problem, solution, target, per_class)
        else:
            head = prune_head(problem, solution, target)
        if head.nec < target and target not in short:
            _report_unreached(
                [target], f"the refit has a use for only {head.nec:.2f}", "Add concepts"
            )
            continue
        heads[target] = head
        if callback:
            callback(head)
        if protocol == "search" and solution.nonzeros > _HEAVY_PRUNING * count + 2:
            warn(
                f"NEC {target} is pruned from {head.source_nec:.2f}, as the path jumps over it. "
                "Merge duplicate concepts, or lower tol.",
                NecWarning,
            )
    if short:
        _report_unreached(short, *_diagnose(problem, solution, protocol))
    return heads


def _possible(problem: Problem, targets: list[int], per_class: bool) -> list[int]:
    """The targets that lie between the weights that must be used and those that may be."""
    forced, free = problem.forced.sum(axis=1), problem.free.sum(axis=1)
    least, most = (forced.max(), free.min()) if per_class else (forced.mean(), free.mean())
    if too_few := [target for target in targets if target < least]:
        raise CbmError(
            f"penalty_factor forces in {least:.3g} concepts a class, which is more than NEC "
            f"{some(too_few)}. Ask for a larger NEC."
        )
    if too_many := [target for target in targets if target > most]:
        if problem.options.penalty_factor is None:
            _report_unreached(too_many, f"only {most:.0f} concepts vary", "Add concepts")
        else:
            _report_unreached(
                too_many, f"only {most:.3g} concepts a class are allowed", "Allow more"
            )
    return [target for target in targets if target <= most]


def _diagnose(problem: Problem, last: Solution, protocol: str) -> tuple[str, str]:
    """Why the densest solution falls short, and what to do."""
    classes, concepts = last.params.weight.shape
    found = f"at the smallest λ, {last.lam:.3g}, the NEC is {last.nonzeros / classes:.2f}"
    if protocol == "paper":
        return f"{found}, and that solution is scored instead, as in VLG-CBM's code", "Add examples"
    if problem.badly_scaled:
        return (
            f"{found}, and the columns of X differ in scale",
            "Standardise them",
        )
    if last.kkt > problem.options.tol:
        return (
            f"{found}, by a solution that did not converge (kkt {last.kkt:.2g})",
            "Raise max_iter",
        )
    # Under the softmax, one class of each concept can stay at zero.
    if last.nonzeros >= 0.9 * problem.free.sum() * (classes - 1) / classes:
        return f"{found}, which is about all that {concepts} concepts allow", "Add concepts"
    cause = f"{found}, as the classes are separable with those or the rest are redundant"
    return cause, "Lower min_ratio"


def fit_below(X: Any, y: Any, nec: int, **options: Any) -> dict[int, Head]:
    """For callers that need a head, when `nec` is out of reach: the largest below it, announced."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NecWarning)
        heads = heads_at_nec(X, y, range(1, max(nec, 2)), **options)
    if not heads:
        raise CbmError("Not even one concept a class is used at the smallest λ. Add concepts.")
    warn(f"A head at NEC {max(heads)} is used instead.", NecWarning)
    return {max(heads): heads[max(heads)]}


def _report_unreached(targets: list[int], cause: str, fix: str) -> None:
    warn(
        f"NEC {some(targets, 10)} cannot be reached: {cause}. {fix}, or ask for a smaller NEC.",
        NecWarning,
    )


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
