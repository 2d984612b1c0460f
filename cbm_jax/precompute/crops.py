"""Crop to concept: which boxes to embed ahead of training, and cutting them out."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from cbm_jax.data.places import Boxes
from cbm_jax.strata import place_among_equals

_MOST_ELONGATED = 20


def choose_crops(boxes: Boxes, per_image: int, seeds: Sequence[int] | None = None) -> Boxes:
    """Up to `per_image` boxes of each row: a concept uniformly, then one of its boxes uniformly.

    Draws are without replacement, and a concept gets a second crop only once all have one. They
    depend only on the row's own boxes and its seed, by default its number.
    """
    boxes = boxes.take(np.flatnonzero((boxes.corners[:, 2:] > boxes.corners[:, :2]).all(axis=1)))
    draws = np.zeros((len(boxes.row), 2))
    for row, start, count in zip(
        *np.unique(boxes.row, return_index=True, return_counts=True), strict=True
    ):
        rng = np.random.default_rng(row if seeds is None else seeds[row])
        draws[start : start + count] = rng.random((count, 2))
    boxes = boxes.take(np.lexsort((draws[:, 0], boxes.concept, boxes.row)))
    turn = place_among_equals(boxes.row.astype(np.int64) << 32 | boxes.concept)
    boxes = boxes.take(np.lexsort((draws[:, 1], turn, boxes.row)))
    return boxes.take(place_among_equals(boxes.row) < per_image)


def cut(image: Image.Image, corners: np.ndarray) -> Image.Image:
    """The pixels that the box touches. A sliver is widened, or resizing it would fill memory."""
    x0, y0, x1, y1 = corners * np.tile(image.size, 2)
    crop = image.crop((math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)))
    least = math.ceil(max(crop.size) / _MOST_ELONGATED)
    return crop.resize((max(crop.width, least), max(crop.height, least)))
