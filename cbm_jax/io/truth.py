"""Tables of what people have labelled: which concepts each image really shows, and where."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.groups import ConceptGroup, groups_by_name
from cbm_jax.data.names import Spellings, concept_key, label_key, tidy
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io.columns import (
    BLANK,
    Column,
    TableSettings,
    columns_of,
    flag,
    named_column,
    resolve_flags,
)
from cbm_jax.io.sheets import PATH_HEADERS, Row, Sheet, header_key

_LONG = {"concept": ("concept", "attribute"), "value": ("value", "present")}
_NOT_CONCEPTS = (*PATH_HEADERS, "label", "class", "split")
_NUMBER = re.compile(r"[-+−]?[\d.,]*\d%?")
_CELEBA = re.compile(r"\s*\d+ *\n[^,;\t\n]+\n\S+(?: +-?1)+ *\n")
_MOST_CATEGORIES = 50
_FIX = (
    "Write 0 or 1. If the column holds categories, name it in table.categorical; if it is no "
    "concept, list the others in table.concepts."
)
_WHAT = {"path": PATH_HEADERS, "concept or part": ("concept", "attribute", "part", "name")}
_POINT = {"x": ("x",), "y": ("y",)}
_BOX = {
    "x0": ("x0", "xmin", "left"),
    "y0": ("y0", "ymin", "top"),
    "x1": ("x1", "xmax", "right"),
    "y1": ("y1", "ymax", "bottom"),
}
_SLACK = 0.05  # a place may lie this far outside the image, as labelling tools allow


class TrueLabels(NamedTuple):
    paths: list[str]
    concepts: list[str]
    values: np.ndarray  # paths × concepts: 1, 0 or `MISSING`
    groups: list[ConceptGroup]
    folders: Sequence[str] = ()  # for each path, the name of its table's folder


class TruePlaces(NamedTuple):
    """One entry for each place. `corners` are fractions of the image; a point's two are equal."""

    paths: list[str]
    names: list[str]
    corners: np.ndarray


class _Table(NamedTuple):
    paths: list[str]
    columns: dict[str, Column]  # by `concept_key`


def read_truth(files: Sequence[Path], settings: TableSettings) -> TrueLabels:
    """Tables with a column for each concept, or with the columns path, concept and value.

    A column of words becomes a group, with a concept for each word.
    """
    tables = [_read_table(_sheet(file), settings) for file in files]
    for file, table in zip(files, tables, strict=True):
        if odd := sorted(table.columns.keys() ^ tables[0].columns.keys()):
            raise CbmError(
                f"{files[0]} and {file} do not both have the concepts {some(odd)}. List those to "
                "use in table.concepts."
            )
    joined = [Column.joined([table.columns[key] for table in tables]) for key in tables[0].columns]
    is_text = [_holds_categories(column, settings) for column in joined]
    binary = [column for column, text in zip(joined, is_text, strict=True) if not text]
    resolved = iter(resolve_flags(np.array([c.flags(_FIX) for c in binary]), settings, files[0]))

    values: dict[str, np.ndarray] = {}
    groups = []
    for column, text in zip(joined, is_text, strict=True):
        # Beside "granule colour: pink", a plain concept reads better without its underscores too.
        name = tidy(column.name.replace("_", " ") if any(is_text) else column.name)
        if not text:
            values[name] = next(resolved)
        elif found := _one_hot(name, column, settings):
            groups.append(found[0])
            values.update(zip(found[0].concepts, found[1], strict=True))
    if not values:
        raise CbmError(f"{files[0]} has no column of concept labels. Add one for each concept.")
    paths = [path for table in tables for path in table.paths]
    groups += groups_by_name(list(values), list(values))
    pairs = zip(files, tables, strict=True)
    folders = [file.parent.name for file, table in pairs for _ in table.paths]
    return TrueLabels(paths, list(values), np.stack(list(values.values()), axis=1), groups, folders)


def has_concept_columns(image_table: Path, settings: TableSettings) -> bool:
    """Whether a table of images has columns beside those of their paths, labels and splits."""
    sheet = Sheet.read(image_table)
    header, _ = sheet.table(settings.headers("image"))
    return bool(
        _concept_columns(sheet, header, settings.find(sheet, header, "image") or 0, settings)
    )


def _sheet(path: Path) -> Sheet:
    """CelebA's own file begins with a count, and then has spaces and no header for the images."""
    sheet = Sheet.read(path)
    if not _CELEBA.match(sheet.text):
        return sheet
    _, names, *rows = (line.split() for line in sheet.text.strip().split("\n"))
    return Sheet.of_rows(path, [["image", *names], *rows], first_line=2)


def _read_table(sheet: Sheet, settings: TableSettings) -> _Table:
    if sheet.header({**settings.headers("image"), **_LONG}):
        return _read_long(sheet, settings)
    if len(sheet.header(settings.headers("image"))) > 1:
        header, rows = sheet.table(settings.headers("image"))
    else:
        header, *rows = sheet.grid()
    image = settings.find(sheet, header, "image")
    if image is None and all(flag(cell) is not None for cell in header.cells[1:]):
        raise CbmError(f"{sheet.path} has no header. Add one: path, then the name of each concept.")
    every = columns_of(sheet, header, rows)
    found = [every[at] for at in _concept_columns(sheet, header, image or 0, settings)]
    counts = Counter(keys := [concept_key(tidy(column.name)) for column in found])
    if odd := [c.name for c, key in zip(found, keys, strict=True) if not key or counts[key] > 1]:
        raise CbmError(f"{sheet.where(header.line)}: name each column once, unlike {some(odd)}.")
    return _Table([row.cells[image or 0] for row in rows], dict(zip(keys, found, strict=True)))


