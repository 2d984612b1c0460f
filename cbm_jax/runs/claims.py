"""Claiming a folder of results for long work: it has one writer, which stops in good order.

A scheduler sends SIGTERM before it takes a machine away, and by default that ends Python at once.
Here it raises `Terminated`, so that `with` blocks save their progress, upload it and release their
locks on the way out, as they do for Ctrl-C.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from cbm_jax.errors import CbmError, argument
from cbm_jax.io.outputs import require_writable

_LOCK = ".run.lock"
_held: ContextVar[tuple[Path, ...]] = ContextVar("claimed folders", default=())


@contextmanager
def claimed(folder: Path, may_be_done: bool = False) -> Iterator[None]:
    """Be the only writer of `folder` within this block, or raise at once.

    The claim is a file lock, so it ends with the process, however that ends. With several hosts,
    all must call this, and the first holds the lock. If the work `may_be_done` already, a folder
    of results may be read-only.
    """
    if (may_be_done and is_archived(folder)) or folder.resolve() in _held.get():
        yield
        return
    import numpy as np  # the command line imports this module, and starts without these

    from cbm_jax import devices

    with ExitStack() as stack:
        stack.enter_context(handling_sigterm())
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


def is_archived(folder: Path) -> bool:
    """Whether it is a run that cannot be written to."""
    return (folder / "run.json").exists() and not os.access(folder, os.W_OK)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    new_folders = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    require_writable(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / _LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise CbmError(
            f"Another process is writing {folder}. Wait for it to finish, or name another "
            f"{argument('out')}."
        ) from None
    try:
        yield
    finally:
        # A command that was refused before it wrote anything leaves nothing behind.
        if new_folders and [path.name for path in folder.glob("*")] == [_LOCK]:
            with suppress(OSError):
                (folder / _LOCK).unlink()
                for path in new_folders:
                    path.rmdir()
        lock.release()


class Terminated(SystemExit):
    """The process was sent SIGTERM. Its exit status is the shell's for that signal, 143."""


@dataclass
class _Sigterm:
    pending: bool = False
    postponements: int = 0


_sigterm = _Sigterm()


@contextmanager
def handling_sigterm() -> Iterator[None]:
    """Within this block SIGTERM raises `Terminated`, unless the program has its own handler."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _on_signal)
    try:
        yield
        stop_if_terminated()
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _sigterm.pending = False


@contextmanager
def postponing_sigterm() -> Iterator[None]:
    """Let this block finish before a SIGTERM takes effect."""
    _sigterm.postponements += 1
    try:
        yield
    finally:
        _sigterm.postponements -= 1
    stop_if_terminated()


def stop_if_terminated() -> None:
    """Long work calls this too, as an exception that is raised in a finaliser is dropped."""
    if _sigterm.pending and not _sigterm.postponements:
        raise Terminated(128 + signal.SIGTERM)


def _on_signal(*_: object) -> None:
    if not _sigterm.pending:  # a second signal must not interrupt the saving that the first began
        _sigterm.pending = True
        stop_if_terminated()
