"""Grids of experiments on one store, judged on validation."""

import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cbm_jax import devices, progress
from cbm_jax.data.dataset import Sources
from cbm_jax.data.entry import Record
from cbm_jax.data.files import read_json, write_json
from cbm_jax.errors import CbmError, ConvergenceWarning, NecWarning, some, warn
from cbm_jax.methods import METHODS
from cbm_jax.methods.base import Bottleneck, Trial, add_heads
from cbm_jax.methods.experiment import Experiment
from cbm_jax.methods.settings import validated, with_changes
from cbm_jax.models.fitted import model_accuracies
from cbm_jax.studies.baselines import prefixed_warnings

_REPEATS = ("seed", "fold")
_LAYERS_AT_ONCE = 8


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """Accuracies are fractions, and `None` where a NEC was not reached.

    Attributes:
        trials: a row for each run: its grid values, then `val_5`, `test_5` and so on for each NEC,
            and `val` and `test`, their means over `scored_nec`.
        summary: a row for each setting, with the mean and the sample deviation (`val_std`, …) of
            those columns over seeds and folds.
        best: the grid values with the highest mean `val`. The test split plays no part in this.
        scored_nec: the NECs that every run reached.
    """

    trials: list[dict[str, Any]]
    summary: list[dict[str, Any]]
    best: dict[str, Any]
    scored_nec: list[int]


class Point(NamedTuple):
    values: Record
    experiment: Experiment
    fold: tuple[int, int] | None


def run_sweep(
    points: list[Point], sources: Sources, vmap: bool | None, folder: Path
) -> SweepResult:
    """Each finished run is a file in `folder`, so a stopped or widened sweep repeats none."""

    def file_of(point: Point) -> Path:
        identity = [sources.identity(), point.experiment.experiment(), point.fold]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        return folder / f"{digest[:16]}.json"

    results = {file: read_json(file) for file in map(file_of, points) if file.exists()}
    if np.ptp(devices.gather_hosts(np.array(len(results)))):
        raise CbmError(f"The hosts see different files in {folder}. Put it on a disk they share.")
    progress.say(f"Sweeping {len(points)} runs, of which {len(results)} are done")

    by_layer = defaultdict(list)  # runs that differ only in their heads share a concept layer
    for point in points:
        if file_of(point) not in results:
            by_layer[point.fold, point.experiment.model_dump_json(exclude={"head"})].append(point)
    families = list(by_layer.values())
    for start in range(0, len(families), _LAYERS_AT_ONCE):
        batch = families[start : start + _LAYERS_AT_ONCE]
        trials = [family[0].experiment.trial(sources, family[0].fold) for family in batch]
        bottlenecks = METHODS[points[0].experiment.method].fit(trials, vmap)
        for family, trial, bottleneck in zip(batch, trials, bottlenecks, strict=True):
            for point in family:
                results[file_of(point)] = result = _finish(point, trial, bottleneck)
                if devices.is_main_host():
                    write_json(file_of(point), result)
                progress.say(f"Run {len(results)} of {len(points)}: {label(point.values)}")
    return _summarise(points, [results[file_of(point)] for point in points])


def label(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in values.items())


def plan_sweep(
    base: Experiment, grid: Mapping[str, Sequence[Any]], folds: int | None
) -> list[Point]:
    """Every combination, validated before any is run."""
    for key, axis in grid.items():
        if key == "head.nec" or not (key == "seed" or key.startswith(("train.", "head."))):
            raise CbmError(
                f"Cannot sweep {key}. A grid takes seed, and the keys of "
                "[train] and [head] but for head.nec, which gives the table's columns."
            )
        if not axis or len({repr(value) for value in axis}) < len(axis):
            raise CbmError(f"The grid's {key} must list distinct values, but is {axis!r}.")
    # Repeats vary fastest, so that runs of one shape are trained together.
    axes = dict(sorted(grid.items(), key=lambda axis: axis[0] in _REPEATS))
    if folds:
        axes["fold"] = range(folds)
    if not axes:
        raise CbmError(
            "There is nothing to sweep. Give a grid, such as seed = [0, 1, 2], or folds."
        )
    points = []
    for combination in itertools.product(*axes.values()):
        values = dict(zip(axes, combination, strict=True))
        changes = {key: value for key, value in values.items() if key != "fold"}
        experiment = validated(Experiment, with_changes(base.experiment(), changes), "The grid")
        fold = (values["fold"], folds) if folds else None
        points.append(Point(values, experiment, fold))
    return points


def _finish(point: Point, trial: Trial, bottleneck: Bottleneck) -> Record:
    dataset = trial.dataset
    with prefixed_warnings(label(point.values)):
        model = add_heads(bottleneck, dataset, point.experiment.head)
    result: Record = {"experiment": point.experiment.experiment(), "fold": point.fold}
    for name, split in (("val", dataset.val), ("test", dataset.test)):
        accuracy = model_accuracies(model, split.features, split.y)
        result[name] = {str(nec): value for nec, value in accuracy.items()}
    result["converged"] = all(head.converged for head in model.heads.values())
    return result


def _summarise(points: list[Point], results: list[Record]) -> SweepResult:
    targets = points[0].experiment.head.nec
    scored = [nec for nec in targets if all(str(nec) in result["val"] for result in results)]
    if not scored:
        raise CbmError("No NEC was reached by every run, so none can be compared. Lower head.nec.")
    if missed := [nec for nec in targets if nec not in scored]:
        warn(
            f"Runs are compared without NEC {some(missed, 10)}, which some did not reach.",
            NecWarning,
        )

    if unsolved := [
        label(p.values) for p, r in zip(points, results, strict=True) if not r["converged"]
    ]:
        warn(f"These runs have a head that did not converge: {some(unsolved)}.", ConvergenceWarning)

    trials, groups = [], defaultdict(list)
    for point, result in zip(points, results, strict=True):
        scores = {}
        for split in ("val", "test"):
            scores[split] = float(np.mean([result[split][str(nec)] for nec in scored]))
            scores |= {f"{split}_{nec}": result[split].get(str(nec)) for nec in targets}
        trials.append(point.values | scores | {"converged": result["converged"]})
        setting = {key: value for key, value in point.values.items() if key not in _REPEATS}
        groups[json.dumps(setting)].append(scores)
    settings = [json.loads(setting) for setting in groups]
    summary = [s | _spread(runs) for s, runs in zip(settings, groups.values(), strict=True)]
    best = settings[int(np.argmax([row["val"] for row in summary]))]
    return SweepResult(trials=trials, summary=summary, best=best, scored_nec=scored)


def _spread(runs: list[Record]) -> Record:
    row: Record = {"runs": len(runs)}
    for column in runs[0]:
        values = [run[column] for run in runs]
        whole = None not in values
        row[column] = float(np.mean(values)) if whole else None
        row[f"{column}_std"] = float(np.std(values, ddof=1)) if whole and len(runs) > 1 else None
    return row
