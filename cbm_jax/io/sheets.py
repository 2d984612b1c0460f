"""Tables as people save them: delimited text, workbooks and JSON Lines.

Every cell stays text, so `NA` and `007` are names.
"""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from cbm_jax.data.limits import MOST_TEXT_BYTES, in_bytes
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.extras import needs_extra
from cbm_jax.io.files import read_text, without_fences

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".jsonl", *_WORKBOOK_SUFFIXES)
PATH_HEADERS = (
    *("path", "filepath", "imagepath", "imgpath", "filename"),
    *("file", "image", "imageid", "id", "imagename", "imgname", "imageindex"),
)
CLASS_HEADERS = ("class", "label", "classname", "category")
FORMULA_ERROR = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|SPILL|VALUE)!)")
Headers = Mapping[str, Sequence[str]]  # for each column the headers that mean it, the best first

_DELIMITERS = "\t;,"  # the rarer in ordinary text first, which settles a tie
_TOP_ROWS = 50  # where the header is looked for
_BLANK = " \t\n\xa0\ufeff\u200b"


class Row(NamedTuple):
    line: int
    cells: list[str]

    def trimmed(self) -> "Row":
        """The row without the empty cells at its end."""
        width = len(self.cells)
        while width and not self.cells[width - 1]:
            width -= 1
        return Row(self.line, self.cells[:width])


