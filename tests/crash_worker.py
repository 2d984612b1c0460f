"""Runs `cbm` in a process of its own, which is killed part-way or finds the disk full.

The processes are forked from one that has done the slow imports, and has run nothing.
"""

import io
import itertools
import multiprocessing
import os
import resource
import signal
import sys
from pathlib import Path
from typing import Any, NamedTuple

_CHANGES = ("os.mkdir", "os.remove", "os.rename", "os.rmdir")
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        *("cbm_jax.cli", "cbm_jax.runs.runs", "orbax.checkpoint.v1", "matplotlib.figure"),
        *("cbm_jax.precompute.backbones", "cbm_jax.precompute.detectors.owl"),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("dinov2", "owlvit")),
    ]
)


class Ended(NamedTuple):
    status: int
    log: str
    changes: int  # to files, before it ended


class Stop(NamedTuple):
    """As the `count`-th epoch or solution begins, send a signal, or wait twice at a barrier."""

    kind: str
    count: int
    signal: int | None = None
    seconds: float = 30  # between checkpoints
    pause: Any = None


def watch_work(set_attribute, begins):
    """Have `begins` called with "epoch" or "solution" before each that is computed."""
    from cbm_jax.solver.history import History
    from cbm_jax.training.loop import Trainer

    def segments(trainer, *args, original=Trainer.segments):
        begins("epoch")
        return original(trainer, *args)

    def append(history, *args, original=History.append, **keywords):
        begins("solution")
        return original(history, *args, **keywords)

    set_attribute(Trainer, "segments", segments)
    set_attribute(History, "append", append)


def start(args, folder, kill_at=None, most_bytes=None, barrier=None, stop=None):
    """Returns a function that waits. `kill_at` counts the changes to files under `folder`."""
    log = folder.with_name(f"{folder.name}-{os.urandom(4).hex()}.log")
    changes = _context.RawValue("i")
    trouble = (str(folder), changes, kill_at, most_bytes, barrier, stop)
    process = _context.Process(target=_main, args=(list(map(str, args)), log, *trouble))
    process.start()

    def wait():
        process.join(600)
        process.kill()
        return Ended(process.exitcode, log.read_text(), changes.value)

    return wait


def barrier(count):
    return _context.Barrier(count)


def _arrange(stop):
    begun = []

    def begins(kind):
        begun.append(kind)
        if kind != stop.kind or begun.count(kind) != stop.count:
            return
        if stop.pause:
            stop.pause.wait(300)
            stop.pause.wait(300)
        else:
            os.kill(os.getpid(), stop.signal)

    os.environ["CBM_JAX_CHECKPOINT_SECONDS"] = str(stop.seconds)
    watch_work(setattr, begins)


def _main(args, log, folder, changes, kill_at, most_bytes, barrier, stop):
    from cbm_jax.cli import main

    # A checkpoint that is saved by the clock would change the count of changes with the load.
    os.environ["CBM_JAX_CHECKPOINT_SECONDS"] = "inf"
    if stop:
        _arrange(stop)

    counter = itertools.count(1)  # which Orbax's threads can share

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if not ((writes or event in _CHANGES) and (path := str(details[0])).startswith(folder)):
            return
        if (event == "os.mkdir" or path.endswith(".lock")) and Path(path).exists():
            return  # nothing changes, so a kill here is the same as one at the next change
        changes.value = count = next(counter)
        if count == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if count == 1 and barrier:
            barrier.wait(300)

    log.touch()
    sys.stdout = sys.stderr = output = io.StringIO()
    sys.addaudithook(watch)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    if most_bytes:
        sys.modules["jax"].config.update("jax_enable_compilation_cache", False)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, usual[1]))
    try:
        main(args)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        log.write_text(output.getvalue())
