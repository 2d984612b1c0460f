"""A run's folder: `run.json`, which makes it one, and the checkpoint that this names."""

import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax

from cbm_jax import devices
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, argument
from cbm_jax.io import checksums, remote
from cbm_jax.io.files import read_versioned, reading_saved, remove, write_json
from cbm_jax.io.orbax_folders import load_tree, save_tree
from cbm_jax.io.outputs import RUN_RECORD, Output
from cbm_jax.runs.checkpoints import UNFINISHED
from cbm_jax.runs.claims import claimed

FORMAT_VERSION = 3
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
# What each step writes, in the order of an `Output`. `metrics.json` marks a run as tested.
OF_STEP = {
    "evaluation": (REPORT, PLOT, SPARSITY_PLOT, CONCEPT_SCORES, BASELINE, RUN_RECORD, METRICS),
    "audit": (RUN_RECORD, AUDIT),
    "corrections": (RUN_RECORD, EVIDENCE, CORRECTIONS_PLOT, CORRECTIONS),
}
DERIVED = (
    *(REPORT, PLOT, SPARSITY_PLOT, CONCEPT_SCORES, BASELINE, SHIFTED, AUDIT),
    *(EVIDENCE, CORRECTIONS_PLOT, CORRECTIONS, METRICS),
)
FILES = (UNFINISHED, RUN_RECORD, *DERIVED)
CHECKPOINT_FILES = "checkpoint_files"  # the key of their checksums in `run.json`
_KEYS = ("checkpoint", "config", "store", "sources", "backbone", "patches", "training", "model")
_CHECKPOINT = re.compile(r"checkpoint-[0-9a-f]{8}")


def is_run(path: Path) -> bool:
    return (path / RUN_RECORD).is_file()


def retrain() -> str:
    """The remedy for a damaged run."""
    return f"train again with {argument('overwrite', True)}, which keeps the store"


def store_location(store: Path, run: Path) -> str:
    """The store's path as `run.json` records it.

    A store inside the run moves with it, and any other stays put.
    """
    store, run = store.resolve(), run.resolve()
    if store.is_relative_to(run):
        return store.relative_to(run).as_posix()
    return url if remote.is_url(url := remote.location_of(store)) else store.as_posix()


def store_of(run: Path, record: Json) -> Path | None:
    """Where `store_location` leads. A model that was saved from Python has no store."""
    return None if record["store"] is None else run / remote.local_copy(record["store"])


def read_record(path: Path) -> Json:
    record = read_versioned(path / RUN_RECORD, "run", FORMAT_VERSION, retrain())
    with reading_saved(path / RUN_RECORD, retrain()):
        checksums.check_signed(path / RUN_RECORD, record, retrain())
        if missing := [key for key in _KEYS if key not in record]:
            raise KeyError(missing[0])
        # Until format 3, this setting also rectified the scores. The saved model still does that.
        if (head := record["config"].get("head", {})).pop("positive_evidence", False):
            head["nonnegative"] = True
    return record


def write_record(folder: Path, record: Json) -> None:
    """It is signed, unless it is from before checksums: only `verify` may vouch for such a run."""
    is_signed = CHECKPOINT_FILES in record
    write_json(folder / RUN_RECORD, checksums.signed(record) if is_signed else record)


def with_classifiers(metrics: Json) -> Json:
    """A `metrics.json` of any format, with the `by_classifier` that format 3 has."""
    if "by_classifier" in metrics:
        return metrics
    titles, found = (
        {"high": "whole image", "low": "patches", "dense": "dense head"},
        dict[str, Json](),
    )
    for name, value in metrics.items():
        measure, _, key = name.replace("anec", "accuracy_by_nec").rpartition("_")
        if key == "nec" and measure.endswith("_by") and not name.startswith("val_"):
            for nec, each in value.items():
                found.setdefault(nec, {})[measure.removesuffix("_by")] = each
        elif key in titles:
            found.setdefault(key, {})[measure] = value
    added = {
        "classifier": str(metrics.get("nec") or next(iter(found))),
        "titles": {key: titles.get(key, f"NEC {key}") for key in found},
        "by_classifier": found,
    }
    if random := metrics.get("baselines", {}).get("random"):
        added["baselines"] = metrics["baselines"] | {"random": with_classifiers(random)}
    return metrics | added


def read_arrays(path: Path, record: Json) -> dict[str, Any]:
    with reading_saved(checkpoint := path / record["checkpoint"], retrain()):
        checksums.check_files(checkpoint, record.get(CHECKPOINT_FILES, {}), retrain())
        return load_tree(checkpoint)


def write_run(path: Path, record: Json, arrays: dict[str, Any]) -> None:
    """Save the model's arrays and its `run.json`, and remove an earlier model's results.

    An earlier model at `path` stays whole until `run.json` is replaced, in one rename.

    With several hosts, all call this. The first writes, and the others then see its files.
    """
    with claimed(path):
        if devices.is_main_host():
            _replace_model(path, record, arrays)
        share_with_hosts()


def share_with_hosts() -> None:
    """Let the other hosts see what the first has written. All must call this."""
    if devices.is_main_host():
        remote.upload_changes()
    devices.wait_for_hosts()
    if not devices.is_main_host():
        remote.download_changes()


def _replace_model(path: Path, record: Json, arrays: dict[str, Any]) -> None:
    output, name, old = Output(path, FILES), f"checkpoint-{secrets.token_hex(4)}", ""
    with suppress(CbmError):  # there is none, or it is damaged and cannot say what is its own
        old = read_record(path)["checkpoint"]
    with output.replacing() as draft:
        save_tree(draft / name, jax.device_get(arrays))
        header = {"format": "cbm-jax run", "version": FORMAT_VERSION, "checkpoint": name}
        files = {CHECKPOINT_FILES: checksums.checksums_under(draft / name)}
        write_record(draft, header | record | files)
        (draft / name).rename(path / name)  # `run.json` lists its files
    if _CHECKPOINT.fullmatch(old):
        remove(path / old)
