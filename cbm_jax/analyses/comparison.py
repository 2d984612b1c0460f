"""Several methods on the same data over several seeds, with the tables and the plot of that."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, cycle
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.text import Text

from cbm_jax.analyses.evaluation import held_out_data
from cbm_jax.analyses.sweep import plan_sweep, summarise
from cbm_jax.analyses.trials import (
    PointResult,
    ResultFolder,
    Row,
    has_heads,
    label,
    result_of,
    run_points,
    spread,
)
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Origin
from cbm_jax.data.splits import Splits
from cbm_jax.drawing import PALETTE, Grid, drawing, percent_axis, sentences, wrapped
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
        runs: a row for each method and seed.
    """

    summary: list[Row]
    runs: list[Row]
    task: Task = field(default=ONE_CLASS, repr=False)

    def __add__(self, other: "Comparison") -> "Comparison":
        return replace(other, summary=self.summary + other.summary, runs=self.runs + other.runs)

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
) -> Comparison:
    """Train one method with each seed. Of a `grid`, the values best on validation are tested."""
    splits.require_test()
    experiment = experiment.model_copy(update={"train": experiment.train.resolved(splits.train)})
    points = plan_sweep(experiment, {**grid, "seed": seeds}, folds=None)
    # Without vmap a seed's figures are those of `fit` with that seed, to the bit.
    results = run_points(points, splits, False, folder)
    chosen = summarise(points, results).best if len(points) > len(seeds) else {}
    by_seed = {
        point.values["seed"]: result
        for point, result in zip(points, results, strict=True)
        if chosen.items() <= point.values.items()
    }
    inputs = next(need for need in experiment.train.needs if need in splits.train.origins)
    origin, task = splits.train.origins[inputs], splits.train.task
    return _tabulate(name, experiment, origin, task, by_seed, label(chosen))


def compare_fitted(name: str, model: Model, data: ConceptData | Splits) -> Comparison:
    """Test a model that is trained already."""
    experiment, result = Experiment.of(model), result_of(model, None, held_out_data(model, data))
    return _tabulate(
        name, experiment, model.provenance.origin, model.task, {experiment.seed: result}
    )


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
        task=task,
    )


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


def grids(result: Comparison) -> list[Grid]:
    """The tables: of methods with sparse heads, of those with gates, and of faithfulness."""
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
    columns = _with_published(columns)
    columns = {key: name for key, name in columns.items() if any(key in row for row in sparse)}
    cells = [[_marked(row), *(_cell(row, key) for key in columns)] for row in sparse]
    found = [
        Grid(f"Test {task.score_name} in percent; {over}", ["method", *columns.values()], cells)
    ]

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
    return Group(*(Group(grid, Text()) for grid in grids(result)), sentences(_notes(result)))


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
        for row, colour, marker in zip(result.summary, cycle(PALETTE), cycle("osD^v")):
            if level := row["levels"].rpartition(" ")[2]:
                name = f"{row['name']} ({level})"
                axes.axhline(row[f"{task.score}_{level}"], c=colour, ls="--", lw=1, label=name)
                continue
            reached = [nec for nec in targets if row.get(f"{key}_{nec}") is not None]
            means, spreads = ([row[f"{key}_{n}{s}"] or 0 for n in reached] for s in ("", "_std"))
            axes.errorbar(
                reached,
                means,
                spreads,
                c=colour,
                marker=marker,
                ms=4,
                label=wrapped(_marked(row), 40),
            )
        axes.set(
            title=f"Test {task.score_name}",
            xlabel="NEC (non-zero weights per class)",
            xticks=targets,
        )
        percent_axis(axes.yaxis)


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
    if (targets := _targets(result)) and targets != list(NEC_TARGETS):
        mean, listed = f"{result.task.score_by_nec.upper()}-avg", ", ".join(map(str, targets))
        yield f"{mean} is over NEC {listed}, and not the paper's six."
