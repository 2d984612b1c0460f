"""Scored boxes: a detector's hits, and the crops chosen among them."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

_CORNERS = ("x0", "y0", "x1", "y1")


class Boxes(NamedTuple):
    """Parallel arrays, sorted by `row`. Corners are fractions of the image's width and height."""

    row: np.ndarray
    concept: np.ndarray
    score: np.ndarray
    corners: np.ndarray

    @classmethod
    def from_table(cls, table: pa.Table) -> Self:
        row, concept, score = (table[name].to_numpy() for name in ("row", "concept", "score"))
        return cls(row, concept, score, np.stack([table[c].to_numpy() for c in _CORNERS], axis=1))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        none = np.zeros(0, np.int32)
        empty = cls(none, none, np.zeros(0, np.float32), np.zeros((0, 4), np.float32))
        return cls(*(np.concatenate(columns) for columns in zip(empty, *parts, strict=True)))

    def to_table(self) -> pa.Table:
        return pa.table(
            {
                "row": self.row.astype(np.int32),
                "concept": self.concept.astype(np.int32),
                "score": self.score.astype(np.float32),
                **dict(zip(_CORNERS, self.corners.T.astype(np.float32), strict=True)),
            }
        )

    def in_order(self) -> Self:
        """The boxes sorted by row, then by concept, then by falling score."""
        return self.take(np.lexsort((-self.score, self.concept, self.row)))

    def take(self, which: np.ndarray | slice) -> Self:
        return type(self)(*(column[which] for column in self))


def iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Intersection over union of corner boxes, broadcast over their leading axes."""

    def area(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.maximum(high - low, 0).prod(axis=-1)

    both = area(np.maximum(first, second)[..., :2], np.minimum(first, second)[..., 2:])
    either = area(first[..., :2], first[..., 2:]) + area(second[..., :2], second[..., 2:]) - both
    return both / np.maximum(either, np.finfo(np.float32).tiny)
