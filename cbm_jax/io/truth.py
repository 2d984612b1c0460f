"""Tables of true concept labels: which concepts each image really shows."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbm_jax.data.groups import ConceptGroup, groups_by_name
from cbm_jax.data.names import Spellings, concept_key, label_key, tidy
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io.columns import (
    BLANK,
    MISSING,
    Cells,
    Columns,
    cells_of,
    flag,
    named_column,
    resolve_flags,
)
from cbm_jax.io.delimited import PATH_HEADERS, Row, Sheet, header_key

_LONG = {"concept": ("concept", "attribute"), "value": ("value", "present")}
_NOT_CONCEPTS = (*PATH_HEADERS, "label", "class", "split")
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d%?")
_CELEBA = re.compile(r"\s*\d+ *\n[^,;\t\n]+\n\S+(?: +-?1)+ *\n")
_MOST_CATEGORIES = 50
_FIX = (
    "Write 0 or 1. If the column holds categories, name it in table.categorical; if it is no "
    "concept, list the others in table.concepts."
)


class TrueLabels(NamedTuple):
    paths: list[str]
    concepts: list[str]
    values: np.ndarray  # paths × concepts: 1, 0 or `MISSING`
    groups: list[ConceptGroup]
    folders: Sequence[str] = ()  # for each path, the name of its table's folder


class _Table(NamedTuple):
    paths: list[str]
    columns: dict[str, Cells]  # by `concept_key`


def read_truth(files: Sequence[Path], columns: Columns) -> TrueLabels:
    """Tables with a column for each concept, or with the columns path, concept and value.

    A column of words becomes a group, with a concept for each word.
    """
    tables = [_read_table(_sheet(file), columns) for file in files]
    for file, table in zip(files, tables, strict=True):
        if odd := sorted(table.columns.keys() ^ tables[0].columns.keys()):
            raise CbmError(
                f"{files[0]} and {file} do not both have the concepts {some(odd)}. List those to "
                "use in table.concepts."
            )
    by_column = [[table.columns[key] for table in tables] for key in tables[0].columns]
    is_text = [_holds_categories(parts, columns) for parts in by_column]
    binary = [parts for parts, text in zip(by_column, is_text, strict=True) if not text]
    flags = np.array([np.concatenate([part.flags(_FIX) for part in parts]) for parts in binary])
    resolved = iter(resolve_flags(flags, columns, files[0]))

    values: dict[str, np.ndarray] = {}
    groups = []
    for parts, text in zip(by_column, is_text, strict=True):
        # Beside "granule colour: pink", a plain concept reads better without its underscores too.
        name = tidy(parts[0].name.replace("_", " ") if any(is_text) else parts[0].name)
        if not text:
            values[name] = next(resolved)
        elif found := _one_hot(name, parts, columns):
            groups.append(found[0])
            values.update(zip(found[0].concepts, found[1], strict=True))
    if not values:
        raise CbmError(f"{files[0]} has no column of concept labels. Add one for each concept.")
    paths = [path for table in tables for path in table.paths]
    groups += groups_by_name(list(values), list(values))
    pairs = zip(files, tables, strict=True)
    folders = [file.parent.name for file, table in pairs for _ in table.paths]
    return TrueLabels(paths, list(values), np.stack(list(values.values()), axis=1), groups, folders)


def has_concept_columns(image_table: Path, columns: Columns) -> bool:
    """Whether a table of images has columns beside those of their paths, labels and splits."""
    sheet = Sheet.read(image_table)
    header, _ = sheet.table(columns.headers("image"))
    return bool(_concept_columns(sheet, header, columns.find(sheet, header, "image") or 0, columns))


def _sheet(path: Path) -> Sheet:
    """CelebA's own file begins with a count, and then has spaces and no header for the images."""
    sheet = Sheet.read(path)
    if not _CELEBA.match(sheet.text):
        return sheet
    _, names, *rows = (line.split() for line in sheet.text.strip().split("\n"))
    return Sheet.of_rows(path, [["image", *names], *rows], first_line=2)


