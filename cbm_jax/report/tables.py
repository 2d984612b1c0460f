"""Terminal tables. Cells are `Text`, so a name is never read as markup."""

import math
from collections.abc import Iterator

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cbm_jax.analyses.sweep import SweepResult
from cbm_jax.data.origin import Json
from cbm_jax.models.explanation import Explanation, GatedExplanation, LocatedReason, Reason
from cbm_jax.report import caveats
from cbm_jax.report.findings import agreement_note, baseline_warning, faithfulness_notes
from cbm_jax.report.task_tables import Grid, label_heads, task_figures, task_grids

_BAR_WIDTH = 8
_MOST_NAMES = 6
_QUALIFIERS = {
    "unlikely": "probably absent, though it scores higher than in the average training image",
    "weak": "probably present, though it scores lower than in the average training image",
}
_MOST_ROWS = 30
LEVEL_NAMES = {"high": "whole image", "low": "patches"}
GATED_ROWS = {
    "accuracy": "accuracy",
    "active": "gates open",
    "uncertainty": "draws that disagree",
    "matching_class": "matching accuracy, by class",
    "jaccard_class": "Jaccard index, by class",
    "matching_example": "matching accuracy, by example",
    "jaccard_example": "Jaccard index, by example",
}


def anec_title(metrics: Json) -> str:
    """The title of the ANEC table, which says so when the heads are not the paper's."""
    if metrics["variant"]:
        return f"Test accuracy ({', '.join(metrics['variant'])}: not the paper's ANEC)"
    return "Test accuracy by NEC (ANEC)"


def metrics_table(metrics: Json) -> Group:
    if metrics.get("multilabel"):
        notes = map(Text, [*caveats.unreached_notes(metrics), *_notes(metrics)])
        main = Group(_grid_table(label_heads(metrics)), _key(metrics, "label"), *notes)
    else:
        main = anec_table(metrics) if "anec" in metrics else gates_table(metrics)
    return Group(main, *(Group(Text(), _grid_table(grid)) for grid in task_grids(metrics)))


def _grid_table(grid: Grid) -> Group:
    """A long table is left to the report, but for its means."""
    table, (*rows, means) = plain_table(*grid.header), grid.rows
    for row in rows if len(rows) <= _MOST_ROWS else ():
        table.add_row(*map(Text, row))
    table.add_row(*means, style="bold")
    return Group(Text(grid.title, "bold"), table)


def gates_table(metrics: Json) -> Group:
    levels = metrics["levels"]
    table = plain_table(metrics["method"], *(LEVEL_NAMES[level] for level in levels))
    for key, name in GATED_ROWS.items():
        if any(cells := [percent(metrics.get(f"{key}_{level}")) for level in levels]):
            table.add_row(name, *cells, style="bold" if key == "accuracy" else "")
    return Group(Text("On the test split", "bold"), table, *map(Text, _notes(metrics)))


def anec_table(metrics: Json) -> Group:
    baselines = metrics.get("baselines", {})
    columns = {metrics.get("method", "accuracy"): metrics}
    if baselines:
        columns["random CBL"] = baselines["random"]
    heads = metrics.get("heads", {})
    table = plain_table("NEC", *columns, *(("λ", "kkt") if heads else ()))
    for nec in caveats.shown_necs(metrics):
        cells = [percent(column["anec"].get(nec), "not reached") for column in columns.values()]
        if head := heads.get(nec):
            flag = "" if head["converged"] else " (not converged)"
            cells += [f"{head['lam']:.2e}", f"{head['kkt']:.2g}{flag}"]
        table.add_row(nec, *cells)
    if metrics["anec_avg"] is not None:
        means = (percent(column["anec_avg"], "none") for column in columns.values())
        table.add_row("mean", *means, style="bold")
    notes = map(Text, [*caveats.unreached_notes(metrics), *_notes(metrics)])
    return Group(Text(anec_title(metrics), "bold"), table, _key(metrics, "class"), *notes)


def _key(metrics: Json, output: str) -> Text:
    key = f"NEC: concepts per {output}."
    key += " Random CBL: noise in place of concepts." * bool(metrics.get("baselines"))
    key += " λ: the penalty. kkt: the solver's error." * bool(metrics.get("heads"))
    return Text(key, "dim")


def _notes(metrics: Json) -> Iterator[str]:
    yield from caveats.small_sample_notes(metrics)
    if not metrics.get("multilabel") and (figures := task_figures(metrics)):
        at = f"NEC {metrics['nec']}" if "nec" in metrics else f"the {metrics['levels'][0]} level"
        yield f"At {at}: " + ", ".join(f"{name} {value}" for name, value in figures.items())
    if "auroc_dense" in metrics:
        yield f"The method's own dense head: AUROC {metrics['auroc_dense']:.3f}"
    elif "accuracy_dense" in metrics:
        yield f"The method's own dense head: {percent(metrics['accuracy_dense'])}"
    if baselines := metrics.get("baselines"):
        probe = ", ".join(f"{k} {v}" for k, v in task_figures(baselines["probe"]).items())
        probe = probe or percent(baselines["probe"]["accuracy"])
        yield f"Dense probe on the same features: {probe}"
    if search := metrics.get("search"):
        level = search["level"]
        yield (
            f"KL weight {metrics['kl_weights'][level]:.3g} leaves "
            f"{metrics['val'][f'active_{level}']:.1%} of the {level} level active on validation"
        )
    yield from filter(None, [baseline_warning(metrics), agreement_note(metrics)])
    yield from faithfulness_notes(metrics)


