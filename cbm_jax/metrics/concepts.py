"""Whether concepts are true of the image: how they rank it, point and support a decision.

`labels` are always images × concepts, holding 1, 0 or `MISSING`. A missing label is left out.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.stats import rankdata

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.places import Boxes
from cbm_jax.data.table import Table
from cbm_jax.tasks.measures import Rank, listed, rank

_ELEMENTS_AT_ONCE = 2**26
POINTING_RADIUS = 0.1
"""A concept is placed rightly within this distance of a true point, as a fraction of the image."""


class Ranking(NamedTuple):
    """One value for each concept. A measure is NaN where the labels leave it undefined."""

    positives: np.ndarray
    auc: np.ndarray
    average_precision: np.ndarray


def rank_concepts(scores: Table, present: csr_array, missing: csr_array | None = None) -> Ranking:
    """Each concept's AUC and average precision. Only some columns are in memory at a time."""
    band = max(1, _ELEMENTS_AT_ONCE // len(scores))
    results: list[Rank] = []
    for start in range(0, scores.width, band):
        columns = slice(start, start + band)
        values = np.concatenate([rows[:, columns].copy() for _, rows in scores.batches()])
        truth = present[:, columns].toarray()
        known = np.ones_like(truth) if missing is None else ~missing[:, columns].toarray()
        results += (rank(v[k], t[k]) for v, t, k in zip(values.T, truth.T, known.T, strict=True))
    return Ranking(*map(np.array, zip(*results, strict=True)))


def ranking_columns(
    split: str, scores: Table, present: csr_array, missing: csr_array | None
) -> dict[str, list[float | None]]:
    """`rank_concepts` as columns of a table, with names such as `val_auc`."""
    ranking = rank_concepts(scores, present, missing)
    return {f"{split}_{name}": listed(values) for name, values in ranking._asdict().items()}


class Share(NamedTuple):
    """A part of a whole."""

    part: float = 0.0
    whole: float = 0.0

    @property
    def value(self) -> float | None:
        return self.part / self.whole if self.whole else None


def concept_aucs(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray | None = None
) -> np.ndarray:
    """For each concept, how often an image with it outscores one without. NaN if no pair differs.

    With the classes as `groups`, only images of one class are compared. A layer that has learnt
    nothing but the class then gets 0.5, however high its plain AUC is.
    """
    groups = np.zeros(len(scores), int) if groups is None else groups
    order = np.argsort(groups, kind="stable")
    won, pairs = np.zeros((2, scores.shape[1]))
    for rows in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
        present, absent = labels[rows] == 1, labels[rows] == 0
        # Unlabelled images rank last, so they change no other image's rank.
        ranks = rankdata(np.where(present | absent, scores[rows], np.inf), axis=0)
        positives = present.sum(axis=0)
        won += (ranks * present).sum(axis=0) - positives * (positives + 1) / 2
        pairs += positives * absent.sum(axis=0)
    return np.divide(won, pairs, out=np.full_like(won, np.nan), where=pairs > 0)


def true_evidence(shown: np.ndarray, contributions: np.ndarray, labels: np.ndarray) -> Share:
    """The share of the evidence for the predicted classes that rests on a true concept.

    Evidence is a positive contribution of a concept that is `shown` as present. Reasons of the
    form "NOT …" do not count: most concepts are absent, so they would flatter any model.
    """
    evidence = np.where(shown & (labels != MISSING), contributions.clip(min=0), 0)
    return Share(float(evidence[labels == 1].sum()), float(evidence.sum()))


def pointing(points: np.ndarray, labels: np.ndarray, places: Boxes) -> Share:
    """The share of the true concepts with a known place whose point is at that place.

    Args:
        points: images × concepts × (x, y), as fractions of the image.
        labels: which concepts are true. One with a place and no label counts as true.
        places: their `row` and `concept` index `points`. A point must lie inside a box, or within
            `POINTING_RADIUS` of a box with no area. Any one of a concept's places will do.
    """
    places = places.take(labels[places.row, places.concept] != 0)
    point, low, high = points[places.row, places.concept], *np.split(places.corners, 2, axis=1)
    distance = np.linalg.norm(point - np.clip(point, low, high), axis=1)
    is_hit = distance <= np.where((low == high).all(axis=1), POINTING_RADIUS, 0)
    pairs = places.row.astype(np.int64) * points.shape[1] + places.concept
    return Share(len(np.unique(pairs[is_hit])), len(np.unique(pairs)))


class Agreement(NamedTuple):
    """One value for each image that has a known label."""

    matching: np.ndarray  # the share of attributes on which the two agree
    jaccard: np.ndarray  # in both over in either; 1 if neither has any


def agreement(found: np.ndarray, truth: np.ndarray) -> Agreement:
    """Compare two matrices of images × attributes, skipping where `truth` is `MISSING`."""
    known, present = truth != MISSING, truth == 1
    counts = (known, known & (found == present), found & present, known & (found | present))
    total, alike, both, either = (count.sum(axis=1)[known.any(axis=1)] for count in counts)
    return Agreement(alike / total, np.where(either, both / np.maximum(either, 1), 1))
