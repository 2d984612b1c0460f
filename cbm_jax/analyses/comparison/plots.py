"""A comparison's plots: accuracy against NEC, and against corrections."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cbm_jax.analyses.comparison.results import WAYS, Comparison
from cbm_jax.analyses.comparison.tables import marked_name, nec_columns
from cbm_jax.analyses.corrections.display import ORDER_STYLES, count_axis
from cbm_jax.analyses.corrections.orders import ORDERS
from cbm_jax.drawing import PALETTE, drawing, new_figure, percent_axis, wrapped


def plot_comparison(result: Comparison, path: Path) -> None:
    """Accuracy against NEC. A method that has none is a dashed line, at its finest level."""
    targets, task, key = nec_columns(result), result.task, result.task.score_by_nec
    with drawing(path, height=4.2) as axes:
        for at, row in enumerate(result.summary):
            if level := row["levels"].rpartition(" ")[2]:
                mean, colour = row[f"{task.score}_{level}"], _style(at)["color"]
                deviation = row.get(f"{task.score}_{level}_std") or 0
                name = wrapped(f"{row['name']} ({level})", 40)
                axes.axhline(mean, c=colour, ls="--", lw=1, label=name)
                axes.axhspan(mean - deviation, mean + deviation, color=colour, alpha=0.1, lw=0)
                continue
            reached = [nec for nec in targets if row.get(f"{key}_{nec}") is not None]
            means, spreads = ([row[f"{key}_{n}{s}"] or 0 for n in reached] for s in ("", "_std"))
            _draw_band(axes, reached, means, spreads, marked_name(row), at)
        axes.set(
            ylabel=f"Test {task.score_name}",
            xlabel="NEC (non-zero weights per class)",
            xticks=targets,
        )
        percent_axis(axes.yaxis)


def plot_compared_corrections(result: Comparison, path: Path) -> None:
    """Accuracy against corrections, with a panel for each order and each way of taking them."""
    curves: defaultdict[Any, Any] = defaultdict(lambda: defaultdict(dict))
    for row in result.corrections:
        curve = curves[row["taken"], row["order"], row["name"]][row["seed"]]
        curve[row["corrected"]] = row["accuracy"]
    ways = list(dict.fromkeys(way for way, _, _ in curves))
    necs = {row["nec"] for row in result.corrections} - {None}
    names = {
        row["name"]: row["name"]
        + f" (NEC {row['nec']})" * (len(necs) > 1 and row["nec"] is not None)
        + " (by attribute)" * (row["counted"] == "groups")
        for row in result.corrections
    }
    with new_figure(path, 9, 0.6 + 2.6 * len(ways), layout="constrained") as figure:
        panels = figure.subplots(len(ways), len(ORDERS), sharex=True, sharey="row", squeeze=False)
        for axes, (way, order) in zip(panels.flat, product(ways, ORDERS), strict=True):
            for at, name in enumerate(row["name"] for row in result.summary):
                if by_seed := curves.get((way, order, name)):
                    _draw_band(axes, *_over_seeds(list(by_seed.values())), names[name], at)
            axes.set_title(f"{ORDER_STYLES[order][0].capitalize()},\n{WAYS[way]}", size=10)
            axes.set(xlabel="Concepts corrected in each image", ylabel="Test accuracy")
            percent_axis(axes.yaxis)
            axes.label_outer()
            axes.grid(alpha=0.25)
        count_axis(panels[0, 0], max(row["corrected"] for row in result.corrections))
        entries = panels[0, 0].get_legend_handles_labels()
        figure.legend(*entries, frameon=False, loc="outside lower center", ncols=4)


def _over_seeds(curves: list[dict[int, float]]) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Counts, with the curves' mean and deviation. A curve is level once all is corrected."""
    counts = list(max(curves, key=max))
    values = np.array([np.interp(counts, list(each), list(each.values())) for each in curves])
    return counts, values.mean(axis=0), values.std(axis=0, ddof=min(1, len(curves) - 1))


def _draw_band(axes: Axes, x: list[int], means: Any, spreads: Any, name: str, at: int) -> None:
    """A line in a band of one deviation. A single point has a bar instead."""
    style = _style(at)
    axes.plot(x, means, ms=3.5, label=wrapped(name, 40), **style)
    low, high = np.subtract(means, spreads), np.add(means, spreads)
    if len(x) > 1:
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, lw=0)
    else:
        axes.vlines(x, low, high, color=style["color"])


def _style(at: int) -> dict[str, Any]:
    """That of the summary's row `at`, in every figure."""
    return {"color": PALETTE[at % len(PALETTE)], "marker": "osD^v"[at % 5]}
