"""True concept labels in a store."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbm_jax import progress
from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io import cub
from cbm_jax.io.columns import MISSING as MISSING
from cbm_jax.io.columns import Columns
from cbm_jax.io.hierarchy import read_hierarchy as read_hierarchy
from cbm_jax.io.layouts import IMAGE_SUFFIX, tables_in
from cbm_jax.io.store.entry import Entry, PlannedEntry
from cbm_jax.io.store.store import Store
from cbm_jax.io.truth import TrueLabels, read_truth


def store_truth(
    store: Store,
    source: Path | Sequence[Path],
    aside: Path | None = None,
    columns: Columns | None = None,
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
    truth = _in_store_order(_read(paths, columns or Columns(), majority), store, paths[0])
    if majority is not None:
        truth = _class_majorities(truth, store, majority)
    digest = hashlib.sha256(truth.values.tobytes()).hexdigest()[:16]
    recipe: Json = {"concepts": truth.concepts, "files": [digest]}
    if truth.groups:
        recipe["groups"] = [group._asdict() for group in truth.groups]
    plan = PlannedEntry(aside or store.folder, "truth", recipe)
    return plan.write({"model": None}, {"values": truth.values})


def concept_groups(truth: Entry) -> list[ConceptGroup]:
    """The attributes whose values are among the entry's concepts."""
    return [ConceptGroup(**group) for group in truth.recipe.get("groups", [])]


def newest_truth(store: Store) -> Entry | None:
    if len(entries := store.entries("truth")) > 1:
        warn(f"{store.path} has several sets of true labels. The newest is used.")
    return max(entries, key=lambda entry: entry.path.stat().st_mtime, default=None)


def _read(paths: list[Path], columns: Columns, majority: int | None) -> TrueLabels:
    if len(paths) == 1 and (folder := paths[0]).is_dir():
        if root := cub.cub_root(folder):
            return cub.read_attributes(root, keep_invisible_marks=majority is not None)
        if not (paths := tables_in(folder)):
            raise CbmError(f"{folder} is not CUB's folder, and has no table. Name one of those.")
    return read_truth(paths, columns)


def _in_store_order(truth: TrueLabels, store: Store, source: Path) -> TrueLabels:
    ids = store.rows["id"].to_pylist()
    rows = match_rows(truth.paths, ids, source, truth.folders)
    if (rows < 0).all():
        raise CbmError(
            f"No row of {source} ({some(truth.paths, 2)}) is an image of {store.path} "
            f"({some(ids, 2)}). Write the paths as the store does."
        )
    if strays := [name for name, row in zip(truth.paths, rows, strict=True) if row < 0]:
        warn(f"Ignored the rows of {source.name} that match no image: {some(strays, 3)}.")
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


def match_rows(
    paths: list[str], ids: list[str], source: Path, folders: Sequence[str] = ()
) -> np.ndarray:
    """Each path's row, or -1. Either may lack the other's leading folders; a path, its suffix."""
    whole = {_tails(name)[0]: row for row, name in enumerate(ids)}
    ending = defaultdict(list)
    for name, row in whole.items():
        tails, suffix = _tails(name), Path(name).suffix
        bare = [tail.removesuffix(suffix) for tail in tails if IMAGE_SUFFIX.fullmatch(suffix)]
        for tail in tails[1:] + bare:
            ending[tail].append(row)
    owners: dict[int, str] = {}
    rows = np.full(len(paths), -1)
    for at, path in enumerate(paths):
        tails = _tails(path)
        found = [whole[tail] for tail in tails if tail in whole][:1] or ending.get(tails[0], [])
        if len(found) > 1 and folders:  # tables in their splits' folders may each have 0.jpg
            found = ending.get(beside := f"{folders[at]}/{tails[0]}", found)
            found = [whole[beside]] if beside in whole else found
        if len(found) > 1:
            raise CbmError(
                f"{path!r} in {source} could be any of {some(ids[row] for row in found)}. "
                "Write the whole path."
            )
        for row in found:
            if row in owners:
                raise CbmError(f"{source} has two rows for {ids[row]!r}. Keep one of them.")
            owners[row], rows[at] = path, row
    return rows


def _tails(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
