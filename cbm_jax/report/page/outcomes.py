"""Right and wrong decisions, whether an image has one class or several labels.

The scripts get both as lists of classes, so that one class is a list of one.
"""

import numpy as np

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.origin import Json
from cbm_jax.report.survey import Survey

_CONFUSIONS = 5


def as_lists(encoded: np.ndarray) -> list[list[int]]:
    """From a class for each image, or from images × labels with 1 where a label is present."""
    if encoded.ndim == 1:
        return encoded[:, None].tolist()
    return [np.flatnonzero(row == 1).tolist() for row in encoded]


def truths(encoded: np.ndarray) -> list[Json]:
    """For each image its true `labels`, and those that are `unknown`."""
    unknown = as_lists((encoded == MISSING).reshape(len(encoded), -1))
    return [{"labels": a, "unknown": b} for a, b in zip(as_lists(encoded), unknown, strict=True)]


def spread(survey: Survey, count: int) -> np.ndarray:
    """Positions in the test split, from each class's right and wrong decisions in turn."""
    y, predicted = survey.test.encoded_labels, survey.findings.predicted[survey.main]
    is_wrong = ((predicted != y) & (y != MISSING)).reshape(len(y), -1).any(axis=1)
    shuffled = np.random.default_rng(0).permutation(len(y))
    group = (2 * survey.test.strata + is_wrong)[shuffled]
    order = np.argsort(group, kind="stable")
    turn = np.empty(len(y), int)
    turn[order] = np.arange(len(y)) - np.searchsorted(group[order], group[order])
    return shuffled[np.sort(np.argsort(turn, kind="stable")[:count])]


def tallies(survey: Survey, predicted: np.ndarray) -> Json:
    """For each class, how many of its images were `right`, and how it goes wrong.

    With one class an image, that is its commonest `confusions`, each `[guess, count]`. With
    several labels, it is the number of `falseAlarms`: images that get the label and lack it.
    """
    y, classes = survey.test.encoded_labels, len(survey.model.classes)
    if survey.model.multilabel:
        counts = (((predicted == 1) & (y == truth)).sum(axis=0).tolist() for truth in (1, 0))
        return dict(zip(("right", "falseAlarms"), counts, strict=True))
    wrong = predicted != y
    pairs, sizes = np.unique(np.column_stack([y, predicted])[wrong], axis=0, return_counts=True)
    commonest: list[list[list[int]]] = [[] for _ in range(classes)]
    for at in np.argsort(-sizes, kind="stable"):
        commonest[pairs[at, 0]].append([int(pairs[at, 1]), int(sizes[at])])
    return {
        "right": np.bincount(y[~wrong], minlength=classes).tolist(),
        "confusions": [guesses[:_CONFUSIONS] for guesses in commonest],
    }
