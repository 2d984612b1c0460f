"""Claiming a folder of results before any long work, so that it has one writer."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
from filelock import FileLock, Timeout

from cbm_jax import devices
from cbm_jax.errors import CbmError, argument
from cbm_jax.io import remote
from cbm_jax.io.drafts import remove_abandoned_drafts
from cbm_jax.runs import termination

_LOCK = ".run.lock"
_held: ContextVar[tuple[Path, ...]] = ContextVar("claimed folders", default=())


@contextmanager
def claimed(folder: Path, may_be_done: bool = False) -> Iterator[None]:
    """Be the only writer of `folder` within this block, or raise at once.

    The claim is a file lock, so it ends with the process, however that ends. With several hosts,
    all must call this, and the first holds the lock. If the work `may_be_done` already, a folder
    of results may be read-only.
    """
    is_archived = may_be_done and (folder / "run.json").exists() and not os.access(folder, os.W_OK)
    if is_archived or folder.resolve() in _held.get():
        yield
        return
    with ExitStack() as stack:
        stack.enter_context(termination.handled())
        try:
            if devices.is_main_host():
                stack.enter_context(_locked(folder))
        except CbmError:
            devices.gather_hosts(np.array(False))
            raise
        if not devices.gather_hosts(np.array(True)).all():
            raise CbmError(f"The first host cannot write {folder}. Its log says why.")
        stack.callback(_held.reset, _held.set((*_held.get(), folder.resolve())))
        yield


def require_writable(folder: Path) -> None:
    """Raise now, rather than after the work. The folder is made if need be."""
    if folder.is_file():
        raise CbmError(f"{folder} is a file. Name a folder for {argument('out')}.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=folder) as probe:
            probe.write(b"room")
    except OSError as error:
        raise CbmError(
            f"Cannot write to {folder}: {error.strerror}. Mend that, or use another folder."
        ) from error
    remote.require_writable(folder)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    require_writable(folder)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CbmError(
            f"Another process is writing {folder}. Wait for it to finish, or name another "
            f"{argument('out')}."
        ) from None
    try:
        remove_abandoned_drafts(folder, claimed=True)
        yield
    finally:
        # A command that was refused before it wrote anything leaves nothing behind.
        if new_folders and [path.name for path in folder.glob("*")] == [_LOCK]:
            with suppress(OSError):
                (folder / _LOCK).unlink()
                for path in new_folders:
                    path.rmdir()
        lock.release()
