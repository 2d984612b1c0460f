"""A run in files that other tools read. `docs/export.md` describes them."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors.numpy import save

from cbm_jax.data.limits import require_memory
from cbm_jax.data.origin import Json
from cbm_jax.data.splits import SPLITS
from cbm_jax.errors import CbmError, argument, warn
from cbm_jax.io.files import staged, write_csv, write_json
from cbm_jax.io.outputs import Output
from cbm_jax.io.torch_files import write_pt
from cbm_jax.models.families import to_exported
from cbm_jax.models.model import Model
from cbm_jax.runs.claims import claimed
from cbm_jax.runs.reopening import Run
from cbm_jax.runs.run_folder import FORMAT_VERSION

TENSORS, NAMES, WEIGHTS, ACTIVATIONS = "model.safetensors", "model.json", "weights.csv", "anec"
_SCORES = [f"{ACTIVATIONS}/{s}_{k}.pt" for s in SPLITS for k in ("activations", "labels")]
FILES = (TENSORS, WEIGHTS, *_SCORES, NAMES)
_MOST_WEIGHTS = 1_000_000  # of a head in the CSV: about the rows of a spreadsheet


def export(run: Run, out: Path, activations: bool, overwrite: bool) -> list[str]:
    """Write the run's model in files that other tools read.

    Returns what was written.
    """
    output = Output(out, FILES, overwrite)
    has_anec = bool(run.model.necs) and run.model.task.compares_classes
    scored = activations and has_anec and _can_score(run)
    with claimed(out), output.replacing() as draft:
        _write(run, draft, scored)
    return [TENSORS, NAMES, WEIGHTS, *([f"{ACTIVATIONS}/"] if scored else [])]


def _write(run: Run, folder: Path, scored: bool) -> None:
    model, origin = run.model, run.model.provenance.origin
    names, arrays = to_exported(model)
    with staged(folder / TENSORS) as draft:
        draft.write_bytes(save(_flat(arrays)))
    write_csv(folder / WEIGHTS, list(_weights(model)))
    if scored:
        _write_activations(run, folder / ACTIVATIONS)
    header = {"format": "cbm-jax export", "version": FORMAT_VERSION}
    about = {"method": model.provenance.method, "classes": model.classes}
    inputs = {"backbone": without_paths(origin.backbone), "patches": origin.patches}
    write_json(folder / NAMES, header | about | names | inputs)


def without_paths(origin: Json) -> Json:
    """An export is for sharing, so local models go by their last name and their digest."""
    local = {key: origin.get(key) or "" for key in ("model", "checkpoint")}
    paths = {key: Path(name.removeprefix("transformers:")) for key, name in local.items()}
    return origin | {key: path.name for key, path in paths.items() if path.is_absolute()}


def _flat(arrays: dict[str, Any]) -> dict[str, np.ndarray]:
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.array(a, np.float32, order="C")
        for path, a in jax.tree.leaves_with_path(arrays)
    }


def _weights(model: Model) -> Iterator[Json]:
    """For each head and class, the bias, any threshold, and then the non-zero weights by size."""
    for key, classifier in model.classifiers.items():
        head, concepts = jax.device_get(classifier.linear), model.names.concepts[classifier.columns]
        thresholds = model.calibration(key).thresholds
        if too_many := (count := np.count_nonzero(head.weight)) > _MOST_WEIGHTS:
            warn(
                f"{WEIGHTS} has only the biases of head {key}. {TENSORS} has its {count:,} weights."
            )
        for at, (label, weight, bias) in enumerate(zip(model.classes, *head, strict=True)):
            row = {"head": key, "class": label}
            yield row | {"term": "bias", "concept": None, "value": bias}
            if np.any(thresholds):
                yield row | {"term": "threshold", "concept": None, "value": thresholds[at]}
            used = 0 if too_many else np.count_nonzero(weight)
            for k in np.argsort(-abs(weight), kind="stable")[:used]:
                yield row | {"term": "weight", "concept": concepts[k], "value": weight[k]}


def _can_score(run: Run) -> bool:
    """Whether the concept activations can be exported too.

    The model is worth having without its activations, unless a store was named for them.
    """
    try:
        if find_spec("torch") is None:
            raise CbmError("Its files need PyTorch. Run: pip install torch")
        _ = run.sources
    except CbmError as error:
        if run.moved_store:
            raise
        warn(f"The ANEC-evaluator's folder is left out. {error}")
        return False
    return True


def _write_activations(run: Run, folder: Path) -> None:
    trial, fix = run.experiment.trial(run.splits), f"Pass {argument('activations', False)}."
    for name, data in zip(SPLITS, (trial.train, trial.val, run.test), strict=True):
        size = 2 * 4 * len(data) * len(run.model.concepts)  # float32, and one copy
        require_memory(size, f"Writing the {name} activations", fix)
        write_pt(folder / f"{name}_activations.pt", run.model.concept_scores(data))
        write_pt(folder / f"{name}_labels.pt", data.class_indices.astype(np.int64))
