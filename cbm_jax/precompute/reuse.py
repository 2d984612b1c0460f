"""What a model has already said about the same pictures, in any generation of a store.

Pictures are known by the digest of their files, so one that was moved or renamed is found too.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from cbm_jax.data.names import readable_class_name
from cbm_jax.data.origin import Json
from cbm_jax.data.places import Boxes
from cbm_jax.io.store.entry import (
    PARTIAL,
    Entry,
    Parts,
    PlannedEntry,
    changed_preprocessing,
    finished_chunks,
    is_partial,
)
from cbm_jax.io.store.store import Store
from cbm_jax.progress import Advance
from cbm_jax.strata import sorted_place


class Piece(NamedTuple):
    """An entry, or a chunk of one that was never finished, with the items that it covers."""

    store: Store
    recipe: Json
    entry: Entry
    items: range


class ResultIndex:
    """For each key, the piece that has its result, and the result's place there."""

    def __init__(
        self, pieces: Iterable[Piece], keys: Callable[[Piece], Iterable[Hashable]]
    ) -> None:
        self._pieces = list(pieces)
        self._places = {
            key: (number, place)
            for number, piece in enumerate(self._pieces)
            for place, key in enumerate(keys(piece))
        }

    def find(
        self, items: range, key: Callable[[int], Hashable]
    ) -> Iterator[tuple[Piece, np.ndarray, np.ndarray]]:
        """Each piece that has some of `items`, which those are, and their places in it."""
        pairs = defaultdict(list)
        for item in items if self._places else ():
            if found := self._places.get(key(item)):
                pairs[found[0]].append((item, found[1]))
        for number, matches in pairs.items():
            which, places = np.array(matches).T
            yield self._pieces[number], which, places


def covered_rows(store: Store, recipe: Json) -> np.ndarray:
    """A mask of the rows that a recipe is for: all, or all but the test split, or `per_class`.

    The pictures' digests choose those of a class, so that a few new pictures change few of them.
    """
    covered = np.full(len(store), not is_partial(recipe))
    if not covered.all():
        digests, most = store.rows["digest"].to_numpy(), recipe.get("per_class", len(store))
        for split in map(store.split, ("train", "val")):
            rows = np.array(split, int)
            covered[rows] = sorted_place(store.labels[rows], digests[rows].astype(str)) < most
    return covered


def pictures_left(store: Store, plan: PlannedEntry) -> int:
    """How many of the plan's pictures no entry or chunk with its settings has seen.

    No model is loaded, so its weights are taken to be the same.
    """
    any_rows, seen = dict.fromkeys((*PARTIAL, "rows")), set[str]()
    for other in store.generations():
        pieces = [(entry.recipe, range(len(other))) for entry in other.entries(plan.kind)]
        chunks = finished_chunks(other.folder, plan.kind)
        pieces += [(begun["recipe"], at) for begun, _, at in chunks]
        for recipe, alike in groupby(pieces, itemgetter(0)):
            if recipe | any_rows == plan.recipe | any_rows and other.bits == store.bits:
                asked = _asked_digests(other, recipe)
                seen.update(*(asked[at.start : at.stop] for _, at in alike))
    return sum(digest not in seen for digest in _asked_digests(store, plan.recipe) if digest)


def _asked_digests(store: Store, recipe: Json) -> np.ndarray:
    """Each row's digest, or an empty one if the recipe is not for that row."""
    digests = np.where(covered_rows(store, recipe), store.rows["digest"].to_numpy(), "")
    return digests[: recipe.get("rows")]


def known_rows(
    store: Store, plan: PlannedEntry, origin: Json
) -> Callable[[range, dict[str, np.ndarray]], None]:
    """Copies into a chunk's arrays the rows that are known, `readable` included."""

    def keys(piece: Piece) -> Iterator[Hashable]:
        digests = _digests(piece.store, piece.items)
        return (
            d if ok else None for d, ok in zip(digests, piece.entry.array("readable"), strict=True)
        )

    same = {*plan.recipe, "projected", "resize", "stretched"} - {*PARTIAL}
    known = ResultIndex(_pieces(store, plan, origin, same), keys)

    def copy(rows: range, parts: dict[str, np.ndarray]) -> None:
        for piece, items, places in known.find(rows, lambda row: _digest(store, row)):
            for name, part in parts.items():
                part[items - rows.start] = piece.entry.array(name)[places]

    return copy


def known_boxes(
    store: Store, plan: PlannedEntry, origin: Json
) -> Callable[[range], dict[int, Boxes]]:
    """Gives the boxes of the rows whose picture has been asked the very same question."""
    numbers: dict[Hashable, int] = {}

    def questions(of: Store, recipe: Json) -> list[int]:
        return [numbers.setdefault(prompt, len(numbers)) for prompt in _prompts(of, recipe)]

    def keys(piece: Piece) -> Iterator[Hashable]:
        rows = piece.items[: piece.recipe["rows"] - piece.items.start]
        by_class = questions(piece.store, piece.recipe)
        asked = [by_class[label] for label in piece.store.labels[rows]]
        covered = covered_rows(piece.store, piece.recipe)[rows]
        pairs = zip(_digests(piece.store, rows), asked, strict=True)
        return (pair if was_asked else None for pair, was_asked in zip(pairs, covered, strict=True))

    known = ResultIndex(_pieces(store, plan, origin, ("model", "files", "floor", "inputs")), keys)
    by_class = questions(store, plan.recipe)

    def boxes(rows: range) -> dict[int, Boxes]:
        found = {}
        pieces = known.find(rows, lambda row: (_digest(store, row), by_class[store.labels[row]]))
        for piece, items, places in pieces:
            old_rows = piece.items.start + places
            old = Boxes.from_table(piece.entry.table("boxes", rows=old_rows))
            renumbered = _renumbering(piece.recipe, plan.recipe)
            spans = (np.searchsorted(old.row, old_rows, side) for side in ("left", "right"))
            for row, first, last in zip(items.tolist(), *spans, strict=True):
                part = old.take(slice(first, last))
                found[row] = part._replace(
                    row=np.full(last - first, row), concept=renumbered[part.concept]
                )
        return found

    return boxes


