"""Which NECs a model gets heads at, when the data do not allow all that its settings name."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from cbm_jax.errors import CbmError, CbmWarning, NecWarning, argument, warn
from cbm_jax.methods.base import HeadSettings
from cbm_jax.solver.head import Head
from cbm_jax.solver.nec import NEC_TARGETS

Solve = Callable[[Iterable[int]], dict[int, Head]]
"""Fits a head at each of these NECs that can be reached, and warns of the others."""


def are_default(targets: Iterable[int]) -> bool:
    """Whether the targets include the paper's six NECs, which any data may fail to reach."""
    return {*targets} >= {*NEC_TARGETS}


def reachable_heads(solve: Solve, settings: HeadSettings) -> dict[int, Head]:
    """The heads at `settings.nec`, as far as the data allow.

    A NEC that was asked for and is out of reach gets a warning. One of the defaults does not: the
    results say once what is missing. If the defaults leave no curve to draw, NEC 1 to 4 are added.
    """
    with _remedies_spelled_out(settings):
        if are_default(settings.nec):
            heads = _quietly(solve, settings.nec)
            if len(heads) < 2:
                heads = _quietly(solve, range(1, NEC_TARGETS[0])) | heads
        elif not (heads := solve(settings.nec)):
            below = _quietly(solve, range(1, max(settings.nec[0], 2)))
            if heads := {nec: head for nec, head in below.items() if nec == max(below)}:
                warn(f"A head at NEC {max(heads)} is used instead.", NecWarning)
    if not heads:
        raise CbmError("Not even one concept a class is used at the smallest λ. Add concepts.")
    return heads


def _quietly(solve: Solve, targets: Iterable[int]) -> dict[int, Head]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NecWarning)
        return solve(targets)


@contextmanager
def _remedies_spelled_out(settings: HeadSettings) -> Iterator[None]:
    """The solver's warnings name its own arguments. This adds how to type each in a run."""
    remedies = {
        r"\bmin_ratio\b": argument("head.min_ratio", f"{settings.min_ratio / 100:g}"),
        r"\bmax_iter\b": argument("head.max_iter", 5 * settings.max_iter),
        r"lower tol\b": argument("head.tol", f"{settings.tol / 10:g}"),
        r"a smaller NEC": argument("nec", max(1, settings.nec[0] // 2)),
    }
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CbmWarning)
            yield
    finally:
        for warning in caught:
            message = str(warning.message)
            if typed := [text for said, text in remedies.items() if re.search(said, message)]:
                message += f" For example: {', or '.join(typed)}"
            warnings.warn(message, warning.category, stacklevel=4)
