"""Lists of concepts or names, flat or by class, from JSON, YAML, a table or lines of text."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cbm_jax.data.limits import MOST_LIST_BYTES
from cbm_jax.data.names import (
    Spellings,
    class_key,
    concept_key,
    match_classes,
    readable_class_name,
    tidy,
)
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io import sheets
from cbm_jax.io.files import read_text, without_fences
from cbm_jax.io.sheets import FORMULA_ERROR, Row, Sheet, header_key, listed_in

_FORMS = (
    'Use {"class": ["concept", ...]} or ["concept", ...] in .json or .yaml, the columns class and '
    "concept in .csv or .xlsx, or one concept a line in .txt."
)
_CLASS = {"class": sheets.CLASS_HEADERS}
_CONCEPT_HEADERS = ("concept", "conceptname", "attribute")
_CONCEPT = {"concept": (*_CONCEPT_HEADERS, *(f"{name}1" for name in _CONCEPT_HEADERS))}
_PART_HEADERS = ("part", "bodypart")
_NAME_HEADER = re.compile(r"(attribute|category|class|classes|concept|label|name)(name)?s?")
_MOST_TITLE_ROWS = 5
_NUMBERED = re.compile(r"\s*(\d+)([\t,; ])\s*(\S.*)")
_LEAST_NUMBERED = 5  # lines, before "2 wings" and "3 toes" are taken for a numbered list
_BULLET = re.compile(r"(?:[-*+–—]|\(?\d{1,3}[.)])\s+|[•◦▪·]\s*")
_HEADING = re.compile(r"#+(?:\s|$)|[-=*_]{3,}$")
_EMPHASIS = re.compile(r"\*\*(.+)\*\*")
_OTHER_FORMATS = {
    r"\A\s*\{\\rtf": "is rich text (RTF). Save it as plain text",
    r"\A\s*<[!?a-zA-Z][^\n]*>": "is HTML or XML. Save it as plain text",
    r"\A%PDF": "is a PDF. Save it as plain text",
    r"^[^\s#][^\n]*:(?: *\n\s*- | +\[)": "looks like YAML. Name it .yaml, or drop its keys",
    r"^[^\n=]+= *\[": f"looks like TOML, which concepts are not read from. {_FORMS[:-1]}",
    r"^ *\|? *:?-{3,}:? *\|": "holds a Markdown table. Save that as .csv",
}


class Vocabulary(NamedTuple):
    """Concepts by position, as a store's recipes hold them."""

    concepts: list[str]
    class_concepts: list[list[int]]  # for each of the store's classes; empty for a flat list


