"""Binary concept labels of images and of crops, from a store's scores and a threshold."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cbm_jax.data.boxes import Boxes, iou
from cbm_jax.data.entry import Entry
from cbm_jax.errors import CbmError

_SAME_OBJECT_IOU = 0.5
_CROPS_AT_ONCE = 4096


class ConceptLabels(NamedTuple):
    names: list[str]
    threshold: float
    present: csr_array  # labelled rows × concepts; the labelled rows are the store's first


class Crops(NamedTuple):
    features: np.ndarray  # of every stored crop
    usable: np.ndarray  # which of those are above the threshold
    row: np.ndarray  # the image of each of these, sorted
    present: csr_array  # and its labels


def read_labels(entry: Entry, threshold: float | None = None) -> ConceptLabels:
    """A concept is present where it scores above `threshold`, by default its source's own."""
    threshold = entry.origin["threshold"] if threshold is None else threshold
    if threshold < entry.origin["floor"]:
        raise CbmError(
            f"{entry.path} keeps scores above {entry.origin['floor']:g}, so a threshold of "
            f"{threshold:g} would miss some. Raise it, or annotate again with a lower floor."
        )
    table = entry.table("boxes" if entry.name.startswith("detections") else "labels", threshold)
    names = entry.recipe["concepts"]
    marks = (table["row"].to_numpy(), table["concept"].to_numpy())
    return ConceptLabels(names, threshold, _sparse(*marks, (entry.recipe["rows"], len(names))))


def read_crops(entry: Entry, detections: Entry, threshold: float) -> Crops:
    """A crop shows its own concept, and each with a box that is much the same as the crop."""
    stored = Boxes.from_table(entry.table("boxes"))
    usable = np.flatnonzero(stored.score > threshold)
    crops, boxes = stored.take(usable), Boxes.from_table(detections.table("boxes", threshold))
    first, last = (np.searchsorted(boxes.row, crops.row, side) for side in ("left", "right"))
    marks = [(np.arange(len(usable)), crops.concept)]
    for start in range(0, len(usable), _CROPS_AT_ONCE):
        counts = (last - first)[start : start + _CROPS_AT_ONCE]
        crop = np.repeat(start + np.arange(len(counts)), counts)  # with each box of its image
        box = first[crop] + np.arange(len(crop)) - np.searchsorted(crop, crop)
        same = iou(crops.corners[crop], boxes.corners[box]) > _SAME_OBJECT_IOU
        marks.append((crop[same], boxes.concept[box[same]]))
    rows, concepts = (np.concatenate(column) for column in zip(*marks, strict=True))
    shape = (len(usable), len(detections.recipe["concepts"]))
    return Crops(entry.array("features"), usable, crops.row, _sparse(rows, concepts, shape))


def _sparse(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)
