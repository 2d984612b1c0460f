"""Grids of experiments on the same data, judged on validation."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbm_jax.analyses.trials import Point, PointResult, Row, has_heads, spread
from cbm_jax.errors import CbmError, NecWarning, some, warn
from cbm_jax.methods.experiment import Experiment
from cbm_jax.methods.settings import validated, with_changes

_REPEATS = ("seed", "fold")


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    """The result of `sweep`.

    Accuracies are fractions, and `None` where a NEC was not reached.

    Attributes:
        trials: a row for each run: its grid values, then `val_5`, `test_5` and so on for each NEC,
            and `val` and `test`, their means over `scored_nec`. A gated method has its levels
            for NECs (`val_high`), and `val_active` and `test_active` of its finest level.
        summary: a row for each setting, with the mean and the sample deviation (`val_std`, …) of
            those columns over seeds and folds.
        best: the grid values with the highest mean `val`. The test split plays no part in this.
        scored_nec: the NECs that every run reached; none for a gated method.
        measure: `"accuracy"`; or with several labels an image `"auroc"`, the mean over the labels,
            which then stands in all those columns.
    """

    trials: list[dict[str, Any]]
    summary: list[dict[str, Any]]
    best: dict[str, Any]
    scored_nec: list[int]
    measure: str = "accuracy"


def plan_sweep(
    base: Experiment, grid: Mapping[str, Sequence[Any]], folds: int | None
) -> list[Point]:
    """Every combination of the grid's values, validated before any is run."""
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
    for key in grid:
        if all(point.experiment.train.ignores(key) for point in points):
            raise CbmError(
                f"Cannot sweep {key}, as it changes nothing in these runs of {base.method}. "
                "Leave it out of the grid."
            )
    return points


def summarise(points: list[Point], results: list[PointResult]) -> SweepResult:
    targets = points[0].experiment.head.nec if has_heads(results[0]) else []
    scored = _reached_by_all(targets, results) if targets else []
    trials, groups = [], defaultdict(list)
    for point, result in zip(points, results, strict=True):
        scores: Row = {}
        for split, figures in (("val", result["val"]), ("test", result["test"])):
            if not figures:
                continue
            if targets:
                columns = _head_scores(figures, targets, scored)
            else:
                columns = _level_scores(figures, result["classifiers"])
            scores |= {f"{split}{suffix}": value for suffix, value in columns.items()}
        trials.append(point.values | scores | {"converged": result["converged"]})
        setting = {key: value for key, value in point.values.items() if key not in _REPEATS}
        groups[json.dumps(setting)].append(scores)
    _warn_of_keys_without_effect(points, results)
    settings = [json.loads(setting) for setting in groups]
    summary = [s | spread(runs) for s, runs in zip(settings, groups.values(), strict=True)]
    best = settings[int(np.argmax([row["val"] for row in summary]))]
    measure = results[0].get("measure", "accuracy")
    return SweepResult(
        trials=trials, summary=summary, best=best, scored_nec=scored, measure=measure
    )


def _warn_of_keys_without_effect(points: list[Point], results: list[PointResult]) -> None:
    """A setting can also be idle for reasons that only show in the results."""
    for key in [key for key in points[0].values if key not in _REPEATS]:
        by_other_values = defaultdict(list)
        for point, result in zip(points, results, strict=True):
            by_other_values[json.dumps(point.values | {key: None})].append(result["val"])
        groups = list(by_other_values.values())
        if len(groups[0]) > 1 and all(val == group[0] for group in groups for val in group):
            warn(
                f"{key} changed no figure on validation, so its first value is called the best. "
                "Try values that are further apart, or check that these runs use it."
            )


def _reached_by_all(targets: list[int], results: list[PointResult]) -> list[int]:
    scored = [nec for nec in targets if all(str(nec) in result["val"] for result in results)]
    if not scored:
        raise CbmError("No NEC was reached by every run, so none can be compared. Lower head.nec.")
    if missed := [nec for nec in targets if nec not in scored]:
        warn(
            f"Runs are compared without NEC {some(missed, 10)}, which some did not reach.",
            NecWarning,
        )
    return scored


def _head_scores(figures: dict[str, float], targets: list[int], scored: list[int]) -> Row:
    """By the suffix of their column: the mean accuracy, and that at each NEC."""
    mean = float(np.mean([figures[str(nec)] for nec in scored]))
    return {"": mean} | {f"_{nec}": figures.get(str(nec)) for nec in targets}


def _level_scores(figures: dict[str, float], levels: list[str]) -> Row:
    """By column suffix: the levels' mean accuracy, the finest's open gates, and every figure."""
    mean = float(np.mean([figures[level] for level in levels]))
    each = {f"_{name}": value for name, value in figures.items()}
    return {"": mean, "_active": figures.get(f"active_{levels[-1]}")} | each
