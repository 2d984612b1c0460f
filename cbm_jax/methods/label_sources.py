"""The concept labels that a layer learns from, chosen by `train.labels`."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cbm_jax import progress
from cbm_jax.data.concept_labels import MISSING, Annotations, ConceptLabels, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.limits import require_memory
from cbm_jax.data.names import concept_key
from cbm_jax.data.places import concept_parts
from cbm_jax.errors import CbmError, MissingDataError, argument, some
from cbm_jax.methods.base import Trial
from cbm_jax.methods.combined_labels import BestBoxes, Opinions, combine, evidence, not_borne_out

LabelSource = Literal["combined", "class-blind", "detector", "lists", "truth"]

NEEDS: dict[LabelSource, tuple[str, ...]] = {
    "combined": ("labels", "embeddings", "texts"),
    "class-blind": ("labels", "embeddings", "texts"),
    "detector": ("labels",),
    "lists": ("labels",),  # a store keeps the lists with the detections
    "truth": ("truth",),
}
"""What a store is filled with for each source."""

PROMPTS: dict[LabelSource, Literal["all", "all if cheap"]] = {
    "combined": "all if cheap",
    "class-blind": "all",
}
"""The sources that set a concept against its rivals, which the detector must be asked about."""

_BYTES_A_LABEL = 48  # with its box, and the copies made while the sources are combined


class SoftLabels(NamedTuple):
    """For some examples, each concept's probability, or NaN where nothing is known."""

    names: list[str]
    values: np.ndarray  # examples × concepts
    groups: Sequence[ConceptGroup] = ()
    doubted: Sequence[tuple[Any, str]] = ()  # the entries of the classes' lists that were left out

    def by_row(self, data: ConceptData) -> np.ndarray:
        """The values at the rows that the examples of `data` have in its arrays."""
        spread = np.zeros((data.rows.max() + 1, len(self.names)), np.float32)
        spread[data.rows] = self.values
        return spread

    def rounded(self, data: ConceptData) -> ConceptLabels:
        """As yes-or-no labels of those rows."""
        spread = self.by_row(data)
        missing = csr_array(np.isnan(spread))
        return ConceptLabels(
            self.names, 0.5, csr_array(spread > 0.5), missing if missing.nnz else None, self.groups
        )


def soft_labels(trial: Trial, source: LabelSource) -> tuple[SoftLabels, SoftLabels]:
    """The labels of the trial's training examples, and of its validation examples."""
    names = _concepts(trial.train, source)
    size = _BYTES_A_LABEL * (len(trial.train) + len(trial.val)) * len(names)
    require_memory(size, "Labelling the concepts", "Use fewer concepts or images.")
    splits, groups = (trial.train, trial.val), list[ConceptGroup]()
    doubted: list[tuple[Any, str]] = []
    if source in ("truth", "detector"):
        groups += _annotations(trial.train, source).labels(trial.settings.threshold).groups
        values = [_given(data, source, names, trial.settings.threshold) for data in splits]
    elif source == "lists":
        if (lists := class_lists(trial.train, names)) is None:
            raise MissingDataError("The data has no list of concepts for each class.")
        values = [_listed(lists, data).astype(np.float32) for data in splits]
    else:
        train, val = (_opinions(data, trial.train, source, names) for data in splits)
        if [opinion is None for opinion in train] != [opinion is None for opinion in val]:
            raise MissingDataError("val must have the same embeddings and concept labels as train.")
        parts = concept_parts(names, trial.train.concept_parts).of_concept
        if train.listed is not None:
            lists, doubted = _checked_lists(trial.train, names, *evidence(train, parts))
            train = train._replace(listed=_listed(lists, trial.train))
            val = val._replace(listed=_listed(lists, trial.val))
        values = combine(train, parts, val)
    return SoftLabels(names, values[0], groups, doubted), SoftLabels(names, values[1], groups)


def _checked_lists(
    train: ConceptData, names: list[str], seen: np.ndarray
) -> tuple[np.ndarray, list[tuple[Any, str]]]:
    """The classes' lists without the entries that the photos do not bear out, and those entries."""
    lists = class_lists(train, names)
    assert lists is not None
    field = "embeddings" if "embeddings" in train.sources else next(iter(train.sources))
    looks = np.vstack([rows for _, rows in train.vectors(field)])
    is_doubted = not_borne_out(lists, train.class_members(), seen, looks)
    doubted = [(train.classes[label], names[at]) for label, at in np.argwhere(is_doubted)]
    if doubted:
        progress.say(doubts_text(doubted))
    return lists & ~is_doubted, doubted


def doubts_text(doubted: Sequence[Sequence[Any]], most: int = 4) -> str:
    named = "; ".join(f"“{concept}” for {label}" for label, concept in doubted[:most])
    more = f"; and {len(doubted) - most:,} more, which run.json lists" * (len(doubted) > most)
    return f"These entries of the lists are not believed, as the photos lack them: {named}{more}."


def shuffled_within_classes(trial: Trial, labels: Sequence[SoftLabels]) -> list[SoftLabels]:
    """The training and the validation labels, each image with those of another of its class."""
    rng, shuffled = np.random.default_rng(trial.seed), []
    for split, y in zip(labels, (trial.train.class_indices, trial.val.class_indices), strict=True):
        donor = np.empty(len(y), int)
        donor[np.argsort(y, kind="stable")] = np.lexsort((rng.random(len(y)), y))
        shuffled.append(split._replace(values=split.values[donor]))
    return shuffled