def _read_table(sheet: Sheet, columns: Columns) -> _Table:
    if sheet.has({**columns.headers("image"), **_LONG}):
        return _read_long(sheet, columns)
    if sheet.has(columns.headers("image")) and len(sheet.header(columns.headers("image"))) > 1:
        header, body = sheet.table(columns.headers("image"))
    else:
        header = next(body := sheet.grid())
    rows = list(body)
    image = columns.find(sheet, header, "image")
    if image is None and all(flag(cell) is not None for cell in header.cells[1:]):
        raise CbmError(f"{sheet.path} has no header. Add one: path, then the name of each concept.")
    found = cells_of(sheet, header, rows, _concept_columns(sheet, header, image or 0, columns))
    counts = Counter(keys := [concept_key(tidy(column.name)) for column in found])
    if odd := [c.name for c, key in zip(found, keys, strict=True) if not key or counts[key] > 1]:
        raise CbmError(f"{sheet.where(header.line)}: name each column once, unlike {some(odd)}.")
    return _Table([row.cells[image or 0] for row in rows], dict(zip(keys, found, strict=True)))


def _concept_columns(sheet: Sheet, header: Row, image: int, columns: Columns) -> list[int]:
    categorical = [named_column(sheet, header, name, "categorical") for name in columns.categorical]
    if columns.concepts:
        listed = [named_column(sheet, header, name, "concepts") for name in columns.concepts]
        return list(dict.fromkeys(listed + categorical))
    roles = (columns.label, columns.split, columns.group, *columns.labels)
    taken = {*_NOT_CONCEPTS, *(header_key(name) for name in roles if name)}
    keys = list(map(header_key, header.cells))
    start = 0 if keys[0] else 1  # past the index that pandas writes
    return [at for at in range(start, len(keys)) if at != image and keys[at] not in taken]


def _read_long(sheet: Sheet, columns: Columns) -> _Table:
    paths: dict[str, None] = {}
    names = Spellings(concept_key)
    given: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)  # by concept, then by path
    for line, (path, concept, cell) in sheet.records({**columns.headers("image"), **_LONG}):
        if not (path and concept):
            raise CbmError(f"{sheet.where(line)} lacks a path or a concept. Fill it in.")
        paths[path] = None
        name = concept if concept in given else names.first(tidy(concept))
        _, earlier = given[name].setdefault(path, (line, cell))
        if _meaning(earlier) != _meaning(cell):
            raise CbmError(
                f"{sheet.where(line)} contradicts an earlier line on {concept!r} in {path!r}. "
                "Keep one of them."
            )
    found = {}
    for name, by_path in given.items():
        lines, texts = zip(*(by_path.get(path, (0, "")) for path in paths), strict=True)
        found[concept_key(name)] = Cells(sheet, name, lines, texts)
    wanted = [concept_key(name) for name in columns.concepts]
    if absent := [name for name in columns.concepts if concept_key(name) not in found]:
        raise CbmError(f"{sheet.path} has no row of {some(absent)}, which table.concepts names.")
    return _Table(list(paths), {key: found[key] for key in wanted} or found)


def _meaning(cell: str) -> int | str:
    value = flag(cell)
    return label_key(cell) if value is None else MISSING if value == BLANK else value


def _holds_categories(parts: list[Cells], columns: Columns) -> bool:
    """Whether a column names categories, rather than saying yes or no.

    Words are categories, unless they stand among numbers or among both yes and no.

    There they are more likely slips, and `Cells.flags` names them.
    """
    if header_key(parts[0].name) in map(header_key, columns.categorical):
        return True
    texts = {text for part in parts for text in part.texts}
    flags = set(map(flag, texts))
    return None in flags and not {0, 1} <= flags and not any(map(_NUMBER.fullmatch, texts))


def _one_hot(
    name: str, parts: list[Cells], columns: Columns
) -> tuple[ConceptGroup, np.ndarray] | None:
    """The group and its values × rows, unless the column holds ids, free text or one value."""
    spellings = Spellings(label_key)
    texts = [tidy(text) for part in parts for text in part.texts]
    cells = ["" if flag(text) in (MISSING, BLANK) else spellings.first(text) for text in texts]
    values = sorted(spellings.kept.values(), key=label_key)
    is_asked_for = header_key(name) in map(header_key, (*columns.concepts, *columns.categorical))
    most = min(_MOST_CATEGORIES, max(10, len(cells) // 2))
    if len(values) < 2 or (len(values) > most and not is_asked_for):
        warn(
            f"The column {parts[0].name!r} of {parts[0].sheet.path.name} is not used as a concept: "
            f"its {len(cells):,} rows have {len(values):,} distinct values."
        )
        return None
    spellings.report("value", parts[0].sheet.path)
    column = np.array(cells)
    one_hot = np.where(column == "", MISSING, column == np.array(values)[:, None]).astype(np.int8)
    return ConceptGroup(name, [f"{name}: {value}" for value in values], values, True), one_hot
