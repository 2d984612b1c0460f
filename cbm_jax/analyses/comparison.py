"""Several methods on the same data over several seeds, with the tables and the plot of that."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from rich.console import Group
from rich.text import Text

from cbm_jax.analyses.corrections import ORDER_STYLES, ORDERS, count_axis
from cbm_jax.analyses.evaluation import held_out_data, known_to
from cbm_jax.analyses.sweep import plan_sweep, summarise
from cbm_jax.analyses.trials import (
    ModelKeeper,
    PointResult,
    ResultFolder,
    Row,
    has_heads,
    label,
    result_of,
    run_points,
    spread,
    trial_name,
    with_corrections,
)
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Origin
from cbm_jax.data.splits import Splits
from cbm_jax.drawing import PALETTE, Grid, drawing, new_figure, percent_axis, sentences, wrapped
from cbm_jax.errors import some
from cbm_jax.methods.fitting import Experiment
from cbm_jax.metrics.anec import average, default_nec
from cbm_jax.models.model import Model
from cbm_jax.solver.nec import NEC_TARGETS
from cbm_jax.tasks import ONE_CLASS, Task

_OF_A_LEVEL = {
    "active": "active",
    "matching_class": "matching, by class",
    "jaccard_class": "Jaccard, by class",
    "matching_example": "matching, by example",
    "jaccard_example": "Jaccard, by example",
}
_FAITHFULNESS = {
    "auc": "AUC",
    "within_class_auc": "within-class AUC",
    "true_evidence": "true evidence",
    "true_support": "true support",
    "pointing": "pointing",
}
_WAYS = {"overwriting": "overwriting scores", "as_evidence": "as evidence"}
_LATEX = {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # else it could be read as an argument of the line break before it
    "*": "{*}",
    "±": r"$\pm$",
    "–": "--",
} | {symbol: f"\\{symbol}" for symbol in "#$%&_{}"}


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `compare`. Accuracies are fractions, and `None` where a NEC was not reached.

    Attributes:
        summary: a row for each method, with its `name` and the mean of each test figure over the
            seeds, such as `anec_5` or `accuracy_low`, and their deviations (`anec_5_std`, …).
            With several labels an image, they are `auroc_5`, `average_precision_5` and so on.
        runs: a row for each method and seed. If its model was kept, `model` is its folder in `out`.
        corrections: the curves of `correct`, for each model that true labels judge. A row is one
            point: the `accuracy` of a `name` and `seed`, with so many `corrected`, in some `order`,
            and `taken` by `"overwriting"` or `"as_evidence"`.
    """

    summary: list[Row]
    runs: list[Row]
    corrections: list[Row] = field(default_factory=list, repr=False)
    task: Task = field(default=ONE_CLASS, repr=False)

    def __add__(self, other: "Comparison") -> "Comparison":
        return replace(
            other,
            summary=self.summary + other.summary,
            runs=self.runs + other.runs,
            corrections=self.corrections + other.corrections,
        )

    def beside(self, published: Mapping[str, float]) -> "Comparison":
        """With a paper's figures, given in percent, as the columns `published_anec_5` and so on."""
        columns = {f"published_{key}": value / 100 for key, value in published.items()}
        return replace(self, summary=[row | columns for row in self.summary])


def compare_seeds(
    name: str,
    experiment: Experiment,
    grid: Mapping[str, Sequence[Any]],
    splits: Splits,
    seeds: Sequence[int],
    folder: ResultFolder | None,
    keeper: ModelKeeper | None,
) -> Comparison:
    """Train one method with each seed. Of a `grid`, the values best on validation are tested."""
    splits.require_test()
    experiment = experiment.model_copy(update={"train": experiment.train.resolved(splits.train)})
    points = plan_sweep(experiment, {**grid, "seed": seeds}, folds=None)
    # Without vmap a seed's figures are those of `fit` with that seed, to the bit.
    results = run_points(points, splits, False, folder, keeper, corrects=True)
    chosen = summarise(points, results).best if len(points) > len(seeds) else {}
    best = [i for i, point in enumerate(points) if chosen.items() <= point.values.items()]
    by_seed = {points[i].values["seed"]: results[i] for i in best}
    inputs = next(need for need in experiment.train.needs if need in splits.train.origins)
    origin, task = splits.train.origins[inputs], splits.train.task
    found = _tabulate(name, experiment, origin, task, by_seed, label(chosen))
    if keeper:
        for row, i in zip(found.runs, best, strict=True):
            row["model"] = keeper.holding(points[i], trial_name(folder, points[i]))
    return found


