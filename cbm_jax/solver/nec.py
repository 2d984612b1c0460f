"""Heads with an exact number of effective concepts (Srivastava, Yan and Weng 2024).

This takes two stages. `nec_search.py` finds a λ whose solution has a few more non-zero weights
than are wanted, and `pruning.py` then brings it to the exact number.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from cbm_jax.errors import CbmError, NecWarning, some, warn
from cbm_jax.solver.head import Head
from cbm_jax.solver.history import History
from cbm_jax.solver.inputs import ClassWeight, nec_targets, require_positive
from cbm_jax.solver.nec_search import by_search, on_paper_grid
from cbm_jax.solver.problem import Problem
from cbm_jax.solver.pruning import prune_head, refit_head
from cbm_jax.solver.solution import Solution
from cbm_jax.solver.training_set import Options

NEC_TARGETS = (5, 10, 15, 20, 25, 30)
MIN_RATIO = 1e-4
_HEAVY_PRUNING = 1.1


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
