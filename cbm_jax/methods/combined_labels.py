"""Soft concept labels that combine a class's list, an image–text model and a detector.

Each is good at something else. The list knows what a class usually has, and nothing of this
image. The image–text model sees colours and textures. The detector finds parts, but scores "red
wings" and "black wings" almost alike. So each model's score of a concept is *contrasted*: it
counts only as far as it exceeds the scores of the concept's rivals, those of the same part.

A list may be wrong, so each of its entries is checked against the photos first.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit
from scipy.stats import mannwhitneyu

from cbm_jax.data.places import Boxes

# The log-odds of a concept before any model has seen the image.
_LISTED, _UNLISTED, _CLASS_UNKNOWN = 1.0, -3.5, -2.0
# How far one standard deviation of the models' evidence moves them.
_EVIDENCE_BESIDE_LISTS, _EVIDENCE_ALONE = 1.25, 1.5
_DETECTOR_WEIGHT = 1 / 3  # against the image–text model's 1
# In the check of a list: the weight of the other classes' lists, and the ridge of that regression.
_OTHER_LISTS_WEIGHT, _RIDGE = 4.0, 2.0
_UNLISTED_QUANTILE, _MOST_DOUBTED, _SIGNIFICANCE = 0.7, 1 / 3, 1e-3
_USUAL_EVIDENCE, _LEAST_PHOTOS = 0.7, 5  # of a rightly listed concept; of a class that is checked


class BestBoxes(NamedTuple):
    """The highest-scoring box of each concept in each image. Without one, the score is 0."""

    scores: np.ndarray  # images × concepts
    corners: np.ndarray  # images × concepts × (x0, y0, x1, y1)

    @classmethod
    def of(cls, boxes: Boxes, rows: np.ndarray, n_concepts: int) -> Self:
        """The best boxes of the images in `rows`, which may be in any order and may repeat."""
        distinct, position = np.unique(rows, return_inverse=True)
        boxes = boxes.take(np.isin(boxes.row, distinct)).in_order()
        pairs = boxes.row.astype(np.int64) * n_concepts + boxes.concept
        best = boxes.take(np.unique(pairs, return_index=True)[1])
        scores = np.zeros((len(distinct), n_concepts), np.float32)
        corners = np.zeros((*scores.shape, 4), np.float16)
        at = np.searchsorted(distinct, best.row), best.concept
        scores[at], corners[at] = best.score, best.corners
        return cls(scores[position], corners[position])


class Opinions(NamedTuple):
    """What each source says of some images: arrays of images × concepts, or `None`.

    Attributes:
        listed: whether the concept is in the list of the image's class.
        similarity: the cosine of the image's and the concept's embeddings.
        detection: the logarithm of the best box's score. NaN where the detector was not asked.
    """

    listed: np.ndarray | None = None
    similarity: np.ndarray | None = None
    detection: np.ndarray | None = None


def combine(train: Opinions, parts: np.ndarray, *others: Opinions) -> list[np.ndarray]:
    """The probability of each concept in each image, for `train` and then for each of `others`."""
    probabilities = []
    for split, seen in zip((train, *others), evidence(train, parts, *others), strict=True):
        log_odds = _CLASS_UNKNOWN + _EVIDENCE_ALONE * seen
        if split.listed is not None:
            log_odds = np.where(split.listed, _LISTED, _UNLISTED) + _EVIDENCE_BESIDE_LISTS * seen
        probabilities.append(expit(log_odds).astype(np.float32))
    return probabilities


def evidence(train: Opinions, parts: np.ndarray, *others: Opinions) -> list[np.ndarray]:
    """How strongly the models see each concept in each image, in deviations from their mean.

    Every mean and deviation is that of `train`. `parts` gives the number of each concept's part.
    """
    sizes = [len(next(a for a in split if a is not None)) for split in (train, *others)]
    _, similarity, detection = (
        None if arrays[0] is None else np.concatenate(arrays)
        for arrays in zip(train, *others, strict=True)
    )
    scale = _Standardiser(sizes[0])
    total = np.zeros((sum(sizes), len(parts)), np.float32)
    if similarity is not None:
        total += scale(_less_rivals(scale(similarity), parts))
    if detection is not None:
        # A detector that was asked only about the class's concepts has not scored their rivals.
        detected = scale(detection)
        total += _DETECTOR_WEIGHT * (
            detected if np.isnan(detection).any() else scale(_less_rivals(detected, parts))
        )
    return np.split(scale(total), np.cumsum(sizes)[:-1])


def not_borne_out(
    lists: np.ndarray, members: csr_array, seen: np.ndarray, looks: np.ndarray
) -> np.ndarray:
    """Classes × concepts: the entries of `lists` that the photos speak against.

    Two things speak for an entry. One is that the models see the concept in the class's photos
    more as in the other classes that list it than as in those that do not. The other is that the
    classes which look like this one list it too. An entry is doubted unless their sum is higher
    than for most pairs of a class and a concept that are not listed. None is doubted if the models
    disagree with the lists at large: then it is they that cannot see these concepts.

    Args:
        members: images × classes, 1 where the image has the class.
        seen: images × concepts, from `evidence`.
        looks: images × dimensions, a pretrained model's embeddings.
    """
    sizes = np.maximum(members.sum(axis=0), 1)[:, None]
    mean, centres = (members.T @ each / sizes for each in (seen, _Standardiser(len(looks))(looks)))
    if (
        lists.all()
        or mannwhitneyu(mean[lists], mean[~lists], alternative="greater").pvalue > _SIGNIFICANCE
    ):
        return np.zeros_like(lists)
    listing = lists.sum(axis=0)
    # One made-up class stands among the others that list a concept, as there may be none.
    if_listed = ((mean * lists).sum(axis=0) - mean * lists + _USUAL_EVIDENCE) / (
        listing - lists + 1
    )
    if_not = (mean * ~lists).sum(axis=0) / np.maximum(len(lists) - listing, 1)
    # A kernel ridge regression of the lists on the classes' looks, leaving each class out in turn.
    gram = centres @ centres.T
    gram = gram / (np.diag(gram).mean() or 1) + 1
    inverse = np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))
    expected = (lists - inverse @ lists / np.diag(inverse)[:, None]).clip(min=0)
    support = mean - (if_listed + if_not) / 2 + _OTHER_LISTS_WEIGHT * expected
    doubted = (
        lists
        & (sizes >= _LEAST_PHOTOS)
        & (support < np.quantile(support[~lists], _UNLISTED_QUANTILE))
    )
    return doubted & (doubted.sum() <= _MOST_DOUBTED * lists.sum())


@dataclass(frozen=True)
class _Standardiser:
    """Standardises columns by their first `rows`. NaN, and a constant column, become 0."""

    rows: int

    def __call__(self, values: np.ndarray) -> np.ndarray:
        sample = np.ma.masked_invalid(values[: self.rows])
        mean, std = sample.mean(0, float).filled(0), sample.std(0, float).filled(0)
        scale = np.divide(1, std, out=np.zeros_like(std), where=std > 1e-6)
        return np.nan_to_num((values - mean.astype(np.float32)) * scale.astype(np.float32))


def _less_rivals(scores: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Each score minus the mean score of the concepts of the same part.

    The mean of all concepts counts as one more member of every part. So a concept that is alone
    in its part is set against all the others, and two rivals are not forced to be opposites.
    """
    concepts = np.arange(len(parts))
    membership = csr_array((np.ones(len(parts), np.float32), (concepts, parts)))
    totals = scores @ membership + scores.mean(axis=1, keepdims=True)
    return scores - (totals / (membership.sum(axis=0) + 1))[:, parts]
