"""The comparison's tables, for the terminal, Markdown and LaTeX, and its plot."""

import re
from collections.abc import Iterator
from itertools import chain, cycle
from pathlib import Path

from rich.console import Group
from rich.text import Text

from cbm_jax.data.origin import Json
from cbm_jax.report.lettering import wrapped
from cbm_jax.report.plots import PALETTE, drawing, percent_axis
from cbm_jax.report.tables import plain_table
from cbm_jax.report.task_tables import Grid
from cbm_jax.solver.nec import NEC_TARGETS

_GATED = {
    "accuracy": "accuracy",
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


def grids(summary: list[Json]) -> list[Grid]:
    """The tables: of methods with sparse heads, of those with gates, and of faithfulness."""
    runs = summary[0]["runs"]
    over = f"mean ± deviation over {runs} seeds" if runs > 1 else "one seed"
    key, short, measure = _measure(summary)
    sparse, nec = [row for row in summary if f"{key}_avg" in row], min(_targets(summary), default=5)
    nec = 5 if 5 in _targets(summary) else nec
    columns = {
        f"{key}_{nec}": f"{short}-{nec}",
        f"{key}_avg": f"{short}-avg",
        f"average_precision_{nec}": f"AP-{nec}",
        f"{measure.lower()}_dense": "dense head",
        "top5_changed": "changed by top 5",
        "not_reasons": "NOT reasons",
    }
    columns = _with_published(columns)
    columns = {key: name for key, name in columns.items() if any(key in row for row in sparse)}
    cells = [[_marked(row), *(_cell(row, key) for key in columns)] for row in sparse]
    found = [Grid(f"Test {measure} in percent; {over}", ["method", *columns.values()], cells)]

    levels = [(row, at) for row in summary for at in ("high", "low") if f"accuracy_{at}" in row]
    columns = _with_published(_GATED)
    columns = {k: v for k, v in columns.items() if any(f"{k}_{at}" in row for row, at in levels)}
    cells = [[row["name"], at, *(_cell(row, f"{k}_{at}") for k in columns)] for row, at in levels]
    header = ["method", "level", *columns.values()]
    found.append(Grid(f"Gated methods on the test split, in percent; {over}", header, cells))

    judged = [row for row in summary if "auc" in row]
    columns = {k: v for k, v in _FAITHFULNESS.items() if any(k in row for row in judged)}
    cells = [[row["name"], *(_cell(row, key) for key in columns)] for row in judged]
    title = f"Concepts against the test split's true labels, in percent; {over}"
    found.append(Grid(title, ["method", *columns.values()], cells))
    return [grid for grid in found if grid.rows]


def as_terminal(summary: list[Json]) -> Group:
    parts: list = []
    for grid in grids(summary):
        table = plain_table(*grid.header)
        for row in grid.rows:
            table.add_row(*map(Text, row))
        parts += [Text(grid.title, "bold"), table, Text()]
    return Group(*parts, *map(Text, _notes(summary)))


def as_markdown(summary: list[Json]) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", text)

    lines = []
    for grid in grids(summary):
        rule = ["---", *["---:"] * (len(grid.header) - 1)]
        rows = [f"| {' | '.join(map(escaped, row))} |" for row in (grid.header, rule, *grid.rows)]
        lines += [f"{grid.title}.", "", *rows, ""]
    return "\n".join([*lines, *map(escaped, _notes(summary)), ""])


def as_latex(summary: list[Json]) -> str:
    """The tables in LaTeX. They need the package booktabs."""

    def line(cells: list[str]) -> str:
        return " & ".join(cell.translate(str.maketrans(_LATEX)) for cell in cells) + r" \\"

    lines = []
    for grid in grids(summary):
        lines += [f"% {grid.title}", rf"\begin{{tabular}}{{l{'r' * (len(grid.header) - 1)}}}"]
        lines += [r"\toprule", line(grid.header), r"\midrule", *map(line, grid.rows)]
        lines += [r"\bottomrule", r"\end{tabular}", ""]
    return "\n".join([*lines, *(f"% {' '.join(note.split())}" for note in _notes(summary)), ""])


def plot_comparison(summary: list[Json], path: Path) -> None:
    """Accuracy against NEC. Gated methods have none, so their finest level is a dashed line."""
    targets, (key, _, measure) = _targets(summary), _measure(summary)
    with drawing(path, height=4.2) as axes:
        for row, colour, marker in zip(summary, cycle(PALETTE), cycle("osD^v")):
            if f"{key}_avg" not in row:
                level = "low" if "accuracy_low" in row else "high"
                name = f"{row['name']} ({level} level)"
                axes.axhline(row[f"accuracy_{level}"], c=colour, ls="--", lw=1, label=name)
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
        axes.set(title=f"Test {measure}", xlabel="NEC (non-zero weights per class)", xticks=targets)
        percent_axis(axes.yaxis)


def _with_published(columns: dict[str, str]) -> dict[str, str]:
    """After each column, one for the figure that a paper gives for it."""
    pairs = [((key, name), (f"published_{key}", "published")) for key, name in columns.items()]
    return dict(chain.from_iterable(pairs))


def _measure(summary: list[Json]) -> tuple[str, str, str]:
    """What the columns by NEC begin with, its short name, and what it measures."""
    has_several_labels = any("auroc_avg" in row for row in summary)
    return ("auroc", "AUROC", "AUROC") if has_several_labels else ("anec", "ANEC", "accuracy")


def _targets(summary: list[Json]) -> list[int]:
    found = (re.fullmatch(r"(?:anec|auroc)_(\d+)", key) for row in summary for key in row)
    return sorted({int(match[1]) for match in found if match})


def _marked(row: Json) -> str:
    return f"{row['name']} ({row['variant']}: not ANEC)" if row.get("variant") else row["name"]


def _cell(row: Json, key: str) -> str:
    if row.get(key) is None:
        return "not reached" if key in row else "–"
    deviation = row.get(f"{key}_std")
    return f"{100 * row[key]:.2f}" + ("" if deviation is None else f" ± {100 * deviation:.2f}")


def _notes(summary: list[Json]) -> Iterator[str]:
    """What keeps the rows from being compared like for like, or with the paper's."""
    models = dict.fromkeys(row["features"] for row in summary)
    for model in models:
        users = [row["name"] for row in summary if row["features"] == model]
        yield f"Features: {model}" + (f", for {'; '.join(users)}." if len(models) > 1 else ".")
    for row in summary:
        if row.get("chosen"):
            yield f"Chosen on validation for {row['name']}: {row['chosen']}."
    if (targets := _targets(summary)) and targets != list(NEC_TARGETS):
        mean, listed = f"{_measure(summary)[1]}-avg", ", ".join(map(str, targets))
        yield f"{mean} is over NEC {listed}, and not the paper's six."
