"""Crop to concept: which boxes to embed ahead of training, and cutting them out."""

import math

import numpy as np
from PIL import Image

from cbm_jax.data.boxes import Boxes

_MOST_ELONGATED = 20


def choose_crops(boxes: Boxes, per_image: int) -> Boxes:
    """Up to `per_image` boxes of each row: a concept uniformly, then one of its boxes uniformly.

    Draws are without replacement, and a concept gets a second crop only once all have one.
    """
    rng = np.random.default_rng(0)
    boxes = boxes.take(np.flatnonzero((boxes.corners[:, 2:] > boxes.corners[:, :2]).all(axis=1)))
    boxes = boxes.take(np.lexsort((rng.random(len(boxes.row)), boxes.concept, boxes.row)))
    turn = _place_in_run(boxes.row.astype(np.int64) << 32 | boxes.concept)
    boxes = boxes.take(np.lexsort((rng.random(len(turn)), turn, boxes.row)))
    return boxes.take(_place_in_run(boxes.row) < per_image)


def cut(image: Image.Image, corners: np.ndarray) -> Image.Image:
    """The pixels that the box touches. A sliver is widened, or resizing it would fill memory."""
    x0, y0, x1, y1 = corners * np.tile(image.size, 2)
    crop = image.crop((math.floor(x0), math.floor(y0), math.ceil(x1), math.ceil(y1)))
    least = math.ceil(max(crop.size) / _MOST_ELONGATED)
    return crop.resize((max(crop.width, least), max(crop.height, least)))


def _place_in_run(keys: np.ndarray) -> np.ndarray:
    """For sorted keys, how many equal ones come before each."""
    return np.arange(len(keys)) - np.searchsorted(keys, keys)
