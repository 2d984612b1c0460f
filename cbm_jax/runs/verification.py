"""`verify`: every file of a store, a run or an export against its checksum."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from cbm_jax.errors import CbmError
from cbm_jax.io import checksums, remote
from cbm_jax.io.checksums import CHECKSUMS, SIGNATURE, DamagedError
from cbm_jax.io.files import MAKE_AGAIN, read_json, write_json
from cbm_jax.io.outputs import is_ours
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.store import GENERATIONS, IMPORTS, LATEST, ROWS, Store
from cbm_jax.runs import exports, run_folder
from cbm_jax.runs.saving import load

_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{12}")


@dataclass
class Verification:
    """What a check of every file found.

    Attributes:
        intact: The files that match their checksums.
        unchecked: The files that have no checksum.
        damaged: A message for each fault, which names the file and the way out.
    """

    intact: list[Path] = field(default_factory=list)
    unchecked: list[Path] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


@remote.uploading()
def verify(folder: str | Path, *, add: bool = False) -> Verification:
    """Check every file of a store, a run or an export. A run's store is checked with it.

        assert not cbm.verify("runs/a").damaged

    Args:
        add: give checksums to the files that have none, if nothing is found damaged. They vouch
            for the files as they are now, so only later damage can be told by them.
    """
    path = remote.local_copy(folder)
    found = _verify(path, add=False)
    return _verify(path, add=True) if add and found.unchecked and not found.damaged else found


def _verify(path: Path, add: bool) -> Verification:
    checker, is_run = _Checker(add), run_folder.is_run(path)
    is_export = (path / exports.NAMES).exists() or (path / exports.TENSORS).exists()
    if not (is_run or is_export or Store.exists(path) or checksums.is_sealed(path)):
        raise CbmError(f"{path} is not a store, a run or an export. Check the path.")
    if is_run:
        checker.model(path)
    elif any(path.glob("checkpoint-*")):
        checker.found.damaged.append(str(DamagedError(path / "run.json", run_folder.retrain())))
    checker.results(path, [*run_folder.DERIVED * is_run, *exports.FILES * is_export])
    for store in _stores(path, checker.found):
        checker.store(store)
    lists = vars(checker.found).items()  # a run's folder may also be its store
    return Verification(**{name: list(dict.fromkeys(items)) for name, items in lists})


class _Checker:
    """Checks many files, and goes on past those that are damaged. It may `add` checksums."""

    def __init__(self, add: bool) -> None:
        self.found, self._add = Verification(), add

    def model(self, run: Path) -> None:
        try:
            record = run_folder.read_record(run)
        except CbmError as error:
            self.found.damaged.append(str(error))
            return
        checkpoint = run / record["checkpoint"]
        if (listed := record.get(run_folder.CHECKPOINT_FILES)) is not None:
            self._signed_file(run / "run.json")
            self._listed_files(checkpoint, listed, run_folder.retrain())
            return

        def test() -> bool:
            load(run)  # without checksums, a file can still be found cut short or unreadable
            if self._add:
                files = {run_folder.CHECKPOINT_FILES: checksums.checksums_under(checkpoint)}
                run_folder.write_record(run, record | files)
            return self._add

        self._check([run / "run.json", *filter(Path.is_file, sorted(checkpoint.rglob("*")))], test)

    def results(self, folder: Path, names: list[str]) -> None:
        """The files that `checksums.json` lists, and those of `names` that an old release wrote."""

        def test(name: str) -> bool:
            if name.endswith(".json"):
                read_json(folder / name)
            return self._add and _add_checksum(folder, name)

        if (listed := self._sealed_folder(folder, MAKE_AGAIN)) is not None:
            for name in [n for n in names if n not in listed and is_ours(folder, n, listed)]:
                self._check([folder / name], partial(test, name))

    def store(self, path: Path) -> None:
        """Each generation's rows, entries and unfinished chunks."""
        if (path / LATEST).exists():
            self._signed_file(path / LATEST)
        for folder in [path, *sorted((path / GENERATIONS).glob("[!.]*"))]:
            self._check(
                [folder / "manifest.json", folder / ROWS], partial(self._rows, path, folder)
            )
            self._sealed_folder(folder, "make a new store")
            for file in [*folder.glob(IMPORTS), *sorted(folder.glob("*.partial/plan.json"))]:
                self._signed_file(file)
            for entry in _entries_and_chunks(folder):
                if checksums.is_sealed(entry.path):
                    self._sealed_folder(entry.path, checksums.remake(entry.path))
                else:
                    self._check(sorted(entry.path.glob("[!.]*")), partial(self._old_entry, entry))

    def _rows(self, path: Path, folder: Path) -> bool:
        store, manifest = Store(path, folder), read_json(file := folder / "manifest.json")
        with (folder / ROWS).open("rb") as rows:
            if rows.read(4) != b"PAR1":  # a Parquet file's first bytes, which its reader skips
                raise DamagedError(folder / ROWS, "make a new store")
        if self._add and "digest" not in manifest:
            write_json(file, manifest | {"digest": store.digest})
        return _add_checksum(folder, ROWS) if self._add else "digest" in manifest

    def _old_entry(self, entry: Entry) -> bool:
        """Read an entry that has no checksums, to find files that are cut short or unreadable."""
        if not entry.name.isdecimal():  # a chunk has no recipe
            _ = entry.recipe
        for file in entry.path.glob("*.npy"):
            entry.array(file.stem)
        for file in entry.path.glob("*.parquet"):
            entry.table(file.stem)
        if self._add:
            checksums.seal(entry.path)
        return self._add

    def _sealed_folder(self, folder: Path, remedy: str) -> dict[str, str] | None:
        """Returns the folder's list of files, unless that is damaged itself."""
        try:
            listed = checksums.recorded(folder)
        except CbmError as error:
            self.found.damaged.append(str(error))
            return None
        if checksums.is_sealed(folder):
            self.found.intact.append(folder / CHECKSUMS)
        self._listed_files(folder, listed, remedy)
        return listed

    def _listed_files(self, folder: Path, expected: Mapping[str, str], remedy: str) -> None:
        def test(name: str) -> bool:
            checksums.check_files(folder, {name: expected[name]}, remedy)
            return True

        for name in expected:
            self._check([folder / name], partial(test, name))

    def _signed_file(self, path: Path) -> None:
        def test() -> bool:
            checksums.check_signed(path, record := read_json(path))
            if self._add and SIGNATURE not in record:
                write_json(path, checksums.signed(record))
            return self._add or SIGNATURE in record

        self._check([path], test)

    def _check(self, files: Sequence[Path], test: Callable[[], bool]) -> None:
        """`test` raises if the files are damaged, and else says whether they have checksums."""
        try:
            (self.found.intact if test() else self.found.unchecked).extend(files)
        except CbmError as error:
            self.found.damaged.append(str(error))


def _add_checksum(folder: Path, name: str) -> bool:
    with checksums.lock(folder):
        listed = checksums.recorded(folder) | {name: checksums.checksum(folder / name)}
        checksums.write_list(folder, listed)
    return True


def _entries_and_chunks(folder: Path) -> Iterator[Entry]:
    entries = [path for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]
    paths = sorted([*entries, *folder.glob("*.partial/[0-9]*")])
    return (Entry(path) for path in paths if path.is_dir())


def _stores(folder: Path, found: Verification) -> list[Path]:
    """The folder itself, the store inside it, and the one that its run was trained on."""
    paths = [folder, folder / "store"]
    if folder / "run.json" in (*found.intact, *found.unchecked):
        paths.append(run_folder.store_of(folder, run_folder.read_record(folder)) or folder)
    stores = (path for path in paths if Store.exists(path) or (path / "rows.parquet").exists())
    return list({path.resolve(): path for path in stores}.values())