def class_lists(data: ConceptData, names: list[str]) -> np.ndarray | None:
    """Classes × `names`: whether the class's list has the concept. `None` without such lists."""
    known: list[tuple[list[str], Sequence[Sequence[int]]]] = [
        (data.text_names, data.class_concepts)
    ]
    if data.annotations:
        known.append((data.annotations.names, data.annotations.class_concepts))
    for listed_names, lists in known:
        keys = [{concept_key(listed_names[at]) for at in listed} for listed in lists]
        matrix = np.array([[key in listed for key in map(concept_key, names)] for listed in keys])
        if matrix.any() and len(matrix) == len(data.classes):
            return matrix
    return None


def has_class_lists(data: ConceptData) -> bool:
    return class_lists(data, _concepts(data, "lists")) is not None


def best_boxes(data: ConceptData, names: list[str]) -> BestBoxes | None:
    """The detector's best box of each of `names`, if it left any. One it was not asked has none."""
    annotations = data.detections
    if annotations is None or (boxes := annotations.boxes()) is None:
        return None
    position = {concept_key(name): at for at, name in enumerate(names)}
    columns = np.array([position.get(concept_key(name), -1) for name in annotations.names])
    boxes = boxes._replace(concept=columns[boxes.concept])
    return BestBoxes.of(boxes.take(boxes.concept >= 0), data.rows, len(names))


def _listed(lists: np.ndarray, data: ConceptData) -> np.ndarray:
    """Examples × concepts: whether the list of its class, or of any of its labels, has it."""
    return data.class_members() @ lists > 0


def _concepts(data: ConceptData, source: LabelSource) -> list[str]:
    if source in ("truth", "detector"):
        return _annotations(data, source).names
    return data.annotations.names if data.annotations else data.text_names


def _annotations(data: ConceptData, source: LabelSource) -> Annotations:
    if annotations := data.true_labels if source == "truth" else data.annotations:
        return annotations
    raise MissingDataError(f"labels={source!r} needs ConceptData(concept_labels=…), in val too.")


def _given(
    data: ConceptData, source: LabelSource, names: list[str], threshold: float | None
) -> np.ndarray:
    labels = _annotations(data, source).labels(threshold)
    if data.rows.max() >= labels.labelled_rows:
        raise CbmError("The validation rows have no concept labels. Import C_val too.")
    values = MatchedLabels.of(labels, names).values(data.rows)
    return np.where(values == MISSING, np.nan, values).astype(np.float32)


def _opinions(
    data: ConceptData, train: ConceptData, source: LabelSource, names: list[str]
) -> Opinions:
    lists = class_lists(train, names)
    detector = data.annotations or train.few_detections
    is_asked_by_class = detector is not None and detector.prompts == "class"
    if source == "class-blind" and is_asked_by_class:
        raise CbmError(
            "Class-blind labels cannot use a detector that was asked only about each image's own "
            f"class. Give {argument('annotate.prompts', 'all')}."
        )
    listed = None if lists is None or source == "class-blind" else _listed(lists, data)
    detection = _detection(data, names)
    if listed is not None and detection is None and train.few_detections:
        detection = _detection_by_class(data, train, names)
    if detection is not None and is_asked_by_class and listed is not None:
        detection = np.where(listed, detection, np.nan)
    similarity = _similarity(data, train, names)
    if similarity is None and detection is None:
        raise MissingDataError(
            f"{source} labels need an image–text model's embeddings and texts, or a detector's "
            "scores. Give ConceptData(embeddings=…, texts=…), or concept_labels."
        )
    return Opinions(listed, similarity, detection)


def _detection(data: ConceptData, names: list[str]) -> np.ndarray | None:
    if data.annotations is None:
        return None
    if (boxes := best_boxes(data, names)) is None:  # scores that the user brought
        return _given(data, "detector", names, None)
    return _log_scores(boxes, data.annotations)


def _detection_by_class(
    data: ConceptData, train: ConceptData, names: list[str]
) -> np.ndarray | None:
    """Each image gets the mean of the few training images of its class that the detector saw."""
    boxes = best_boxes(train, names)
    if not (boxes and train.few_detections and (is_seen := boxes.scores.any(axis=1)).any()):
        return None
    scores, members = _log_scores(boxes, train.few_detections)[is_seen], data.class_members()
    seen = train.class_members()[is_seen]
    means = seen.T @ (scores - scores.mean(axis=0)) / np.maximum(seen.sum(axis=0), 1)[:, None]
    return (members @ means / np.maximum(members.sum(axis=1), 1)[:, None]).astype(np.float32)


def _log_scores(boxes: BestBoxes, detector: Annotations) -> np.ndarray:
    return np.log(np.maximum(boxes.scores, max(detector.floor, 1e-3)))


def _similarity(data: ConceptData, train: ConceptData, names: list[str]) -> np.ndarray | None:
    if train.texts is None or "embeddings" not in data.sources:
        return None
    position = {concept_key(name): at for at, name in enumerate(train.text_names)}
    if absent := [name for name in names if concept_key(name) not in position]:
        raise MissingDataError(
            f"There is no text embedding of {some(absent, 3)}. Embed the texts of the same concept "
            "file as the detector was given."
        )
    texts = _unit(train.texts[[position[concept_key(name)] for name in names]])
    return np.concatenate([_unit(rows) @ texts.T for _, rows in data.table("embeddings").batches()])


def _unit(vectors: np.ndarray) -> np.ndarray:
    wide = vectors.astype(np.float32)
    return wide / np.maximum(np.linalg.norm(wide, axis=1, keepdims=True), 1e-15)
