"""Plots, drawn without pyplot so that no backend or global state is touched."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from cbm_jax.analyses.sweep import SweepResult
from cbm_jax.analyses.trials import label
from cbm_jax.data.origin import Json
from cbm_jax.report.caveats import shown_necs
from cbm_jax.report.lettering import save_figure
from cbm_jax.report.tables import anec_title, sweep_title

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#666666"
PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", GREY, "#8c564b")


def plot_anec(metrics: Json, path: Path) -> None:
    """Accuracy against NEC, beside any baselines. With several labels, the mean AUROC."""
    figure, by_nec, title = "accuracy", "anec", anec_title(metrics)
    if metrics.get("multilabel"):
        figure, by_nec, title = "auroc", "auroc_by_nec", "Test AUROC by NEC, mean over labels"
    baselines = metrics.get("baselines", {})
    shown = shown_necs(metrics)
    curves = [(metrics.get("method", "sparse head"), metrics[by_nec], BLUE)]
    if baselines:
        random = {nec: each for nec, each in baselines["random"][by_nec].items() if nec in shown}
        curves.append(("random CBL", random, ORANGE))
    with drawing(path, height=3.8) as axes:
        for name, anec, colour in curves:
            axes.plot([int(nec) for nec in anec], list(anec.values()), "o-", c=colour, label=name)
        if baselines:
            axes.axhline(baselines["probe"][figure], c=GREY, ls="--", label="dense probe")
        ticks = list(map(int, shown))
        axes.set(title=title, xlabel="NEC (non-zero weights per class)", xticks=ticks)
        percent_axis(axes.yaxis)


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
        axes.set(xlabel=sweep_title(result))
        axes.set_ylim(len(rows) - 0.5, -0.5)
        percent_axis(axes.xaxis)


def plot_search(search: Json, path: Path) -> None:
    """The KL weights that were tried on the way to a share of active concepts."""
    tried = sorted(search["tried"], key=lambda point: point["active"])
    with _sparsity(path) as axes:
        shares, accuracies = ([point[key] for point in tried] for key in ("active", "accuracy"))
        axes.plot(shares, accuracies, "o-", c=BLUE, label="validation")
        axes.axvline(search["wanted"], c=GREY, ls="--", label="asked for")


def plot_sweep_sparsity(result: SweepResult, path: Path) -> None:
    """Accuracy against the share of open gates, for each setting of a gated method."""
    with _sparsity(path) as axes:
        for split, name, colour in (("val", "validation", BLUE), ("test", "test", GREY)):
            if split not in result.summary[0]:
                continue
            shares, means, spreads = (
                [row[split + suffix] or 0 for row in result.summary]
                for suffix in ("_active", "", "_std")
            )
            axes.errorbar(shares, means, spreads, fmt="o", c=colour, label=name)


def percent_axis(axis: Axis) -> None:
    axis.set_major_formatter(PercentFormatter(1))


@contextmanager
def _sparsity(path: Path) -> Iterator[Axes]:
    with drawing(path, height=3.8) as axes:
        yield axes
        axes.set(xlabel="Share of active concepts", ylabel="Accuracy")
        percent_axis(axes.xaxis)
        percent_axis(axes.yaxis)


@contextmanager
def drawing(path: Path, height: float) -> Iterator[Axes]:
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(6, height))
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        yield axes
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
        save_figure(figure, path, dpi=150)
