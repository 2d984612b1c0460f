"""Decisions about pictures, for the terminal, as JSON and as CSV."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Group
from rich.text import Text

from cbm_jax.data.origin import Json
from cbm_jax.drawing import plain_table, sentences
from cbm_jax.io.files import csv_text
from cbm_jax.models.flips import Flip
from cbm_jax.tasks.explanation import Explanation, first_few

_BAR_WIDTH = 8
_REASON_COLUMNS = ("concept", "score", "weight", "contribution")


class Flipped(NamedTuple):
    label: Any  # the class that `values` lead to; without them, the one that was asked for
    values: Flip


class Decision(NamedTuple):
    file: Path
    explanation: Explanation
    flipped: Flipped | None = None  # if it was asked for
    flip_is_minimal: bool = True
    is_brief: bool = False  # of several labels, an absent one gets a line and no figure

    @property
    def image(self) -> str:
        """The path, with any bytes that are not UTF-8 spelled out."""
        return str(self.file).encode(errors="backslashreplace").decode()


def as_terminal(decision: Decision) -> Group:
    lines = [flip_sentence(decision)] if decision.flipped else []
    if decision.is_brief:
        return Group(*map(Text, [f"{decision.image}: {decision.explanation.text}", *lines]))
    return Group(explanation_table(decision.image, decision.explanation), *map(Text, [*lines, ""]))


def explanation_table(subject: str, explanation: Explanation) -> Group:
    cells = [reason.cells() for reason in explanation.reasons]
    columns = [name for name in cells[0] if any(row[name] for row in cells)] if cells else []
    table = plain_table("concept", *columns, "contribution", "")
    table.collapse_padding, table.columns[-1].justify = True, "left"
    for column in table.columns[1:]:  # in a narrow terminal, only the names wrap
        column.no_wrap = True
    terms = [
        (r.text, row, r.contribution) for r, row in zip(explanation.reasons, cells, strict=True)
    ]
    terms += [(name, {}, value) for name, value in explanation.other_terms().items()]
    longest = max(abs(value) for *_, value in terms) or 1
    for name, row, value in terms:
        block, colour = ("█", "green") if value >= 0 else ("░", "red")
        bar = Text(block * round(_BAR_WIDTH * abs(value) / longest), colour)
        middle = (row.get(column, "") for column in columns)
        table.add_row(Text(name), *middle, f"{value:+.2f}", bar, style="" if row else "dim")
    total = "logit" if explanation.versus is None else "gap"
    table.add_row(total, *[""] * len(columns), f"{explanation.logit:+.2f}", style="bold")
    side = math.isqrt(len(explanation.regions))
    regions = (
        f"Row {at // side + 1}, column {at % side + 1}: {first_few(names)}"
        for at, names in enumerate(explanation.regions)
    )
    title = f"{subject}: {explanation.text}" + " UNFAMILIAR" * bool(explanation.unfamiliar)
    return Group(Text(title, "bold"), table, sentences([*explanation.notes(), *regions]))


def flip_sentence(decision: Decision) -> str:
    assert decision.flipped is not None
    (label, values), greedy = decision.flipped, not decision.flip_is_minimal
    goal = decision.explanation.flipped_text(label)
    if values is None:
        return f"{'A greedy search found no way to' if greedy else 'No switches'} make it {goal}"
    if not values:
        return f"It is {label} already"
    how = "Found by a greedy search" if greedy else "The fewest changes"
    changes = "; ".join(f"switch {'on' if on else 'off'} “{name}”" for name, on in values.items())
    return f"{how}, to make it {goal}: {changes}"


def as_json(decisions: list[Decision]) -> str:
    records = [
        {"image": decision.image, **asdict(decision.explanation)}
        | ({"flip": decision.flipped._asdict()} if decision.flipped else {})
        for decision in decisions
    ]
    return json.dumps(records, indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def as_csv(decisions: list[Decision]) -> str:
    """A row for each decision. One with fewer reasons than another has empty cells."""
    reasons = max(len(decision.explanation.reasons) for decision in decisions)
    every = [reason for decision in decisions for reason in decision.explanation.reasons]
    extra = ["probability"] if any(reason.probability is not None for reason in every) else []
    extra += ["x", "y"] if any(reason.place for reason in every) else []
    return csv_text([_row(each, reasons, extra) for each in decisions])


def _row(decision: Decision, reasons: int, extra: list[str]) -> Json:
    """`extra` names the columns that only some models' reasons have."""
    facts = asdict(decision.explanation)
    given, patches = facts.pop("reasons"), facts.pop("patches", ())
    del facts["corrections"]
    row = {"image": decision.image, **facts}
    for i in range(reasons):
        reason = given[i] if i < len(given) else {}
        row |= {f"{column}_{i + 1}": reason.get(column) for column in _REASON_COLUMNS}
    for i in range(reasons):
        reason = given[i] if i < len(given) else {}
        x, y = reason.get("point") or (None, None)
        found = {"probability": reason.get("probability"), "x": x, "y": y}
        row |= {f"{column}_{i + 1}": found[column] for column in extra}
    if corrections := decision.explanation.corrections:
        row["corrections"] = tuple(correction.text for correction in corrections)
    row |= {f"patch_{i + 1}": names for i, names in enumerate(patches)}
    if decision.flipped:
        label, values = decision.flipped
        row |= {"flip_label": label, "flip_count": None if values is None else len(values)}
        for column, state in (("flip_on", True), ("flip_off", False)):
            row[column] = tuple(name for name, on in (values or {}).items() if on == state)
    return {key: "; ".join(v) if isinstance(v, tuple) else v for key, v in row.items()}
