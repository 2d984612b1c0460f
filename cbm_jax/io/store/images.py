"""The store of a set of images: making it, and noticing when the images have changed."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from cbm_jax import progress
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io.listing import Images
from cbm_jax.io.pictures import UnreadableImageError, brightest_deep_pixel
from cbm_jax.io.store.store import Store, digest_of_rows

_SAMPLED_FOR_DEPTH = 64
_USUAL_DEPTHS = (8, 10, 12, 14)


def store_images(images: Images, path: Path) -> Store:
    """The store of these images at `path`. If they have changed, a new generation of it."""
    if images.root and path.resolve().is_relative_to(images.root.resolve()):
        raise CbmError(f"{path} would be inside the image folder. Name a place outside it.")
    store = Store(path) if Store.exists(path) else None
    if store is not None and not store.has_images:
        raise CbmError(f"{path} was not made from images. Name a new store.")
    _check_depth(images)
    is_in_place = store is not None and store.images == images.location
    rows = _rows(images, store.rows if store is not None and is_in_place else None)
    if store is None:
        sizes = ", ".join(f"{size:,} {split}" for split, size in images.sizes.items() if size)
        kind = "classes" if images.targets is None else "labels"
        progress.say(
            f"New store of {len(images.classes):,} {kind} ({some(images.classes, 3)}): {sizes}"
        )
        store = Store.create(path, images.classes, images.sizes, rows, images.location)
    if store.digest != digest_of_rows(images.classes, images.sizes, rows):
        changes = _changes(store, images, rows)
        progress.say(f"The images of {path} have changed ({changes}). Earlier work is kept.")
        store = store.renew(images.classes, images.sizes, rows, images.location)
    store.note_images(images.location, rows)
    store.warn_of_copies()
    return store


def _rows(images: Images, known: pa.Table | None) -> pa.Table:
    """The store's table of rows.

    A column that is not needed is left out, so that the rows keep the digest they always had.
    """
    columns = {"id": images.ids, "label": pa.array(images.labels, pa.int32())}
    columns |= images.contents(known)
    if images.groups is not None:
        columns["group"] = images.groups
    if images.targets is not None:
        columns["targets"] = pa.array(list(images.targets), pa.list_(pa.int8()))
    if images.bits not in (None, 16):
        columns["bits"] = np.full(len(images.ids), images.bits, np.int8)
    return pa.table(columns)


def _changes(store: Store, images: Images, rows: pa.Table) -> str:
    old, new = _by_id(store.rows, store.classes), _by_id(rows, images.classes)
    kept = [name for name in new if name in old]
    changes = {
        "new": [name for name in new if name not in old],
        "gone": [name for name in old if name not in new],
        "edited": [name for name in kept if old[name][1] != new[name][1]],
        "relabelled": [name for name in kept if old[name][0] != new[name][0]],
    }
    found = [f"{how}: {some(ids, 3)}" for how, ids in changes.items() if ids]
    if (store.bits or 16) != (images.bits or 16):
        found.append(f"{images.bits or 16} bits a pixel")
    return "; ".join(found) or "reordered, or in other splits or groups"


def _by_id(rows: pa.Table, classes: list[str]) -> dict[str, tuple[object, str]]:
    labels = [classes[label] for label in rows["label"].to_pylist()]
    labels = rows["targets"].to_pylist() if "targets" in rows.column_names else labels
    described = zip(labels, rows["digest"].to_pylist(), strict=True)
    return dict(zip(rows["id"].to_pylist(), described, strict=True))


def _check_depth(images: Images) -> None:
    """Pictures that use few of their 16 bits would be nearly black. A sample is enough to tell."""
    brightest = []
    evenly = np.linspace(0, len(images.ids) - 1, _SAMPLED_FOR_DEPTH).astype(int)
    by_suffix = {name.rpartition(".")[2]: row for row, name in enumerate(images.ids) if "." in name}
    for row in sorted({*evenly.tolist(), *list(by_suffix.values())[:_SAMPLED_FOR_DEPTH]}):
        with suppress(UnreadableImageError):  # the stage that needs the picture names it
            if (value := brightest_deep_pixel(*images.file(row))) is not None:
                brightest.append(value)
                if images.bits:
                    images.open(row)  # raises if the picture has more bits than that
    depth = next((bits for bits in _USUAL_DEPTHS if max(brightest, default=0) < 2**bits), None)
    if brightest and depth and not images.bits:
        raise CbmError(
            f"None of the {len(brightest)} 16-bit pictures that were sampled passes {depth} bits, "
            f"so the models would see them nearly black. Give {argument('pixel_bits', depth)}, or "
            "16 if they really are so dark."
        )
