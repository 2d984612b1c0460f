"""Right and wrong decisions, whether an image has one class or several labels.

The scripts get both as lists of classes, so that one class is a list of one.
"""

import numpy as np

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.origin import Json
from cbm_jax.report.survey import Survey
from cbm_jax.strata import sorted_place

_CONFUSIONS = 5


def as_lists(survey: Survey, encoded: np.ndarray) -> list[list[int]]:
    """For each image, the classes that its encoded labels or decisions give it."""
    members = survey.model.task.members(encoded, len(survey.model.classes))
    return [row.tolist() for row in np.split(members.indices, members.indptr[1:-1])]


def spread(survey: Survey, count: int) -> np.ndarray:
    """Positions in the test split, from each class's right and wrong decisions in turn."""
    y, predicted = survey.test.encoded_labels, survey.findings.predicted[survey.main]
    is_wrong = ((predicted != y) & (y != MISSING)).reshape(len(y), -1).any(axis=1)
    shuffled = np.random.default_rng(0).permutation(len(y))
    group = (2 * survey.test.strata + is_wrong)[shuffled]
    turn = sorted_place(group, np.arange(len(y)))
    return shuffled[np.sort(np.argsort(turn, kind="stable")[:count])]


def tallies(survey: Survey, predicted: np.ndarray) -> Json:
    """For each class, how many of its images were `right`, and how it goes wrong.

    `falseAlarms` counts the images that get it and lack it. `confusions` are what its missed images
    most often get in its place, each as `[guess, count]`.
    """
    task, y, classes = survey.model.task, survey.test.encoded_labels, len(survey.model.classes)
    truth, found = task.members(y, classes), task.members(predicted, classes)
    is_known = (y != MISSING).reshape(len(y), -1)
    right, mistaken = truth * found, found * is_known - truth * found
    taken_for = ((truth - right).T @ mistaken).toarray()
    commonest = np.argsort(-taken_for, axis=1, kind="stable")[:, :_CONFUSIONS].tolist()
    return {
        "right": right.sum(axis=0).tolist(),
        "falseAlarms": mistaken.sum(axis=0).tolist(),
        "confusions": [
            [[guess, counts[guess]] for guess in guesses if counts[guess]]
            for guesses, counts in zip(commonest, taken_for.tolist(), strict=True)
        ],
    }
