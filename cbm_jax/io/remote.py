"""Stores and runs in buckets. A URL is copied to the cache, used there, and copied back.

Memory maps, locks and atomic renames all need a real disk, so nothing else in the library sees a
URL. The copy of `gs://bucket/run` is `remote/gs/bucket/run` in the cache folder. For each file a
stamp records what both sides held when they were last alike. So only changes travel, and a change
on one side is never lost to the other.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from cbm_jax import progress
from cbm_jax.errors import CbmError
from cbm_jax.io.checksums import CHECKSUMS, checksum
from cbm_jax.io.download import cache_folder
from cbm_jax.io.files import draft_beside, staged, write_json

# One slash is enough, as `Path("gs://bucket")` keeps only one. One letter is a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.DOTALL)
_NEVER_COPIED = re.compile(r"(^|/)\.draft-|\.lock$|\.orbax-checkpoint-tmp")
# A folder counts as whole once it has these, so they go last, and in this order.
_MARKERS = ("entry.json", "imports.json", "manifest.json", "run.json", "metrics.json")
# What file systems call a version of a file's content, the best first. A change of one is only a
# reason to compare the content.
_VERSION_KEYS = ("md5Hash", "ETag", "etag", "generation", "mtime", "last_modified", "created")

_open_mirrors: ContextVar[dict[str, "_Mirror"] | None] = ContextVar("mirrors", default=None)


def is_url(location: str | Path) -> bool:
    return bool(_URL.fullmatch(str(location)))


def local_copy(location: str | Path, without: str | None = None) -> Path:
    """The path itself, or for a URL its up-to-date copy. Within `uploading`, changes go back.

    `without` names a subfolder that need not be fetched. Such a copy is only for reading.
    """
    if not is_url(location):
        return Path(location)
    mirror, mirrors = _Mirror(str(location)), _open_mirrors.get()
    if without:
        mirror.download(without)
        return mirror.path
    if mirrors is None or mirror.url not in mirrors:
        mirror.download()
    if mirrors is not None:
        mirrors.setdefault(mirror.url, mirror)
    return mirror.path


def location_of(path: Path) -> str:
    """The URL that `path` is the copy of, or else the path: what to show to a user, or to save."""
    if not path.is_relative_to(_copies()):
        return str(path)
    scheme, *parts = path.relative_to(_copies()).parts
    return f"{scheme}://{'/' if scheme == 'file' else ''}{'/'.join(parts)}"


def with_urls(message: str) -> str:
    """`message`, naming each copy in it by its URL."""
    copy = re.compile(re.escape(f"{_copies()}{os.sep}") + r"[a-z0-9+]+[/\\][^/\\\s]+")
    return copy.sub(lambda match: location_of(Path(match[0])), message)


@contextmanager
def uploading() -> Iterator[None]:
    """Upload what changes in the copies that this block opens, even if it fails or is stopped."""
    if _open_mirrors.get() is not None:  # an outer block will
        yield
        return
    token = _open_mirrors.set({})
    try:
        yield
    finally:
        try:
            upload_changes()
        finally:
            _open_mirrors.reset(token)


def upload_changes() -> None:
    for mirror in (_open_mirrors.get() or {}).values():
        mirror.upload()


def download_changes() -> None:
    for mirror in (_open_mirrors.get() or {}).values():
        mirror.download()


def require_writable(folder: Path) -> None:
    """If `folder` is the copy of a URL, raise now rather than when its results are uploaded."""
    if is_url(url := location_of(folder)):
        _Mirror(url).try_writing()


def _copies() -> Path:
    return cache_folder().resolve() / "remote"


def _one_at_a_time() -> FileLock:
    """Processes on one machine share the copies and their stamps."""
    return FileLock(_copies().with_name("remote.lock"))


class _Mirror:
    """A file or folder at a URL, and its copy. Files are named by their paths within it."""

    def __init__(self, location: str) -> None:
        import fsspec

        scheme, rest = _URL.fullmatch(location).groups()  # type: ignore[union-attr]
        if not rest or ".." in Path(rest).parts:
            raise CbmError(f"{location} must name a folder, without '..', as gs://bucket/run does.")
        self.path = _copies() / scheme / rest
        self.url = location_of(self.path)
        self._stamps = _copies().with_name("remote-stamps") / scheme / rest
        try:
            self._files, self._root = fsspec.url_to_fs(self.url)
        except (ImportError, ValueError) as error:
            raise CbmError(
                f"Cannot open {self.url}: {str(error).rstrip('.')}. Or name a folder on this disk."
            ) from error

    def download(self, without: str | None = None) -> None:
        with self._explained("read", "Check the address and your credentials."), _one_at_a_time():
            versions = self._versions_there()
            for name in _names_in(self._stamps) - versions.keys():  # deleted there
                if not self._has_changed_here(name):
                    (self.path / name).unlink(missing_ok=True)
                    _remove_empty_folders(self.path / name, self.path)
                (self._stamps / name).unlink()
            wanted = [
                name
                for name, version in versions.items()
                if name.partition("/")[0] != without and self._may_be_outdated(name, version)
            ]
            for name in _in_order(wanted, f"Copying from {self.url}"):
                if self._has_changed_here(name):
                    self._require_unchanged_there(name, versions[name])
                    continue
                with staged(self.path / name) as draft:
                    self._files.get_file(self._remote(name), str(draft))
                self._set_stamp(name, versions[name])

    def upload(self) -> None:
        with _one_at_a_time():
            self._upload()

    def _upload(self) -> None:
        fix = f"The results are kept in {_copies()}, and the same command will upload them."
        names = _names_in(self.path)
        deleted = _names_in(self._stamps) - names
        # The library never deletes these, so someone has cleared the cache.
        if {"run.json", CHECKSUMS} & deleted or any(n.endswith("manifest.json") for n in deleted):
            raise CbmError(
                f"The copy of {self.url} in {_copies()} was removed while it was in use, so "
                "nothing is uploaded. Run the same command again."
            )
        for name in deleted:  # if the upload fails, the next download must not bring them back
            write_json(self._stamps / name, self._stamp(name) | {"deleted": True})
        if not (changed := list(filter(self._has_changed_here, names))) and not deleted:
            return
        with self._explained("write to", fix):
            versions = self._versions_there()
            for name in versions.keys() & {*changed, *deleted}:
                self._require_unchanged_there(name, versions[name])
            # An old marker goes before new files come, and old data after its replacement is there.
            markers = {name for name in deleted if Path(name).name in _MARKERS}
            self._delete(markers)
            for name in _in_order(changed, f"Copying to {self.url}"):
                target = self._remote(name)
                self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._files.put_file(str(self.path / name), target)
                self._set_stamp(name, _version(self._files.info(target)))
            self._delete(deleted - markers)

    def try_writing(self) -> None:
        with self._explained("write to", "Check the address and your credentials."):
            self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(probe := self._remote(draft_beside(self.path).name), b"")
            self._files.rm_file(probe)

    def _versions_there(self) -> dict[str, str]:
        """By name. Some tools make empty objects that stand for folders, and those are left out."""
        self._files.invalidate_cache()
        found = self._files.find(self._root, detail=True)
        files = {n.removeprefix(self._root).lstrip("/"): found[n] for n in found if n[-1] != "/"}
        return {
            name: _version(details)
            for name, details in files.items()
            if ".." not in Path(name).parts and not _NEVER_COPIED.search(name)
        }

    def _may_be_outdated(self, name: str, version: str) -> bool:
        stamp = self._stamp(name)
        is_lost = not ((self.path / name).exists() or stamp.get("deleted"))
        return is_lost or stamp.get("there") != version

    def _has_changed_here(self, name: str) -> bool:
        if not (file := self.path / name).is_file():
            return False
        stamp, status = self._stamp(name), file.stat()
        if "here" in stamp:  # an earlier release's stamp, which has no checksum
            return stamp["here"] != [status.st_size, status.st_mtime_ns]
        return "deleted" in stamp or stamp.get("checksum") != checksum(file)

    def _require_unchanged_there(self, name: str, version: str) -> None:
        """Raise if the file at the URL holds something that this machine has never seen."""
        stamp, file = self._stamp(name), self.path / name
        if stamp.get("there") == version:
            return
        with TemporaryDirectory(dir=_copies().parent) as scratch:
            self._files.get_file(self._remote(name), str(fetched := Path(scratch, "file")))
            there = checksum(fetched)
        if there != stamp.get("checksum") and not (file.is_file() and there == checksum(file)):
            raise CbmError(
                f"{name or self.path.name} has changed both at {self.url} and in its copy under "
                f"{_copies()}, so neither is replaced. Move away the one that you do not want."
            )

    def _delete(self, names: set[str]) -> None:
        for name in names:
            if self._files.exists(self._remote(name)):
                self._files.rm_file(self._remote(name))
            (self._stamps / name).unlink()

    def _remote(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _stamp(self, name: str) -> dict[str, Any]:
        path = self._stamps / name
        return json.loads(path.read_text()) if path.exists() else {}

    def _set_stamp(self, name: str, there: str) -> None:
        write_json(self._stamps / name, {"checksum": checksum(self.path / name), "there": there})

    @contextmanager
    def _explained(self, verb: str, fix: str) -> Iterator[None]:
        try:
            yield
        except CbmError:
            raise
        except Exception as error:  # each file system has exceptions of its own
            raise CbmError(f"Cannot {verb} {self.url} ({error}). {fix}") from error


def _version(details: dict[str, Any]) -> str:
    """Not fsspec's `ukey`, which differs by how the details were asked for."""
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), details)
    return f"{details['size']} {version.timestamp() if isinstance(version, datetime) else version}"


def _names_in(path: Path) -> set[str]:
    """The files under `path`. If it is a file itself, that one's name is empty."""
    if path.is_file():
        return {""}
    names = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
    return {name for name in names if not _NEVER_COPIED.search(name)}


def _in_order(names: list[str], label: str) -> Iterator[str]:
    """The markers last, with a progress bar."""
    ranks = {marker: rank for rank, marker in enumerate(_MARKERS)}
    if names:
        with progress.track(label, len(names)) as advance:
            for name in sorted(names, key=lambda name: (ranks.get(Path(name).name, -1), name)):
                yield name
                advance(1)


def _remove_empty_folders(file: Path, top: Path) -> None:
    for folder in file.parents:
        if not (folder.is_relative_to(top) and folder.is_dir()) or any(folder.iterdir()):
            return
        folder.rmdir()
