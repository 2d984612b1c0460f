"""A comparison's tables, for the terminal, Markdown and LaTeX."""

import re
from collections.abc import Iterator
from itertools import chain

from rich.console import Group
from rich.text import Text

from cbm_jax.analyses.comparison.results import Comparison
from cbm_jax.analyses.trials import (
    Row,
)
from cbm_jax.drawing import Grid, sentences
from cbm_jax.metrics.anec import default_nec
from cbm_jax.solver.nec import NEC_TARGETS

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


def grids(result: Comparison, every_nec: bool = True) -> list[Grid]:
    """The tables: of methods with sparse heads, at every NEC, of the rest, and of faithfulness."""
    summary, task, targets = result.summary, result.task, nec_columns(result)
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
        cells = [[marked_name(row), *(_cell(row, key) for key in columns)] for row in sparse]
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


def _with_published(columns: dict[str, str]) -> dict[str, str]:
    """After each column, one for the figure that a paper gives for it."""
    pairs = [((key, name), (f"published_{key}", "published")) for key, name in columns.items()]
    return dict(chain.from_iterable(pairs))


def nec_columns(result: Comparison) -> list[int]:
    pattern = rf"{result.task.score_by_nec}_(\d+)"
    found = (re.fullmatch(pattern, key) for row in result.summary for key in row)
    return sorted({int(match[1]) for match in found if match})


def marked_name(row: Row) -> str:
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
    if (targets := nec_columns(result)) and targets != list(NEC_TARGETS):
        mean, listed = f"{result.task.score_by_nec.upper()}-avg", ", ".join(map(str, targets))
        yield f"{mean} is over NEC {listed}, and not the paper's six."
