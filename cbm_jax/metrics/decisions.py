"""Whether a few concepts tell the whole of a decision."""

import numpy as np

TOP = 5
_COVERED = 0.95


def keep_largest(weight: np.ndarray, top: int = TOP) -> np.ndarray:
    """`weight` with all but each class's `top` largest, by size, set to zero."""
    rank = np.argsort(np.argsort(-abs(weight), axis=1, kind="stable"), axis=1)
    return np.where(rank < top, weight, 0)


def negated_reasons(scores: np.ndarray, weights: np.ndarray, top: int = TOP) -> tuple[int, int]:
    """How many of the rows' `top` reasons are "NOT", and how many reasons there are.

    `weights` has, for each row of `scores`, the weights of its predicted class.
    """
    reasons = keep_largest(scores * weights, top) != 0
    return int((reasons & (scores < 0)).sum()), int(reasons.sum())


def contributing_concepts(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """NCC: for each row, the fewest concepts that make 95% of its absolute contributions."""
    running = np.cumsum(-np.sort(-abs(scores * weights), axis=1), axis=1, dtype=float)
    total = running[:, -1:]
    return (running < _COVERED * total).sum(axis=1) + (total[:, 0] > 0)
