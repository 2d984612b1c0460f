"""Places in an image: boxes, the cells of a grid, and where concepts or their parts truly are."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa

from cbm_jax.data.checks import as_numbers, require_shape
from cbm_jax.data.names import concept_key
from cbm_jax.errors import CbmError, some

_CORNERS = ("x0", "y0", "x1", "y1")
Frame = Literal["whole", "centre"] | float
"""What an encoder sees: the picture stretched to a square, or its central square.

A number stands for a smaller central square, and is its side over the picture's shorter side.
"""
# What follows one of these words qualifies the part, as in "barbels around the mouth".
_QUALIFIER = re.compile(
    r" (?:above|along|and|around|at|below|between|for|from|in|near|of|on|over|that|to|under|"
    r"which|with) "
)
_ASPECTS = {"color", "colour", "length", "pattern", "shape", "size", "texture", "type"}
_SIDE = re.compile(r"^(?:left|right) ")
# CUB's attributes and its part locations use different words.
_ALSO_CALLED = {
    "beak": ("bill",),
    "back": ("upperpart",),
    "belly": ("underpart",),
    "breast": ("underpart",),
    "crown": ("head",),
}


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


def patch_corners(size: tuple[int, int], grid: int, frame: Frame) -> np.ndarray:
    """`x0, y0, x1, y1` of each patch, row by row, as fractions of a picture of `size`."""
    share = 1.0 if isinstance(frame, str) else frame
    extent = np.ones(2) if frame == "whole" else share * min(size) / np.array(size)
    row, column = np.divmod(np.arange(grid * grid), grid)
    low = (1 - extent) / 2 + extent * np.column_stack([column, row]) / grid
    return np.hstack([low, low + extent / grid]).round(12)


class ConceptParts(NamedTuple):
    names: list[str]
    of_concept: np.ndarray  # for each concept, its part's position in `names`


def guess_part(concept: str) -> str:
    """The head noun of an English phrase, in the singular, or the attribute before a colon.

    >>> [guess_part(c) for c in ("Red wings", "barbels around the mouth", "has_wing_color::red")]
    ['wing', 'barbel', 'wing']
    """
    phrase = _QUALIFIER.split(concept_key(concept.split(":")[0] or concept))[0]
    words = [word for word in phrase.split() if word not in _ASPECTS] or phrase.split()
    return singular(words[-1])


def singular(word: str) -> str:
    if word.endswith("ies") and len(word) > 4:
        return f"{word[:-3]}y"
    return word[:-1] if re.search(r"..[^isu]s$", word) else word


def concept_parts(concepts: Sequence[str], given: Mapping[str, str] = {}) -> ConceptParts:
    """The part of each concept: as `given`, or else guessed from its name."""
    keys = [concept_key(concept) for concept in concepts]
    stated = {concept_key(concept): singular(concept_key(part)) for concept, part in given.items()}
    if given and not stated.keys() & set(keys):
        raise CbmError(
            f"Parts are given for {some(given, 3)}, but the concepts are {some(concepts, 3)}. "
            "Map each concept's name to its part."
        )
    parts = [stated.get(key) or guess_part(name) for key, name in zip(keys, concepts, strict=True)]
    position = {part: at for at, part in enumerate(dict.fromkeys(parts))}
    return ConceptParts(list(position), np.array([position[part] for part in parts], np.int32))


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
