"""Checking every file of a store against its checksums, and adding those that it lacks."""

import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from cbm_jax.io import checksums
from cbm_jax.io.files import read_json, write_json
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.store import GENERATIONS, LATEST, Store
from cbm_jax.io.verification import Verification


def verify_store(path: Path, found: Verification, add: bool = False) -> None:
    """Add to `found` the state of each generation's rows, entries and unfinished chunks."""
    if (path / LATEST).exists():
        found.signed_file(path / LATEST, add)
    for folder in [path, *sorted((path / GENERATIONS).glob("[!.]*"))]:
        rows = [folder / "manifest.json", folder / "rows.parquet"]
        found.check(rows, partial(_check_rows, path, folder, add))
        for plan in sorted(folder.glob("*.partial/plan.json")):
            found.signed_file(plan, add)
        for entry in _entries_and_chunks(folder):
            if not checksums.is_sealed(entry.path):
                found.check(sorted(entry.path.glob("[!.]*")), partial(_read_or_seal, entry, add))
            else:
                found.sealed_folder(entry.path)


def _entries_and_chunks(folder: Path) -> Iterator[Entry]:
    paths = [*folder.glob("[!.]*-*"), *folder.glob("*.partial/[0-9]*")]
    return (Entry(path) for path in sorted(paths) if path.is_dir() and not path.suffix)


def _check_rows(path: Path, folder: Path, add: bool) -> bool:
    store = Store(path, folder)
    manifest = read_json(file := folder / "manifest.json")
    if add and "digest" not in manifest:
        write_json(file, manifest | {"digest": store.digest, "digest_added": True})
    return add or "digest" in manifest


def _read_or_seal(entry: Entry, add: bool) -> bool:
    """Read an entry that has no checksums, to find files that are cut short or unreadable."""
    if not entry.name.isdecimal():  # a chunk has no recipe
        _ = entry.recipe
    for file in entry.path.glob("*.npy"):
        entry.array(file.stem)
    for file in entry.path.glob("*.parquet"):
        entry.table(file.stem)
    if add:
        before = entry.path.stat()
        checksums.seal(entry.path)
        os.utime(entry.path, ns=(before.st_atime_ns, before.st_mtime_ns))  # it dates the entry
    return add
