"""The annotation folders of the original VLG-CBM code: `DATASET_SPLIT/INDEX.json`."""

import hashlib
import json
import re
import unicodedata
from array import array
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbm_jax import progress
from cbm_jax.data.limits import MOST_LIST_BYTES
from cbm_jax.data.names import concept_key, readable_class_name
from cbm_jax.data.origin import Json
from cbm_jax.data.places import Boxes
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io.concepts import ConceptSet, Vocabulary
from cbm_jax.io.files import read_text
from cbm_jax.io.listing import Images
from cbm_jax.io.pictures import is_stored_grey, stored_frame
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.store import Store
from cbm_jax.io.tfds import UNNAMED

_THRESHOLD = 0.15  # the paper's, for Grounding DINO's scores
_FORM = 'Each file is a list: {"img_path": ...}, then objects with label, logit and box.'


class Hits(NamedTuple):
    """One folder's. `boxes.row` is a file's INDEX, and `boxes.concept` an index into `labels`."""

    folder: Path
    paths: list[str | None]
    labels: list[str]
    boxes: Boxes  # in pixels


def store_annotations(
    store: Store, root: Path, concepts: ConceptSet, images: Images | None = None
) -> Entry:
    """Store the hits as detections or, without `images` to measure the boxes by, as labels."""
    if not concepts.classes:
        raise CbmError("The order of annotations is checked by class. Give concepts by class.")
    vocabulary = concepts.vocabulary(store.classes)
    splits = (store.split("train"), store.split("val") or store.split("test"))
    folders = list(zip(_folders(root), splits, strict=False))
    parts = []
    for folder, split in folders:
        rows = _annotated_rows(folder, split, images)
        parts.append(_placed(_read(folder, len(rows)), store, rows, vocabulary))
    boxes = Boxes.concatenate(parts).in_order()
    if not len(boxes.row):
        raise CbmError(f"No label in {root} is one of the concepts. Give the list that made them.")
    digest = hashlib.sha256(b"".join(column.tobytes() for column in boxes)).hexdigest()[:16]
    recipe: Json = {"model": None, "files": [digest], "prompts": "class", "floor": None}
    recipe |= {"rows": folders[-1][1].stop, **vocabulary._asdict()}
    origin = {"model": None, "revision": None, "weights": digest, "threshold": _THRESHOLD}
    origin["floor"] = min(_THRESHOLD, round(float(boxes.score.min()), 3))
    if images is None:
        table = boxes.to_table().select(["row", "concept", "score"])
        return store.plan("labels", recipe).write(origin, {"labels": table})
    table = _as_fractions(boxes, images).to_table()
    return store.plan("detections", recipe).write(origin, {"boxes": table})


def _folders(root: Path) -> list[Path]:
    """`DATASET_train`, and `DATASET_val` if there is one."""
    found = [root] if root.name.endswith("_train") else sorted(root.glob("[!.]*_train"))
    if len(found := [path for path in found if path.is_dir()]) != 1:
        names = some(path.name for path in found) or "no folder"
        raise CbmError(f"{root} holds {names} of the form DATASET_train. Name just one.")
    val = found[0].with_name(found[0].name.removesuffix("train") + "val")
    return [*found, val] if val.is_dir() else found


def _annotated_rows(folder: Path, split: range, images: Images | None) -> list[int]:
    """All of the split, or all but its grey photos, which the authors' copy of CUB leaves out."""
    count = len(list(folder.glob("[!.]*.json")))
    if images is None or count >= len(split):
        return list(split)
    grey = {row for row in split if is_stored_grey(*images.file(row))}
    if count != len(split) - len(grey):
        return list(split)
    warn(
        f"{folder.name} leaves out the grey photos, so they count as showing no concept: "
        f"{some(images.ids[row] for row in sorted(grey))}."
    )
    return [row for row in split if row not in grey]


def _read(folder: Path, size: int) -> Hits:
    names = {path.name for path in folder.glob("[!.]*.json")}
    expected = [f"{index}.json" for index in range(size)]
    if names != set(expected):
        odd = sorted(names - set(expected)) or [name for name in expected if name not in names]
        raise CbmError(
            f"{folder} has {len(names):,} files, and the {size:,} images of its split need 0.json "
            f"to {size - 1}.json ({some(odd, 3)} differ). Give the whole data set, as it is split."
        )
    paths: list[str | None] = []
    labels: dict[str, int] = {}
    keys, numbers = array("i"), array("f")
    with progress.track(f"Reading {folder.name}", size) as advance:
        for index, name in enumerate(expected):
            path, hits = _read_file(folder / name)
            paths.append(path)
            for label, values in hits:
                keys.extend((index, labels.setdefault(label, len(labels))))
                numbers.extend(values)
            advance(1)
    at, measured = np.array(keys).reshape(-1, 2), np.array(numbers).reshape(-1, 5)
    boxes = Boxes(at[:, 0], at[:, 1], measured[:, 0], measured[:, 1:])
    sound = np.isfinite(measured).all(axis=1) & (boxes.score >= 0) & (boxes.score <= 1)
    if len(odd_rows := boxes.row[~(sound & (measured[:, 3:] >= measured[:, 1:3]).all(axis=1))]):
        raise CbmError(
            f"{folder / expected[odd_rows[0]]} has a logit outside 0 to 1, or a box that is not "
            "x0, y0, x1, y1. Restore the file."
        )
    return Hits(folder, paths, list(labels), boxes)


