"""The store: a fixed list of rows, and the entries computed from them."""

import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cbm_jax.data.origin import Json
from cbm_jax.data.splits import SPLITS
from cbm_jax.errors import CbmError, kept_warnings, some, warn
from cbm_jax.io import checksums
from cbm_jax.io.checksums import read_signed, signed
from cbm_jax.io.files import (
    read_json,
    read_versioned,
    reading_saved,
    remove_drafts_of,
    staged,
    write_json,
)
from cbm_jax.io.store.entry import PARQUET, Entry, PlannedEntry, unfinished_recipes

FORMAT_VERSION = 2
GENERATIONS = "generations"
LATEST = "latest.json"
IMPORTS = "imports.json"
ROWS = "rows.parquet"
_ANEW = "make a new store"


class Store:
    """A folder of precomputed arrays; `docs/formats.md` gives its layout.

    Rows are in the order train, val, test. `labels` holds each row's index into `classes`; where
    there are `targets`, it is only a stratum for splitting.

    Each set of rows that the store at `path` has had is a generation, in its own `folder`. This
    is the one that was last asked for.
    """

    def __init__(self, path: str | Path, folder: Path | None = None) -> None:
        self.path = Path(path)
        self.folder = folder or _latest(self.path)
        self.on_plan: Callable[[PlannedEntry], None] | None = None  # may raise, before any work
        manifest = read_versioned(self.folder / "manifest.json", "store", FORMAT_VERSION, _ANEW)
        with reading_saved(self.folder / "manifest.json", _ANEW):
            self.classes: list[Any] = manifest["classes"]
            self.sizes: dict[str, int] = {name: manifest["splits"][name] for name in SPLITS}
            self.images: str | None = manifest["images"]
            self.warnings: list[str] = manifest.get("warnings", [])  # of reading the rows
            count = sum(self.sizes.values())
        with reading_saved(file := self.folder / ROWS, _ANEW):
            self.rows: pa.Table = pq.read_table(file, page_checksum_verification=True)
            self.labels: np.ndarray = self.rows["label"].to_numpy()
            if len(self) != count or self.labels.max(initial=-1) >= len(self.classes):
                raise ValueError("its rows are not those that manifest.json describes")
            is_intact = "digest" not in manifest or manifest["digest"] == self.digest
        if not is_intact:
            raise CbmError(
                f"{self.folder / 'manifest.json'} or {file} is damaged: their checksum has "
                f"changed. Restore them from a copy, or {_ANEW}."
            )

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / "manifest.json").is_file()

    @classmethod
    def find(cls, path: Path, digest: str) -> "Store | None":
        """The generation with these rows, if the store at `path` has ever had them."""
        return next((store for store in cls(path).generations() if store.digest == digest), None)

    @classmethod
    def create(
        cls,
        path: Path,
        classes: Sequence[Any],
        sizes: Mapping[str, int],
        rows: pa.Table,
        images: str | Path | None = None,
    ) -> Self:
        """Start a store with no entries. `rows` has at least the columns `id` and `label`.

        If another process starts one there first, that is the one returned: compare its rows.
        """
        if path.exists() and (path.is_file() or any(path.iterdir())) and not cls.exists(path):
            raise CbmError(f"{path} exists and is not a store. Name a new or empty folder.")
        _write_rows(path.resolve(), classes, sizes, rows, images)
        return cls(path)

    def renew(
        self, classes: Sequence[Any], sizes: Mapping[str, int], rows: pa.Table, images: str
    ) -> "Store":
        """Make the generation with these rows the latest. The others stay as they are."""
        digest = digest_of_rows(classes, sizes, rows)
        if (store := Store.find(self.path, digest)) is None:
            _write_rows(folder := self.path / GENERATIONS / digest, classes, sizes, rows, images)
            store = Store(self.path, folder)
        write_json(
            self.path / LATEST, signed({"folder": store.folder.relative_to(self.path).as_posix()})
        )
        return store

    def generations(self) -> Iterator["Store"]:
        """This one, then the others."""
        yield self
        folders = [self.path, *sorted((self.path / GENERATIONS).glob("[!.]*"))]
        for folder in folders:
            try:
                others = [] if folder == self.folder else [Store(self.path, folder)]
            except CbmError as error:
                warn(f"Passed over another generation of the store: {error}")
            else:
                yield from others

    def note_images(self, location: str, rows: pa.Table) -> None:
        """Record the same pictures' present place and dates, unless the store is read-only."""
        writable = os.access(self.folder, os.W_OK)
        if writable and location != self.images:
            manifest = self.folder / "manifest.json"
            write_json(manifest, read_json(manifest) | {"images": location})
        if writable and not rows.equals(self.rows):
            with checksums.lock(self.folder):
                others = {k: v for k, v in checksums.recorded(self.folder).items() if k != ROWS}
                checksums.write_list(self.folder, others)  # so a kill leaves it unchecked
                _write_table(self.folder, rows, others)
        self.images = location

    def warn_of_copies(self) -> None:
        """Warn of identical pictures that the user has put in two splits, or in two classes."""
        if not self.has_images:
            return
        digests, ids = self.rows["digest"].combine_chunks(), self.rows["id"]
        first = pc.index_in(digests, value_set=digests).to_numpy()  # with each row's picture
        splits = np.repeat(SPLITS, [self.sizes[name] for name in SPLITS])
        for values, problem in (
            (splits, "in another split, which flatters the accuracy"),
            (self.labels if self.targets is None else self.targets, "with another label"),
        ):
            if len(odd := np.unique(np.nonzero(values != values[first])[0])):
                pairs = [f"{ids[first[row]]} = {ids[row]}" for row in odd]
                warn(
                    f"{len(odd):,} of the pictures {'has' if len(odd) == 1 else 'have'} an "
                    f"identical one {problem}: {some(pairs, 3)}. Keep one copy of each."
                )

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def digest(self) -> str:
        """Identifies the rows, wherever the folder is."""
        return digest_of_rows(self.classes, self.sizes, self.rows)

    @cached_property
    def groups(self) -> np.ndarray | None:
        """A number for each row's specimen or patient, if the rows have them."""
        if "group" not in self.rows.column_names:
            return None
        return np.unique(self.rows["group"].to_numpy(), return_inverse=True)[1]

    @cached_property
    def targets(self) -> np.ndarray | None:
        """For several labels an image, rows × `classes`: 1, 0, or -1 where it is not known."""
        if "targets" not in self.rows.column_names:
            return None
        return self.rows["targets"].combine_chunks().flatten().to_numpy().reshape(len(self), -1)

    @property
    def bits(self) -> int | None:
        """How many bits of the 16-bit pictures are in use, if not all."""
        return self.rows["bits"][0].as_py() if "bits" in self.rows.column_names else None

    @property
    def has_images(self) -> bool:
        """Whether its rows are images, rather than those of imported arrays."""
        return "digest" in self.rows.column_names

    def split(self, name: str) -> range:
        start = sum(self.sizes[earlier] for earlier in SPLITS[: SPLITS.index(name)])
        return range(start, start + self.sizes[name])

    def plan(self, kind: str, recipe: Json) -> PlannedEntry:
        planned = PlannedEntry(self.folder, kind, recipe, {"bits": self.bits} if self.bits else {})
        if self.on_plan:
            self.on_plan(planned)
        return planned

    def plan_import(self, kind: str, recipe: Json, aside: Path | None = None) -> PlannedEntry:
        """Plan a copy of a user's file, which `last_import` gives from when it is written.

        With `aside`, the entry goes in that folder, and the store stays as it is.
        """
        planned = PlannedEntry(aside or self.folder, kind, recipe)
        if aside or planned.path.name in self._imports(kind)[-1:]:
            return planned
        if self.on_plan:
            self.on_plan(planned)
        with checksums.lock(self.folder):
            remove_drafts_of(self.folder / IMPORTS)
            earlier = [name for name in self._imports() if name != planned.path.name]
            write_json(self.folder / IMPORTS, signed({"entries": [*earlier, planned.path.name]}))
        return planned

    def last_import(self, kind: str) -> Entry | None:
        """The entry of this kind that was last read from a user's file."""
        entries = {e.name: e for e in self.entries(kind) if e.recipe.get("prompts") is None}
        if listed := [name for name in self._imports(kind) if name in entries]:
            return entries[listed[-1]]
        if len(entries) > 1:  # the store is from before imports were listed
            raise CbmError(
                f"{self.path} has several sets of {kind}, and does not say which came last: "
                f"{some(entries)}. Import the right one again, or delete the others."
            )
        return next(iter(entries.values()), None)

    def _imports(self, kind: str = "") -> list[str]:
        if not (file := self.folder / IMPORTS).is_file():
            return []
        return [name for name in read_signed(file, "entries")["entries"] if name.startswith(kind)]

    def entries(self, *kinds: str) -> list[Entry]:
        """The finished entries of these kinds."""
        paths = [path for kind in kinds for path in sorted(self.folder.glob(f"{kind}-*"))]
        return [Entry(path) for path in paths if not path.suffix]

    def recipes(self, *kinds: str) -> list[Json]:
        """The recipes of the entries of these kinds, finished or begun."""
        begun = [recipe for kind in kinds for recipe in unfinished_recipes(self.folder, kind)]
        return [entry.recipe for entry in self.entries(*kinds)] + begun

    def entry(self, name: str) -> Entry:
        if not (self.folder / name).is_dir():
            raise CbmError(f"{self.path} has no entry {name!r}. Check that it is the right store.")
        return Entry(self.folder / name)