def compare_fitted(models: Mapping[str, Model], data: ConceptData | Splits) -> Comparison:
    """Test models that are trained already, on the classes that they all have."""
    whole = data.require_test() if isinstance(data, Splits) else data
    known = [name for model in models.values() for name in model.classes]
    shared = [name for name in known if all(name in model.classes for model in models.values())]
    test, added = whole, [name for name in whole.classes if name in known and name not in shared]
    if added:
        test = known_to(whole, [name for name in whole.classes if name not in added])
    found = Comparison(summary=[], runs=[])
    for name, model in models.items():
        experiment, own = Experiment.of(model), held_out_data(model, test)
        by_seed = {experiment.seed: with_corrections(result_of(model, None, own), model, own)}
        row = _tabulate(name, experiment, model.provenance.origin, model.task, by_seed)
        if added:
            row.summary[0]["tested_without"] = some(added)
        found += row
    return found


def _tabulate(
    name: str,
    experiment: Experiment,
    origin: Origin,
    task: Task,
    by_seed: dict[int, PointResult],
    chosen: str = "",
) -> Comparison:
    figures = {
        seed: _figures(result, task, experiment.head.nec) for seed, result in by_seed.items()
    }
    which = {"name": name, "method": experiment.method}
    first = next(iter(by_seed.values()))
    about = {
        "levels": "" if has_heads(first) else ", ".join(first["classifiers"]),
        "features": origin.backbone["model"] or "imported",
        "variant": ", ".join(first["variant"]),
        "chosen": chosen,
    }
    return Comparison(
        summary=[which | about | spread(list(figures.values()))],
        runs=[which | {"seed": seed} | row for seed, row in figures.items()],
        corrections=[
            {"name": name, "seed": seed} | point
            for seed, result in by_seed.items()
            for point in _curve_points(result)
        ],
        task=task,
    )


def _curve_points(result: PointResult) -> Iterator[Row]:
    curves: Any = result.get("corrections", {})
    for way, order in product([way for way in _WAYS if way in curves], ORDERS):
        about = {"nec": curves["nec"], "counted": curves["counted"], "taken": way, "order": order}
        for count, accuracy in zip(curves["corrected"], curves[way][order], strict=True):
            yield about | {"corrected": count, "accuracy": accuracy}


def _figures(result: PointResult, task: Task, targets: list[int]) -> Row:
    row: Row = {"concepts": result["concepts"]}
    measure, by_nec = task.score, task.score_by_nec
    if has_heads(result):
        anec = {int(key): value for key, value in result["test"].items() if key.isdecimal()}
        shown = targets if anec.keys() & set(targets) else sorted({*targets, *anec})
        row |= {f"{by_nec}_{nec}": anec.get(nec) for nec in shown}
        row[f"{by_nec}_avg"] = average(anec, targets)
    for key, value in result["test"].items():
        if not key.isdecimal():
            row[f"{measure}_{key}" if key in result["classifiers"] else key] = value
    return row | {k: v for k, v in result.get("faithfulness", {}).items() if v is not None}


def grids(result: Comparison, every_nec: bool = True) -> list[Grid]:
    """The tables: of methods with sparse heads, at every NEC, of the rest, and of faithfulness."""
    summary, task, targets = result.summary, result.task, _targets(result)
    runs, key, short = summary[0]["runs"], task.score_by_nec, task.score_by_nec.upper()
    over = f"mean ± deviation over {runs} seeds" if runs > 1 else "one seed"
    sparse = [row for row in summary if not row["levels"]]
    reached = [n for n in targets if any(row.get(f"{key}_{n}") is not None for row in sparse)]
    nec = default_nec(reached or [5])
    columns = {
        f"{key}_{nec}": f"{short}-{nec}",
        f"{key}_avg": f"{short}-avg",
        f"average_precision_{nec}": f"AP-{nec}",
        f"{task.score}_dense": "dense head",
        "top5_changed": "changed by top 5",
        "not_reasons": "NOT reasons",
        "residual_share": "residual",
    }
    tables = {f"Test {task.score_name} in percent; {over}": columns}
    if every_nec and len(targets) > 1:
        by_nec = {f"{key}_{n}": f"{short}-{n}" for n in (*targets, "avg")}
        tables[f"Test {task.score_name} at every NEC, in percent; {over}"] = by_nec
    found = []
    for title, columns in tables.items():
        columns = {k: v for k, v in _with_published(columns).items() if any(k in r for r in sparse)}
        cells = [[_marked(row), *(_cell(row, key) for key in columns)] for row in sparse]
        found.append(Grid(title, ["method", *columns.values()], cells))

    levels = [(row, at) for row in summary for at in row["levels"].split(", ") if at]
    columns = _with_published({task.score: task.score_name} | _OF_A_LEVEL)
    columns = {k: v for k, v in columns.items() if any(f"{k}_{at}" in row for row, at in levels)}
    cells = [[row["name"], at, *(_cell(row, f"{k}_{at}") for k in columns)] for row, at in levels]
    if any("residual_share" in row for row, _ in levels):
        columns["residual_share"] = "residual"
        cells = [
            [*each, _cell(row, "residual_share")]
            for each, (row, _) in zip(cells, levels, strict=True)
        ]
    header = ["method", "level", *columns.values()]
    found.append(
        Grid(f"Methods without a NEC, on the test split, in percent; {over}", header, cells)
    )

    judged = [row for row in summary if "auc" in row]
    columns = {k: v for k, v in _FAITHFULNESS.items() if any(k in row for row in judged)}
    cells = [[row["name"], *(_cell(row, key) for key in columns)] for row in judged]
    title = f"Concepts against the test split's true labels, in percent; {over}"
    found.append(Grid(title, ["method", *columns.values()], cells))
    return [grid for grid in found if grid.rows]


