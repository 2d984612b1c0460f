"""Heads with an exact number of effective concepts (Srivastava, Yan and Weng 2024)."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from cbm_jax.errors import CbmError, ConvergenceWarning, some, warn
from cbm_jax.solver.head import Head
from cbm_jax.solver.inputs import ClassWeight, nec_targets, require_positive
from cbm_jax.solver.problem import Options, Problem
from cbm_jax.solver.search import by_search, on_paper_grid
from cbm_jax.solver.support import prune_head, refit_head

NEC_TARGETS = (5, 10, 15, 20, 25, 30)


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
                [later for later in targets if later >= target],
                f"at the smallest λ, {solution.lam:.3g}, the NEC is "
                f"{solution.nonzeros / len(problem.classes):.2f}, so the classes are separable "
                "with fewer concepts or the others are redundant",
                'Use protocol="search"' if protocol == "paper" else "Lower min_ratio",
            )
            break
        if refit or per_class:
            head = refit_head(problem, solution, target, per_class)
        else:
            head = prune_head(problem, solution, target)
        if head.nec == target:
            heads[target] = head
        else:
            _report_unreached([target], f"refitting uses only {head.nec:.2f}", "Allow any sign")
    return heads


def fit_below(X: Any, y: Any, nec: int, **options: Any) -> dict[int, Head]:
    """For callers that need a head, when `nec` is out of reach: the largest below it, announced."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "NEC .* cannot be reached")
        heads = fit_at_nec(X, y, range(1, max(nec, 2)), **options)
    if not heads:
        raise CbmError("Not even one concept a class is used at the smallest λ. Add concepts.")
    warn(f"A head at NEC {max(heads)} is used instead.", ConvergenceWarning)
    return {max(heads): heads[max(heads)]}


def _report_unreached(targets: list[int], cause: str, fix: str) -> None:
    warn(
        f"NEC {some(targets, 10)} cannot be reached, and is left out: {cause}. "
        f"{fix}, or ask for a smaller NEC.",
        ConvergenceWarning,
    )
