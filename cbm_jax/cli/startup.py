"""Options that come before the command, and setting JAX up for one."""

import os
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from cbm_jax import __version__
from cbm_jax.errors import CbmError

_CACHE_BYTES = 2**30


def _print_version(asked: bool) -> None:
    if asked:
        from cbm_jax.solver.native.library import describe

        typer.echo(f"cbm-jax {__version__}\nCPU kernels: {describe()}")
        raise typer.Exit


def cbm(
    coordinator: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT",
            help="Train over several hosts, led by process 0 at this address. "
            "'auto' asks Slurm or the TPU runtime.",
        ),
    ] = None,
    process: Annotated[
        str | None, typer.Option(metavar="I/N", help="This process among those hosts, from 0.")
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show it.")
    ] = False,
) -> None:
    """Concept bottleneck models: image classifiers that decide from a few named concepts."""
    _keep_compilations()
    _share_the_gpu()
    if coordinator is None and process is None:
        return
    if coordinator is None or (coordinator == "auto") != (process is None):
        raise CbmError("Give --coordinator auto alone, or --coordinator HOST:PORT --process I/N.")
    _join_hosts(coordinator, process)


def parse_part(text: str, option: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and int(index) < int(count)):
        raise CbmError(f"{option} takes I/N with I from 0 to N - 1, such as 0/4, not {text!r}.")
    return int(index), int(count)


def _keep_compilations() -> None:
    """Through the environment, which JAX reads on import, so that users' own settings win."""
    from cbm_jax.io.download import cache_folder

    if "jax" in sys.modules or "JAX_COMPILATION_CACHE_DIR" in os.environ:
        return
    try:
        (folder := cache_folder() / "compilations").mkdir(parents=True, exist_ok=True)
    except OSError:  # a read-only home costs time, and nothing else
        return
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(_CACHE_BYTES))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _share_the_gpu() -> None:
    """JAX would take three quarters of a GPU at its first operation, and leave PyTorch the rest."""
    if "jax" not in sys.modules and find_spec("torch"):
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _join_hosts(coordinator: str, process: str | None) -> None:
    import jax

    try:
        if process is None:
            jax.distributed.initialize()
        else:
            index, count = parse_part(process, "--process")
            # Left to itself, JAX would listen on every interface and probe for cloud clusters.
            jax.distributed.initialize(
                coordinator,
                count,
                index,
                coordinator_bind_address=coordinator,
                cluster_detection_method="deactivate",
            )
    except (ValueError, RuntimeError) as error:
        raise CbmError(f"Cannot join the other hosts: {error}") from error
