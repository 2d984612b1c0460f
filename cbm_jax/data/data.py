"""`ConceptData`: labelled examples, with whatever is known of their concepts."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, issparse

from cbm_jax.data import checks
from cbm_jax.data.checks import as_labels
from cbm_jax.data.concept_labels import MISSING, Annotations, ArrayAnnotations
from cbm_jax.data.groups import given_groups
from cbm_jax.data.origin import Gallery, Origin
from cbm_jax.data.places import Places
from cbm_jax.data.places import concept_parts as match_parts
from cbm_jax.data.table import Table
from cbm_jax.data.targets import are_several, encode_targets
from cbm_jax.errors import CbmError, MissingDataError, some
from cbm_jax.tasks import Task, task_of

_ELEMENTS_AT_ONCE = 2**22
# The arrays that have a row for each example, and their other axes.
_AXES = {
    "features": ("features",),
    "embeddings": ("dimensions",),
    "patches": ("patches", "dimensions"),
    "tokens": ("grid rows", "grid columns", "features"),
}


@dataclass(frozen=True, init=False, eq=False, repr=False)
class ConceptData:
    """Labelled examples for `fit`, `evaluate` and the analyses.

    Every argument but `labels` is optional: a method says which ones it needs. Arrays may be NumPy
    or JAX arrays, memory maps or DataFrames. NumPy arrays and memory maps are not copied.
    The data cannot be changed once it is made.

        train = ConceptData(labels=y, features=X, concept_labels=C, concepts=["wing", "beak"])
        first_hundred = train[:100]

    Args:
        labels: each example's class, as a string or a whole number. For several labels an example,
            examples × labels of 1, 0, or NaN or −1 if unknown; or a list of names for each.
        features: examples × features, from a backbone.
        concept_labels: examples × concepts, from 0 (absent) to 1 (present), or NaN if unknown.
        concepts: the names of the concepts. By default those of a DataFrame's columns.
        classes: the names of the labels 0, 1, …, or the order of labels that are names already.
            By default the distinct labels, sorted.
        concept_groups: concepts of which one holds at a time, as in `{"colour": ["red", "blue"]}`.
        embeddings: examples × dimensions, from an image–text model such as CLIP.
        patches: examples × patches × dimensions, from the same model: a square grid, row by row.
        texts: concepts × dimensions, that model's embeddings of the concepts.
        class_texts: classes × dimensions, its embeddings of the class names.
        class_attributes: classes × concepts, 1 where a class has a concept and else 0.
        tokens: examples × grid rows × grid columns × features, a backbone's map of each image.
        concept_parts: the part of the object that shows a concept, as in `{"red bill": "head"}`.
            For a concept that is left out, it is guessed from the name.
        concept_places: examples × concepts × (x, y) or (x0, y0, x1, y1), where each concept truly
            is, as fractions of the image. NaN where it has no place.
        groups: each example's patient or specimen. A validation split keeps each group whole.
        multilabel: whether each column of `labels` is a label of its own. It need be said only of
            a matrix with one column, or with exactly one 1 in every row.

    Attributes:
        task: whether an example has one class or several labels.
        rows: which rows of the underlying arrays these examples are. A subset shares the arrays.
        sources: those arrays by name, such as `"features"`.
        source_labels: for every row of them, its `encoded_labels`.
        source_groups: likewise its group, if there are groups.
        source_units: likewise a number that is shared by the rows which a split must keep together.
        known_rows: for each of `sources` that was computed for only some rows, a mask of those.
        origins: for each of `sources`, the pretrained model that computed it.
        annotations: the concept scores to train on, which may be a detector's.
        few_detections: in their place, a detector's boxes in just a few images of each class.
        truth: the concept labels that people gave. For a user's arrays these two are the same.
        places: where concepts or parts truly are, if that is known.
        text_names: the concepts that `texts` and `class_attributes` are about.
        class_concepts: for each class the positions of its concepts, if they are known.
        gallery: the images behind the rows, if they are known.
        numbered: whether the labels were given as positions in `classes`.
    """

    task: Task
    classes: list[Any]
    concepts: list[str]
    concept_groups: dict[str, list[str]]
    concept_parts: dict[str, str]
    rows: np.ndarray
    sources: dict[str, np.ndarray]
    source_labels: np.ndarray
    source_groups: np.ndarray | None
    source_units: np.ndarray | None
    known_rows: dict[str, np.ndarray]
    origins: dict[str, Origin]
    annotations: Annotations | None
    few_detections: Annotations | None
    truth: Annotations | None
    places: Places | None
    texts: np.ndarray | None
    class_texts: np.ndarray | None
    text_names: list[str]
    class_concepts: list[list[int]]
    gallery: Gallery | None
    numbered: bool

    def __init__(
        self,
        *,
        labels: Any,
        features: Any = None,
        concept_labels: Any = None,
        concepts: Iterable[str] | None = None,
        classes: Iterable[Any] | None = None,
        concept_groups: Mapping[str, Sequence[str]] | None = None,
        embeddings: Any = None,
        patches: Any = None,
        texts: Any = None,
        class_texts: Any = None,
        class_attributes: Any = None,
        tokens: Any = None,
        concept_parts: Mapping[str, str] | None = None,
        concept_places: Any = None,
        groups: Any = None,
        multilabel: bool | None = None,
    ) -> None:
        are_sets = are_several(labels) if multilabel is None else multilabel
        names, y = (encode_targets if are_sets else checks.encode_classes)(labels, classes)
        units = None if groups is None else as_labels(groups, len(y), "groups")
        given = {
            "features": features,
            "embeddings": embeddings,
            "patches": patches,
            "tokens": tokens,
        }
        given = {name: array for name, array in given.items() if array is not None}
        sources = _per_example(given, len(y))
        width = next(
            (sources[n].shape[-1] for n in ("embeddings", "patches") if n in sources), None
        )

        columns = checks.column_names(concept_labels) or checks.column_names(class_attributes)
        if concept_labels is not None and not issparse(concept_labels):
            concept_labels = checks.as_numbers(concept_labels, "concept_labels")
        count = _concept_count(concept_labels, texts, class_attributes)
        concepts = checks.name_concepts(concepts, columns, count)
        attributes, annotations = given_groups(concept_groups, concepts), None
        if concept_labels is not None:
            axes = {"examples": len(y), "concepts": len(concepts) or None}
            checks.require_shape(concept_labels, "concept_labels", axes)
            annotations = ArrayAnnotations(concept_labels, concepts, attributes)
        match_parts(concepts, concept_parts or {})  # refuses parts of other concepts

        vars(self).update(
            task=task_of(are_sets),
            classes=names,
            concepts=concepts,
            concept_groups={each.name: each.concepts for each in attributes if each.exclusive},
            concept_parts=dict(concept_parts or {}),
            rows=np.arange(len(y)),
            sources=sources,
            source_labels=y,
            source_groups=units,
            source_units=units,
            known_rows={},
            origins={n: Origin(n, columns=checks.column_names(a)) for n, a in given.items()},
            annotations=annotations,
            few_detections=None,
            truth=annotations,
            places=None
            if concept_places is None
            else Places.from_array(concept_places, len(y), concepts),
            texts=_text_matrix(texts, "texts", {"concepts": len(concepts), "dimensions": width}),
            class_texts=_text_matrix(
                class_texts, "class_texts", {"classes": len(names), "dimensions": width}
            ),
            text_names=concepts,
            class_concepts=[]
            if class_attributes is None
            else checks.concepts_by_class(class_attributes, names, concepts),
            gallery=None,
            numbered=not are_sets
            and isinstance(names[0], str)
            and np.asarray(labels).dtype.kind in "iub",
        )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, which: Any) -> Self:
        """Some of the examples, chosen by a slice, a mask or positions. No array is copied."""
        rows = self.rows[which if isinstance(which, slice) else np.atleast_1d(which)]
        if not len(rows):
            raise CbmError(f"None of the {len(self):,} examples was chosen.")
        return self.with_(rows=rows)

    def __repr__(self) -> str:
        classes = f"{len(self.classes)} {self.task.plural}"
        sizes = f"{len(self):,} examples, {classes}, {len(self.concepts)} concepts"
        held = [*self.sources, *(["concept_labels"] if self.annotations or self.truth else [])]
        held += [name for name in ("texts", "class_texts") if getattr(self, name) is not None]
        return f"ConceptData({sizes}; {', '.join(held) or 'no arrays'})"

    @property
    def labels(self) -> np.ndarray:
        """Each example's label, in the form that it was given in.

        With several labels an example, it is examples × labels of 1, 0, or NaN if unknown.
        """
        y = self.encoded_labels
        return y if self.numbered else self.task.decoded(y, self.classes)

    @property
    def encoded_labels(self) -> np.ndarray:
        """What a classifier is fitted to: positions in `classes`, or 1, 0 and -1 for unknown."""
        return self.source_labels[self.rows]

    @property
    def class_indices(self) -> np.ndarray:
        """Each example's position in `classes`."""
        self.task.require_one_class("This")
        return self.encoded_labels

    @property
    def multilabel(self) -> bool:
        """Whether an example may have any number of the `classes`."""
        return self.task.multilabel

    @property
    def strata(self) -> np.ndarray:
        """What splits keep in proportion: each example's class, or else its rarest label."""
        return self.task.strata(self.source_labels)[self.rows]

    def class_members(self) -> csr_array:
        """Examples × classes: 1 where the example has the class, and else 0."""
        return self.task.members(self.encoded_labels, len(self.classes))

    @property
    def groups(self) -> np.ndarray | None:
        return None if self.source_groups is None else self.source_groups[self.rows]

    @property
    def features(self) -> np.ndarray | None:
        return self.array("features") if "features" in self.sources else None

    @property
    def embeddings(self) -> np.ndarray | None:
        return self.array("embeddings") if "embeddings" in self.sources else None

    @property
    def patches(self) -> np.ndarray | None:
        return self.array("patches") if "patches" in self.sources else None

    @property
    def tokens(self) -> np.ndarray | None:
        return self.array("tokens") if "tokens" in self.sources else None

    @property
    def concept_labels(self) -> np.ndarray | None:
        """Examples × concepts: 1 or 0 at the default threshold, and NaN where nobody said."""
        if (annotations := self.annotations or self.truth) is None:
            return None
        values = annotations.labels().values(self.rows)
        return np.where(values == MISSING, np.nan, values).astype(np.float32)

    @property
    def detections(self) -> Annotations | None:
        """Whichever of `annotations` and `few_detections` there is, to ask for boxes."""
        return self.annotations or self.few_detections

    @property
    def true_labels(self) -> Annotations | None:
        """`truth`, or else `annotations` if no detector made them."""
        is_imported = self.annotations is not None and self.annotations.prompts is None
        return self.truth or (self.annotations if is_imported else None)

    @property
    def class_attributes(self) -> np.ndarray | None:
        """Classes × the concepts of `text_names`: whether the class has the concept."""
        if not self.class_concepts:
            return None
        matrix = np.zeros((len(self.classes), len(self.text_names)), bool)
        for row, positions in zip(matrix, self.class_concepts, strict=True):
            row[positions] = True
        return matrix

    def source(self, name: str) -> np.ndarray:
        """The whole array `name`, of which these examples are the `rows`."""
        if name not in self.sources:
            raise _lacks(name)
        if name in self.known_rows and not self.known_rows[name][self.rows].all():
            raise MissingDataError(
                f"This needs the {name} of every image, and only some have them. Run "
                "`cbm embed` with this method, and without encode.per_class."
            )
        return self.sources[name]

    def having(self, name: str) -> Self:
        """Those of the examples for which the array `name` was computed."""
        return self[self.known_rows[name][self.rows]] if name in self.known_rows else self

    def array(self, name: str) -> np.ndarray:
        """These examples' part of an array: a view if their rows are consecutive, else a copy."""
        if (np.diff(self.rows) == 1).all():
            return self.source(name)[self.rows[0] : self.rows[-1] + 1]
        return self.source(name)[self.rows]

    def table(self, name: str = "features") -> Table:
        """These examples' `features` or `embeddings`, to be read a batch at a time."""
        return Table.of(self.source(name), name).take(self.rows)

    def vectors(self, name: str) -> Iterator[tuple[slice, np.ndarray]]:
        """One vector for each example, a batch at a time. A grid of them gives its mean."""
        source = self.source(name)
        size = max(1, _ELEMENTS_AT_ONCE // source[0].size)
        for at in (slice(start, start + size) for start in range(0, len(self), size)):
            rows = np.asarray(source[self.rows[at]], np.float32)
            yield at, rows.reshape(len(rows), -1, rows.shape[-1]).mean(axis=1).astype(float)

    def require_columns(self, origin: Origin) -> None:
        """Refuse a DataFrame whose columns are not those that a model was fitted on."""
        if origin.field not in self.sources:
            raise _lacks(origin.field)
        columns = self.origins[origin.field].columns
        if columns and origin.columns and columns != origin.columns:
            raise CbmError(
                f"The columns of {origin.field} are {some(columns)}, and in training they were "
                f"{some(origin.columns)}. Give the same columns in the same order."
            )

    def image_name(self, row: int) -> str:
        """What to call the example in a row of the underlying arrays."""
        return self.gallery.name(row) if self.gallery else f"row {row}"

    def with_(self, **attributes: Any) -> Self:
        """A shallow copy with other values of some attributes. Nothing is checked."""
        result = copy.copy(self)
        assert attributes.keys() <= vars(self).keys(), "ConceptData has no such attribute"
        vars(result).update(attributes)
        return result

    def with_classes(self, classes: list[Any], owner: str) -> Self:
        """The same examples, indexed by the classes of `owner`, which may have more of them."""
        if classes == self.classes:
            return self
        position = {name: at for at, name in enumerate(classes)}
        used = [self.classes[index] for index in np.flatnonzero(self.class_members().sum(axis=0))]
        if unknown := [name for name in used if name not in position]:
            raise CbmError(
                f"The data has the labels {some(unknown)}, and {owner} has only the classes "
                f"{some(classes)}. Give both the same `classes`."
            )
        indices = np.array([position.get(name, -1) for name in self.classes], np.int32)
        changes: dict[str, Any] = {"class_texts": None, "class_concepts": []}
        if set(classes) <= set(self.classes):
            order = [self.classes.index(name) for name in classes]
            changes["class_texts"] = None if self.class_texts is None else self.class_texts[order]
            changes["class_concepts"] = [
                self.class_concepts[i] for i in order if self.class_concepts
            ]
        return self.with_positions(classes, indices).with_(**changes)

    def with_positions(self, classes: list[Any], positions: np.ndarray) -> Self:
        """Indexed by `classes`, given where each of its own is among them, or -1 if nowhere."""
        y = self.task.reindexed(self.source_labels, positions, len(classes))
        return self.with_(classes=classes, source_labels=y)

    def for_model(self, classes: list[Any], task: Task) -> Self:
        """The same examples, indexed by the classes of a model that must have the same task."""
        self.task.require(task, "the model")
        return self.with_classes(classes, "the model")


def _per_example(given: Mapping[str, Any], count: int) -> dict[str, np.ndarray]:
    sources: dict[str, np.ndarray] = {}
    for name, array in given.items():
        sources[name] = checks.as_numbers(array, name)
        axes: dict[str, int | None] = {"examples": count, **dict.fromkeys(_AXES[name])}
        if name == "patches" and "embeddings" in sources:
            axes["dimensions"] = sources["embeddings"].shape[-1]
        checks.require_shape(sources[name], name, axes)
        checks.require_finite(sources[name], name)
    return sources


def _text_matrix(array: Any, name: str, axes: dict[str, int | None]) -> np.ndarray | None:
    if array is None:
        return None
    result = np.array(checks.as_numbers(array, name), np.float32)
    checks.require_shape(result, name, axes)
    checks.require_finite(result, name)
    if len(zero := np.flatnonzero(~result.any(axis=1))):
        raise CbmError(f"{name}[{zero[0]}] is all zeros, so it has no direction. Embed it again.")
    return result


def _lacks(name: str) -> MissingDataError:
    return MissingDataError(f"The data has no {name}. Give ConceptData({name}=…).")


def _concept_count(concept_labels: Any, texts: Any, class_attributes: Any) -> int:
    for array, axis in ((concept_labels, -1), (texts, 0), (class_attributes, -1)):
        if array is not None and np.ndim(array):
            return np.shape(array)[axis]
    return 0
