"""A run's folder: `run.json`, which makes it one, and the checkpoint that this names."""

import shutil
import uuid
from pathlib import Path
from typing import Any

import jax

from cbm_jax.data.entry import Record
from cbm_jax.data.files import read_versioned, reading_saved, write_json
from cbm_jax.errors import CbmError

FORMAT_VERSION = 1
METRICS = "metrics.json"
PLOT = "anec.png"
CONCEPT_SCORES = "concepts.csv"


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def require_no_results(path: Path) -> None:
    if path.is_file():
        raise CbmError(f"{path} is a file. Name a folder for --out.")
    if (path / METRICS).exists():
        raise CbmError(f"{path} already holds results. Name another --out, or pass --overwrite.")


def read_record(path: Path) -> Record:
    return read_versioned(path / "run.json", "run", FORMAT_VERSION)


def read_arrays(path: Path, record: Record) -> dict[str, Any]:
    from orbax.checkpoint import v1 as ocp

    with reading_saved(checkpoint := path.resolve() / record["checkpoint"]), _this_host_alone():
        return ocp.load(checkpoint)


def write_run(path: Path, record: Record, arrays: dict[str, Any]) -> None:
    """An earlier model at `path` stays whole until `run.json` is replaced, in one rename."""
    from orbax.checkpoint import v1 as ocp

    checkpoint = path.resolve() / f"checkpoint-{uuid.uuid4().hex[:8]}"
    path.mkdir(parents=True, exist_ok=True)
    replaced = read_record(path)["checkpoint"] if is_run(path) else None
    with _this_host_alone():
        ocp.save(checkpoint, arrays)
    for derived in (METRICS, PLOT, CONCEPT_SCORES):
        (path / derived).unlink(missing_ok=True)
    header = {"format": "cbm-jax run", "version": FORMAT_VERSION, "checkpoint": checkpoint.name}
    write_json(path / "run.json", header | record)
    if replaced:
        shutil.rmtree(path / Path(replaced).name, ignore_errors=True)


def _this_host_alone() -> Any:
    """Keeps Orbax from waiting for other hosts: these arrays are not sharded."""
    from orbax.checkpoint import v1 as ocp

    context = ocp.Context()
    if jax.process_count() > 1:
        context.multiprocessing.primary_host = jax.process_index()
        context.multiprocessing.active_processes = {jax.process_index()}
    return context
