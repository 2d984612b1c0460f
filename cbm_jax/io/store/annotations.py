"""What a store says of the concepts in images and crops: binary labels, boxes and true places."""

import math
from functools import cache, lru_cache, partial

import numpy as np
from scipy.sparse import csr_array, vstack

from cbm_jax.data.concept_labels import MISSING, Annotations, ConceptLabels, Crops
from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.places import Boxes, Places, iou
from cbm_jax.errors import CbmError
from cbm_jax.io.store.entry import Entry
from cbm_jax.strata import place_among_equals

_SAME_OBJECT_IOU = 0.5
_CROPS_AT_ONCE = 4096
_VALUES_AT_ONCE = 2**26


class StoredAnnotations(Annotations):
    """A store's detections or imported concept labels, with the crops of them if it has any."""

    def __init__(self, entry: Entry, crops: Entry | None = None) -> None:
        self._entry, self._crops = entry, crops
        self.name, self.names = entry.name, entry.recipe["concepts"]
        self.threshold, self.floor = entry.origin["threshold"], entry.origin["floor"]
        self.detector, self.prompts = entry.origin, entry.recipe.get("prompts")
        self.class_concepts = entry.recipe.get("class_concepts", ())
        self._read = lru_cache(maxsize=1)(partial(read_labels, entry))

    def labels(self, threshold: float | None = None) -> ConceptLabels:
        return self._read(self.threshold if threshold is None else threshold)

    def boxes(self, threshold: float | None = None) -> Boxes | None:
        if not self._entry.name.startswith(("detections", "boxes")):
            return None
        return Boxes.from_table(self._entry.table("boxes", threshold))

    def crops(self, threshold: float) -> Crops | None:
        return read_crops(self._crops, self._entry, threshold) if self._crops else None


class StoredTruth(Annotations):
    """A store's true concept labels. They are 0 or 1 already, so no threshold changes them."""

    def __init__(self, entry: Entry) -> None:
        self.name, self.names = entry.name, entry.recipe["concepts"]
        self._read = cache(partial(read_true_labels, entry))

    def labels(self, threshold: float | None = None) -> ConceptLabels:
        return self._read()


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
    cells = (table["row"].to_numpy(), table["concept"].to_numpy())
    return ConceptLabels(names, threshold, _sparse(*cells, (entry.recipe["rows"], len(names))))


def read_true_labels(entry: Entry) -> ConceptLabels:
    values = entry.array("values")
    parts = np.array_split(values, math.ceil(values.size / _VALUES_AT_ONCE))
    present, missing = (
        vstack([csr_array(part == value) for part in parts], format="csr") for value in (1, MISSING)
    )
    return ConceptLabels(entry.recipe["concepts"], 0.5, present, missing, concept_groups(entry))


def concept_groups(truth: Entry) -> list[ConceptGroup]:
    """The attributes whose values are among the entry's concepts."""
    return [ConceptGroup(**group) for group in truth.recipe.get("groups", [])]


def stored_places(entry: Entry) -> Places:
    return Places(entry.recipe["names"], Boxes.from_table(entry.table("boxes")))


def read_crops(entry: Entry, detections: Entry, threshold: float) -> Crops:
    """A crop shows its own concept, and each with a box that is much the same as the crop."""
    stored = Boxes.from_table(entry.table("boxes"))
    usable = np.flatnonzero(stored.score > threshold)
    crops, boxes = stored.take(usable), Boxes.from_table(detections.table("boxes", threshold))
    first, last = (np.searchsorted(boxes.row, crops.row, side) for side in ("left", "right"))
    cells = [(np.arange(len(usable)), crops.concept)]
    for start in range(0, len(usable), _CROPS_AT_ONCE):
        counts = (last - first)[start : start + _CROPS_AT_ONCE]
        crop = np.repeat(start + np.arange(len(counts)), counts)  # with each box of its image
        box = first[crop] + place_among_equals(crop)
        same = iou(crops.corners[crop], boxes.corners[box]) > _SAME_OBJECT_IOU
        cells.append((crop[same], boxes.concept[box[same]]))
    rows, concepts = (np.concatenate(column) for column in zip(*cells, strict=True))
    shape = (len(usable), len(detections.recipe["concepts"]))
    return Crops(entry.array("features"), usable, crops.row, _sparse(rows, concepts, shape))


def _sparse(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> csr_array:
    return csr_array((np.ones(len(rows), bool), (rows, columns)), shape=shape)