def _read_file(file: Path) -> tuple[str | None, list[tuple[str, list[float]]]]:
    text = read_text(file, MOST_LIST_BYTES)
    try:
        first, *rest = json.loads(text)
        hits = [
            (hit["label"].strip(), list(map(float, [hit["logit"], *hit["box"]]))) for hit in rest
        ]
        if any(len(values) != 5 for _, values in hits):
            raise ValueError("a box has four numbers")
        path = first["img_path"]
        path = path[0] if isinstance(path, list) else path  # Places365's have the label too
        return path and str(path), hits
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise CbmError(f"Cannot read {file} ({error!r}). {_FORM}") from error


def _placed(hits: Hits, store: Store, rows: list[int], vocabulary: Vocabulary) -> Boxes:
    """The hits of concepts, by the store's rows, in the first order that suits the classes."""
    keys = list(map(_key, hits.labels))
    position = {_key(name): at for at, name in reversed(list(enumerate(vocabulary.concepts)))}
    class_keys = [_key(readable_class_name(str(name))) for name in store.classes]
    lists = [{_key(vocabulary.concepts[i]) for i in each} for each in vocabulary.class_concepts]
    shape = (len(lists), len(keys))
    listed = np.array([[key in each for key in keys] for each in lists], bool).reshape(shape)
    named = np.array([[key == name for key in keys] for name in class_keys], bool).reshape(shape)
    known = (listed | named).any(axis=0)
    index, label = hits.boxes.row, hits.boxes.concept

    def misfits(order: np.ndarray) -> np.ndarray:
        """Hits of another class's labels, in files that do not name the image's own class."""
        at = store.labels[order[index]], label
        return np.flatnonzero(known[label] & ~listed[at] & ~np.isin(index, index[named[at]]))

    order = min(_orders(hits, store, rows), key=lambda order: len(misfits(order)))
    if len(odd := misfits(order)):
        row = order[index[odd[0]]]
        raise CbmError(
            f"{len(set(index[odd])):,} files of {hits.folder} do not suit their images: "
            f"{index[odd[0]]}.json has {hits.labels[label[odd[0]]]!r}, and "
            f"{store.rows['id'][row]} is of class {store.classes[store.labels[row]]!r}. Give the "
            "images in torchvision's order, and the concepts that made the annotations."
        )
    if unknown := [name for name, ok in zip(hits.labels, known, strict=True) if not ok]:
        warn(f"Ignored the labels in {hits.folder.name} that are not concepts: {some(unknown)}.")
    concept = np.array([position.get(key, -1) for key in keys], int)[label]
    at = store.labels[order[index]], label
    kept = (concept >= 0) & (listed[at] | ~named[at])
    return hits.boxes._replace(row=order[index], concept=concept).take(kept)


def _orders(hits: Hits, store: Store, rows: list[int]) -> list[np.ndarray]:
    """The ways in which INDEX may number `rows`."""
    ids = store.rows["id"].take(rows).to_pylist()
    if not store.has_images:
        return [np.array(rows)]
    if all(hits.paths):
        return [np.array(rows)[_by_path(hits, ids)]]
    if any(f"/{UNNAMED}" in name for name in ids):
        raise CbmError(
            f"TFDS shuffled {store.images}, and kept no names to restore the order of "
            f"{hits.folder} by. Give the images as class folders or as a CSV."
        )
    places = {row: name.rpartition("/")[::2] for row, name in zip(rows, ids, strict=True)}
    by_class = sorted(rows, key=lambda row: (store.labels[row], places[row]))
    by_name = sorted(rows, key=lambda row: places[row][1])
    return [np.array(order) for order in (by_class, rows, by_name)]


def _by_path(hits: Hits, ids: list[str]) -> np.ndarray:
    """The data set was elsewhere, so only as many last folders count as tell its images apart."""

    def ending(path: object, depth: int) -> tuple[str, ...]:
        return tuple(str(path).replace("\\", "/").split("/")[-depth:])

    depth = next(n for n in count(1) if len({ending(name, n) for name in ids}) == len(set(ids)))
    free = {ending(name, depth): at for at, name in enumerate(ids)}
    found = np.array([free.pop(ending(path, depth), -1) for path in hits.paths])
    if len(odd := np.flatnonzero(found < 0)):
        raise CbmError(
            f"{hits.folder / f'{odd[0]}.json'} is of {hits.paths[odd[0]]!r}, which is repeated or "
            f"is not among the images ({some(ids, 2)}). Keep the data set's own folders and names."
        )
    return found


def _as_fractions(boxes: Boxes, images: Images) -> Boxes:
    """Boxes as fractions of the upright picture. torchvision's are of the picture as stored."""
    corners = np.zeros_like(boxes.corners)
    rows, starts = np.unique(boxes.row, return_index=True)
    for row, start, stop in zip(rows, starts, [*starts[1:], None], strict=True):
        size, orientation = stored_frame(*images.file(row))
        points = (boxes.corners[start:stop].reshape(-1, 2, 2) / size).clip(0, 1)
        points = points[..., ::-1] if orientation >= 5 else points
        mirrored = [orientation in (2, 3, 6, 7), orientation in (3, 4, 7, 8)]
        corners[start:stop] = np.sort(np.where(mirrored, 1 - points, points), axis=1).reshape(-1, 4)
    return boxes._replace(corners=corners)


def _key(label: str) -> str:
    """A key to match labels by, after BERT's tokenizer has dropped accents and moved spaces."""
    return re.sub(r"[^\w+]|_", "", unicodedata.normalize("NFKD", concept_key(label))) or label
