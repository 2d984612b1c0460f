"""Which concepts each class's head may use."""

import numpy as np

from cbm_jax.data.data import ConceptData
from cbm_jax.errors import CbmError, MissingDataError, argument, some
from cbm_jax.methods.base import HeadSettings
from cbm_jax.methods.label_sources import class_lists
from cbm_jax.models.explanation import Names


def allowed_weights(train: ConceptData, names: Names, settings: HeadSettings) -> np.ndarray | None:
    """Classes × concepts: whether a head may have a weight there. `None` if it may anywhere."""
    shape = len(names.classes), len(names.concepts)
    allowed = own_concepts(train, names.concepts) if settings.own_concepts else np.ones(shape, bool)
    if not (settings.nonnegative or settings.positive_evidence):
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
