"""The parts that concepts belong to, and the true places of either, in a store."""

import hashlib
from pathlib import Path

import numpy as np

from cbm_jax.data.boxes import Boxes
from cbm_jax.data.places import Places
from cbm_jax.io.cub import read_parts
from cbm_jax.io.store.attributes import match_rows
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.store import Store
from cbm_jax.io.truth import read_places


def store_places(store: Store, source: Path, aside: Path | None = None) -> Entry:
    """Store the points or boxes of a table or of CUB's folder.

    `aside` is a folder for the entry, if the store is to stay as it is.
    """
    table = read_parts(source) if source.is_dir() else read_places(source)
    paths, path_of = np.unique(table.paths, return_inverse=True)
    rows = match_rows(paths.tolist(), store, source)
    names, name_of = np.unique(table.names, return_inverse=True)
    boxes = Boxes(rows[path_of], name_of, np.ones(len(name_of)), table.corners)
    boxes = boxes.take(boxes.row >= 0).in_order()
    digest = hashlib.sha256(np.column_stack(boxes).tobytes()).hexdigest()[:16]
    recipe = {"names": names.tolist(), "files": [digest]}
    plan = store.plan_import("places", recipe, aside)
    return plan.write({"model": None}, {"boxes": boxes.to_table()})


def store_parts(store: Store, parts: dict[str, str]) -> Entry | None:
    """Keep the parts that a concept file names, for runs that are given only the store."""
    if parts or store.entries("parts"):  # an empty entry replaces parts that were removed
        entry = store.plan_import("parts", {"parts": parts}).write({"model": None}, {})
    return entry if parts else None


def stored_places(entry: Entry) -> Places:
    return Places(entry.recipe["names"], Boxes.from_table(entry.table("boxes")))