def as_terminal(result: Comparison) -> Group:
    tables = grids(result, every_nec=False)  # that one is wider than a terminal
    return Group(*(Group(grid, Text()) for grid in tables), sentences(_notes(result)))


def as_markdown(result: Comparison) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text)

    lines = []
    for grid in grids(result):
        rule = ["---", *["---:"] * (len(grid.header) - 1)]
        rows = [f"| {' | '.join(map(escaped, row))} |" for row in (grid.header, rule, *grid.rows)]
        lines += [f"{grid.title}.", "", *rows, ""]
    return "\n".join([*lines, *map(escaped, _notes(result)), ""])


def as_latex(result: Comparison) -> str:
    """The tables in LaTeX. They need the package booktabs."""

    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"

    lines = []
    for grid in grids(result):
        lines += [f"% {grid.title}", rf"\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}"]
        lines += [r"\toprule", line(grid.header), r"\midrule", *map(line, grid.rows)]
        lines += [r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join([*lines, *(f"% {' '.join(note.split())}" for note in _notes(result)), ""])


def plot_comparison(result: Comparison, path: Path) -> None:
    """Accuracy against NEC. A method that has none is a dashed line, at its finest level."""
    targets, task, key = _targets(result), result.task, result.task.score_by_nec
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
            _draw_band(axes, reached, means, spreads, _marked(row), at)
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
            axes.set_title(f"{ORDER_STYLES[order][0].capitalize()},\n{_WAYS[way]}", size=10)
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


def _with_published(columns: dict[str, str]) -> dict[str, str]:
    """After each column, one for the figure that a paper gives for it."""
    pairs = [((key, name), (f"published_{key}", "published")) for key, name in columns.items()]
    return dict(chain.from_iterable(pairs))


def _targets(result: Comparison) -> list[int]:
    pattern = rf"{result.task.score_by_nec}_(\d+)"
    found = (re.fullmatch(pattern, key) for row in result.summary for key in row)
    return sorted({int(match[1]) for match in found if match})


def _marked(row: Row) -> str:
    return f"{row['name']} ({row['variant']}: not ANEC)" if row.get("variant") else row["name"]


def _cell(row: Row, key: str) -> str:
    if row.get(key) is None:
        return "not reached" if key in row else "–"
    deviation = row.get(f"{key}_std")
    return f"{100 * row[key]:.2f}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")


def _notes(result: Comparison) -> Iterator[str]:
    """What keeps the rows from being compared like for like, or with the paper's."""
    summary = result.summary
    models = dict.fromkeys(row["features"] for row in summary)
    for model in models:
        users = [row["name"] for row in summary if row["features"] == model]
        yield f"Features: {model}" + (f", for {'; '.join(users)}." if len(models) > 1 else ".")
    for row in summary:
        if row.get("chosen"):
            yield f"Chosen on validation for {row['name']}: {row['chosen']}."
    if fitted := [row for row in summary if row.get("tested_without")]:
        names, classes = "; ".join(row["name"] for row in fitted), fitted[0]["tested_without"]
        yield f"Tested without {classes}, which not all of them have: {names}."
    if (targets := _targets(result)) and targets != list(NEC_TARGETS):
        mean, listed = f"{result.task.score_by_nec.upper()}-avg", ", ".join(map(str, targets))
        yield f"{mean} is over NEC {listed}, and not the paper's six."
