"""One stage's output in a store: a folder of arrays and tables, named after its recipe."""

import hashlib
import json
import math
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from filelock import FileLock

from cbm_jax import progress
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, some, warnings_from_now
from cbm_jax.io import checksums
from cbm_jax.io.arrays import load_npy
from cbm_jax.io.checksums import remake
from cbm_jax.io.files import read_json, reading_saved, remove_drafts_of, staged, write_json

Parts = Mapping[str, np.ndarray | pa.Table]
Compute = Callable[[range, progress.Advance], Parts]
Shard = tuple[int, int]

PARQUET = {"compression": "zstd", "write_page_checksum": True}
PARTIAL = ("per_class", "without_test")
"""The keys of a recipe that leave some rows out."""

_WARNINGS = "warnings.json"
_CHUNK_UNIT = 64
_MOST_CHUNKS = 200


@dataclass(frozen=True)
class Entry:
    """A finished entry. Its folder appears by one rename, and never changes afterwards."""

    path: Path

    @property
    def name(self) -> str:
        return self.path.name

    @cached_property
    def _description(self) -> Json:
        return _read_record(self._checked("entry.json"), "recipe", "origin")

    @property
    def recipe(self) -> Json:
        """The settings that the entry was made with. They are known before any model is loaded."""
        return self._description["recipe"]

    @property
    def origin(self) -> Json:
        """The model that made the entry: its revision, its weights' digest, its preprocessing."""
        return self._description["origin"]

    @property
    def warnings(self) -> list[str]:
        """Those that were given while it was made."""
        return self._description.get("warnings", [])

    @cached_property
    def digest(self) -> str:
        """Identifies its arrays and tables. Its name stands only for what was asked for."""
        files = checksums.recorded(self.path) or checksums.checksums_under(self.path)
        content = {name: files[name] for name in files if name.endswith((".npy", ".parquet"))}
        return checksums.signed(content)[checksums.SIGNATURE]

    def summary(self) -> str:
        """The recipe in a line."""
        shown = {**self.recipe, "model": self.origin.get("model") or "imported"}
        if "concepts" in shown:
            shown["concepts"] = len(shown["concepts"])
        return ", ".join(f"{k} {v}" for k, v in shown.items() if isinstance(v, str | int | float))

    def array(self, name: str) -> np.ndarray:
        """A memory map. The whole file is first read once, to compare its checksum."""
        with reading_saved(file := self._checked(f"{name}.npy"), remake(self.path)):
            return load_npy(file)

    def unchecked_array(self, name: str) -> np.ndarray:
        """For its shape and type alone, which are not worth reading the whole file for."""
        with reading_saved(file := self.path / f"{name}.npy", remake(self.path)):
            return load_npy(file)

    def table(
        self, name: str, above: float | None = None, rows: np.ndarray | None = None
    ) -> pa.Table:
        """The whole table, or just what scores `above` a threshold, or belongs to some `rows`."""
        wanted = pc.scalar(True) if rows is None else pc.field("row").isin(rows)
        if above is not None:
            wanted &= pc.field("score") > pa.scalar(above, pa.float32())
        with reading_saved(file := self._checked(f"{name}.parquet"), remake(self.path)):
            return pq.read_table(file, filters=wanted, page_checksum_verification=True)

    def _checked(self, name: str) -> Path:
        checksums.check(self.path, name, remake(self.path))
        return self.path / name


