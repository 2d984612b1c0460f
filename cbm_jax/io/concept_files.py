"""The forms that a list of concepts or names is saved in: JSON, YAML, a table, or lines of text."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from cbm_jax.data.limits import MOST_LIST_BYTES
from cbm_jax.data.names import tidy
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io import delimited
from cbm_jax.io.delimited import Sheet, header_key
from cbm_jax.io.files import read_text, without_fences

FORMS = (
    'Use {"class": ["concept", ...]} or ["concept", ...] in .json or .yaml, the columns class and '
    "concept in .csv or .xlsx, or one concept a line in .txt."
)
_CLASS = {"class": delimited.CLASS_HEADERS}
_CONCEPT_HEADERS = ("concept", "conceptname", "attribute")
_CONCEPT = {"concept": (*_CONCEPT_HEADERS, *(f"{name}1" for name in _CONCEPT_HEADERS))}
_PART_HEADERS = ("part", "bodypart")
_BULLET = re.compile(r"(?:[-*+–—]|\(?\d{1,3}[.)])\s+|[•◦▪·]\s*")
_HEADING = re.compile(r"#+(?:\s|$)|[-=*_]{3,}$")
_EMPHASIS = re.compile(r"\*\*(.+)\*\*")
_OTHER_FORMATS = {
    r"\A\s*\{\\rtf": "is rich text (RTF). Save it as plain text",
    r"\A\s*<[!?a-zA-Z][^\n]*>": "is HTML or XML. Save it as plain text",
    r"\A%PDF": "is a PDF. Save it as plain text",
    r"^[^\s#][^\n]*:(?: *\n\s*- | +\[)": "looks like YAML. Name it .yaml, or drop its keys",
    r"^[^\n=]+= *\[": f"looks like TOML, which concepts are not read from. {FORMS[:-1]}",
    r"^ *\|? *:?-{3,}:? *\|": "holds a Markdown table. Save that as .csv",
}


class Lists(NamedTuple):
    """Pairs of a class and its concepts as written. A flat list is one pair with no class."""

    pairs: list[tuple[str | None, list[str]]]
    parts: Sequence[tuple[str, str]] = ()  # a concept, and the part of the object that shows it
    from_table: bool = False  # where a class is typed anew on each row


def read_lists(path: Path, positional: bool = False) -> Lists:
    """Read a concept file. If `positional`, a bullet is kept unless every line has one."""
    suffix = path.suffix.lower()
    if suffix in delimited.SUFFIXES:
        return _read_table(Sheet.read(path, MOST_LIST_BYTES))
    text = without_fences(read_text(path, MOST_LIST_BYTES), path)
    if suffix == ".toml":
        raise CbmError(f"{path}: concepts are not read from {suffix} files. {FORMS}")
    if suffix in (".yaml", ".yml"):
        return _checked(path, _parse_yaml(path, text))
    if suffix == ".json" or re.match(r'\s*[\[{]\s*"', text):
        return _checked(path, _parse_json(path, text))
    sheet = Sheet(path, text)  # a spreadsheet's "Unicode text" is a TSV named .txt
    if sheet.has(_CLASS | _CONCEPT):
        return _read_table(sheet)
    return Lists([(None, _read_lines(path, text, positional))])


def _read_lines(path: Path, text: str, positional: bool) -> list[str]:
    for pattern, problem in _OTHER_FORMATS.items():
        if re.search(pattern, text, re.MULTILINE):
            raise CbmError(f"{path} {problem}.")
    lines = list(filter(None, map(tidy, text.split("\n"))))
    has_bullets = 2 * sum(bool(_BULLET.match(line)) for line in lines) >= len(lines)

    def is_heading(line: str) -> bool:
        return bool(_HEADING.match(line)) or (has_bullets and line.rstrip("*").endswith(":"))

    if headings := list(filter(is_heading, lines)):
        warn(f"Skipped in {path.name}, as headings or comments: {some(headings, 3)}.")
    lines = [line for line in lines if not is_heading(line)]
    unmarked = [line for line in lines if not _BULLET.match(line)]
    if positional and unmarked:
        return lines
    if has_bullets and unmarked:
        warn(f"Taken as concepts in {path.name}, though they have no bullet: {some(unmarked, 3)}.")
    return [_without_markup(line) for line in lines]


def _without_markup(line: str) -> str:
    item = line[bullet.end() :] if (bullet := _BULLET.match(line)) else line
    return bold[1] if (bold := _EMPHASIS.fullmatch(item)) else item


def _parse_json(path: Path, text: str) -> object:
    """Parse JSON objects as tuples of pairs, so that a class written twice keeps both lists."""
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise CbmError(f"{path} is not valid JSON: {error}. {FORMS}") from error


def _parse_yaml(path: Path, text: str) -> object:
    """Like `_parse_json`. Every scalar stays text, so `no` and `007` are names."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> tuple:  # type: ignore[override]
            return tuple(self.construct_pairs(node, deep))

    try:
        return yaml.load(text, Loader) or []
    except (yaml.YAMLError, RecursionError) as error:
        raise CbmError(f"{path} is not valid YAML: {tidy(str(error))}. {FORMS}") from error


