"""The rows of tables that are not delimited text: spreadsheets' own files, and JSON Lines."""

import json
from pathlib import Path

from cbm_jax.data.limits import MOST_TEXT_BYTES, in_bytes
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.extras import needs_extra
from cbm_jax.io.files import read_text, without_fences

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
LIST_SEPARATOR = "|"


def workbook_rows(path: Path) -> list[list[str]]:
    """The largest visible sheet. A cell that shows an error, such as #DIV/0!, reads as empty."""
    with needs_extra("spreadsheets", f"Reading {path}"):
        from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    try:
        if path.stat().st_size > MOST_TEXT_BYTES:
            raise CbmError(f"{path} is over the limit for a table, {in_bytes(MOST_TEXT_BYTES)}.")
        with CalamineWorkbook.from_path(path) as book:
            names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            filled = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.height]
            filled.sort(key=lambda sheet: -sheet.height * sheet.width)
            rows = filled[0].to_python(skip_empty_area=False) if filled else []
    except OSError as error:
        raise CbmError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except CalamineError as error:
        raise CbmError(
            f"Cannot read {path} as a spreadsheet ({error}). Save it again, without a password."
        ) from error
    if others := [sheet.name for sheet in filled[1:]]:
        warn(f"Read the sheet {filled[0].name!r} of {path.name}, and not {some(others)}.")
    return [[_as_text(cell) for cell in row] for row in rows]


def json_lines_rows(path: Path) -> list[list[str]]:
    """A header of all the keys, then a row for each line. A list becomes `A|B`."""
    records = []
    for line, text in enumerate(without_fences(read_text(path), path).split("\n"), 1):
        try:
            records.append(dict(json.loads(text.strip().lstrip("\ufeff") or "{}").items()))
        except (ValueError, AttributeError, RecursionError) as error:
            raise CbmError(
                f"{path}, line {line} is not a JSON object ({error}). Write one object a line."
            ) from error
    keys = list(dict.fromkeys(key for record in records for key in record))
    return [keys, *([_as_text(record.get(key)) for key in keys] for record in records)]


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(_as_text, value))
    if isinstance(value, float) and value.is_integer():  # a spreadsheet has no other numbers
        return str(int(value))
    return "" if value is None else str(value)
