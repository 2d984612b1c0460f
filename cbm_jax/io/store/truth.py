"""Putting into a store what people have labelled: true concepts, their parts and their places."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbm_jax import progress
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.origin import Json
from cbm_jax.data.places import Boxes
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io import cub
from cbm_jax.io.columns import TableSettings
from cbm_jax.io.images import PathIndex, tables_in
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.store import Store
from cbm_jax.io.truth import TrueLabels, read_places, read_truth


def store_truth(
    store: Store,
    source: Path | Sequence[Path],
    aside: Path | None = None,
    columns: TableSettings | None = None,
    majority: int | None = None,
) -> Entry:
    """Store true concept labels: 1, 0 or `MISSING` for each row and concept.

    Args:
        store: The store whose images they describe.
        source: CUB's folder, a table, or a table for each split.
        aside: A folder for the entry, if the store is to stay as it is.
        columns: How the tables are read.
        majority: Give each image its class's majority labels, and keep the concepts that this
            many classes have. With 10, these are the CUB attributes of Koh et al. (2020).
    """
    paths = [source] if isinstance(source, Path) else list(source)
    truth = _in_store_order(_read(paths, columns or TableSettings(), majority), store, paths[0])
    if majority is not None:
        truth = _class_majorities(truth, store, majority)
    digest = hashlib.sha256(truth.values.tobytes()).hexdigest()[:16]
    recipe: Json = {"concepts": truth.concepts, "files": [digest]}
    if truth.groups:
        recipe["groups"] = [group._asdict() for group in truth.groups]
    plan = store.plan_import("truth", recipe, aside)
    return plan.write({"model": None}, {"values": truth.values})


def store_places(store: Store, source: Path, aside: Path | None = None) -> Entry:
    """Store the points or boxes of a table or of CUB's folder.

    `aside` is a folder for the entry, if the store is to stay as it is.
    """
    table = cub.read_parts(source) if source.is_dir() else read_places(source)
    paths, path_of = np.unique(table.paths, return_inverse=True)
    rows = _match_rows(paths.tolist(), store, source)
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


def _read(paths: list[Path], settings: TableSettings, majority: int | None) -> TrueLabels:
    if len(paths) == 1 and (folder := paths[0]).is_dir():
        if root := cub.cub_root(folder):
            if settings.concepts or settings.categorical:
                raise CbmError(
                    f"{folder} is CUB's folder, whose attributes are all read. Leave out "
                    "table.concepts and table.categorical."
                )
            return cub.read_attributes(root, keep_invisible_marks=majority is not None)
        if not (paths := tables_in(folder)):
            raise CbmError(f"{folder} is not CUB's folder, and has no table. Name one of those.")
    return read_truth(paths, settings)


def _in_store_order(truth: TrueLabels, store: Store, source: Path) -> TrueLabels:
    ids = store.rows["id"].to_pylist()
    rows = _match_rows(truth.paths, store, source, truth.folders)
    if absent := [ids[row] for row in np.setdiff1d(np.arange(len(ids)), rows)]:
        warn(f"{source.name} has no true labels for {some(absent, 3)}. They count as missing.")
    values = np.full((len(ids), len(truth.concepts)), MISSING, np.int8)
    values[rows[rows >= 0]] = truth.values[rows >= 0]
    return truth._replace(paths=ids, values=values)


def _class_majorities(truth: TrueLabels, store: Store, least_classes: int) -> TrueLabels:
    """Only training images vote, and a tie counts as present, as in Koh et al.'s code."""
    if store.targets is not None:
        raise CbmError("truth_majority needs one class an image, and these have several labels.")
    train = slice(store.sizes["train"])
    yes, no = np.zeros((2, len(store.classes), len(truth.concepts)), int)
    np.add.at(yes, store.labels[train], truth.values[train] == 1)
    np.add.at(no, store.labels[train], truth.values[train] == 0)
    by_class = np.where(yes + no > 0, yes >= no, MISSING).astype(np.int8)
    kept = np.flatnonzero((by_class == 1).sum(axis=0) >= least_classes)
    summary = (
        f"{len(kept):,} of {len(truth.concepts):,} concepts hold for most training images of "
        f"{least_classes} or more classes"
    )
    if not len(kept):
        raise CbmError(f"{summary}. Lower truth_majority.")
    progress.say(f"{summary}, and are kept")
    concepts, groups = [truth.concepts[at] for at in kept], []
    for group in truth.groups:
        pairs = zip(group.concepts, group.values, strict=True)
        if left := {concept: value for concept, value in pairs if concept in concepts}:
            # A class may have no majority for any value, so no group is exclusive any longer.
            groups.append(ConceptGroup(group.name, list(left), list(left.values()), False))
    values = np.ascontiguousarray(by_class[:, kept][store.labels])
    return truth._replace(concepts=concepts, values=values, groups=groups)


def _match_rows(
    paths: list[str], store: Store, source: Path, folders: Sequence[str] = ()
) -> np.ndarray:
    """Each path's row in the store, or -1. `folders` are those of the tables that list them."""
    ids = store.rows["id"].to_pylist()
    index, unmatched = PathIndex(ids), {name: row for row, name in enumerate(ids)}
    rows = np.full(len(paths), -1)
    for at, path in enumerate(paths):
        found = index.matches(path)
        if len(found) > 1 and folders:  # tables in their splits' folders may each have 0.jpg
            found = index.matches(f"{folders[at]}/{path}") or found
        if len(found) > 1:
            raise CbmError(
                f"{path!r} in {source} could be any of {some(found)}. Write the whole path."
            )
        if found and found[0] not in unmatched:
            raise CbmError(f"{source} has two rows for {found[0]!r}. Keep one of them.")
        rows[at] = unmatched.pop(found[0]) if found else -1
    if (rows < 0).all():
        raise CbmError(
            f"No row of {source} ({some(paths, 2)}) is an image of {store.path} "
            f"({some(ids, 2)}). Write the paths as the store does."
        )
    if strays := [name for name, row in zip(paths, rows, strict=True) if row < 0]:
        warn(f"Ignored the rows of {source.name} that match no image: {some(strays, 3)}.")
    return rows
