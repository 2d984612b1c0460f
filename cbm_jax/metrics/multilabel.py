"""Several labels an image: each label's ranking, its threshold, and the decisions at that."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.targets import has_both_values
from cbm_jax.metrics.ranking import rank


@dataclass(frozen=True, kw_only=True)
class LabelScores:
    """Each array has a value for every label, from the images where that label is known.

    A measure is NaN where those images leave it undefined, and then is not in the means.
    """

    known: np.ndarray
    positives: np.ndarray
    right: np.ndarray
    auroc: np.ndarray
    average_precision: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray

    @classmethod
    def of(cls, logits: np.ndarray, targets: np.ndarray, thresholds: Any) -> "LabelScores":
        """`logits` and `targets` are images × labels. A logit above its threshold means present."""
        known, present = targets != MISSING, targets == 1
        found = known & (logits > thresholds)
        columns = zip(logits.T, present.T, known.T, strict=True)
        positives, auroc, average_precision = np.array([rank(z[k], y[k]) for z, y, k in columns]).T
        hits, claimed = (found & present).sum(axis=0), found.sum(axis=0)
        return cls(
            known=known.sum(axis=0),
            positives=positives.astype(int),
            right=(known & (found == present)).sum(axis=0),
            auroc=auroc,
            average_precision=average_precision,
            precision=_ratio(hits, claimed),
            recall=_ratio(hits, positives),
            f1=_ratio(2 * hits, claimed + positives),
        )

    def means(self) -> dict[str, float]:
        """Over the labels; but `accuracy` is over all known pairs of an image and a label."""
        return {
            "auroc": float(np.nanmean(self.auroc)),
            "average_precision": float(np.nanmean(self.average_precision)),
            "macro_f1": float(np.nanmean(self.f1)),
            "accuracy": float(self.right.sum() / self.known.sum()),
        }


def best_thresholds(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each label, the logit above which it is best called present, by F1.

    A label that lacks positive or negative images gets 0, which is a probability of one half.
    """
    thresholds = np.zeros(targets.shape[1], np.float32)
    for label in np.flatnonzero(has_both_values(targets)):
        known = targets[:, label] != MISSING
        thresholds[label] = _best_threshold(logits[known, label], targets[known, label] == 1)
    return thresholds


def _best_threshold(logits: np.ndarray, present: np.ndarray) -> float:
    """Halfway between two neighbouring logits, or 1 below the lowest if all are best present."""
    levels, level_of = np.unique(logits, return_inverse=True)
    claimed = np.bincount(level_of)[::-1].cumsum()[::-1]
    hits = np.bincount(level_of, present)[::-1].cumsum()[::-1]
    best = int((hits / (claimed + present.sum())).argmax())
    if not best:
        return float(levels[0]) - 1
    below, above = levels[best - 1], levels[best]
    middle = (below + above) / 2
    return float(middle if middle < above else below)  # neighbouring floats have no middle


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(part), np.nan), where=whole > 0)
