"""Agreement of discovered attributes with the true ones."""

from typing import NamedTuple

import numpy as np

from cbm_jax.data.concept_labels import MISSING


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