@dataclass(frozen=True)
class Sheet:
    """A decoded file. Its rows are parsed as they are asked for, as there may be millions."""

    path: Path
    text: str
    delimiters: str = _DELIMITERS  # those that it may have
    first_line: int = 1

    @classmethod
    def read(cls, path: Path, most_bytes: int = MOST_TEXT_BYTES) -> "Sheet":
        """Delimited text, a workbook's largest sheet, or JSON Lines."""
        if path.suffix.lower() in _WORKBOOK_SUFFIXES:
            return cls.of_rows(path, _workbook_rows(path))
        if path.suffix.lower() == ".jsonl":
            return cls.of_rows(path, _json_lines_rows(path), first_line=0)  # it has no header
        return cls(path, without_fences(read_text(path, most_bytes), path))

    @classmethod
    def of_rows(cls, path: Path, rows: Iterable[list[str]], first_line: int = 1) -> "Sheet":
        writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
        writer.writerows([" ".join(cell.splitlines()) for cell in row] for row in rows)
        return cls(path, text.getvalue(), "\t", first_line)

    def header(self, columns: Headers) -> list[str]:
        """The cells of the row that names these columns. Empty if no row does."""
        found = self._header(columns)
        return found[1].cells if found else []

    def table(self, required: Headers, ragged: bool = False) -> tuple[Row, list[Row]]:
        """The header that names these columns, and the rows under it, all of one width.

        If the table is `ragged`, a short last row is no sign that the file was cut off.
        """
        if (found := self._header(required)) is None:
            first = [row.cells for row in self._top(self._delimiters()[0])[:1]]
            raise CbmError(
                f"{self.path} has no header with the columns {some(required)}. "
                + (f"It begins with {some(first[0])}. Add the header." if first else "It is empty.")
            )
        delimiter, header = found
        # A header comes again where two files were joined.
        rows = self._under(header, delimiter, ragged)
        return header, [row for row in rows if row.cells != header.cells]

    def grid(self) -> list[Row]:
        """Rows of one width, for columns that are not known by name. A title is skipped."""
        delimiter = self._delimiters()[0]
        top = self._top(delimiter)
        widths = Counter(len(row.cells) for row in top if len(row.cells) > 1)
        if widths:
            usual = max(widths, key=lambda width: (widths[width], width))
            first = next(row for row in top if len(row.cells) >= usual)
            return [first, *self._under(first, delimiter, ragged=False)]
        if not any(" " in row.cells[0] for row in top):
            raise CbmError(f"{self.path} holds no table. Separate its columns by commas or tabs.")
        # As numpy.savetxt writes it: spaces between the cells, and a # before the header.
        rows = (line.removeprefix("#").split() for line in self.text.split("\n"))
        return Sheet.of_rows(self.path, rows, self.first_line).grid()

    def single_column(self) -> list[Row] | None:
        """The rows, if the file has one column. A few of its cells may hold unquoted commas."""
        top = self._top(best := self._delimiters()[0])
        split = sum(len(row.cells) > 1 for row in top)
        # A second column that is mostly empty still leaves its delimiter on every line.
        has_second = split and all(len(row.cells) > 1 for row in islice(self._rows(best), len(top)))
        if 2 * split < len(top) and not has_second:
            for delimiter in reversed(self.delimiters):
                rows = [row.trimmed() for row in self._rows(delimiter)]
                if all(len(row.cells) == 1 for row in rows):
                    return rows
        return None

    def place(self, header: Row, names: Sequence[str]) -> int | None:
        """The position of the column with the first of these `names` that the header has."""
        keys = list(map(header_key, header.cells))
        name = next((name for name in names if name in keys), None)
        if name is not None and keys.count(name) > 1:
            raise CbmError(f"{self.where(header.line)} has two columns {name!r}. Remove one.")
        return None if name is None else keys.index(name)

    def records(self, required: Headers) -> Iterator[Row]:
        """The rows under the header, with just these columns, in this order."""
        header, rows = self.table(required)
        places = [self.place(header, names) for names in required.values()]
        for line, cells in rows:
            yield Row(line, [cells[at] for at in places if at is not None])

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _header(self, columns: Headers) -> tuple[str, Row] | None:
        for delimiter in self._delimiters():
            for row in self._top(delimiter):
                keys = set(map(header_key, row.cells))
                if all(keys.intersection(names) for names in columns.values()):
                    return delimiter, row
        return None

    def _under(self, header: Row, delimiter: str, ragged: bool) -> list[Row]:
        """The rows after the header, filled up to its width."""
        width = len(header.cells)
        rows = [row for row in self._rows(delimiter) if row.line > header.line]
        short = [row for row in rows if len(row.cells) < width]
        if not ragged and short and short[0] is rows[-1]:
            raise CbmError(
                f"{self.where(short[0].line)} ends after {len(short[0].cells)} of {width} cells, "
                "as if the file were cut off. Save it again, or complete that row."
            )
        for row in rows:
            if any(row.cells[width:]):
                raise CbmError(
                    f"{self.where(row.line)} has {len(row.trimmed().cells)} cells, and line "
                    f"{header.line} has {width}. Put double quotes around text that holds "
                    f"{delimiter!r}."
                )
            row.cells[width:] = [""] * (width - len(row.cells))
        return rows

    def _delimiters(self) -> list[str]:
        """The delimiters to try, first the one that splits the most rows."""
        return sorted(
            self.delimiters, key=lambda d: -sum(len(row.cells) > 1 for row in self._top(d))
        )

    def _top(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        with suppress(CbmError):  # the wrong delimiter, or an error that the full pass will name
            for row in islice(self._rows(delimiter), _TOP_ROWS):
                rows.append(row.trimmed())
        return rows

    def _rows(self, delimiter: str) -> Iterator[Row]:
        """The rows that are not empty, with as many cells as were written."""
        quoted = re.compile(f'(?:^|(?<={delimiter})) *("[^"]*(?:""[^"]*)*") *')  # csv minds spaces
        lines = (quoted.sub(r"\1", line[0]) for line in re.finditer(".*\n?", self.text))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = self.first_line
        try:
            for written in reader:
                if any(cells := [cell.strip(_BLANK) for cell in written]):
                    yield Row(line, cells)
                line = reader.line_num + self.first_line
        except csv.Error as error:
            if "field limit" in str(error) and reader.line_num + self.first_line == line + 1:
                raise CbmError(
                    f"{self.where(line)} has a cell of over {csv.field_size_limit():,} "
                    "characters. Shorten it, or remove its column."
                ) from error
            raise CbmError(
                f"{self.where(line)} cannot be read ({error}). Close its quotes, and write a quote "
                'inside quoted text as "".'
            ) from error


def header_key(cell: str) -> str:
    """`Class Name`, `class_name` and `ClassName` are all `classname`."""
    return re.sub(r"[\W_]", "", cell.casefold())


def listed_in(cell: str) -> list[str] | None:
    """The items of a cell that holds a list, as JSON or pandas writes one."""
    if cell.startswith("[") and cell.endswith("]"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if all(isinstance(item, str | int | float) for item in parse(cell)):
                    return list(map(_as_text, parse(cell)))
    return None


def _workbook_rows(path: Path) -> list[list[str]]:
    """The rows of the largest visible sheet. Another with the same header would be lost."""
    sheets = _workbook_sheets(path)
    if not sheets:
        return []
    largest = max(sheets, key=lambda name: len(sheets[name]) * len(sheets[name][0]))

    def header(name: str) -> list[str]:
        return max((list(filter(None, map(header_key, r))) for r in sheets[name][:5]), key=len)

    others = [name for name in sheets if name != largest]
    if alike := [name for name in others if header(name) == header(largest)]:
        raise CbmError(
            f"The sheets {some([largest, *alike])} of {path} have the same columns, and only one "
            "sheet is read. Save each as a file of its own, or hide those that are not wanted."
        )
    if others:
        warn(f"Read the sheet {largest!r} of {path.name}, and not {some(others)}.")
    return sheets[largest]


def _workbook_sheets(path: Path) -> dict[str, list[list[str]]]:
    """The visible sheets that hold anything. A cell merged over several rows counts in each."""
    with needs_extra("spreadsheets", f"Reading {path}"):
        from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    sheets = {}
    try:
        if path.stat().st_size > MOST_TEXT_BYTES:
            raise CbmError(f"{path} is over the limit for a table, {in_bytes(MOST_TEXT_BYTES)}.")
        with CalamineWorkbook.from_path(path) as book:
            names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            for name in names:
                sheet = book.get_sheet_by_name(
                    name, load_merged_cells=path.suffix.lower() != ".ods"
                )
                values = sheet.to_python(skip_empty_area=False, preserve_errors=True)
                rows = [list(map(_as_text, row)) for row in values]
                for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
                    for row in rows[top + 1 : bottom + 1]:
                        row[left : left + 1] = rows[top][left : left + 1]
                if sheet.height:
                    sheets[name] = rows
    except OSError as error:
        raise CbmError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except CalamineError as error:
        raise CbmError(
            f"Cannot read {path} as a spreadsheet ({error}). Save it again, without a password."
        ) from error
    return sheets


def _json_lines_rows(path: Path) -> list[list[str]]:
    """A header of all the keys, then a row for each line."""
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


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return _as_text(value[0]) if len(value) == 1 else json.dumps(value)
    if isinstance(value, float) and value.is_integer():  # a spreadsheet has no other numbers
        return str(int(value))
    return "" if value is None else str(getattr(value, "value", value))  # as a formula's error has
