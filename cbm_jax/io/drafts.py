"""The names of files that are still being written, and removing those that a kill left behind."""

import os
import re
import shutil
import socket
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

_WRITER = re.compile(r"\.draft-(?P<machine>[0-9a-f]{8})\.(?P<process>\d+)-")
_ABANDONED_AFTER_SECONDS = 24 * 3600


def draft_beside(target: Path) -> Path:
    """A free name, which says what machine and process is writing it."""
    writer = f"{_this_machine()}.{os.getpid()}"
    return target.with_name(f".draft-{writer}-{uuid.uuid4().hex[:8]}-{target.name}")


def remove_abandoned_drafts(folder: Path, *, claimed: bool = False) -> None:
    """Remove the drafts in `folder` whose writer has ended.

    A process on another machine cannot be asked. Its draft goes when it is a day old, or at once
    if this process has `claimed` the folder.
    """
    for draft in folder.glob(".draft-*"):
        with suppress(OSError):  # it may be another user's, or be gone by now
            writer = _WRITER.match(draft.name)
            if writer and writer["machine"] == _this_machine():
                abandoned = not psutil.pid_exists(int(writer["process"]))
            else:
                age = time.time() - draft.stat().st_mtime
                abandoned = claimed or age > _ABANDONED_AFTER_SECONDS
            if abandoned:
                remove(draft)


def remove(path: Path) -> None:
    """Remove a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def _this_machine() -> str:
    """A digest of the host's name and its process namespace, as containers can share a name."""
    namespace = Path("/proc/self/ns/pid")
    processes = namespace.stat().st_ino if namespace.exists() else 0
    return f"{zlib.crc32(f'{socket.gethostname()} {processes}'.encode()):08x}"
