"""Reading text as people save it, and writing files that are whole or absent."""

import csv
import errno
import hashlib
import io
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cbm_jax.data.limits import MOST_TEXT_BYTES, in_bytes
from cbm_jax.errors import CbmError, warn

MAKE_AGAIN = "delete that file and repeat the command that made it"
_FENCE = re.compile(r"^ *```[\w ,;\t]*$", re.MULTILINE)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DRAFT = re.compile(r"\.draft-[0-9a-f]{32}-(?P<target>.*)", re.DOTALL)
_DRAFT_ABANDONED_AFTER_SECONDS = 24 * 3600


def read_text(path: Path, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """Decode by the byte-order mark, else as UTF-8, else as Windows-1252; lines end in LF."""
    from bs4 import UnicodeDammit

    try:
        if (size := path.stat().st_size) > most_bytes:
            raise CbmError(
                f"{path} is {in_bytes(size)}, and the limit for such a file is "
                f"{in_bytes(most_bytes)}. Check that it is the right one."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise CbmError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not raw:
        return ""
    decoded = UnicodeDammit(raw, user_encodings=["utf-8", "windows-1252"])
    text = decoded.unicode_markup or ""
    is_sure = str(decoded.original_encoding).startswith(("utf-", "windows-1252"))
    if not is_sure or decoded.contains_replacement_characters or "\0" in text:
        raise CbmError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def without_fences(text: str, path: Path) -> str:
    """Only what is inside Markdown's code fences, if `text` has any. Lines keep their numbers."""
    pieces = _FENCE.split(text)
    if len(pieces) < 3:
        return "".join(pieces)
    if outside := " ".join(" ".join(pieces[::2]).split()):
        warn(f"Skipped the text outside the code fences of {path.name}: {outside[:60]!r}.")
    return "".join(p if i % 2 else "\n" * p.count("\n") for i, p in enumerate(pieces))


def file_version(path: Path) -> tuple[int, int, int]:
    """Changes whenever the file is written, even if its modification time is then set back."""
    stat = path.stat()
    return stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a free name beside `target`, and rename what was written there into place.

    A file replaces an existing file. A folder replaces nothing but an empty folder.
    """
    draft = draft_beside(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_abandoned_drafts(target.parent)
        yield draft
        for file in draft.rglob("*") if draft.is_dir() else [draft]:
            if file.is_file():  # on disk before the rename is, or a power cut could empty it
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(
            f"No room to write {target}: {os.strerror(error.errno)}. Free some space and run the "
            "same command again. What was finished is kept."
        ) from error
    finally:
        remove(draft)


def draft_beside(target: Path) -> Path:
    """A free name for what will become `target`. No file of a user's has such a name."""
    return target.with_name(f".draft-{uuid.uuid4().hex}-{target.name}")


def remove_drafts_of(target: Path) -> None:
    """Remove what killed writers of `target` left. The caller must hold the lock on it."""
    for draft, name in _drafts_in(target.parent):
        if name == target.name:
            remove(draft)


def _remove_abandoned_drafts(folder: Path) -> None:
    """Without a lock, only its age shows that a draft's writer has ended."""
    for draft, _ in _drafts_in(folder):
        with suppress(OSError):  # it may be another user's, or be gone by now
            if time.time() - draft.stat().st_mtime > _DRAFT_ABANDONED_AFTER_SECONDS:
                remove(draft)


def _drafts_in(folder: Path) -> list[tuple[Path, str]]:
    """Each with the name of its target."""
    matches = ((draft, _DRAFT.fullmatch(draft.name)) for draft in folder.glob(".draft-*"))
    return [(draft, match["target"]) for draft, match in matches if match]


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with staged(path) as draft:
        draft.write_bytes(text.encode())


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    write_text(path, csv_text(rows))


def csv_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Rows as CSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@")) else value

    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


@contextmanager
def reading_saved(path: Path, remedy: str = MAKE_AGAIN) -> Iterator[None]:
    """Report any failure to read `path`, which this library wrote, as damage to it."""
    try:
        yield
    except CbmError:
        raise
    except (OSError, ValueError, LookupError, TypeError, EOFError, RecursionError) as error:
        raise CbmError(
            f"{path} is missing or damaged ({type(error).__name__}: {error}). "
            f"Restore it from a copy, or {remedy}."
        ) from error


def read_json(path: Path, remedy: str = MAKE_AGAIN) -> Any:
    with reading_saved(path, remedy):
        return json.loads(path.read_text(encoding="utf-8"))


def read_versioned(path: Path, kind: str, newest: int, remedy: str) -> dict[str, Any]:
    """The JSON file that makes its folder a store or a run (`kind`), if this release reads it."""
    if not path.is_file():
        raise CbmError(f"{path.parent} is not a {kind}: it has no {path.name}. Check the path.")
    content = read_json(path, remedy)
    with reading_saved(path, remedy):
        if content["format"] != f"cbm-jax {kind}":
            raise ValueError(f"its format is {content['format']!r}")
        if content["version"] > newest:
            raise CbmError(
                f"{path.parent} is a {kind} of format {content['version']}, and this release "
                f"reads formats up to {newest}. Upgrade cbm-jax."
            )
    return content
