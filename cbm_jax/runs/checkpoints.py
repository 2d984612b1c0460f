"""The checkpoints of an unfinished run: Orbax folders, written by the clock."""

import json
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbm_jax import devices
from cbm_jax.analyses.numerics import numerics_digest
from cbm_jax.errors import CbmError, warn
from cbm_jax.io import checksums, remote
from cbm_jax.io.files import remove, staged
from cbm_jax.io.orbax_folders import load_tree, save_tree
from cbm_jax.runs.claims import Terminated, postponing_sigterm, stop_if_terminated
from cbm_jax.training.checkpoints import Arrays, Checkpoints, fingerprint

UNFINISHED = "unfinished/"
_CHECKPOINT = re.compile(
    r"(\.draft-[0-9a-f]{32}-)?[a-z]+-[0-9a-f]{16}-\d+(\.orbax-checkpoint-tmp.*)?"
)
_SECONDS = 30.0
# What follows a finished piece of work may offer nothing for a while, so that is saved sooner.
_SHARE_OF_INTERVAL_IF_FINISHED = 1 / 30


@contextmanager
def resumable(out: Path) -> Iterator[Checkpoints]:
    """Checkpoints in the claimed folder `out`, for the work of this block.

    If the block is stopped, the latest progress is saved first. If it ends, they are removed.
    """
    folder = _CheckpointFolder(out / UNFINISHED)
    try:
        yield _Subject(folder, numerics_digest())
    except (Terminated, KeyboardInterrupt):
        folder.save()
        raise
    folder.clear()


class _CheckpointFolder:
    """Each checkpoint is a folder NAME-NUMBER, and only a name's newest is kept.

    All hosts hold the same progress, so the first writes alone, and waits for no other.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._interval = _interval()
        self._unsaved: dict[str, Callable[[], Arrays]] = {}
        self._saved_at = time.monotonic()

    def restore(self, name: str) -> Arrays | None:
        found = (_read(folder) for _, folder in reversed(self._folders(name)))
        arrays = next((arrays for arrays in found if arrays is not None), None)
        # This also keeps the first host from replacing what another is still reading.
        seen = devices.gather_hosts(np.frombuffer(fingerprint(arrays).encode(), np.uint8))
        if (seen != seen[0]).any():
            warn(f"The hosts see different checkpoints in {self.path}, so none resumes.")
            return None
        return arrays

    def offer(self, name: str, arrays: Callable[[], Arrays], finished: bool) -> None:
        self._unsaved[name] = arrays
        interval = self._interval * (_SHARE_OF_INTERVAL_IF_FINISHED if finished else 1)
        if time.monotonic() - self._saved_at >= interval:
            self.save()
        stop_if_terminated()

    def save(self) -> None:
        """Write all that has been offered since the last time."""
        with postponing_sigterm():
            if self._unsaved and devices.is_main_host():
                for name, arrays in self._unsaved.items():
                    older = self._folders(name)
                    _write(self.path / f"{name}-{older[-1][0] + 1 if older else 0}", arrays())
                    for _, folder in older:
                        remove(folder)
                remote.upload_changes()
            self._unsaved, self._saved_at = {}, time.monotonic()

    def clear(self) -> None:
        """Only what has a checkpoint's name is removed, in case the folder is also a user's."""
        self._unsaved = {}
        if devices.is_main_host() and self.path.is_dir():
            for folder in self.path.iterdir():
                if _CHECKPOINT.fullmatch(folder.name):
                    remove(folder)
            if not any(self.path.iterdir()):
                self.path.rmdir()
        if devices.is_main_host():
            remote.upload_changes()

    def _folders(self, name: str) -> list[tuple[int, Path]]:
        """With their numbers, oldest first."""
        matches = [(re.fullmatch(rf"{name}-(\d+)", f.name), f) for f in self.path.glob(f"{name}-*")]
        return sorted((int(match[1]), folder) for match, folder in matches if match)


@dataclass(frozen=True)
class _Subject:
    """A folder's `Checkpoints` for work on one subject."""

    folder: _CheckpointFolder
    subject: str

    def about(self, *facts: Any) -> "_Subject":
        return _Subject(self.folder, fingerprint(json.dumps([self.subject, facts], sort_keys=True)))

    def restore(self, name: str) -> Arrays | None:
        return self.folder.restore(name)

    def offer(self, name: str, arrays: Callable[[], Arrays], finished: bool = False) -> None:
        self.folder.offer(name, arrays, finished)

    def clear(self) -> None:
        self.folder.clear()


def _write(folder: Path, arrays: Arrays) -> None:
    with staged(folder) as draft:
        save_tree(draft, arrays)
        checksums.seal(draft)


def _read(folder: Path) -> Arrays | None:
    try:
        checksums.check_files(folder, checksums.recorded(folder))
        return {name: np.asarray(array) for name, array in load_tree(folder).items()}
    except Exception:  # Orbax and TensorStore each report damage in their own way
        warn(f"The checkpoint {folder} is damaged, so the work that it held is done again.")
        return None


def _interval() -> float:
    text = os.environ.get("CBM_JAX_CHECKPOINT_SECONDS") or _SECONDS
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise CbmError(f"CBM_JAX_CHECKPOINT_SECONDS is {text!r}. Set it to a number, 0 or more.")
    return seconds
