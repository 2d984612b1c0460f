"""An audit's tables and its verdict, for the terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from cbm_jax.analyses.audit.results import Audit, ComparedAccuracy
from cbm_jax.analyses.audit.verdict import at
from cbm_jax.report.tables import percent, plain_table

_TITLES = {
    "random": "random CBL",
    "control": "shuffled labels",
    "random_texts": "random texts",
    "class_lists": "class lists",
}


def audit_table(audit: Audit) -> Group:
    names = list(dict.fromkeys(name for row in audit.anec.values() for name in row))
    table = plain_table("NEC" if audit.nec else "level", *(_TITLES.get(n, n) for n in names))
    for key, row in audit.anec.items():
        table.add_row(key, *(_accuracy(row[n], key) if n in row else "not reached" for n in names))
    parts: list[RenderableType] = [Text("Test accuracy, with 95% intervals", "bold"), table, Text()]
    if audit.detector:
        table = plain_table("threshold", "precision", "recall")
        for found in audit.detector:
            table.add_row(f"{found.threshold:g}", percent(found.precision), percent(found.recall))
        parts += [Text("The detector against the true labels", "bold"), table, Text()]
    return Group(*parts, *(Text(f"• {sentence}") for sentence in audit.verdict))


def _accuracy(found: ComparedAccuracy, key: str) -> str:
    low, high = found.interval
    return f"{found.accuracy:.2%} ({100 * low:.1f}–{100 * high:.1f}){at(found, key)}"
