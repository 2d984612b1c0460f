"""Accuracy and macro F1 of each concept or group, against labels that people gave."""

from collections.abc import Iterator

import numpy as np

from cbm_jax.data.concept_labels import MISSING, ConceptLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import exclusive_groups
from cbm_jax.data.names import concept_key
from cbm_jax.metrics.classification import Tally
from cbm_jax.models.base import Model
from cbm_jax.models.results import AttributeScore, AttributeScores

_ELEMENTS_AT_ONCE = 2**22


def attribute_scores(model: Model, data: ConceptData) -> AttributeScores | None:
    """`None` if the model's concepts have no probabilities, or `data` no true labels of them.

    A group's prediction is its likeliest value. A lone concept is present above one half.
    """
    if not model.has_probabilities or (truth := data.true_labels) is None:
        return None
    labels = truth.labels()
    position = {concept_key(name): at for at, name in enumerate(labels.names)}
    columns = np.array([position.get(concept_key(name), -1) for name in model.concepts])
    attributes = list(_attributes(labels, columns))
    if not attributes:
        return None
    counts = [np.zeros((3, max(len(members), 2)), int) for _, members in attributes]
    for values, evidence in _batches(model, data, labels, columns):
        for total, (_, members) in zip(counts, attributes, strict=True):
            total += _tally(values[:, members], evidence[:, members])
    tallies = [Tally(*total) for total in counts]
    each = [
        AttributeScore(
            name=name,
            values=len(tally.actual),
            labelled=int(tally.actual.sum()),
            accuracy=tally.accuracy,
            macro_f1=tally.macro_f1,
        )
        for (name, _), tally in zip(attributes, tallies, strict=True)
        if tally.actual.any()
    ]
    return AttributeScores(each=each) if each else None


def _attributes(labels: ConceptLabels, columns: np.ndarray) -> Iterator[tuple[str, list[int]]]:
    """Each group or lone concept that the model has, with its columns in `labels`."""
    group_of = {name: g for g in exclusive_groups(labels.groups) for name in g.concepts}
    seen = set()
    for column in dict.fromkeys(columns[columns >= 0].tolist()):
        if (group := group_of.get(labels.names[column])) is None:
            yield labels.names[column], [column]
        elif group.name not in seen:
            seen.add(group.name)
            yield group.name, group.positions(labels.names)


def _batches(
    model: Model, data: ConceptData, labels: ConceptLabels, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The labels, and the model's logits in their order. One that it lacks is never predicted."""
    size, logits = max(1, _ELEMENTS_AT_ONCE // len(labels.names)), model.concept_evidence(data)
    for start in range(0, len(data), size):
        at = np.arange(start, min(start + size, len(data)))
        values = labels.values(data.rows[at])
        evidence = np.full(values.shape, -np.inf, np.float32)
        evidence[:, columns[columns >= 0]] = logits.take(at).to_array()[:, columns >= 0]
        yield values, evidence


def _tally(values: np.ndarray, logits: np.ndarray) -> Tally:
    """Of one group's columns, or of a lone concept's single column."""
    if values.shape[1] == 1:
        known = values[:, 0] != MISSING
        return Tally.of(values[known, 0], (logits[known, 0] > 0).astype(int), 2)
    known = (values == 1).any(axis=1)
    return Tally.of(values[known].argmax(axis=1), logits[known].argmax(axis=1), values.shape[1])
