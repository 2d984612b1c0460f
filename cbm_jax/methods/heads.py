"""Which concepts each class's head may use, and which NECs a model gets heads at."""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from cbm_jax.data.data import ConceptData
from cbm_jax.errors import CbmError, CbmWarning, MissingDataError, NecWarning, argument, some, warn
from cbm_jax.methods.base import HeadSettings
from cbm_jax.methods.label_sources import class_lists
from cbm_jax.models.names import Names
from cbm_jax.solver.head import Head
from cbm_jax.solver.nec import NEC_TARGETS

Solve = Callable[[Iterable[int]], dict[int, Head]]
"""Fits a head at each of these NECs that can be reached, and warns of the others."""


def allowed_weights(
    train: ConceptData, names: Names, settings: HeadSettings, are_signed: bool = True
) -> np.ndarray | None:
    """Classes × concepts: whether a head may have a weight there. `None` if it may anywhere.

    `are_signed` says whether an absent concept's score is negative, rather than zero.
    """
    shape = len(names.classes), len(names.concepts)
    allowed = own_concepts(train, names.concepts) if settings.own_concepts else np.ones(shape, bool)
    if are_signed and not settings.nonnegative:
        # Of two values, one's score is minus the other's. Both would spend two weights on one fact.
        for group in names.groups:
            if len(group.concepts) == 2:
                first, second = group.positions(names.concepts)
                allowed[:, second] &= ~allowed[:, first]
    return None if allowed.all() and not settings.own_concepts else allowed


def own_concepts(train: ConceptData, concepts: list[str]) -> np.ndarray:
    """Those of each class's list; without lists, those that most of its images truly have."""
    lists = class_lists(train, concepts)
    lists = _of_most_images(train, concepts) if lists is None else lists
    if lists is None:
        raise no_own_concepts()
    if bare := [name for name, row in zip(train.classes, lists, strict=True) if not row.any()]:
        raise CbmError(
            f"With head.own_concepts, none of the model's concepts is left for {some(bare)}. Give "
            "those classes more concepts."
        )
    return lists


def no_own_concepts() -> MissingDataError:
    return MissingDataError(
        "head.own_concepts needs to know each class's concepts. Give a concept file by class, a "
        f"matrix as {argument('class_attributes', '…')}, or true labels of the model's concepts."
    )


def _of_most_images(train: ConceptData, concepts: list[str]) -> np.ndarray | None:
    truth = train.true_labels
    if truth is None or (labels := truth.labels().named(concepts)) is None:
        return None
    members, (present, missing) = train.class_members().T, labels.masks(train.rows)
    positives, unknown = members @ present.astype(int), 0
    if missing is not None:
        unknown = (members @ missing.astype(int)).toarray()
    return 2 * positives.toarray() > members.sum(axis=1)[:, None] - unknown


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


@contextmanager
def without_nec_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NecWarning)
        yield


def _quietly(solve: Solve, targets: Iterable[int]) -> dict[int, Head]:
    with without_nec_warnings():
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