def masked_detections(store: Store, plan: PlannedEntry) -> Entry | None:
    """The class-conditional entry that `plan` asks for, if the store has boxes to take it from.

    OWL-ViT and OWLv2 score each concept on its own, and are not told the class. Asking about a
    class's concepts therefore gives exactly those concepts' share of the boxes of all concepts.
    Grounding DINO reads the whole prompt at once, so this does not hold for it.
    """
    if (source := detections_to_mask(store, plan.recipe)) is None:
        return None
    names = plan.recipe["concepts"]
    renumbered = _renumbering(source.recipe, plan.recipe)
    is_listed = np.zeros((len(store.classes), len(names) + 1), bool)  # the last column is for -1
    for row, listed in zip(is_listed, plan.recipe["class_concepts"], strict=True):
        row[listed] = True

    def compute(rows: range, advance: Advance) -> Parts:
        boxes = Boxes.from_table(source.table("boxes", rows=np.array(rows)))
        boxes = boxes._replace(concept=renumbered[boxes.concept])
        advance(len(rows))
        kept = boxes.take(is_listed[store.labels[boxes.row], boxes.concept])
        return {"boxes": kept.in_order().to_table()}

    label = "Taking each class's boxes from those of all concepts"
    return plan.fill(source.origin, plan.recipe["rows"], compute, label)


def detections_to_mask(store: Store, recipe: Json) -> Entry | None:
    return next((entry for entry in store.entries("detections") if _covers(entry, recipe)), None)


def _covers(entry: Entry, asked: Json) -> bool:
    held = entry.recipe
    processor = entry.origin.get("preprocessing", {}).get("image_processor_type", "")
    return (
        (held.get("prompts"), asked["prompts"]) == ("all", "class")
        and processor.lower().startswith("owl")
        and all(held.get(key) == asked[key] for key in ("model", "files", "floor"))
        and held["rows"] >= asked["rows"]
        and set(held["concepts"]) >= set(asked["concepts"])
    )


def _renumbering(old: Json, new: Json) -> np.ndarray:
    """For each concept of the `old` recipe, its position in the `new` one, or -1."""
    position = {name: at for at, name in enumerate(new["concepts"])}
    return np.array([position.get(name, -1) for name in old["concepts"]])


def known_crops(
    store: Store, plan: PlannedEntry, origin: Json, crops: Boxes
) -> Callable[[range], dict[int, np.ndarray]]:
    """Gives the features of those of `crops` whose box has been cut from the same picture."""

    def key(of: Store, boxes: Boxes, at: int) -> Hashable:
        return _digest(of, boxes.row[at]), boxes.corners[at].tobytes()

    def keys(piece: Piece) -> Iterator[Hashable]:
        boxes = Boxes.from_table(piece.entry.table("boxes"))
        return (key(piece.store, boxes, at) for at in range(len(boxes.row)))

    known = ResultIndex(_pieces(store, plan, origin, ("features",)), keys)

    def features(which: range) -> dict[int, np.ndarray]:
        found: dict[int, np.ndarray] = {}
        for piece, items, places in known.find(which, lambda at: key(store, crops, at)):
            found.update(zip(items.tolist(), piece.entry.array("features")[places], strict=True))
        return found

    return features


def _pieces(store: Store, plan: PlannedEntry, origin: Json, same: Iterable[str]) -> Iterator[Piece]:
    """The pieces that the loaded model made, whose recipes match `plan`'s in the keys `same`."""

    def fits(recipe: Json, made_by: Json) -> bool:
        return (
            all(recipe.get(key) == plan.recipe.get(key) for key in same)
            and made_by["weights"] == origin["weights"]
            and not changed_preprocessing(made_by, origin)
        )

    for other in store.generations():
        if other.bits != store.bits:  # the same files, but other pixels
            continue
        for entry in other.entries(plan.kind):
            if fits(entry.recipe, entry.origin):
                yield Piece(other, entry.recipe, entry, range(len(other)))
        if other is not store:  # this generation's chunks may be another writer's, soon joined
            for begun, chunk, items in finished_chunks(other.folder, plan.kind):
                if fits(begun["recipe"], begun["origin"]):
                    yield Piece(other, begun["recipe"], chunk, items)


def _prompts(store: Store, recipe: Json) -> list[Hashable]:
    """What the detector is asked about each class."""
    names = recipe["concepts"]
    if recipe["prompts"] == "all":
        return [tuple(names)] * len(store.classes)
    lists = zip(store.classes, recipe["class_concepts"], strict=True)
    return [(readable_class_name(name), tuple(names[i] for i in listed)) for name, listed in lists]


def _digests(store: Store, rows: range) -> list[str]:
    return store.rows["digest"][rows.start : rows.stop].to_pylist()


def _digest(store: Store, row: int) -> str:
    return store.rows["digest"][row].as_py()
