"""Which concepts of an image a person corrects first."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from cbm_jax.data.concept_labels import MISSING, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.errors import CbmError, MissingDataError, argument
from cbm_jax.methods import METHODS
from cbm_jax.models.batch import Batch
from cbm_jax.models.interventions import OFF, SOMEWHERE, Interventions
from cbm_jax.models.model import Model

ORDERS = ("random", "uncertain", "influential")


class Beliefs(NamedTuple):
    """What one classifier thinks of a batch of images, which decides the order of corrections.

    Attributes:
        logits: images × classes.
        probability: images × concepts, that the concept is present.
        influence: likewise, how much a correction is expected to matter to the decision.
    """

    logits: np.ndarray
    probability: np.ndarray
    influence: np.ndarray

    @classmethod
    def of(cls, batch: Batch, key: str) -> "Beliefs":
        model, (logits, scores) = batch.model, batch.decide(key)
        present = expit(batch.concept_logits(key).astype(float))
        every = np.ones(len(model.concepts), np.int8)
        on, off = (
            batch.decide(key, Interventions.of_states(among_all(model, key, state * every))).scores
            for state in (SOMEWHERE, OFF)
        )
        squared_move = present * (on - scores) ** 2 + (1 - present) * (off - scores) ** 2
        margins = np.asarray(logits - model.calibration(key).thresholds, float)
        weight = np.asarray(model.classifiers[key].linear.weight, float)
        return cls(logits, present, model.task.influence(margins, weight) * squared_move)


def among_all(model: Model, key: str, states: np.ndarray) -> np.ndarray:
    """The states of one classifier's concepts, with the model's others left as they are."""
    result = np.zeros((*states.shape[:-1], len(model.names.concepts)), np.int8)
    result[..., model.classifiers[key].columns] = states
    return result


class Units(NamedTuple):
    """What counts as one correction: a concept, or all the concepts of a group."""

    of_concept: np.ndarray  # for each concept, the position of the first concept of its unit
    is_exclusive: np.ndarray  # for each concept, whether it is in one of the model's own groups

    @classmethod
    def of(cls, model: Model, truth: MatchedLabels, by_group: bool = False) -> "Units":
        """The model's own groups are always units. `by_group` adds those of the labels."""
        groups = [group.positions(model.concepts) for group in model.names.groups]
        is_exclusive = np.isin(
            np.arange(len(model.concepts)), [k for members in groups for k in members]
        )
        for group in truth.labels.groups if by_group else ():
            is_member = np.isin(truth.columns, group.positions(truth.labels.names))
            groups.append(np.flatnonzero(is_member & ~is_exclusive).tolist())
        of_concept = np.arange(len(model.concepts))
        for members in filter(None, groups):
            of_concept[members] = min(members)
        return cls(of_concept, is_exclusive)

    @property
    def has_groups(self) -> bool:
        return bool((self.of_concept != np.arange(len(self.of_concept))).any())

    def pooled(self, operation: np.ufunc, values: Any) -> np.ndarray:
        """… × concepts, with each value replaced by `operation` over the concepts of its unit."""
        if not self.has_groups:
            return values
        order = np.argsort(self.of_concept, kind="stable")
        _, starts = np.unique(self.of_concept[order], return_index=True)
        by_unit = operation.reduceat(values[..., order], starts, axis=-1)
        return by_unit[..., np.unique(self.of_concept, return_inverse=True)[1]]

    def said(self, states: np.ndarray) -> np.ndarray:
        """As evidence: to name a group's value says nothing more by denying its rivals."""
        is_implied = self.is_exclusive & self.pooled(np.maximum, states > 0) & (states < 0)
        return np.where(is_implied, 0, states)


def correction_states(
    beliefs: Beliefs,
    weight: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    rng: np.random.Generator,
    units: Units,
) -> Iterator[np.ndarray]:
    """For each of `ORDERS`, counts × images × concepts of 1 (present), -1 (absent) or 0 (as is).

    Only units that have a weight, and a label in that image, are corrected and counted. No order
    sees a label.
    """
    is_rival = units.is_exclusive & units.pooled(np.maximum, labels == 1)
    known = units.pooled(np.maximum, weight.any(axis=0)) & ((labels != MISSING) | is_rival)
    signs = np.where(labels == 1, np.int8(1), np.int8(-1)) * known
    is_first = units.of_concept == np.arange(len(units.of_concept))
    takes_a_turn = is_first & units.pooled(np.maximum, known)
    uncertainty = units.pooled(np.maximum, -abs(beliefs.probability - 0.5))
    for priority in (
        rng.random(labels.shape),
        uncertainty,
        units.pooled(np.add, beliefs.influence),
    ):
        order = np.where(takes_a_turn, -priority, np.inf).argsort(axis=1, kind="stable")
        yield signs * (order.argsort(axis=1)[:, units.of_concept] < counts[:, None, None])


def true_labels(model: Model, data: ConceptData, split: str) -> MatchedLabels:
    """The true concept labels. A detector's will not do, as it may have been told the class."""
    name = model.provenance.method
    if name in METHODS and not METHODS[name].has_concepts:
        raise CbmError(f"The outputs of a {name} model are not concepts to correct.")
    if (truth := data.true_labels) is None:
        raise MissingDataError(
            f"The {split} data has no true concept labels. Give them as {argument('truth')}."
        )
    return MatchedLabels.of(truth.labels(model.provenance.label_threshold), model.concepts)
