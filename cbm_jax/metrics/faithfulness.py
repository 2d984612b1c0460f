"""Whether concepts are true of the image: measures against labels and places that people gave.

`labels` are always images × concepts, holding 1, 0 or `MISSING`. A missing label is left out.
"""

from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from cbm_jax.data.boxes import Boxes
from cbm_jax.data.concept_labels import MISSING

POINTING_RADIUS = 0.1
"""A concept is placed rightly within this distance of a true point, as a fraction of the image."""


class Share(NamedTuple):
    """A part of a whole. Shares of batches add up with `plus`."""

    part: float = 0.0
    whole: float = 0.0

    def plus(self, other: "Share") -> "Share":
        return Share(self.part + other.part, self.whole + other.whole)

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
