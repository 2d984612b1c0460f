"""Measures of a classifier that every task uses."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

MISSING = -1
"""Stands beside 1 (present) and 0 (absent) for a label that nobody gave."""

_RELIABILITY_BINS = 10


class Rank(NamedTuple):
    """How well a score ranks some examples. A measure is NaN if the labels leave it undefined."""

    positives: int
    auc: float
    average_precision: float


def rank(score: np.ndarray, truth: np.ndarray) -> Rank:
    """The AUC and average precision of one column. Equal scores are one step of the curves."""
    positives, negatives = int(truth.sum()), int((~truth).sum())
    if not positives:
        return Rank(0, np.nan, np.nan)
    order = np.argsort(-score)
    seen = np.append(np.flatnonzero(np.diff(score[order])) + 1, len(score))
    hits = np.cumsum(truth[order])[seen - 1]
    area = np.trapezoid(np.append(0, hits), np.append(0, seen - hits))
    precision = np.diff(hits, prepend=0) @ (hits / seen) / positives
    return Rank(positives, area / (positives * negatives) if negatives else np.nan, precision)


def listed(values: np.ndarray) -> list[float | None]:
    """The values as a list for JSON, with `None` in place of NaN."""
    return [value if np.isfinite(value) else None for value in values.tolist()]


class Tally(NamedTuple):
    """How many rows of each class there are, were predicted, and were predicted rightly."""

    actual: np.ndarray
    predicted: np.ndarray
    right: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, predicted: np.ndarray, classes: int) -> "Tally":
        counted = (y, predicted, y[y == predicted])
        return cls(*(np.bincount(each, minlength=classes) for each in counted))

    @property
    def accuracy(self) -> float:
        return float(self.right.sum() / self.actual.sum())

    @property
    def precision(self) -> np.ndarray:
        return _ratio(self.right, self.predicted)

    @property
    def recall(self) -> np.ndarray:
        return _ratio(self.right, self.actual)

    @property
    def f1(self) -> np.ndarray:
        return _ratio(2 * self.right, self.actual + self.predicted)

    @property
    def macro_f1(self) -> float:
        """The mean F1 of the classes that occur or were predicted."""
        return float(np.nanmean(self.f1))


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(len(part), np.nan), where=whole > 0)


@dataclass(frozen=True, kw_only=True)
class Reliability:
    """Whether probabilities mean what they say. The decisions are put in ten bins of equal width.

    Attributes:
        count: how many decisions fall in each bin that has any.
        confidence: their mean probability.
        accuracy: the share of them that came true.
    """

    count: list[int]
    confidence: list[float]
    accuracy: list[float]

    @classmethod
    def of(cls, probability: np.ndarray, came_true: np.ndarray) -> "Reliability":
        bins = np.minimum(probability * _RELIABILITY_BINS, _RELIABILITY_BINS - 1).astype(int)
        count, *sums = (np.bincount(bins, each) for each in (None, probability, came_true))
        confidence, accuracy = (each[count > 0] / count[count > 0] for each in sums)
        return cls(
            count=count[count > 0].tolist(),
            confidence=confidence.tolist(),
            accuracy=accuracy.tolist(),
        )

    @property
    def error(self) -> float:
        """The expected calibration error: the mean gap between confidence and accuracy."""
        gaps = np.abs(np.subtract(self.confidence, self.accuracy))
        return float(np.average(gaps, weights=self.count))


@dataclass(frozen=True, kw_only=True)
class LabelResult:
    """The figures of one class, or of one of several labels. One that is undefined is `None`.

    Attributes:
        label: its name.
        known: how many images have it or are known to lack it.
        positives: how many have it.
        auroc: the area under its ROC curve.
        average_precision: the area under its curve of precision against recall.
        precision: of the model's decisions, as are `recall` and `f1`.
        threshold: with several labels an image, the probability above which it is predicted.
    """

    label: Any
    known: int
    positives: int
    auroc: float | None
    average_precision: float | None
    precision: float | None
    recall: float | None
    f1: float | None
    threshold: float | None = None


def label_results(
    classes: list[Any], ranks: list[Rank], tally: Tally, **columns: np.ndarray
) -> list[LabelResult]:
    """From a value for each class. `columns` has `known`, and perhaps `threshold`."""
    _, auroc, average_precision = np.array(ranks).T
    columns |= {"positives": tally.actual, "auroc": auroc, "average_precision": average_precision}
    columns |= {"precision": tally.precision, "recall": tally.recall, "f1": tally.f1}
    lists: dict[str, Any] = {name: listed(values) for name, values in columns.items()}
    return [
        LabelResult(label=label, **{name: column[at] for name, column in lists.items()})
        for at, label in enumerate(classes)
    ]


@dataclass(frozen=True, kw_only=True)
class Measures:
    """All that a task measures of one classifier. `Evaluation` describes each."""

    accuracy: float
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    top5_accuracy: float | None = None
    auroc: float | None = None
    reliability: Reliability = field(repr=False)
    labels: list[LabelResult] = field(repr=False)
    confusion: np.ndarray | None = field(default=None, repr=False, compare=False)
