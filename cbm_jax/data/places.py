"""Where concepts truly are in the images, according to people."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cbm_jax.data.boxes import Boxes
from cbm_jax.data.checks import as_numbers, require_shape
from cbm_jax.data.names import concept_key
from cbm_jax.data.parts import ConceptParts, singular
from cbm_jax.errors import CbmError

_SIDE = re.compile(r"^(?:left|right) ")
# CUB's attributes and its part locations use different words.
_ALSO_CALLED = {
    "beak": ("bill",),
    "back": ("upperpart",),
    "belly": ("underpart",),
    "breast": ("underpart",),
    "crown": ("head",),
}


class Places(NamedTuple):
    """Points or boxes, each of a concept ("red wings") or of a part ("left wing").

    `boxes.concept` indexes `names`. A point is a box with no area.
    """

    names: list[str]
    boxes: Boxes

    @classmethod
    def from_array(cls, array: Any, examples: int, concepts: list[str]) -> "Places":
        """From examples × concepts × 2 (points) or 4 (boxes), with NaN for no place."""
        values = as_numbers(array, "concept_places").astype(np.float32)
        width = 4 if values.shape[-1:] == (4,) else 2
        axes = {"examples": examples, "concepts": len(concepts), "coordinates": width}
        require_shape(values, "concept_places", axes)
        row, concept = np.nonzero(~np.isnan(values).any(axis=-1))
        corners = np.tile(values[row, concept], 4 // width)
        is_wrong = ((corners < 0) | (corners > 1)).any(axis=1)
        is_wrong |= (corners[:, 2:] < corners[:, :2]).any(axis=1)
        if is_wrong.any():
            at = row[is_wrong][0], concept[is_wrong][0]
            raise CbmError(
                f"concept_places[{at[0]}, {at[1]}] is {values[at].tolist()}. Give (x, y) or "
                "(x0, y0, x1, y1) as fractions of the image, from 0 to 1."
            )
        return cls(concepts, Boxes(row, concept, np.ones(len(row), np.float32), corners))

    def of_concepts(self, concepts: Sequence[str], parts: ConceptParts) -> Boxes:
        """The places of `concepts`, by position: those under its own name, or else its part's."""
        by_name, by_part = defaultdict(list), defaultdict(list)
        for at, key in enumerate(map(concept_key, self.names)):
            by_name[key].append(at)
            part = singular(_SIDE.sub("", key))
            for name in (part, *_ALSO_CALLED.get(part, ())):
                by_part[name].append(at)
        counts = np.bincount(self.boxes.concept, minlength=len(self.names))
        boxes_of_name = np.split(np.argsort(self.boxes.concept, kind="stable"), counts.cumsum())
        found = []
        for at, (concept, part) in enumerate(zip(concepts, parts.of_concept, strict=True)):
            for name in by_name.get(concept_key(concept)) or by_part[parts.names[part]]:
                matching = self.boxes.take(boxes_of_name[name])
                found.append(matching._replace(concept=np.full(len(matching.row), at)))
        return Boxes.concatenate(found).in_order()