def _concept_columns(sheet: Sheet, header: Row, image: int, settings: TableSettings) -> list[int]:
    categorical = [
        named_column(sheet, header, name, "categorical") for name in settings.categorical
    ]
    if settings.concepts:
        listed = [named_column(sheet, header, name, "concepts") for name in settings.concepts]
        return list(dict.fromkeys(listed + categorical))
    roles = (settings.label, settings.split, settings.group, *settings.labels)
    taken = {*_NOT_CONCEPTS, *(header_key(name) for name in roles if name)}
    keys = list(map(header_key, header.cells))
    start = 0 if keys[0] else 1  # past the index that pandas writes
    return [at for at in range(start, len(keys)) if at != image and keys[at] not in taken]


def _read_long(sheet: Sheet, settings: TableSettings) -> _Table:
    paths: dict[str, None] = {}
    names = Spellings(concept_key)
    given: dict[str, dict[str, tuple[int, str]]] = defaultdict(dict)  # by concept, then by path
    for line, (path, concept, cell) in sheet.records({**settings.headers("image"), **_LONG}):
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
        found[concept_key(name)] = Column(name, [(sheet.path, line) for line in lines], texts)
    named = [*settings.concepts, *settings.categorical]
    keys = {header_key(column.name): key for key, column in found.items()}
    wanted = {name: keys.get(header_key(name), concept_key(name)) for name in named}
    if absent := [name for name, key in wanted.items() if key not in found]:
        raise CbmError(f"{sheet.path} has no row of {some(absent)}, which [table] names.")
    return _Table(
        list(paths), {k: found[k] for k in wanted.values()} if settings.concepts else found
    )


def _meaning(cell: str) -> int | str:
    value = flag(cell)
    return label_key(cell) if value is None else MISSING if value == BLANK else value


def _holds_categories(column: Column, settings: TableSettings) -> bool:
    """Whether a column names categories, rather than saying yes or no.

    Words are categories, unless they stand among numbers or among both yes and no. There they are
    more likely slips, and `Column.flags` names them.
    """
    if header_key(column.name) in map(header_key, settings.categorical):
        return True
    meanings = column.meanings()
    flags = set(meanings.values())
    return None in flags and not {0, 1} <= flags and not any(map(_NUMBER.fullmatch, meanings))


def _one_hot(
    name: str, column: Column, settings: TableSettings
) -> tuple[ConceptGroup, np.ndarray] | None:
    """The group and its values × rows, unless the column holds ids, free text or one value."""
    spellings, file = Spellings(label_key), column.sources[0][0]
    given = ["" if flag(text) in (MISSING, BLANK) else text for text in column.texts]
    cells = np.array(
        [text and spellings.first(text) for text in column._replace(texts=given).names()]
    )
    values = sorted(spellings.kept.values(), key=label_key)
    is_asked_for = header_key(name) in map(header_key, (*settings.concepts, *settings.categorical))
    most = min(_MOST_CATEGORIES, max(10, len(cells) // 2))
    if len(values) < 2 or (len(values) > most and not is_asked_for):
        warn(
            f"The column {column.name!r} of {file.name} is not used as a concept: its "
            f"{len(cells):,} rows have {len(values):,} distinct values."
        )
        return None
    spellings.report("value", file)
    one_hot = np.where(cells == "", MISSING, cells == np.array(values)[:, None]).astype(np.int8)
    return ConceptGroup(name, [f"{name}: {value}" for value in values], values, True), one_hot


def read_places(path: Path) -> TruePlaces:
    """A table with the columns path, concept (or part), and x, y or x0, y0, x1, y1."""
    sheet = Sheet.read(path)
    coordinates = _BOX if sheet.header(_WHAT | _BOX) else _POINT
    paths, names, corners, blank = [], [], [], 0
    for line, (image, name, *cells) in sheet.records(_WHAT | coordinates):
        if not (image and tidy(name)):
            raise CbmError(f"{sheet.where(line)} lacks a path, or a concept or part. Fill it in.")
        if not any(cells):
            blank += 1
            continue
        paths.append(image)
        names.append(tidy(name))
        corners.append(_corners(cells, sheet.where(line)))
    if not paths:
        raise CbmError(f"{path} gives no place. Add a row for each point or box.")
    if blank:
        warn(f"{blank:,} rows of {path.name} have no coordinates, and count as not visible.")
    return TruePlaces(paths, names, np.array(corners, np.float32).clip(0, 1))


def _corners(cells: list[str], where: str) -> list[float]:
    try:
        values = [float(cell.replace(",", ".")) for cell in cells]
    except ValueError as error:
        raise CbmError(f"{where}: the coordinates {cells} are not all numbers.") from error
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise CbmError(
            f"{where}: the coordinates {cells} are not between 0 and 1. Give them as fractions of "
            "the image's width and height, not as pixels."
        )
    x0, y0, x1, y1 = values if len(values) == 4 else values * 2
    if x1 < x0 or y1 < y0:
        raise CbmError(f"{where}: the box {cells} ends before it begins. Give two corners.")
    return [x0, y0, x1, y1]