@dataclass(frozen=True)
class ConceptSet:
    """Distinct `concepts`, and those of each of `classes`, which is empty for a flat list.

    `parts` gives the part of the object that shows a concept, where the file names one.
    `as_written` has the lists from before spellings of one class were merged, if any were.
    """

    concepts: list[str]
    classes: dict[str, list[str]]
    parts: dict[str, str] = field(default_factory=dict)
    as_written: dict[str, list[str]] = field(default_factory=dict, compare=False, repr=False)

    def for_classes(self, names: Sequence[str]) -> "ConceptSet":
        """The lists of just these classes, under these names and in this order."""
        if not self.classes:
            return self
        available = self._lists_for(names)
        keys = match_classes(names, list(available))
        if unused := [key for key in available if key not in keys]:
            warn(f"Ignored the concepts of classes that have no images: {some(unused, 3)}.")
        lists = {name: available[key] for name, key in zip(names, keys, strict=True)}
        if bare := [name for name, concepts in lists.items() if not concepts]:
            raise CbmError(f"The concept file lists no concept for {some(bare)}. Add some.")
        concepts = list(dict.fromkeys(c for each in lists.values() for c in each))
        return ConceptSet(concepts, lists, {c: self.parts[c] for c in concepts if c in self.parts})

    def vocabulary(self, classes: Sequence[object]) -> Vocabulary:
        names = [str(name) for name in classes]
        matched = self.for_classes(names)
        index = {concept: i for i, concept in enumerate(matched.concepts)}
        lists = [matched.classes[name] for name in names] if matched.classes else []
        return Vocabulary(
            matched.concepts, [[index[concept] for concept in each] for each in lists]
        )

    def _lists_for(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Spellings stay apart where the images tell them apart: Cardigan the dog, and cardigan."""
        spellings = Counter(class_key(readable_class_name(name)) for name in set(names))

        def is_apart(name: str) -> bool:
            return bool(self.as_written) and spellings[class_key(readable_class_name(name))] > 1

        merged = {name: listed for name, listed in self.classes.items() if not is_apart(name)}
        return merged | {name: listed for name, listed in self.as_written.items() if is_apart(name)}


def read_concepts(path: Path) -> ConceptSet:
    """Read JSON, YAML, a table or text. Spellings of one concept become the first."""
    lists = _read_lists(path)
    concepts = Spellings(concept_key)
    class_names = Spellings(class_key if lists.from_table else str)
    classes: dict[str, list[str]] = {}
    as_written: dict[str, list[str]] = {}
    for name, written in lists.pairs:
        kept = [concepts.first(concept) for concept in filter(None, map(tidy, written))]
        if name is not None:
            classes.setdefault(class_names.first(name), []).extend(kept)
            as_written.setdefault(name, []).extend(kept)
    if not concepts.kept:
        raise CbmError(f"{path} holds no concepts. {_FORMS}")
    parts: dict[str, str] = {}
    for concept, part in ((tidy(concept), tidy(part).casefold()) for concept, part in lists.parts):
        if concept and part and (first := parts.setdefault(concepts.first(concept), part)) != part:
            raise CbmError(f"{path} gives {concept!r} the parts {first!r} and {part!r}. Keep one.")
    concepts.report("concept", path)
    class_names.report("class", path)
    unmerged = _distinct(as_written) if class_names.merged else {}
    return ConceptSet(list(concepts.kept.values()), _distinct(classes), parts, unmerged)


def read_names(path: Path) -> list[str]:
    """A flat list that names columns or classes by position, so nothing in it is merged."""
    pairs = _read_lists(path, positional=True).pairs
    if len(pairs) != 1 or pairs[0][0] is not None:
        raise CbmError(f"{path} must be a flat list: one name a line, or a JSON array.")
    if not (names := list(filter(None, map(tidy, pairs[0][1])))):
        raise CbmError(f"{path} holds no names. Write one a line.")
    return names


def _distinct(lists: dict[str, list[str]]) -> dict[str, list[str]]:
    return {name: list(dict.fromkeys(listed)) for name, listed in lists.items()}


class _Lists(NamedTuple):
    """Pairs of a class and its concepts as written. A flat list is one pair with no class."""

    pairs: list[tuple[str | None, list[str]]]
    parts: Sequence[tuple[str, str]] = ()  # a concept, and the part of the object that shows it
    from_table: bool = False  # where a class is typed anew on each row


def _read_lists(path: Path, positional: bool = False) -> _Lists:
    """Read a concept file. If `positional`, a bullet is kept unless every line has one."""
    suffix = path.suffix.lower()
    if suffix in sheets.SUFFIXES:
        return _read_table(Sheet.read(path, MOST_LIST_BYTES), positional)
    text = without_fences(read_text(path, MOST_LIST_BYTES), path)
    if suffix == ".toml":
        raise CbmError(f"{path}: concepts are not read from {suffix} files. {_FORMS}")
    if suffix in (".yaml", ".yml"):
        return _checked(path, _parse_yaml(path, text))
    if suffix == ".json" or re.match(r'\s*[\[{]\s*"', text):
        return _checked(path, _parse_json(path, text))
    sheet = Sheet(path, text)  # a spreadsheet's "Unicode text" is a TSV named .txt
    if sheet.header(_CLASS | _CONCEPT):
        return _read_table(sheet, positional)
    return _Lists([(None, _read_lines(path, text, positional))])


def _read_lines(path: Path, text: str, positional: bool) -> list[str]:
    for pattern, problem in _OTHER_FORMATS.items():
        if re.search(pattern, text, re.MULTILINE):
            raise CbmError(f"{path} {problem}.")
    lines = list(filter(None, map(tidy, _without_running_numbers(text.split("\n")))))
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
        raise CbmError(
            f"Most lines of {path} have a bullet, unlike {some(unmarked, 3)}. Remove those, or "
            "give them one if they are concepts."
        )
    return [_without_markup(line) for line in lines]


def _without_running_numbers(lines: list[str]) -> list[str]:
    """The names, if every line is a name after a number that counts up from 0 or 1."""
    matches = [_NUMBERED.fullmatch(line) for line in lines if tidy(line)]
    if not matches or not all(matches):
        return lines
    numbers, gaps, names = zip(*(match.groups() for match in matches if match), strict=True)
    may_be_amounts = " " in gaps and (len(set(names)) < max(_LEAST_NUMBERED, len(names) / 2))
    return list(names) if _counts_up(numbers) and not may_be_amounts else lines


def _counts_up(numbers: Sequence[str]) -> bool:
    return any([*map(int, numbers)] == [*range(first, first + len(numbers))] for first in (0, 1))


def _without_markup(line: str) -> str:
    item = line[bullet.end() :] if (bullet := _BULLET.match(line)) else line
    return bold[1] if (bold := _EMPHASIS.fullmatch(item)) else item


def _parse_json(path: Path, text: str) -> object:
    """Parse JSON objects as tuples of pairs, so that a class written twice keeps both lists."""
    try:
        return json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError) as error:
        raise CbmError(f"{path} is not valid JSON: {error}. {_FORMS}") from error


def _parse_yaml(path: Path, text: str) -> object:
    """Like `_parse_json`. Every scalar stays text, so `no` and `007` are names."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> tuple:  # type: ignore[override]
            return tuple(self.construct_pairs(node, deep))

    try:
        return yaml.load(text, Loader) or []
    except (yaml.YAMLError, RecursionError) as error:
        raise CbmError(f"{path} is not valid YAML: {tidy(str(error))}. {_FORMS}") from error


def _checked(path: Path, content: object) -> _Lists:
    pairs = content if isinstance(content, tuple) else ((None, content),)
    parts = []
    for name, concepts in pairs:
        where = str(path) if name is None else f"{path}, class {name!r}"
        if not (isinstance(concepts, list) and isinstance(name, str | None)):
            raise CbmError(f"{where}: expected a list of concepts. {_FORMS}")
        for at, item in enumerate(concepts):
            if _is_concept_with_part(item):
                concepts[at] = dict(item)["concept"]
                parts.append((concepts[at], dict(item).get("part") or ""))
        if odd := [concept for concept in concepts if not isinstance(concept, str)]:
            shown = "a nested list or mapping" if isinstance(odd[0], list | tuple) else some(odd, 1)
            raise CbmError(f"{where}: concepts must be quoted text, not {shown}.")
        if re.search("[\ud800-\udfff]", "".join([name or "", *concepts])):
            raise CbmError(f"{path} has half of a surrogate pair, which is not text. Remove it.")
    return _Lists(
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


def _read_table(sheet: Sheet, positional: bool) -> _Lists:
    """A class on each row, and one or more concepts: `concept`, `concept 2` and so on.

    With nothing beside them but a `part`, the concept columns are a flat list.
    """
    is_flat = sheet.header(_CONCEPT) and not _other_columns(sheet.header(_CONCEPT))
    is_known = is_flat or sheet.header(_CLASS | _CONCEPT)
    names = None if is_known else _read_name_column(sheet, positional)
    if names is not None:
        return _Lists([(None, names)])
    header, rows = sheet.table(_CONCEPT if is_flat else _CLASS | _CONCEPT, ragged=True)
    for line, cells in rows:
        if odd := next(filter(FORMULA_ERROR.fullmatch, cells), None):
            raise CbmError(f"{sheet.where(line)} has a formula's error, {odd}. Fill that cell in.")
    columns = [at for at, cell in enumerate(header.cells) if _names_concepts(cell)]
    part = sheet.place(header, _PART_HEADERS)
    parts = (
        [] if part is None else [(cells[at], cells[part]) for _, cells in rows for at in columns]
    )
    if is_flat:
        return _Lists([(None, [cells[at] for _, cells in rows for at in columns])], parts)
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
        pairs.append((name, [c for at in columns for c in listed_in(cells[at]) or [cells[at]]]))
    return _Lists(pairs, parts, from_table=True)


def _read_name_column(sheet: Sheet, positional: bool) -> list[str] | None:
    """The names in a table of one column, which needs no header, or of names and numbers.

    `None` for another table. Names that go by position may have any other columns beside them.
    """
    if not sheet.text.strip():
        return []
    rows = sheet.single_column() or sheet.grid()
    start, column = _name_header(rows) or (-1, -1)
    if start >= 0 and not positional and header_key(rows[start].cells[column]) in _CLASS["class"]:
        return None
    if start > 0:
        titles = some((row.cells[0] for row in rows[:start]), 3)
        warn(f"Skipped in {sheet.path.name}, as lines above its header: {titles}.")
    columns = list(zip(*(row.cells for row in rows[start + 1 :]), strict=True))
    names = list(columns.pop(column)) if columns else []
    for other in columns:
        is_numbers = all(map(str.isdecimal, other))
        if not (_counts_up(other) if is_numbers else positional and start >= 0):
            return None
    return names


def _name_header(rows: list[Row]) -> tuple[int, int] | None:
    """The row and the column of the header over the names, if there is one."""
    last = rows[-1].cells
    if rows[0].cells in (["0"], ["", "0"]) and not last[-1].isdecimal():
        return 0, -1  # as pandas heads a column that has no name
    for at, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        keys = list(map(header_key, row.cells))
        if found := [column for column, key in enumerate(keys) if _NAME_HEADER.fullmatch(key)]:
            return at, min(found, key=lambda c: (last[c].isdecimal(), "name" not in keys[c]))
    return None


def _names_concepts(cell: str) -> bool:
    return header_key(cell).rstrip("0123456789") in _CONCEPT_HEADERS


def _other_columns(header: list[str]) -> list[str]:
    others = [cell for cell in header if cell and not _names_concepts(cell)]
    return [cell for cell in others if header_key(cell) not in _PART_HEADERS]
