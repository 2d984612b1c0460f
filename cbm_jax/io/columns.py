"""Which columns of a user's table hold what, and reading the cells that say yes or no."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.names import label_key, tidy
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io.sheets import (
    CLASS_HEADERS,
    FORMULA_ERROR,
    PATH_HEADERS,
    Headers,
    Row,
    Sheet,
    header_key,
)
from cbm_jax.methods.settings import Settings

BLANK, MINUS_ONE = -2, -3  # cells whose meaning depends on the rest of the table

Meaning = Literal["missing", "absent", "present"]
_VALUE_OF_MEANING = {"missing": MISSING, "absent": 0, "present": 1}
_WORDS = {"true": 1, "yes": 1, "present": 1, "false": 0, "no": 0, "absent": 0, "": BLANK}
_WORDS |= dict.fromkeys(("?", "na", "n/a", "#n/a", "nan", "null"), MISSING)
# Each of these could name a category too, so it says yes or no only among its own kind.
_SHORTHANDS = ({"y": 1, "n": 0}, {"t": 1, "f": 0}, {**dict.fromkeys("x✓✔", 1), "": 0})
_NUMBER = re.compile(r"([-+−]?)([01])(?:[.,]0*)?(?:e[+-]?(\d+))?", re.IGNORECASE)
_USUAL_HEADERS = {
    "image": PATH_HEADERS,
    "label": ("label", *CLASS_HEADERS, "target"),
    "split": ("split", "set", "subset", "partition"),
    "group": (),
}


def _as_names(value: Any) -> Any:
    """Names may be joined by commas, which needs no quotes in a shell."""
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


Names = Annotated[list[str], BeforeValidator(_as_names)]


class TableSettings(Settings):
    """How to read tables of images and of true concept labels: the config's `[table]`.

    Attributes:
        folder: Where the images are. By default, the table's own folder.
        image: The column of paths or ids, if it has none of the usual names.
        label: Likewise the column of classes.
        split: Likewise the column that says train, val or test.
        split_values: What that column has for train, val and test, or for train and test.
        group: A column such as the patient. Rows with one value stay in one split and one fold.
            `False` says that no column is one.
        labels: A column of 0 and 1 for each label or class.
        separator: What joins several labels in a cell of `label`. `False` says that nothing does.
        concepts: The columns of true concept labels. By default, all the others.
        categorical: Concept columns whose numbers or words are categories, whatever they look like.
        uncertain: What −1 means. By default absent if no cell is 0, as in CelebA.
        blank: What an empty cell means.
    """

    model_config = ConfigDict(coerce_numbers_to_str=True)

    folder: Path | None = None
    image: str | None = None
    label: str | None = None
    split: str | None = None
    split_values: Names = Field(default_factory=list)
    group: str | Literal[False] | None = None
    labels: Names = Field(default_factory=list)
    separator: str | Literal[False] | None = None
    concepts: Names = Field(default_factory=list)
    categorical: Names = Field(default_factory=list)
    uncertain: Meaning | None = None
    blank: Meaning = "missing"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.labels and (self.label or self.separator):
            raise ValueError(
                "labels names a column for each label, so goes with neither label nor separator"
            )
        if empty := [key for key, value in self if value == ""]:
            raise ValueError(f"{empty[0]} is empty. Leave it out, or put a space in quotes")
        values = list(map(label_key, self.split_values))
        if len(values) not in (0, 2, 3) or len(set(values)) < len(values):
            raise ValueError(
                "split_values takes one each for train, val and test, or for train and test"
            )
        return self

    @property
    def about_images(self) -> list[str]:
        """The keys that are set, of those that only a table of images has a use for."""
        keys = ("folder", "label", "split", "split_values", "group", "labels", "separator")
        return [f"table.{key}" for key in keys if getattr(self, key)]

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


class Column(NamedTuple):
    """The cells under one header, each with the file and the line that a message points to."""

    name: str
    sources: Sequence[tuple[Path, int]]
    texts: Sequence[str]

    @classmethod
    def joined(cls, parts: Sequence["Column"]) -> "Column":
        """One column of several tables."""
        sources = [source for part in parts for source in part.sources]
        return cls(parts[0].name, sources, [text for part in parts for text in part.texts])

    def where(self, row: int) -> str:
        return "{}, line {}".format(*self.sources[row])

    def complaint(self, text: str) -> str:
        where = self.where(self.texts.index(text))
        return f"{where} has the value {text!r} in the column {self.name!r}"

    def names(self) -> list[str]:
        """The cells as tidy names, which a formula's error such as `#N/A` is not."""
        if odd := next(filter(FORMULA_ERROR.fullmatch, self.texts), None):
            raise CbmError(f"{self.complaint(odd)}, which is a formula's error. Fill it in.")
        return list(map(tidy, self.texts))

    def meanings(self) -> dict[str, int | None]:
        """The `flag` of each distinct cell, also in a column of Y and N, or of x and blanks."""
        texts = dict.fromkeys(self.texts)
        others = {text.casefold() for text in texts if flag(text) is None}
        fitting = (s for s in _SHORTHANDS if others and (others <= s.keys() or others > s.keys()))
        shorthand = next(fitting, {})
        return {text: shorthand.get(text.casefold(), flag(text)) for text in texts}

    def flags(self, fix: str) -> np.ndarray:
        """Each cell's meaning. One that says neither yes nor no is refused."""
        meanings = self.meanings()
        if odd := [text for text, value in meanings.items() if value is None]:
            raise CbmError(f"{self.complaint(odd[0])}. {fix}")
        return np.array([meanings[text] for text in self.texts], np.int8)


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


def columns_of(sheet: Sheet, header: Row, rows: list[Row]) -> list[Column]:
    sources = [(sheet.path, row.line) for row in rows]
    return [
        Column(name, sources, [row.cells[at] for row in rows])
        for at, name in enumerate(header.cells)
    ]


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
    flags: np.ndarray, settings: TableSettings, source: object, beside_zero: Meaning | None = None
) -> np.ndarray:
    """Flags as 1, 0 or `MISSING`. In a table that has 0 too, −1 is `beside_zero` or is refused."""
    uncertain = settings.uncertain or (beside_zero if (flags == 0).any() else "absent")
    if uncertain is None and (flags == MINUS_ONE).any():
        raise CbmError(
            f"{source} has both 0 and -1, so -1 may mean absent or uncertain. Say which with "
            f"{argument('table.uncertain', 'missing')}, or absent or present."
        )
    values = flags.copy()
    values[flags == BLANK] = _VALUE_OF_MEANING[settings.blank]
    values[flags == MINUS_ONE] = _VALUE_OF_MEANING[uncertain or "missing"]
    return values
