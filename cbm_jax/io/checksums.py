"""Checksums of the files that this library saves, so that damage is reported and never used.

A folder lists its files' checksums in `checksums.json`. A JSON file that is replaced in place is
signed instead: it carries its own checksum, so that one rename changes both. Folders and files
from before checksums existed have none, and pass every check.
"""

import hashlib
import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from cbm_jax.errors import CbmError
from cbm_jax.io.files import MAKE_AGAIN, file_version, read_json, reading_saved, write_json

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
    if file.stat().st_size < _REMEMBERED_FROM_BYTES:
        return xxhash.xxh3_64_hexdigest(file.read_bytes())
    return _checksum_of_large(file.resolve(), file_version(file))


@lru_cache(maxsize=1024)
def _checksum_of_large(file: Path, _version: tuple[int, ...]) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, xxhash.xxh3_64).hexdigest()


def checksums_under(folder: Path) -> dict[str, str]:
    """Of every file at any depth, by its path from `folder`."""
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*"))}
    return {n: checksum(file) for n, file in files.items() if file.is_file() and n != CHECKSUMS}


def is_sealed(folder: Path) -> bool:
    return (folder / CHECKSUMS).exists()


def seal(folder: Path) -> None:
    """List the checksum of every file in a finished folder."""
    write_list(folder, checksums_under(folder))


def lock(folder: Path) -> FileLock:
    """Held while the folder's list changes, as commands may add files side by side."""
    return FileLock(folder / ".checksums.lock")


def write_list(folder: Path, files: Mapping[str, str], name: str = CHECKSUMS) -> None:
    write_json(folder / name, signed({"files": files}))


def recorded(folder: Path, name: str = CHECKSUMS) -> dict[str, str]:
    """The checksums that `folder` lists, if it lists any."""
    if not (path := folder / name).exists():
        return {}
    remedy = "move it away if it is your own, or to go on without checksums"
    content = read_json(path, remedy)
    with reading_saved(path, remedy):
        if signed(dict(content)) != content:
            raise DamagedError(path, remedy)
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


def read_signed(path: Path, *keys: str, remedy: str = MAKE_AGAIN) -> dict[str, Any]:
    """A JSON file that matches its signature, if it has one, and has these keys."""
    record = read_json(path, remedy)
    with reading_saved(path, remedy):
        check_signed(path, record, remedy)
        return record | {key: record[key] for key in keys}
