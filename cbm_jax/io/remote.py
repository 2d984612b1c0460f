"""Stores and runs in buckets. A URL is copied to the cache, used there, and copied back.

Memory maps, locks and atomic renames all need a real disk, so nothing else in the library sees a
URL. The copy of `gs://bucket/run` is `remote/gs/bucket/run` in the cache folder. For each file a
stamp records how both sides looked when they were last alike, so only changes travel.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from filelock import FileLock

from cbm_jax import progress
from cbm_jax.errors import CbmError
from cbm_jax.io.download import cache_folder
from cbm_jax.io.drafts import draft_beside
from cbm_jax.io.files import staged

# One slash is enough, as `Path("gs://bucket")` keeps only one. One letter is a Windows drive.
_URL = re.compile(r"([a-z][a-z0-9+]+):/+(.*)", re.DOTALL)
_NEVER_COPIED = re.compile(r"(^|/)\.draft-|\.lock$|\.orbax-checkpoint-tmp")
# A folder counts as whole once it has these, so they go last, and in this order.
_MARKERS = ("entry.json", "manifest.json", "run.json", "metrics.json")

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
            self._files.invalidate_cache()
            found = (name.removeprefix(self._root).lstrip("/") for name in self._listing())
            names = {n for n in found if ".." not in Path(n).parts and not _NEVER_COPIED.search(n)}
            for name in _names_in(self._stamps) - names:  # deleted there
                (self.path / name).unlink(missing_ok=True)
                (self._stamps / name).unlink()
                _remove_empty_folders(self.path / name, self.path)
            names = {name for name in names if name.partition("/")[0] != without}
            versions = {name: self._files.ukey(self._remote(name)) for name in names}
            changed = [
                name
                for name in names
                if self._stamp(name).get("there") != versions[name]
                or not (self.path / name).exists()
            ]
            for name in _in_order(changed, f"Copying from {self.url}"):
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
        if any(name == "run.json" or Path(name).name == "manifest.json" for name in deleted):
            raise CbmError(
                f"The copy of {self.url} in {_copies()} was removed while it was in use, so "
                "nothing is uploaded. Run the same command again."
            )
        with self._explained("write to", fix):
            changed = [n for n in names if self._stamp(n).get("here") != self._version_here(n)]
            # An old marker goes before new files come, and old data after its replacement is there.
            markers = {name for name in deleted if Path(name).name in _MARKERS}
            self._delete(markers)
            for name in _in_order(changed, f"Copying to {self.url}"):
                target = self._remote(name)
                self._files.makedirs(target.rpartition("/")[0], exist_ok=True)
                self._files.put_file(str(self.path / name), target)
                self._set_stamp(name, self._files.ukey(target))
            self._delete(deleted - markers)

    def try_writing(self) -> None:
        with self._explained("write to", "Check the address and your credentials."):
            self._files.makedirs(self._root, exist_ok=True)
            self._files.pipe_file(probe := self._remote(draft_beside(self.path).name), b"")
            self._files.rm_file(probe)

    def _listing(self) -> list[str]:
        """Without the empty objects that some tools make to stand for a bucket's folders."""
        return [name for name in self._files.find(self._root) if not name.endswith("/")]

    def _delete(self, names: set[str]) -> None:
        for name in names:
            if self._files.exists(self._remote(name)):
                self._files.rm_file(self._remote(name))
            (self._stamps / name).unlink()

    def _remote(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _version_here(self, name: str) -> list[int]:
        status = (self.path / name).stat()
        return [status.st_size, status.st_mtime_ns]

    def _stamp(self, name: str) -> dict[str, Any]:
        path = self._stamps / name
        return json.loads(path.read_text()) if path.exists() else {}

    def _set_stamp(self, name: str, there: str) -> None:
        with staged(self._stamps / name) as draft:
            draft.write_text(json.dumps({"here": self._version_here(name), "there": str(there)}))

    @contextmanager
    def _explained(self, verb: str, fix: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each file system has exceptions of its own
            raise CbmError(f"Cannot {verb} {self.url} ({error}). {fix}") from error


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
