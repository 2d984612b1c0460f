"""Checksums of the files that this library saves, so that damage is reported and never used.

A folder lists its files' checksums in `checksums.json`. A JSON file that is replaced in place is
signed instead: it carries its own checksum, so that one rename changes both. Folders and files
from before checksums existed have none, and pass every check.
"""

import hashlib
import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from cbm_jax.errors import CbmError
from cbm_jax.io.files import MAKE_AGAIN, read_json, reading_saved, write_json

CHECKSUMS = "checksums.json"
SIGNATURE = "checksum"
_REMEMBERED_FROM_BYTES = 2**22  # a smaller file takes about a millisecond to read again


class DamagedError(CbmError):
    """A saved file is not as it was written."""

    def __init__(self, file: Path, remedy: str = MAKE_AGAIN) -> None:
        cause = "its checksum has changed" if file.exists() else "no such file"
        super().__init__(
            f"{file} is missing or damaged ({cause}). Restore it from a copy, or {remedy}."
        )


def remake(folder: Path) -> str:
    return f"delete {folder} and make it again"


def checksum(file: Path) -> str:
    """XXH3, as `xxhsum -H3` prints it. A large file is read once, unless it changes."""
    stat = file.stat()
    if stat.st_size < _REMEMBERED_FROM_BYTES:
        return xxhash.xxh3_64_hexdigest(file.read_bytes())
    return _checksum_of_large(file.resolve(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@lru_cache(maxsize=1024)
def _checksum_of_large(file: Path, _version: tuple[int, ...]) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_64).hexdigest()


def checksums_under(folder: Path) -> dict[str, str]:
    """Of every file at any depth, by its path from `folder`."""
    names = (file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")))
    return _checksums_of(folder, (name for name in names if name != CHECKSUMS))


def is_sealed(folder: Path) -> bool:
    return (folder / CHECKSUMS).exists()


def seal(folder: Path) -> None:
    """Record the checksum of every file in a finished folder."""
    write_json(folder / CHECKSUMS, signed({"files": checksums_under(folder)}))


@contextmanager
def recording(folder: Path, *names: str) -> Iterator[None]:
    """Update the checksums of the files `names` of `folder`, which the body writes or deletes.

    They are dropped first, so a kill in between leaves a file unchecked, not seemingly damaged.
    """
    if recorded(folder).keys() & set(names):
        _update(folder, names, {})
    yield
    record(folder, *names)


def record(folder: Path, *names: str) -> None:
    """List the checksums that the files `names` of `folder` have now."""
    _update(folder, names, _checksums_of(folder, names))


def recorded(folder: Path) -> dict[str, str]:
    """The checksums that `folder` lists, if it lists any."""
    if not is_sealed(folder):
        return {}
    path, remedy = folder / CHECKSUMS, "delete it to go on without checksums"
    content = read_json(path, remedy)
    with reading_saved(path, remedy):
        check_signed(path, content, remedy)
        return dict(content["files"])


def check(folder: Path, name: str, remedy: str = MAKE_AGAIN) -> None:
    """Raise `DamagedError` unless the file `name` has the checksum that `folder` lists for it."""
    if (expected := recorded(folder).get(name)) is not None:
        check_files(folder, {name: expected}, remedy)


def read_checked_json(folder: Path, name: str, remedy: str = MAKE_AGAIN) -> Any:
    check(folder, name, remedy)
    return read_json(folder / name, remedy)


def check_files(folder: Path, expected: Mapping[str, str], remedy: str = MAKE_AGAIN) -> None:
    for name, value in expected.items():
        if not (file := folder / name).is_file() or checksum(file) != value:
            raise DamagedError(file, remedy)


def signed(record: Mapping[str, Any]) -> dict[str, Any]:
    """`record` with a checksum of its content, whatever the layout that it is saved in."""
    content = {key: value for key, value in record.items() if key != SIGNATURE}
    as_read = json.loads(json.dumps(content))  # keys become strings, which sort otherwise
    text = json.dumps(as_read, sort_keys=True)
    return content | {SIGNATURE: xxhash.xxh3_64_hexdigest(text.encode())}


def check_signed(path: Path, record: Mapping[str, Any], remedy: str = MAKE_AGAIN) -> None:
    """Raise `DamagedError` if `record`, as read from `path`, is signed and has changed."""
    if SIGNATURE in record and signed(record)[SIGNATURE] != record[SIGNATURE]:
        raise DamagedError(path, remedy)


def _checksums_of(folder: Path, names: Iterable[str]) -> dict[str, str]:
    return {name: checksum(folder / name) for name in names if (folder / name).is_file()}


def _update(folder: Path, dropped: Collection[str], fresh: Mapping[str, str]) -> None:
    with FileLock(folder / ".checksums.lock"):  # commands may add files side by side
        others = {name: value for name, value in recorded(folder).items() if name not in dropped}
        write_json(folder / CHECKSUMS, signed({"files": {**others, **fresh}}))
