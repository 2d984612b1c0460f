"""How well each concept's score ranks the images that show it."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cbm_jax.data.table import Table

_ELEMENTS_AT_ONCE = 2**26


class Ranking(NamedTuple):
    """One value for each concept. A measure is NaN where the labels leave it undefined."""

    positives: np.ndarray
    auc: np.ndarray
    average_precision: np.ndarray


class Rank(NamedTuple):
    """The measures of `Ranking`, for a single concept or label."""

    positives: int
    auc: float
    average_precision: float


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


def ranking_columns(
    split: str, scores: Table, present: csr_array, missing: csr_array | None
) -> dict[str, list[float | None]]:
    """`rank_concepts` as columns of a table, with names such as `val_auc`."""
    ranking = rank_concepts(scores, present, missing)
    return {f"{split}_{name}": listed(values) for name, values in ranking._asdict().items()}
