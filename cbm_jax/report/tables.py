"""Terminal tables. Cells are `Text`, so a name is never read as markup."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cbm_jax.data.entry import Record

if TYPE_CHECKING:
    from cbm_jax.models.explanation import Explanation
    from cbm_jax.studies.sweep import SweepResult

_BAR_WIDTH = 16


def anec_title(metrics: Record) -> str:
    """Says so when the heads are not the paper's."""
    if metrics["variant"]:
        return f"Test accuracy ({', '.join(metrics['variant'])}: not the paper's ANEC)"
    return "Test accuracy by NEC (ANEC)"


def anec_table(metrics: Record) -> Group:
    baselines = metrics.get("baselines", {})
    columns = {metrics.get("method", "accuracy"): metrics}
    if baselines:
        columns["random CBL"] = baselines["random"]
    table = plain_table("NEC", *columns, "λ", "kkt")
    for nec in map(str, sorted({*map(int, metrics["anec"]), *metrics["unreached"]})):
        cells = [percent(column["anec"].get(nec), "not reached") for column in columns.values()]
        if head := metrics["heads"].get(nec):
            flag = "" if head["converged"] else " (not converged)"
            cells += [f"{head['lam']:.2e}", f"{head['kkt']:.2g}{flag}"]
        table.add_row(nec, *cells)
    table.add_row("mean", *(percent(c["anec_avg"], "none") for c in columns.values()), style="bold")
    notes = []
    if baselines:
        notes.append(f"Dense probe on the same features: {percent(baselines['probe']['accuracy'])}")
    if (concepts := metrics.get("concepts")) and concepts["val_auc"] is not None:
        notes.append(
            f"{concepts['count']} concepts; on validation, mean AUC {concepts['val_auc']:.3f} "
            f"and average precision {concepts['val_average_precision']:.3f}"
        )
    return Group(Text(anec_title(metrics), "bold"), table, *map(Text, notes))


def explanation_table(subject: str, explanation: "Explanation") -> Group:
    title = f"{subject}: {explanation.label} ({explanation.probability:.1%})"
    table = plain_table("concept", "score", "weight", "contribution", "")
    table.columns[-1].justify = "left"
    parts = [
        (r.text, f"{r.score:+.2f}", f"{r.weight:+.2f}", r.contribution) for r in explanation.reasons
    ]
    parts += [("remainder", "", "", explanation.remainder), ("bias", "", "", explanation.bias)]
    longest = max(abs(part[-1]) for part in parts) or 1
    for name, score, weight, value in parts:
        cells = "█" if value >= 0 else "░"
        bar = Text(
            cells * round(_BAR_WIDTH * abs(value) / longest), "green" if value >= 0 else "red"
        )
        table.add_row(Text(name), score, weight, f"{value:+.2f}", bar, style="" if score else "dim")
    table.add_row("logit", "", "", f"{explanation.logit:+.2f}", style="bold")
    return Group(Text(title, "bold"), table)


def sweep_table(result: "SweepResult") -> Group:
    def spread(row: Record, column: str) -> str:
        deviation = row[f"{column}_std"]
        return percent(row[column]) + ("" if deviation is None else f" ± {100 * deviation:.2f}")

    keys = [key.removeprefix("train.") for key in result.best]
    table = plain_table(*keys, "runs", "validation", "test", "")
    for row in result.summary:
        is_best = all(row[key] == value for key, value in result.best.items())
        setting = [Text(str(row[key])) for key in result.best]
        scores = [spread(row, column) for column in ("val", "test")]
        mark = "best" if is_best and result.best else ""
        table.add_row(*setting, str(row["runs"]), *scores, mark, style="bold" if is_best else "")
    title = f"Mean accuracy at NEC {', '.join(map(str, result.scored_nec))}; best by validation"
    return Group(Text(title, "bold"), table)


def plain_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if i else "left", overflow="fold")
    return table


def percent(fraction: float | None, otherwise: str = "") -> str:
    return otherwise if fraction is None else f"{fraction:.2%}"
