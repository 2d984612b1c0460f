"""Which columns of a user's table hold what, and reading the cells that say yes or no."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field

from cbm_jax.data.concept_labels import MISSING as MISSING
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io.delimited import CLASS_HEADERS, PATH_HEADERS, Headers, Row, Sheet, header_key
from cbm_jax.methods.settings import Settings

BLANK, MINUS_ONE = -2, -3  # cells whose meaning depends on the rest of the table

Meaning = Literal["missing", "absent", "present"]
_VALUE_OF_MEANING = {"missing": MISSING, "absent": 0, "present": 1}
_WORDS = {"true": 1, "yes": 1, "present": 1, "false": 0, "no": 0, "absent": 0, "": BLANK}
_WORDS |= dict.fromkeys(("?", "na", "n/a", "#n/a", "nan", "null"), MISSING)
_NUMBER = re.compile(r"([-+−]?)([01])(?:[.,]0*)?(?:e[+-]?(\d+))?", re.IGNORECASE)
_USUAL_HEADERS = {
    "image": PATH_HEADERS,
    "label": ("label", *CLASS_HEADERS, "target"),
    "split": ("split", "set", "subset", "partition"),
    "group": (),
}


@dataclass(frozen=True)
class Columns:
    """How to read tables of images and of true concept labels: the config's `[table]`.

    Attributes:
        folder: Where the images are. By default, the table's own folder.
        image: The column of paths or ids, if it has none of the usual names.
        label: Likewise the column of classes.
        split: Likewise the column that says train, val or test.
        group: A column such as the patient. Rows with one value stay in one split and one fold.
        labels: For several labels an image: a column of 0 and 1 for each label.
        separator: For several labels an image: what joins them in a cell of `label`.
        concepts: The columns of true concept labels. By default, all the others.
        categorical: Concept columns whose numbers or words are categories, whatever they look like.
        uncertain: What −1 means. By default absent if no cell is 0, as in CelebA.
        blank: What an empty cell means.
    """

    folder: Path | None = None
    image: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    labels: Sequence[str] = ()
    separator: str | None = None
    concepts: Sequence[str] = ()
    categorical: Sequence[str] = ()
    uncertain: Meaning | None = None
    blank: Meaning = "missing"

    def __post_init__(self) -> None:
        if self.labels and (self.label or self.separator):
            raise CbmError(
                "table.labels names a column for each label, so it cannot go with table.label or "
                "table.separator."
            )

    @property
    def describe_images(self) -> bool:
        """Whether a setting is made that only a table of images can have a use for."""
        return bool(self.folder or self.group or self.labels or self.separator)

    def headers(self, *roles: str) -> Headers:
        """For each of image, label, split or group, the headers that its column may have."""
        named = {role: getattr(self, role) for role in roles}
        return {
            role: [header_key(name)] if name else _USUAL_HEADERS[role]
            for role, name in named.items()
        }

    def find(self, sheet: Sheet, header: Row, role: str) -> int | None:
        """The position of a role's column. One that was named must be there."""
        if name := getattr(self, role):
            return named_column(sheet, header, name, role)
        return sheet.place(header, _USUAL_HEADERS[role])


class Cells(NamedTuple):
    """One column of a table, with what a message needs to point at a cell."""

    sheet: Sheet
    name: str
    lines: Sequence[int]
    texts: Sequence[str]

    def complaint(self, text: str) -> str:
        line = self.lines[self.texts.index(text)]
        return f"{self.sheet.where(line)} has the value {text!r} in the column {self.name!r}"

    def flags(self, fix: str = "Write 0 or 1.") -> np.ndarray:
        """Each cell's `flag`."""
        known = {text: flag(text) for text in dict.fromkeys(self.texts)}
        if odd := [text for text, value in known.items() if value is None]:
            raise CbmError(f"{self.complaint(odd[0])}. {fix}")
        return np.array([known[text] for text in self.texts], np.int8)


def named_column(sheet: Sheet, header: Row, name: str, setting: str) -> int:
    """The position of the column that `table.SETTING` names, in any case or spacing."""
    if header.cells.count(name) == 1:
        return header.cells.index(name)
    if (at := sheet.place(header, [header_key(name)])) is None:
        raise CbmError(
            f"{sheet.path} has no column {name!r}, which table.{setting} names. It has "
            f"{some(header.cells, 20)}."
        )
    return at


def cells_of(sheet: Sheet, header: Row, rows: list[Row], columns: Iterable[int]) -> list[Cells]:
    lines = [row.line for row in rows]
    return [Cells(sheet, header.cells[at], lines, [r.cells[at] for r in rows]) for at in columns]


@lru_cache(maxsize=4096)
def flag(cell: str) -> int | None:
    """1, 0, `MISSING`, `BLANK` or `MINUS_ONE`; or `None` for a cell that says something else."""
    if number := _NUMBER.fullmatch(cell):
        sign, digit, exponent = number.groups("")
        if digit == "0":
            return 0
        if not exponent.strip("0"):
            return MINUS_ONE if sign in ("-", "−") else 1
    return _WORDS.get(cell.casefold())


def resolve_flags(
    flags: np.ndarray, columns: Columns, source: object, beside_zero: Meaning | None = None
) -> np.ndarray:
    """Flags as 1, 0 or `MISSING`. In a table that has 0 too, −1 is `beside_zero` or is refused."""
    uncertain = columns.uncertain or (beside_zero if (flags == 0).any() else "absent")
    if uncertain is None and (flags == MINUS_ONE).any():
        raise CbmError(
            f"{source} has both 0 and -1, so -1 may mean absent or uncertain. Say which with "
            f"{argument('table.uncertain', 'missing')}, or absent or present."
        )
    values = flags.copy()
    values[flags == BLANK] = _VALUE_OF_MEANING[columns.blank]
    values[flags == MINUS_ONE] = _VALUE_OF_MEANING[uncertain or "missing"]
    return values


def _as_names(value: Any) -> Any:
    """Names may be joined by commas, which needs no quotes in a shell."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


ColumnNames = Annotated[list[str], BeforeValidator(_as_names)]


class TableSettings(Settings):
    """The fields of `Columns`. `docs/tables.md` describes them."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    folder: Path | None = None
    image: str | None = None
    label: str | None = None
    split: str | None = None
    group: str | None = None
    labels: ColumnNames = Field(default_factory=list)
    separator: str | None = Field(default=None, min_length=1)
    concepts: ColumnNames = Field(default_factory=list)
    categorical: ColumnNames = Field(default_factory=list)
    uncertain: Meaning | None = None
    blank: Meaning = "missing"

    @property
    def columns(self) -> Columns:
        return Columns(**dict(self))