def explanation_table(subject: str, explanation: Explanation) -> Group:
    title = f"{subject}: {explanation.text}"
    facts = [_reason_facts(reason) for reason in explanation.reasons]
    filled = [column for column in facts[0] if any(row[column] for row in facts)] if facts else None
    columns = ["score", "weight"] if filled is None else filled
    table = plain_table("concept", *columns, "contribution", "")
    table.collapse_padding, table.columns[-1].justify = True, "left"
    for column in table.columns[1:]:  # in a narrow terminal, only the names wrap
        column.no_wrap = True
    parts = [
        (r.text, row_facts, r.contribution)
        for r, row_facts in zip(explanation.reasons, facts, strict=True)
    ]
    parts += [(name, {}, value) for name, value in other_terms(explanation).items()]
    longest = max(abs(part[-1]) for part in parts) or 1
    for name, row_facts, value in parts:
        cells = "█" if value >= 0 else "░"
        bar = Text(
            cells * round(_BAR_WIDTH * abs(value) / longest), "green" if value >= 0 else "red"
        )
        middle = (row_facts.get(column, "") for column in columns)
        table.add_row(Text(name), *middle, f"{value:+.2f}", bar, style="" if row_facts else "dim")
    table.add_row("logit", *[""] * len(columns), f"{explanation.logit:+.2f}", style="bold")
    lines = _gate_lines(explanation) if isinstance(explanation, GatedExplanation) else ()
    return Group(Text(title, "bold"), table, *map(Text, [*lines, *explanation_notes(explanation)]))


def _reason_facts(reason: Reason) -> dict[str, str]:
    facts = {} if reason.probability is None else {"probability": f"{reason.probability:.0%}"}
    if isinstance(reason, LocatedReason):
        facts["x, y"] = "{:.2f}, {:.2f}".format(*reason.point) if reason.point else "unplaced"
    facts |= {"score": f"{reason.score:+.2f}", "weight": f"{reason.weight:+.2f}"}
    # A group's name has its probability, and its contribution is from several scores and weights.
    return facts | dict.fromkeys(("probability", "score", "weight") if reason.group else (), "")


def other_terms(explanation: Explanation) -> dict[str, float]:
    """What makes up the logit besides the reasons."""
    shifts = [each.shift for each in explanation.corrections if each.shift is not None]
    evidence = {"corrections": sum(shifts)} if shifts else {}
    return evidence | {"remainder": explanation.remainder, "bias": explanation.bias}


def explanation_notes(explanation: Explanation) -> Iterator[str]:
    """What was set, what cannot be placed, and what a qualified reason means."""
    yield from (correction.text for correction in explanation.corrections)
    for reason in explanation.reasons:
        if isinstance(reason, LocatedReason) and reason.unplaced:
            yield f"“{reason.concept}” cannot be placed: {reason.unplaced}"
    for word, meaning in _QUALIFIERS.items():
        if any(reason.text == f"{word}: {reason.concept}" for reason in explanation.reasons):
            yield f"{word}: {meaning}"


def _gate_lines(explanation: GatedExplanation) -> Iterator[str]:
    def listed(names: tuple[str, ...]) -> str:
        more = len(names) - _MOST_NAMES
        return (", ".join(names[:_MOST_NAMES]) or "none") + (f" and {more} more" * (more > 0))

    if explanation.uncertainty is not None:
        yield f"{explanation.uncertainty:.0%} of the draws choose another class"
    if explanation.active or not explanation.patches:
        yield f"Active in the whole image: {listed(explanation.active)}"
    for at, names in enumerate(explanation.patches):
        row, column = divmod(at, math.isqrt(len(explanation.patches)))
        yield f"Row {row + 1}, column {column + 1}: {listed(names)}"


def sweep_title(result: SweepResult) -> str:
    if not result.scored_nec:
        return "Mean accuracy of the levels"
    measure = "AUROC" if result.measure == "auroc" else "accuracy"
    return f"Mean {measure} at NEC {', '.join(map(str, result.scored_nec))}"


def sweep_table(result: SweepResult) -> Group:
    def spread(row: Json, column: str) -> str:
        deviation = row[f"{column}_std"]
        return percent(row[column]) + ("" if deviation is None else f" ± {100 * deviation:.2f}")

    keys = [key.removeprefix("train.") for key in result.best]
    columns = {"val": "validation", "test": "test"}
    columns |= {} if result.scored_nec else {"test_active": "active"}
    table = plain_table(*keys, "runs", *columns.values(), "")
    for row in result.summary:
        is_best = all(row[key] == value for key, value in result.best.items())
        setting = [Text(str(row[key])) for key in result.best]
        scores = [spread(row, column) for column in columns]
        mark = "best" if is_best and result.best else ""
        table.add_row(*setting, str(row["runs"]), *scores, mark, style="bold" if is_best else "")
    title = f"{sweep_title(result)}; best by validation"
    return Group(Text(title, "bold"), table)


def plain_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if i else "left", overflow="fold")
    return table


def percent(fraction: float | None, otherwise: str = "") -> str:
    return otherwise if fraction is None else f"{fraction:.2%}"