def _checked(path: Path, content: object) -> Lists:
    pairs = content if isinstance(content, tuple) else ((None, content),)
    parts = []
    for name, concepts in pairs:
        where = str(path) if name is None else f"{path}, class {name!r}"
        if not (isinstance(concepts, list) and isinstance(name, str | None)):
            raise CbmError(f"{where}: expected a list of concepts. {FORMS}")
        for at, item in enumerate(concepts):
            if _is_concept_with_part(item):
                concepts[at] = dict(item)["concept"]
                parts.append((concepts[at], dict(item).get("part") or ""))
        if odd := [concept for concept in concepts if not isinstance(concept, str)]:
            shown = "a nested list or mapping" if isinstance(odd[0], list | tuple) else some(odd, 1)
            raise CbmError(f"{where}: concepts must be quoted text, not {shown}.")
        if re.search("[\ud800-\udfff]", "".join([name or "", *concepts])):
            raise CbmError(f"{path} has half of a surrogate pair, which is not text. Remove it.")
    return Lists(
        [(None if name is None else tidy(name), concepts) for name, concepts in pairs], parts
    )


def _is_concept_with_part(item: object) -> bool:
    if not isinstance(item, tuple):
        return False
    keys = [key for key, value in item if isinstance(value, str | None)]
    return len(keys) == len(item) and keys in (
        ["concept"],
        ["concept", "part"],
        ["part", "concept"],
    )


def _read_table(sheet: Sheet) -> Lists:
    """A class on each row, and one or more concepts: `concept`, `concept 2` and so on.

    With nothing beside them but a `part`, the concept columns are a flat list.
    """
    is_flat = sheet.has(_CONCEPT) and not _other_columns(sheet.header(_CONCEPT))
    required = _CONCEPT if is_flat else _CLASS | _CONCEPT
    header, body = sheet.table(required)
    rows = list(body)
    columns = [at for at, cell in enumerate(header.cells) if _names_concepts(cell)]
    part = sheet.place(header, _PART_HEADERS)
    parts = (
        [] if part is None else [(cells[at], cells[part]) for _, cells in rows for at in columns]
    )
    if is_flat:
        return Lists([(None, [cells[at] for _, cells in rows for at in columns])], parts)
    class_column = sheet.place(header, _CLASS["class"])
    assert class_column is not None
    if unused := _other_columns(header.cells[:class_column] + header.cells[class_column + 1 :]):
        warn(
            f"Ignored the columns {some(unused)} of {sheet.path.name}. If they hold concepts, "
            "name them concept 2, concept 3 and so on."
        )
    pairs: list[tuple[str | None, list[str]]] = []
    for line, cells in rows:
        if not (name := tidy(cells[class_column])):
            raise CbmError(f"{sheet.where(line)} lacks a class. Write it on every row.")
        pairs.append((name, [cells[at] for at in columns]))
    return Lists(pairs, parts, from_table=True)


def _names_concepts(cell: str) -> bool:
    return header_key(cell).rstrip("0123456789") in _CONCEPT_HEADERS


def _other_columns(header: list[str]) -> list[str]:
    others = [cell for cell in header if cell and not _names_concepts(cell)]
    return [cell for cell in others if header_key(cell) not in _PART_HEADERS]
