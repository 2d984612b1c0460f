"""Whether a concept's score says anything that the image's class does not."""

from typing import Literal, NamedTuple

import numpy as np
import scipy  # loads its slow `stats` on first use

from cbm_jax.data.concept_labels import MISSING

Verdict = Literal["concept", "class detector", "no signal", "undecided"]

_Z = 1.96
_REAL_AUC = 0.6  # the least that counts as seeing the concept
_CHANCE_AUC = 0.65  # an interval within this of one half is near enough to chance
_SOME_CLASS, _MOSTLY_CLASS = 0.1, 0.5
_RESAMPLES = 4000
_BINS, _SHUFFLES = 5, 4


class WithinClass(NamedTuple):
    """A concept's AUC among images of one class. It and its `error` are NaN without `pairs`."""

    pairs: int
    auc: float
    error: float


def class_variance(score: np.ndarray, y: np.ndarray) -> float:
    """The share of the variance between classes, less what chance would put there (ε²)."""
    _, y, sizes = np.unique(y, return_inverse=True, return_counts=True)
    total = np.var(score, ddof=1, dtype=float) if len(y) > len(sizes) else 0
    if not total:
        return np.nan
    within = np.square(score - (np.bincount(y, score) / sizes)[y]).sum() / (len(y) - len(sizes))
    return max(float(1 - within / total), 0.0)


def within_class_auc(score: np.ndarray, present: np.ndarray, y: np.ndarray) -> WithinClass:
    """How often an image with the concept outscores one of its own class without it.

    The error is that of the stratified rank-sum test, which is largest at an AUC of one half.
    """
    rows = np.isin(y, y[present])
    score, present, y = score[rows], present[rows], np.unique(y[rows], return_inverse=True)[1]
    sizes, positives = np.bincount(y), np.bincount(y, present)
    pairs = positives * (sizes - positives)
    if not pairs.sum():
        return WithinClass(0, np.nan, np.nan)
    rank = scipy.stats.rankdata
    ranks = rank(y * (len(y) + 1) + rank(score)) - (np.cumsum(sizes) - sizes)[y]
    ordered = ranks[present].sum() - (positives * (positives + 1) / 2).sum()
    error = np.sqrt((pairs * (sizes + 1) / 12).sum())
    return WithinClass(int(pairs.sum()), float(ordered / pairs.sum()), float(error / pairs.sum()))


def verdict(variance: float, within: WithinClass) -> Verdict:
    low, high = within.auc - _Z * within.error, within.auc + _Z * within.error
    if within.auc >= _REAL_AUC and low > 0.5:
        return "concept"
    if not 1 - _CHANCE_AUC < low < high < _CHANCE_AUC:
        return "undecided"
    if low <= 0.5 <= high:
        return "class detector" if variance >= _SOME_CLASS else "no signal"
    return "class detector" if variance >= _MOSTLY_CLASS else "undecided"


def bootstrap_intervals(values: np.ndarray, seed: int) -> np.ndarray:
    """The 95% interval of the mean of each column, resampling the rows: 2 × columns."""
    kinds, counts = np.unique(values, axis=0, return_counts=True)
    draws = np.random.default_rng(seed).multinomial(len(values), counts / len(values), _RESAMPLES)
    return np.percentile(draws @ kinds / len(values), (2.5, 97.5), axis=0)


def leaks(scores: np.ndarray, labels: np.ndarray, y: np.ndarray, seed: int) -> tuple[float, float]:
    """CTL and ICL (Parisini et al. 2025), as means over the concepts and over their pairs.

    They are the mutual information of a concept's score with the class, and with another concept's
    score, beyond that of the true labels. Each is a share of the true entropies. Scores are put in
    bins of equal counts, and the information that shuffled rows show by chance is taken off.
    """
    known = labels != MISSING
    bins = (scipy.stats.rankdata(scores, "min", axis=0) - 1) * _BINS // len(scores)
    learnt = (bins[..., None] == np.arange(_BINS)) & known[..., None]
    true = labels[..., None] == np.arange(2)
    classes = (y[:, None] == np.unique(y))[:, None]
    shuffles = [np.random.default_rng([seed, at]).permutation(len(y)) for at in range(_SHUFFLES)]

    def beyond_chance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _information(a, b) - np.mean([_information(a, b[s]) for s in shuffles], axis=0)

    of_class = beyond_chance(learnt, classes) - beyond_chance(true, classes)
    of_pairs = beyond_chance(learnt, learnt) - beyond_chance(true, true)
    entropy = np.diag(_information(true, true))
    scale = np.sqrt(np.outer(entropy, entropy)) * ~np.eye(len(entropy), dtype=bool)
    pairs = of_pairs[scale > 0].clip(min=0) / scale[scale > 0]
    ctl = of_class.clip(min=0).mean() / (_information(classes, classes).item() or 1)
    return float(ctl), float(pairs.mean()) if len(pairs) else 0.0


def _information(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each variable of `a` with each of `b`. Both are rows × variables × values, one-hot."""
    counts = np.einsum("niu,njv->ijuv", a.astype(np.float32), b.astype(np.float32), optimize=True)
    joint = counts / np.maximum(counts.sum(axis=(2, 3), keepdims=True, dtype=float), 1)
    product = joint.sum(axis=3, keepdims=True) * joint.sum(axis=2, keepdims=True)
    return scipy.special.rel_entr(joint, product).sum(axis=(2, 3))
