"""The store: a fixed list of rows, and the entries computed from them."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cbm_jax.data.entry import Entry, PlannedEntry, Record
from cbm_jax.data.files import read_versioned, reading_saved, staged, write_json
from cbm_jax.data.splits import SPLITS
from cbm_jax.errors import CbmError

FORMAT_VERSION = 1


class Store:
    """A folder of precomputed arrays; `docs/formats.md` gives its layout.

    Rows are in the order train, val, test. `labels` holds each row's index into `classes`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        manifest = read_versioned(self.path / "manifest.json", "store", FORMAT_VERSION)
        with reading_saved(self.path / "manifest.json"):
            self.classes: list[Any] = manifest["classes"]
            self.sizes: dict[str, int] = {name: manifest["splits"][name] for name in SPLITS}
        with reading_saved(self.path / "rows.parquet"):
            self.rows: pa.Table = pq.read_table(self.path / "rows.parquet")
            self.labels: np.ndarray = self.rows["label"].to_numpy()

    @staticmethod
    def exists(path: Path) -> bool:
        return (path / "manifest.json").is_file()

    @classmethod
    def create(
        cls,
        path: Path,
        classes: Sequence[Any],
        sizes: Mapping[str, int],
        rows: pa.Table,
        images: Path | None = None,
    ) -> Self:
        """Start a store with no entries. `rows` has at least the columns `id` and `label`."""
        if path.exists() and (path.is_file() or any(path.iterdir())):
            raise CbmError(f"{path} exists and is not a store. Name a new or empty folder.")
        manifest = {
            "format": "cbm-jax store",
            "version": FORMAT_VERSION,
            "classes": list(classes),
            "splits": {name: sizes.get(name, 0) for name in SPLITS},
            "images": None if images is None else str(images.resolve()),
        }
        with staged(path.resolve()) as draft:
            write_json(draft / "manifest.json", manifest)
            pq.write_table(rows, draft / "rows.parquet", compression="zstd")
        return cls(path)

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def digest(self) -> str:
        """Identifies the rows, wherever the folder is."""
        columns = self.rows.drop_columns(set(self.rows.column_names) & {"modified"}).to_pydict()
        return hashlib.sha256(json.dumps([self.classes, self.sizes, columns]).encode()).hexdigest()[
            :16
        ]

    def split(self, name: str) -> range:
        start = sum(self.sizes[earlier] for earlier in SPLITS[: SPLITS.index(name)])
        return range(start, start + self.sizes[name])

    def plan(self, kind: str, recipe: Record) -> PlannedEntry:
        return PlannedEntry(self.path, kind, recipe)

    def entries(self, *kinds: str) -> list[Entry]:
        """The finished entries of these kinds."""
        paths = [path for kind in kinds for path in sorted(self.path.glob(f"{kind}-*"))]
        return [Entry(path) for path in paths if not path.suffix]

    def entry(self, name: str) -> Entry:
        if not (self.path / name).is_dir():
            raise CbmError(f"{self.path} has no entry {name!r}. Check that it is the right store.")
        return Entry(self.path / name)