class PlannedEntry:
    """Where a recipe's output goes. Different recipes get different folders, so never mix.

    `facts` about the store's pictures are added to the entry's origin.
    """

    def __init__(self, store: Path, kind: str, recipe: Json, facts: Json | None = None) -> None:
        self._facts, self._warnings = facts or {}, warnings_from_now()
        digest = hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()
        self.kind = kind
        self.recipe = recipe
        self.path = store / f"{kind}-{digest[:12]}"
        self._chunks = store / f"{self.path.name}.partial"

    def finished(self) -> Entry | None:
        """The entry, if it is there. Its chunks are then removed, whoever left them."""
        if not self.path.is_dir():
            return None
        shutil.rmtree(self._chunks, ignore_errors=True)
        return Entry(self.path)

    def write(self, origin: Json, parts: Parts) -> Entry:
        """Write the whole entry at once."""
        with self._lock():
            if not self.finished():
                with staged(self.path) as draft:
                    _write_parts(draft, parts)
                    self._describe(draft, origin, self._warnings())
        return Entry(self.path)

    def origin(self) -> Json:
        """The entry's `origin`. The entry may be unfinished, but must have been begun."""
        with self._lock():
            entry = self.finished()
            return entry.origin if entry else read_json(self._chunks / "plan.json")["origin"]

    def fill(
        self,
        origin: Json,
        size: int,
        compute: Compute,
        label: str,
        shard: Shard = (0, 1),
        least_chunk: int = 0,
        is_work: np.ndarray | None = None,
    ) -> Entry | None:
        """Call `compute` on each chunk of `range(size)` that is not yet on disk.

        Shard `(i, n)` takes every n-th chunk. Whoever finds all chunks there joins them, and the
        others get `None`. A chunk has about a 200th of the items, or `least_chunk` if that is more.
        Progress counts the items that `is_work` marks, by default all.
        """
        with self._lock():
            chunks = [] if self.finished() else self._plan_chunks(origin, size, least_chunk)
        if 0 < len(chunks) <= shard[0]:
            progress.say(
                f"{label}: nothing for shard {shard[0]}, as there are {len(chunks)} chunks"
            )
        assigned = chunks[shard[0] :: shard[1]]
        counted = np.ones(size, bool) if is_work is None else is_work
        work = {path: int(counted[rows.start : rows.stop].sum()) for path, rows in assigned}
        done = sum(count for path, count in work.items() if path.is_dir())
        with progress.track(label, sum(work.values()), done) as advance:
            for path, rows in assigned:
                if not (path.is_dir() or self.finished()):
                    self._write_chunk(path, compute(rows, advance))
        with self._lock():
            if not self.finished() and all(path.is_dir() for path, _ in chunks):
                self._join([path for path, _ in chunks], origin)
        return self.finished()

    def write_ahead(self, origin: Json, size: int, rows: range, parts: Parts) -> None:
        """Write the chunk of `rows`, so that `fill`, with the same `size`, need not compute it."""
        with self._lock():
            chunks = [] if self.finished() else self._plan_chunks(origin, size, 0)
        for path, items in chunks:
            if items == rows and not path.is_dir():
                self._write_chunk(path, parts)

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """Held to begin and to finish an entry. Chunks need none, as each appears by a rename."""
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            remove_drafts_of(self.path)
            yield

    def _plan_chunks(self, origin: Json, size: int, least: int) -> list[tuple[Path, range]]:
        plan_file = self._chunks / "plan.json"
        if not plan_file.exists():
            step = _CHUNK_UNIT * math.ceil(max(1, least, size / _MOST_CHUNKS) / _CHUNK_UNIT)
            begun = {"recipe": self.recipe, "origin": origin, "chunk_size": step}
            write_json(plan_file, checksums.signed(begun))
        plan = _read_record(plan_file, "origin", "chunk_size")
        require_same_model(
            plan["origin"], origin, f"began {self._chunks}", "delete that folder to start afresh"
        )
        step = plan["chunk_size"]
        return [
            (self._chunks / f"{start:09d}", range(start, min(start + step, size)))
            for start in range(0, max(size, 1), step)
        ]

    def _write_chunk(self, path: Path, parts: Parts) -> None:
        try:
            with staged(path) as draft:
                _write_parts(draft, parts)
                if given := self._warnings():  # another process may be the one to join the chunks
                    write_json(draft / _WARNINGS, given)
                checksums.seal(draft)
        except OSError:
            if not (path.is_dir() or self.finished()):  # else another process was quicker
                raise

    def _join(self, chunks: list[Path], origin: Json) -> None:
        with staged(self.path) as draft:
            draft.mkdir()
            for suffix, join in (("npy", _join_arrays), ("parquet", _join_tables)):
                for part in chunks[0].glob(f"*.{suffix}"):
                    join([Entry(chunk) for chunk in chunks], draft / part.name)
            files = (chunk / _WARNINGS for chunk in chunks if (chunk / _WARNINGS).exists())
            self._describe(draft, origin, {text for file in files for text in read_json(file)})

    def _describe(self, draft: Path, origin: Json, warnings: Collection[str]) -> None:
        description: Json = {"recipe": self.recipe, "origin": origin | self._facts}
        description |= {"warnings": sorted(warnings)} if warnings else {}
        write_json(draft / "entry.json", description)
        checksums.seal(draft)


