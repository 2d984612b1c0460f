"""Strata: the groups of rows, such as classes, that a split or a sample keeps in proportion."""

import numpy as np


def rarest_label(present: np.ndarray) -> np.ndarray:
    """A stratum for each row of rows × labels: its rarest label, or with none, the commonest."""
    counts = present.sum(axis=0)
    by_rarity = np.argsort(counts, kind="stable")
    return np.where(present.any(axis=1), by_rarity[present[:, by_rarity].argmax(1)], by_rarity[-1])


def place_among_equals(keys: np.ndarray) -> np.ndarray:
    """For sorted keys, how many equal ones come before each."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)


def sorted_place(strata: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each row's position in its stratum, when that is sorted by `keys`."""
    order = np.lexsort((keys, strata))
    place = np.empty(len(strata), np.int64)
    place[order] = place_among_equals(strata[order])
    return place


def shuffled_place(strata: np.ndarray, seed: int) -> np.ndarray:
    """Each row's position in a shuffle of its stratum."""
    return sorted_place(strata, np.random.default_rng(seed).random(len(strata)))
