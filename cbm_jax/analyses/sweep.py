"""Grids of experiments on the same data, judged on validation."""

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Group
from rich.text import Text

from cbm_jax.analyses.trials import Point, PointResult, Row, has_heads, label, spread
from cbm_jax.drawing import BLUE, GREY, drawing, percent, percent_axis, plain_table
from cbm_jax.errors import CbmError, NecWarning, some, warn
from cbm_jax.methods.fitting import Experiment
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

    @property
    def title(self) -> str:
        necs = ", ".join(map(str, self.scored_nec))
        measure = self.measure.replace("auroc", "AUROC")
        return f"Mean {measure} at NEC {necs}" if necs else f"Mean {measure} of the classifiers"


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
    everywhere = set.intersection(
        *({k for k in result["val"] if k.isdecimal()} for result in results)
    )
    scored = [nec for nec in targets if str(nec) in everywhere] or sorted(map(int, everywhere))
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
    active = figures.get(f"active_{levels[-1]}")
    return {"": mean} | ({} if active is None else {"_active": active}) | each


def sweep_table(result: SweepResult) -> Group:
    def cell(row: Row, column: str) -> str:
        deviation = row[f"{column}_std"]
        return percent(row[column]) + ("" if deviation is None else f" ± {100 * deviation:.2f}")

    keys = [key.removeprefix("train.") for key in result.best]
    columns = {"val": "validation", "test": "test"}
    columns |= {"test_active": "active"} if "test_active" in result.summary[0] else {}
    table = plain_table(*keys, "runs", *columns.values(), "")
    for row in result.summary:
        is_best = all(row[key] == value for key, value in result.best.items())
        setting = [Text(str(row[key])) for key in result.best]
        scores = [cell(row, column) for column in columns]
        mark = "best" if is_best and result.best else ""
        table.add_row(*setting, str(row["runs"]), *scores, mark, style="bold" if is_best else "")
    title = f"{result.title}; best by validation"
    return Group(Text(title, "bold"), table)


def plot_sweep(result: SweepResult, path: Path) -> None:
    """Each setting's mean and deviation, on validation and on test."""
    rows = result.summary
    names = [label({key: row[key] for key in result.best}) or "all runs" for row in rows]
    with drawing(path, height=1.6 + 0.32 * len(rows)) as axes:
        for split, name, colour, shift in (
            ("val", "validation", BLUE, -1),
            ("test", "test", GREY, 1),
        ):
            if split not in rows[0]:
                continue
            means, spreads = zip(
                *((row[split], row[f"{split}_std"] or 0) for row in rows), strict=True
            )
            heights = [i + 0.12 * shift for i in range(len(rows))]
            axes.errorbar(means, heights, xerr=spreads, fmt="o", c=colour, label=name)
        axes.set_yticks(range(len(rows)), [name.replace("train.", "") for name in names])
        axes.set(xlabel=result.title)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        percent_axis(axes.xaxis)


def plot_sweep_sparsity(result: SweepResult, path: Path) -> None:
    """Accuracy against the share of open gates, for each setting of a gated method."""
    with drawing(path) as axes:
        for split, name, colour in (("val", "validation", BLUE), ("test", "test", GREY)):
            if split not in result.summary[0]:
                continue
            shares, means, spreads = (
                [row[split + suffix] or 0 for row in result.summary]
                for suffix in ("_active", "", "_std")
            )
            axes.errorbar(shares, means, spreads, fmt="o", c=colour, label=name)
        axes.set(xlabel="Share of active concepts", ylabel="Accuracy")
        percent_axis(axes.xaxis)
        percent_axis(axes.yaxis)