def _latest(path: Path) -> Path:
    if not (path / LATEST).is_file():
        return path
    folder = path / read_signed(path / LATEST, "folder")["folder"]
    return folder if folder.is_dir() else path  # a generation may be deleted to free its space


def digest_of_rows(classes: Sequence[Any], sizes: Mapping[str, int], rows: pa.Table) -> str:
    """Covers all that a store says of its rows, but not where or how old their files are."""
    sizes = {name: sizes.get(name, 0) for name in SPLITS}
    columns = rows.drop_columns(set(rows.column_names) & {"modified"}).to_pydict()
    return hashlib.sha256(json.dumps([classes, sizes, columns]).encode()).hexdigest()[:16]


def _write_rows(
    folder: Path,
    classes: Sequence[Any],
    sizes: Mapping[str, int],
    rows: pa.Table,
    images: str | Path | None,
) -> None:
    manifest = {
        "format": "cbm-jax store",
        "version": FORMAT_VERSION,
        "classes": list(classes),
        "splits": {name: sizes.get(name, 0) for name in SPLITS},
        "images": str(images.resolve()) if isinstance(images, Path) else images,
        "digest": digest_of_rows(classes, sizes, rows),
        **({"warnings": given} if (given := kept_warnings()) else {}),
    }
    try:
        with staged(folder) as draft:
            write_json(draft / "manifest.json", manifest)
            _write_table(draft, rows, {})
    except OSError:
        if not Store.exists(folder):  # else another process was quicker
            raise


def _write_table(folder: Path, rows: pa.Table, listed: Mapping[str, str]) -> None:
    """Write the rows, and add the checksum of their file to those that are `listed`."""
    with staged(folder / ROWS) as draft:
        pq.write_table(rows, draft, **PARQUET)
    checksums.write_list(folder, {**listed, ROWS: checksums.checksum(folder / ROWS)})
