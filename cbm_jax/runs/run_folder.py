"""A run's folder: `run.json`, which makes it one, and the checkpoint that this names."""

import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import jax

from cbm_jax import devices
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, argument
from cbm_jax.io import checksums, remote
from cbm_jax.io.files import read_versioned, reading_saved, write_json
from cbm_jax.io.orbax_folders import load_tree, save_tree
from cbm_jax.runs.claims import claimed

FORMAT_VERSION = 1
# A release that knows only format 1 would ignore these keys of a model, and so decide otherwise.
_LATER_KEYS = {"groups", "multilabel"}
_LATER_VERSION = 2
METRICS = "metrics.json"
PLOT = "anec.png"
SPARSITY_PLOT = "sparsity.png"
CONCEPT_SCORES = "concepts.csv"
BASELINE = "baseline.json"
SHIFTED = "shifted.json"
AUDIT = "audit.json"
REPORT = "report.html"
CORRECTIONS = "corrections.json"
CORRECTIONS_PLOT = "corrections.png"
EVIDENCE = "evidence.json"
OF_EVALUATION = (METRICS, PLOT, SPARSITY_PLOT, CONCEPT_SCORES, BASELINE, REPORT)
DERIVED = (*OF_EVALUATION, SHIFTED, AUDIT, CORRECTIONS, CORRECTIONS_PLOT, EVIDENCE)
CHECKPOINT_FILES = "checkpoint_files"  # the key of their checksums in `run.json`
_KEYS = ("checkpoint", "config", "store", "sources", "backbone", "patches", "training", "model")
_CHECKPOINT = re.compile(r"checkpoint-[0-9a-f]{8}(\.orbax-checkpoint-tmp.*)?")


def is_run(path: Path) -> bool:
    return (path / "run.json").is_file()


def retrain() -> str:
    """The remedy for a damaged run."""
    return f"train again with {argument('overwrite', True)}, which keeps the store"


def another_folder() -> str:
    """The remedy for a folder that is taken."""
    return f"Name another {argument('out')}, or pass {argument('overwrite', True)}."


def require_folder(path: Path) -> None:
    if path.is_file():
        raise CbmError(f"{path} is a file. Name a folder for {argument('out')}.")


def require_no_results(path: Path) -> None:
    require_folder(path)
    if (path / METRICS).exists():
        raise CbmError(f"{path} already holds results. {another_folder()}")


def way_to(store: Path, run: Path) -> str:
    """The store's path as `run.json` records it.

    A store inside the run moves with it, and any other stays put.
    """
    store, run = store.resolve(), run.resolve()
    if store.is_relative_to(run):
        return store.relative_to(run).as_posix()
    return url if remote.is_url(url := remote.location_of(store)) else store.as_posix()


def store_of(run: Path, record: Json) -> Path | None:
    """Where `way_to` leads. A model that was saved from Python has no store."""
    return None if record["store"] is None else run / remote.local_copy(record["store"])


def version_for(description: Json) -> int:
    """The oldest format, of a run or an export, that can hold a model with this description."""
    return _LATER_VERSION if _LATER_KEYS & description.keys() else FORMAT_VERSION


def read_record(path: Path) -> Json:
    record = read_versioned(path / "run.json", "run", _LATER_VERSION, retrain())
    with reading_saved(path / "run.json", retrain()):
        checksums.check_signed(path / "run.json", record, retrain())
        if missing := [key for key in _KEYS if key not in record]:
            raise KeyError(missing[0])
    return record


def write_record(path: Path, record: Json) -> None:
    """With the checksums of itself and of its checkpoint, so that one rename changes them all."""
    files = checksums.checksums_under(path / record["checkpoint"])
    write_json(path / "run.json", checksums.signed(record | {CHECKPOINT_FILES: files}))


def read_arrays(path: Path, record: Json) -> dict[str, Any]:
    with reading_saved(checkpoint := path / record["checkpoint"], retrain()):
        checksums.check_files(checkpoint, record.get(CHECKPOINT_FILES, {}), retrain())
        return load_tree(checkpoint)


def write_run(path: Path, record: Json, arrays: dict[str, Any]) -> None:
    """Save the model's arrays and its `run.json`.

    An earlier model at `path` stays whole until `run.json` is replaced, in one rename.

    With several hosts, all call this. The first writes, and the others then see its files.
    """
    with claimed(path):
        if devices.is_main_host():
            name = f"checkpoint-{secrets.token_hex(4)}"
            save_tree(path / name, jax.device_get(arrays))
            _switch_to(path, name, record)
            remote.upload_changes()
        devices.wait_for_hosts()
        if not devices.is_main_host():
            remote.download_changes()


def _switch_to(path: Path, checkpoint: str, record: Json) -> None:
    with checksums.recording(path, *DERIVED):
        for derived in DERIVED:
            (path / derived).unlink(missing_ok=True)
    version = version_for(record["model"])
    header = {"format": "cbm-jax run", "version": version, "checkpoint": checkpoint}
    write_record(path, header | record)
    for folder in path.iterdir():
        if _CHECKPOINT.fullmatch(folder.name) and folder.name != checkpoint:
            shutil.rmtree(folder)