def is_partial(recipe: Json) -> bool:
    return any(map(recipe.get, PARTIAL))


def unfinished_recipes(folder: Path, kind: str) -> list[Json]:
    plans = map(_read_record, sorted(folder.glob(f"{kind}-*.partial/plan.json")))
    return [plan["recipe"] for plan in plans if "recipe" in plan]


def finished_chunks(folder: Path, kind: str) -> Iterator[tuple[Json, Entry, range]]:
    """Each written chunk of unfinished entries, with its recipe and origin and its item range."""
    for plan_file in sorted(folder.glob(f"{kind}-*.partial/plan.json")):
        plan: Json = {"recipe": {}} | _read_record(plan_file, "origin", "chunk_size")
        for path in sorted(plan_file.parent.glob("[0-9]*")):
            yield plan, Entry(path), range(int(path.name), int(path.name) + plan["chunk_size"])


def require_same_model(
    recorded: Json, loaded: Json, what: str, way_out: str = "name a new store"
) -> None:
    """Refuse to put one model's output beside another's. `what` is what the first one did."""
    require_same_weights(recorded, loaded, what, way_out)
    if changed := changed_preprocessing(recorded, loaded):
        raise CbmError(
            f"{loaded['model']} now prepares images otherwise than when it {what}, in "
            f"{some(changed)}. Restore those settings, or {way_out}."
        )


def require_same_weights(recorded: Json, loaded: Json, what: str, way_out: str) -> None:
    if recorded["weights"] != loaded["weights"]:
        raise CbmError(
            f"{loaded['model']} now has other weights than the ones that {what} (revision "
            f"{recorded['revision'] or recorded['weights']}). Restore those weights, or {way_out}."
        )


def changed_preprocessing(recorded: Json, loaded: Json) -> list[str]:
    """The settings that differ. Only shared ones count, as libraries add settings over time."""
    before, now = (origin.get("preprocessing", {}) for origin in (recorded, loaded))
    shared = (key for key in before if key in now and not key.endswith(("_type", "_class")))
    return [key for key in shared if before[key] != now[key]]


def _read_record(path: Path, *keys: str) -> Json:
    return checksums.read_signed(path, *keys, remedy=remake(path.parent))


def _write_parts(folder: Path, parts: Parts) -> None:
    folder.mkdir()
    for name, part in parts.items():
        if isinstance(part, np.ndarray):
            _write_array(folder / f"{name}.npy", len(part), [part])
        else:
            pq.write_table(part, folder / f"{name}.parquet", **PARQUET)


def _write_array(target: Path, rows: int, pieces: Iterable[np.ndarray]) -> None:
    """Write an `.npy` file. On a full disk, a memory map would crash and `np.save` not say why."""
    with target.open("wb") as file:
        for piece in pieces:
            if not file.tell():
                shape = (rows, *piece.shape[1:])
                header = {"descr": piece.dtype.str, "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)


def _join_arrays(chunks: list[Entry], target: Path) -> None:
    rows = sum(len(chunk.array(target.stem)) for chunk in chunks)
    _write_array(target, rows, (chunk.array(target.stem) for chunk in chunks))


def _join_tables(chunks: list[Entry], target: Path) -> None:
    schema = chunks[0].table(target.stem).schema
    with pq.ParquetWriter(target, schema, **PARQUET) as writer:
        for chunk in chunks:
            writer.write_table(chunk.table(target.stem))
