"""Heads with an exact number of effective concepts (Srivastava, Yan and Weng 2024)."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from cbm_jax.errors import CbmError, NecWarning, some, warn
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import ClassWeight, nec_targets, require_positive
from cbm_jax.solver.problem import Options, Problem
from cbm_jax.solver.rounds import Solution
from cbm_jax.solver.search import by_search, on_paper_grid
from cbm_jax.solver.support import prune_head, refit_head

NEC_TARGETS = (5, 10, 15, 20, 25, 30)
_HEAVY_PRUNING = 1.1


def fit_at_nec(
    X: Any,
    y: Any,
    nec: int | Iterable[int] = NEC_TARGETS,
    l1_ratio: float = 0.99,
    tol: float = 1e-2,
    *,
    protocol: Literal["search", "paper"] = "search",
    min_ratio: float = 1e-4,
    max_iter: int = 1000,
    refit: bool = False,
    per_class: bool = False,
    nonnegative: bool = False,
    sample_weight: Any = None,
    class_weight: ClassWeight = None,
) -> dict[int, Head]:
    """For each target, a head on `X`, as given, with exactly `target × classes` non-zero weights.

    Each is an elastic-net solution a little denser than its target, less its smallest weights.
    Arguments that are not described here are those of `elastic_net_path`.

    Args:
        nec: the targets.
        protocol: `"search"` looks for a solution at most 5% above each target. `"paper"` takes
            the first of the paper's 50 solutions that reaches it.
        min_ratio: the search stops at λ = `min_ratio` × λ_max.
        refit: solve again on the kept weights, without the L1 term.
        per_class: give every class exactly its share of the weights. Implies `refit`.

    Returns:
        The heads by target. A target that was not reached is left out, with a warning.
    """
    targets = nec_targets(nec)
    require_positive("min_ratio", min_ratio, most=1)
    if protocol not in ("search", "paper"):
        raise CbmError(f'protocol must be "search" or "paper", but is {protocol!r}.')
    problem = Problem(
        X, y, Options(l1_ratio, tol, max_iter, nonnegative, sample_weight, class_weight)
    )

    varying = int(np.count_nonzero(problem.moments.std))
    if impossible := [target for target in targets if target > varying]:
        _report_unreached(impossible, f"only {varying} concepts vary", "Add concepts")
    targets = [target for target in targets if target <= varying]
    counts = [target * len(problem.classes) for target in targets]
    floor = min_ratio * problem.lam_max
    found = (
        on_paper_grid(problem, counts) if protocol == "paper" else by_search(problem, counts, floor)
    )

    heads = {}
    for target, count, solution in zip(targets, counts, found, strict=True):
        if solution.nonzeros < count:
            _report_unreached(
                targets[targets.index(target) :], *_diagnose(problem, solution, protocol)
            )
            break
        if refit or per_class:
            head = refit_head(problem, solution, target, per_class)
        else:
            head = prune_head(problem, solution, target)
        if head.nec < target:
            _report_unreached(
                [target], f"the refit has a use for only {head.nec:.2f}", "Add concepts"
            )
            continue
        heads[target] = head
        if protocol == "search" and solution.nonzeros > _HEAVY_PRUNING * count + 2:
            warn(
                f"NEC {target} is pruned from {head.source_nec:.2f}, as the path jumps over it. "
                "Merge duplicate concepts, or lower tol.",
                NecWarning,
            )
    return heads


def _diagnose(problem: Problem, last: Solution, protocol: str) -> tuple[str, str]:
    """Why the densest solution falls short, and what to do."""
    classes, concepts = last.params.weight.shape
    found = f"at the smallest λ, {last.lam:.3g}, the NEC is {last.nonzeros / classes:.2f}"
    if problem.badly_scaled:
        return (
            f"{found}, and the columns of X are far from centred or differ in scale",
            "Standardise them",
        )
    if last.kkt > problem.options.tol:
        return (
            f"{found}, by a solution that did not converge (kkt {last.kkt:.2g})",
            "Raise max_iter",
        )
    if last.nonzeros >= 0.9 * concepts * (
        classes - 1
    ):  # one class of each concept can stay at zero
        return f"{found}, which is about all that {concepts} concepts allow", "Add concepts"
    fix = 'Use protocol="search"' if protocol == "paper" else "Lower min_ratio"
    return f"{found}, as the classes are separable with those or the rest are redundant", fix


def fit_below(X: Any, y: Any, nec: int, **options: Any) -> dict[int, Head]:
    """For callers that need a head, when `nec` is out of reach: the largest below it, announced."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NecWarning)
        heads = fit_at_nec(X, y, range(1, max(nec, 2)), **options)
    if not heads:
        raise CbmError("Not even one concept a class is used at the smallest λ. Add concepts.")
    warn(f"A head at NEC {max(heads)} is used instead.", NecWarning)
    return {max(heads): heads[max(heads)]}


def _report_unreached(targets: list[int], cause: str, fix: str) -> None:
    warn(
        f"NEC {some(targets, 10)} cannot be reached: {cause}. {fix}, or ask for a smaller NEC.",
        NecWarning,
    )
