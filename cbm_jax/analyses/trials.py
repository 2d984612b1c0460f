"""Training many experiments and keeping their figures, for sweeps and comparisons."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np

from cbm_jax import devices, progress
from cbm_jax.analyses.baselines import prefixed_warnings, with_warnings
from cbm_jax.analyses.corrections.curves import Corrections, correction_curves
from cbm_jax.analyses.corrections.evidence import evidence_if_known
from cbm_jax.analyses.faithfulness import faithfulness_if_known
from cbm_jax.analyses.numerics import numerics_digest
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.splits import Splits
from cbm_jax.errors import CbmError, ConvergenceWarning, some, warn
from cbm_jax.io.checksums import check_signed, signed
from cbm_jax.io.files import read_json, write_json
from cbm_jax.methods.fitting import Experiment, fit_drafts
from cbm_jax.models.model import Model
from cbm_jax.training.checkpoints import Checkpoints

_DRAFTS_AT_ONCE = 8
_FAITHFULNESS = (
    *("auc", "within_class_auc", "pointing"),
    *("true_evidence", "true_believed_evidence", "true_support"),
)

Row = dict[str, Any]
"""A row of a table, whose columns depend on what was asked."""


class Point(NamedTuple):
    """One run of a sweep or a comparison."""

    values: Row  # what sets it apart from the others
    experiment: Experiment
    fold: tuple[int, int] | None = None


class PointResult(TypedDict):
    concepts: int
    classifiers: list[str]
    measure: str  # what a classifier's own figure is: "accuracy", or "auroc" for several labels
    val: dict[str, float]  # as `Evaluation.figures` gives them; empty without that split
    test: dict[str, float]
    faithfulness: dict[str, float | None]  # on the test split; empty without true labels
    variant: list[str]
    converged: bool
    corrections: NotRequired[Corrections]  # in a comparison, if there are true labels


class ModelKeeper(Protocol):
    """Keeps the model of each run. `trial` names the data and the settings that made it."""

    def holding(self, point: Point, trial: str) -> str | None:
        """The folder that holds this very model, if one does."""

    def keep(self, point: Point, trial: str, model: Model) -> None:
        """Save the model, in place of any earlier one of that row and seed."""


class ResultFolder(NamedTuple):
    """Keeps a file for each run, so that a study that was stopped or widened repeats none."""

    path: Path
    data_identity: Json  # names the data that the results are of
    checkpoints: Checkpoints  # for the runs in hand

    def read(self, point: Point) -> PointResult | None:
        if not (file := self._file(point)).exists():
            return None
        try:
            check_signed(file, result := read_json(file))
        except CbmError:
            warn(f"{file} is damaged, so its run is done again.")
            return None
        return result

    def write(self, point: Point, result: PointResult) -> None:
        if devices.is_main_host():
            asked = {"experiment": point.experiment.experiment(), "fold": point.fold}
            write_json(self._file(point), signed(asked | dict(result)))

    def _file(self, point: Point) -> Path:
        return self.path / f"{trial_name(self, point)}.json"


def trial_name(folder: ResultFolder | None, point: Point) -> str:
    """After an upgrade it is another name, so that no table mixes old and new figures."""
    data = folder.data_identity if folder else None
    identity = [data, point.experiment.experiment(), point.fold, numerics_digest()]
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


def label(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(value)}" for key, value in values.items())


def run_points(
    points: list[Point],
    splits: Splits,
    vmap: bool | None,
    folder: ResultFolder | None,
    keeper: ModelKeeper | None = None,
    corrects: bool = False,
) -> list[PointResult]:
    """Train and test each of the points, which are all of one method.

    With a `keeper`, a run is done only if its model is still there. `corrects` adds the curves of
    corrections to the results.
    """
    results = {i: held for i, point in enumerate(points) if folder and (held := folder.read(point))}
    if keeper:
        kept = [keeper.holding(point, trial_name(folder, point)) for point in points]
        results = {i: held for i, held in results.items() if kept[i]}
    if folder and np.ptp(devices.gather_hosts(np.array(len(results)))):
        raise CbmError(f"The hosts see different files in {folder.path}. Use a disk they share.")
    method = points[0].experiment.method
    progress.say(f"{len(points)} runs of {method}, of which {len(results)} are done")

    checkpoints = folder.checkpoints.about(folder.data_identity) if folder else None
    by_draft = defaultdict(list)  # runs that differ only in their heads share a concept layer
    for i, point in enumerate(points):
        if i not in results:
            by_draft[point.fold, point.experiment.model_dump_json(exclude={"head"})].append(i)
    families = list(by_draft.values())
    for start in range(0, len(families), _DRAFTS_AT_ONCE):
        batch = families[start : start + _DRAFTS_AT_ONCE]
        leaders = [points[family[0]] for family in batch]
        trials = [point.experiment.trial(splits, point.fold, checkpoints) for point in leaders]
        with prefixed_warnings() as of_drafts:
            drafts = fit_drafts([point.experiment for point in leaders], trials, vmap)
        for family, trial, draft in zip(batch, trials, drafts, strict=True):
            for i, point in ((i, points[i]) for i in family):
                with prefixed_warnings(label(point.values)) as of_heads:
                    model = replace(trial, head=point.experiment.head).finish(draft)
                model = with_warnings(model, list(dict.fromkeys(of_drafts + of_heads)))
                results[i] = result_of(model, trial.val, splits.test)
                if corrects:
                    results[i] = with_corrections(results[i], model, splits.require_test(), splits)
                if keeper:
                    keeper.keep(point, trial_name(folder, point), model)
                if folder:
                    folder.write(point, results[i])
                progress.say(f"Run {len(results)} of {len(points)}: {label(point.values)}")
        if checkpoints:
            checkpoints.clear()

    if unsolved := [label(p.values) for i, p in enumerate(points) if not results[i]["converged"]]:
        warn(f"These runs have a head that did not converge: {some(unsolved)}.", ConvergenceWarning)
    return [results[i] for i in range(len(points))]


def result_of(model: Model, val: ConceptData | None, test: ConceptData | None) -> PointResult:
    on_val, on_test = (None if data is None else model.measure(data) for data in (val, test))
    either = on_test or on_val
    assert either is not None
    judged = None if test is None else faithfulness_if_known(model, test)
    return PointResult(
        concepts=len(model.concepts),
        classifiers=list(model.classifiers),
        measure=model.task.score,
        val=on_val.figures() if on_val else {},
        test=on_test.figures() if on_test else {},
        faithfulness={name: getattr(judged, name) for name in _FAITHFULNESS} if judged else {},
        variant=either.variant,
        converged=either.converged,
    )


def with_corrections(
    result: PointResult, model: Model, test: ConceptData, splits: Splits | None = None
) -> PointResult:
    """With the curves of `correct`, if true labels judge the model. `splits` gives evidence."""
    if not result["faithfulness"]:
        return result
    try:
        evidence = evidence_if_known(model, splits, None) if splits else None
        return {**result, "corrections": correction_curves(model, test, None, 0, evidence)}
    except CbmError as error:
        warn(f"There is no curve of corrections. {error}")
        return result


def has_heads(result: PointResult) -> bool:
    return any(key.isdecimal() for key in result["classifiers"])


def spread(runs: Sequence[Row]) -> Row:
    """Each column's mean and sample deviation (`COLUMN_std`), or `None` if a run lacks it."""
    row: Row = {"runs": len(runs)}
    for column in dict.fromkeys(column for run in runs for column in run):
        values: list[Any] = [run.get(column) for run in runs]
        whole = None not in values
        row[column] = float(np.mean(values)) if whole else None
        row[f"{column}_std"] = float(np.std(values, ddof=1)) if whole and len(runs) > 1 else None
    return row
