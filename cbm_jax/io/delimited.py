"""Tables as people save them. Every cell stays text, so `NA` and `007` are names."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from cbm_jax.data.limits import MOST_TEXT_BYTES
from cbm_jax.errors import CbmError, some
from cbm_jax.io.files import read_text, without_fences
from cbm_jax.io.workbooks import WORKBOOK_SUFFIXES, json_lines_rows, workbook_rows

SUFFIXES = (".csv", ".tsv", ".jsonl", *WORKBOOK_SUFFIXES)
PATH_HEADERS = (
    *("path", "filepath", "imagepath", "imgpath", "filename"),
    *("file", "image", "imageid", "id", "imagename", "imgname", "imageindex"),
)
CLASS_HEADERS = ("class", "label", "classname", "category")
Headers = Mapping[str, Sequence[str]]  # for each column the headers that mean it, the best first

_DELIMITERS = "\t;,"  # the rarer in ordinary text first, which settles a tie
_TOP_ROWS = 50  # where the header is looked for
_BLANK = " \t\n\xa0\ufeff\u200b"


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Sheet:
    """A decoded file. Its rows are parsed as they are asked for, as there may be millions."""

    path: Path
    text: str
    delimiters: str = _DELIMITERS  # those that it may have
    first_line: int = 1

    @classmethod
    def read(cls, path: Path, most_bytes: int = MOST_TEXT_BYTES) -> "Sheet":
        """Delimited text, a spreadsheet's own file, or JSON Lines."""
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            return cls.of_rows(path, workbook_rows(path))
        if path.suffix.lower() == ".jsonl":
            return cls.of_rows(path, json_lines_rows(path), first_line=0)  # it has no header
        return cls(path, without_fences(read_text(path, most_bytes), path))

    @classmethod
    def of_rows(cls, path: Path, rows: list[list[str]], first_line: int = 1) -> "Sheet":
        writer = csv.writer(text := io.StringIO(), delimiter="\t", lineterminator="\n")
        writer.writerows([" ".join(cell.splitlines()) for cell in row] for row in rows)
        return cls(path, text.getvalue(), "\t", first_line)

    def has(self, columns: Headers) -> bool:
        return self._header(columns) is not None

    def header(self, columns: Headers) -> list[str]:
        """The cells of the row that names these columns, if there is one."""
        found = self._header(columns)
        return found[1].cells if found else []

    def table(self, required: Headers) -> tuple[Row, Iterator[Row]]:
        """The header that names these columns, and the rows under it, all of one width."""
        if (found := self._header(required)) is None:
            first = [row.cells for row in self._top(self._delimiters()[0])[:1]]
            raise CbmError(
                f"{self.path} has no header with the columns {some(required)}. "
                + (f"It begins with {some(first[0])}. Add the header." if first else "It is empty.")
            )
        delimiter, header = found
        return header, self._under(header, delimiter)

    def records(self, required: Headers) -> Iterator[Row]:
        """The rows under the header, with just these columns, in this order."""
        header, rows = self.table(required)
        places = [self.place(header, names) for names in required.values()]
        for line, cells in rows:
            yield Row(line, [cells[at] for at in places if at is not None])

    def grid(self) -> Iterator[Row]:
        """Rows of one width, for columns that are not known by name. A title is skipped."""
        delimiter = self._delimiters()[0]
        top = self._top(delimiter)
        widths = Counter(len(row.cells) for row in top if len(row.cells) > 1)
        if not widths:
            raise CbmError(f"{self.path} holds no table. Separate its columns by commas or tabs.")
        usual = max(widths, key=lambda width: (widths[width], width))
        first = next(row for row in top if len(row.cells) >= usual)
        yield first
        yield from self._under(first, delimiter, has_names=False)

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _header(self, columns: Headers) -> tuple[str, Row] | None:
        for delimiter in self._delimiters():
            for row in self._top(delimiter):
                keys = set(map(header_key, row.cells))
                if all(keys.intersection(names) for names in columns.values()):
                    return delimiter, row
        return None

    def place(self, header: Row, names: Sequence[str]) -> int | None:
        """The position of the column with the first of these `names` that the header has."""
        keys = list(map(header_key, header.cells))
        name = next((name for name in names if name in keys), None)
        if name is not None and keys.count(name) > 1:
            raise CbmError(f"{self.where(header.line)} has two columns {name!r}. Remove one.")
        return None if name is None else keys.index(name)

    def _under(self, header: Row, delimiter: str, has_names: bool = True) -> Iterator[Row]:
        width = len(header.cells)
        for line, cells in self._rows(delimiter):
            # A header comes again where two files were joined.
            if line <= header.line or (has_names and cells == header.cells):
                continue
            if len(cells) > width:
                raise CbmError(
                    f"{self.where(line)} has {len(cells)} cells, and line {header.line} has "
                    f"{width}. Put double quotes around text that holds {delimiter!r}."
                )
            yield Row(line, cells + [""] * (width - len(cells)))

    def _delimiters(self) -> list[str]:
        """The delimiters to try, first the one that splits the most rows."""
        return sorted(
            self.delimiters, key=lambda d: -sum(len(row.cells) > 1 for row in self._top(d))
        )

    def _top(self, delimiter: str) -> list[Row]:
        rows: list[Row] = []
        with suppress(CbmError):  # the wrong delimiter, or an error that the full pass will name
            for row in islice(self._rows(delimiter), _TOP_ROWS):
                rows.append(row)
        return rows

    def _rows(self, delimiter: str) -> Iterator[Row]:
        """The parsed rows, without empty rows, or empty cells at the end of a row."""
        quoted = re.compile(f'(?:^|(?<={delimiter})) *("[^"]*(?:""[^"]*)*") *')  # csv minds spaces
        lines = (quoted.sub(r"\1", line[0]) for line in re.finditer(".*\n?", self.text))
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        line = self.first_line
        try:
            for written in reader:
                cells = [cell.strip(_BLANK) for cell in written]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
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
