"""Which attributes each class has: a matrix of 0 and 1, as an array or a table."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.names import match_classes, tidy
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io import sheets
from cbm_jax.io.arrays import read_array
from cbm_jax.io.columns import BLANK, TableSettings, columns_of, flag, resolve_flags
from cbm_jax.io.concepts import Vocabulary, read_names
from cbm_jax.io.sheets import Row, Sheet, header_key


def read_hierarchy(matrix: Path, names: Path | None, classes: Sequence[object]) -> Vocabulary:
    """A 0/1 matrix of classes × attributes. Rows go by name if they have one, else by position.

    `names` names the columns by position, in place of a header.
    """
    header, row_names = None, None
    if matrix.suffix.lower() in (*sheets.SUFFIXES, ".txt"):
        header, row_names, values = _read_matrix(Sheet.read(matrix))
    else:
        values = read_array(str(matrix))
    if values.ndim != 2 or values.dtype.kind in "SU":
        raise CbmError(
            f"{matrix} must be numbers, classes × attributes, not {values.dtype} {values.shape}."
        )
    if len(odd := np.argwhere((values != 0) & (values != 1))):
        raise CbmError(
            f"{matrix} has {values[tuple(odd[0])]} at {odd[0].tolist()}. Threshold it to 0 and 1."
        )
    if row_names is not None:
        keys = match_classes([str(name) for name in classes], row_names, str(matrix))
        if unused := [name for name in row_names if name not in keys]:
            warn(f"Ignored the rows of {matrix.name} that have no images: {some(unused, 3)}.")
        values = values[[row_names.index(key) for key in keys]]
    elif len(values) != len(classes):
        fix = "Transpose it." if values.shape[1] == len(classes) else "Give each class a row."
        raise CbmError(f"{matrix} has {len(values)} rows, for {len(classes)} classes. {fix}")
    concepts = read_names(names) if names else header
    if concepts is None:
        raise CbmError(f"{matrix} does not name its columns. Give a file of names, one a line.")
    if len(concepts) != values.shape[1]:
        raise CbmError(
            f"{names} has {len(concepts)} names, and {matrix} has {values.shape[1]} columns. "
            "Give one name a column."
        )
    if bare := [name for name, row in zip(classes, values, strict=True) if not row.any()]:
        raise CbmError(f"{matrix} gives no attribute to {some(bare)}. Mark some with 1.")
    return Vocabulary(concepts, [np.flatnonzero(row).tolist() for row in values])


def _read_matrix(sheet: Sheet) -> tuple[list[str] | None, list[str] | None, np.ndarray]:
    """The names of the columns and of the rows, where the file has them, and the values."""
    rows = sheet.grid()
    has_header = any(map(_is_name, rows[0].cells[1:]))
    numbers = [str(at + 1) for at in range(len(rows[0].cells))]
    header = rows.pop(0) if has_header else Row(0, numbers)
    rows = [row for row in rows if not (has_header and row.cells == header.cells)]
    keys = list(map(header_key, header.cells))
    names_at = next((keys.index(key) for key in ("class", "classname") if key in keys), None)
    if names_at is None and (keys[0] in ("", "label") or any(_is_name(r.cells[0]) for r in rows)):
        names_at = 0
    columns = [c for at, c in enumerate(columns_of(sheet, header, rows)) if at != names_at]
    flags = np.array([column.flags("Write 0 or 1, or remove that column.") for column in columns]).T
    values = resolve_flags(flags, TableSettings(), sheet.path, beside_zero="missing")
    if len(gaps := np.argwhere(values == MISSING)):
        row, column = gaps[0]
        raise CbmError(
            f"{sheet.where(rows[row].line)} lacks a value in the column {columns[column].name!r}. "
            "Write 0 or 1."
        )
    row_names = None if names_at is None else [tidy(row.cells[names_at]) for row in rows]
    if twice := [name for name, count in Counter(row_names).items() if count > 1]:
        raise CbmError(f"{sheet.path} has several rows for {some(twice)}. Keep one of each.")
    return [tidy(column.name) for column in columns] if has_header else None, row_names, values


def _is_name(cell: str) -> bool:
    return flag(cell) in (None, MISSING, BLANK)
