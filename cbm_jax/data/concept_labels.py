"""Which concepts each image shows, according to a detector or to people."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, issparse, vstack

from cbm_jax.data.groups import ConceptGroup, exclusive_groups, groups_among
from cbm_jax.data.names import concept_key
from cbm_jax.data.origin import Json
from cbm_jax.data.places import Boxes
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.tasks.measures import MISSING

_ELEMENTS_AT_ONCE = 2**24


class ConceptLabels(NamedTuple):
    """Yes-or-no labels, as sparse matrices of rows × concepts.

    Only the first rows of the data may be labelled: a detector often skips the test images.
    """

    names: list[str]
    threshold: float
    present: csr_array
    missing: csr_array | None = None
    groups: Sequence[ConceptGroup] = ()

    @property
    def labelled_rows(self) -> int:
        return self.present.shape[0]

    def masks(self, rows: np.ndarray) -> tuple[csr_array, csr_array | None]:
        """`present` and `missing` for just these rows."""
        return self.present[rows], None if self.missing is None else self.missing[rows]

    def select(self, columns: np.ndarray | list[int]) -> "ConceptLabels":
        """The labels of just these concepts, in this order."""
        missing = None if self.missing is None else self.missing[:, columns]
        names = [self.names[column] for column in columns]
        groups = groups_among(self.groups, names)
        return ConceptLabels(names, self.threshold, self.present[:, columns], missing, groups)

    def named(self, names: list[str]) -> "ConceptLabels | None":
        """The labels of the concepts with exactly these names, or `None` if one is not here."""
        unused = defaultdict(list)  # a name may stand for several columns
        for column, name in enumerate(self.names):
            unused[name].append(column)
        columns = [unused[name].pop(0) for name in names if unused[name]]
        return self.select(columns) if len(columns) == len(names) else None

    def values(self, rows: np.ndarray) -> np.ndarray:
        """A dense matrix of these rows × concepts, holding 1, 0 or `MISSING`."""
        is_labelled = rows < self.labelled_rows
        present, missing = self.masks(np.where(is_labelled, rows, 0))
        values = present.toarray().astype(np.int8)
        if missing is not None:
            values[missing.toarray()] = MISSING
        values[~is_labelled] = MISSING
        return values


class MatchedLabels(NamedTuple):
    """Labels lined up with a model's concepts, which may be fewer, more or in another order."""

    labels: ConceptLabels
    columns: np.ndarray  # for each of the model's concepts its column in `labels`, or -1

    @classmethod
    def of(cls, labels: ConceptLabels, concepts: list[str]) -> "MatchedLabels":
        """Match by name, and never by position."""
        index = {concept_key(name): i for i, name in enumerate(labels.names)}
        columns = np.array([index.get(concept_key(name), -1) for name in concepts])
        if (columns < 0).all() and len(concepts) == len(labels.names):
            raise CbmError(
                f"The labels are of {some(labels.names, 3)}, and the concepts are "
                f"{some(concepts, 3)}. Give both the same names."
            )
        if unknown := [name for name, at in zip(concepts, columns, strict=True) if at < 0]:
            warn(f"There are no labels of {some(unknown, 3)} to compare with.")
        return cls(labels, columns)

    def values(self, rows: np.ndarray) -> np.ndarray:
        """A dense matrix of these rows × the model's concepts, holding 1, 0 or `MISSING`."""
        values = self.labels.values(rows)[:, self.columns]
        return np.where(self.columns >= 0, values, np.int8(MISSING))


class Crops(NamedTuple):
    """Cut-outs of detected boxes, which stand in for their images now and then in training."""

    features: np.ndarray  # of every crop that was embedded
    usable: np.ndarray  # the positions in `features` of those whose box passes the threshold
    row: np.ndarray  # for each usable crop, the row of its image; sorted
    present: csr_array  # usable crops × concepts


class Annotations(ABC):
    """Scores from 0 to 1 for images and concepts, which a threshold turns into labels.

    Attributes:
        names: the concepts.
        threshold: the default one. Each detector has its own scale.
        floor: lower scores were not kept, so no threshold may lie below this.
        detector: the pretrained model that gave the scores, or `None` if people did.
        prompts: `"class"` if the detector was asked only about each image's own class, or `"all"`.
        class_concepts: for each class the positions of its concepts, if they were listed by class.
        name: what a store calls these annotations, if they are in one.
    """

    names: list[str]
    threshold: float = 0.5
    floor: float = 0.0
    detector: Json | None = None
    prompts: str | None = None
    class_concepts: Sequence[Sequence[int]] = ()
    name: str | None = None

    @abstractmethod
    def labels(self, threshold: float | None = None) -> ConceptLabels:
        """A concept is present where it scores above `threshold`."""

    def boxes(self, threshold: float | None = None) -> Boxes | None:
        """Where the concepts were seen, if that is known."""
        return None

    def crops(self, threshold: float) -> Crops | None:
        """The features and labels of cut-out boxes, if any were computed."""
        return None


class ArrayAnnotations(Annotations):
    """A user's matrix of images × concepts, from 0 to 1, with NaN for a missing label."""

    def __init__(self, scores: Any, names: list[str], groups: Sequence[ConceptGroup] = ()) -> None:
        self.names, self.groups = names, groups
        self.scores = csr_array(scores) if issparse(scores) else np.asanyarray(scores)
        self._labels: dict[float, ConceptLabels] = {}
        for start, block in self._blocks():
            if len(outside := np.argwhere((block < 0) | (block > 1))):
                row, column = outside[0]
                raise CbmError(
                    f"concept_labels[{start + row}, {column}] is {block[row, column]:g}. Give 0 or "
                    "1, a score between them, or NaN for a missing label."
                )
        for group in exclusive_groups(groups):
            _require_one_value(self.labels(), group)

    def labels(self, threshold: float | None = None) -> ConceptLabels:
        threshold = self.threshold if threshold is None else threshold
        if threshold not in self._labels:
            masks = [
                (csr_array(block > np.float32(threshold)), csr_array(np.isnan(block)))
                for _, block in self._blocks()
            ]
            present, missing = (vstack(parts, format="csr") for parts in zip(*masks, strict=True))
            missing = missing if missing.nnz else None
            self._labels[threshold] = ConceptLabels(
                self.names, threshold, present, missing, self.groups
            )
        return self._labels[threshold]

    def _blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """The scores a block of rows at a time, each with the number of its first row."""
        rows, concepts = self.scores.shape
        size = max(1, _ELEMENTS_AT_ONCE // concepts)
        for start in range(0, rows, size):
            block = self.scores[start : start + size]
            yield start, np.asarray(block.toarray() if issparse(block) else block, np.float32)


def _require_one_value(labels: ConceptLabels, group: ConceptGroup) -> None:
    of_group = labels.select(group.positions(labels.names))
    values = of_group.values(np.arange(of_group.labelled_rows))
    if len(several := np.flatnonzero((values == 1).sum(axis=1) > 1)):
        present = [group.values[at] for at in np.flatnonzero(values[several[0]] == 1)]
        raise CbmError(
            f"Row {several[0]} of concept_labels has {some(present)} of the group {group.name!r}, "
            "which has one value at a time. If several may hold, leave it out of concept_groups."
        )
    if len(none := np.flatnonzero((values == 0).all(axis=1))):
        warn(
            f"{len(none):,} rows of concept_labels, from row {none[0]}, have no value of the group "
            f"{group.name!r}, which counts as unknown there. If it can be absent, add a value for "
            "that."
        )
