"""Images that tables list, with one class or several labels each."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbm_jax import progress
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.names import Spellings, label_key, tidy
from cbm_jax.data.splits import SPLIT_OF_NAME, SPLITS
from cbm_jax.data.targets import is_one_hot
from cbm_jax.errors import CbmError, argument, some, warn
from cbm_jax.io.columns import Column, TableSettings, columns_of, named_column, resolve_flags
from cbm_jax.io.images import (
    IMAGE_SUFFIX,
    METADATA,
    ImageFolder,
    PathIndex,
    files_under,
    source_of_files,
)
from cbm_jax.io.listing import (
    Found,
    Listing,
    Source,
    arrange,
    arrange_targets,
    divided_groups,
    sorted_classes,
    split_named_in,
    training_classes,
)
from cbm_jax.io.sheets import PATH_HEADERS, Headers, Sheet, header_key, listed_in

_GROUP_HEADER = re.compile(
    r"patient|subject|specimen|participant|donor|^(case|group|individual|lesion|mrn|person|slide|"
    r"study)[\W_]*(id|no|number)?$|[\W_]id$|(?-i:[a-z]I[Dd]$)",
    re.IGNORECASE,
)
_LEAST_SHARE_JOINED = 0.1  # of the classes; ImageNet has "ski mask" beside "ski" and "mask"


class _Table(NamedTuple):
    found: list[Found]  # whose ids are absolute, or start from `folder`
    folder: Path
    label_columns: list[Column]  # those of `table.labels`, or else the one of classes
    other_columns: dict[str, Column]  # by `header_key`


def lists_images(path: Path, settings: TableSettings) -> bool:
    return bool(Sheet.read(path).header(_required(settings)))


def read_image_tables(
    files: Sequence[Path], class_names: list[str] | None, settings: TableSettings
) -> ImageFolder:
    """The images that tables list, in their order. With several, a file's name gives its split."""
    splits = _splits_of_files(files)
    tables = [_read_table(file, split, settings) for file, split in zip(files, splits, strict=True)]
    base, found = _from_one_folder(tables)
    source = source_of_files(", ".join(map(str, files)), class_names, base)
    if not found:
        raise CbmError(f"{source} lists no images. Add a row for each.")
    if twice := [name for name, count in Counter(i.id for i in found).items() if count > 1]:
        raise CbmError(f"{twice[0]!r} is in more than one of {source}. List it once.")
    others = [
        Column.joined([table.other_columns[key] for table in tables])
        for key in tables[0].other_columns
        if all(key in table.other_columns for table in tables)
    ]
    labels = list(map(Column.joined, zip(*(t.label_columns for t in tables), strict=True)))
    read_labels = _from_label_columns if settings.labels else _from_label_cells
    listing, targets = read_labels(found, labels, settings, source)
    _check_for_leaks(found, others, settings, source)
    group_of = {image.id: image.group for image in found}
    groups = [group_of[name] for name in listing.ids] if settings.group else None
    return ImageFolder(*listing, None, base, groups=groups, targets=targets, tables=tuple(files))


def _required(settings: TableSettings) -> Headers:
    return settings.headers("image") if settings.labels else settings.headers("image", "label")


def _read_table(file: Path, file_split: str | None, settings: TableSettings) -> _Table:
    sheet, required = Sheet.read(file), _required(settings)
    try:
        header, rows = sheet.table(required)
    except CbmError as error:
        if sheet.header(required):
            raise
        keys = " and ".join(argument(f"table.{role}", "NAME") for role in required)
        raise CbmError(
            f"{error} If its columns have other names, give {keys}; with a column of 0 and 1 for "
            f"each class or label, {argument('table.labels', 'A,B,C')}."
        ) from None
    if not (folder := settings.folder or file.parent).is_dir():
        raise CbmError(f"table.folder is {folder}, which is not a folder. Check the path.")
    columns = columns_of(sheet, header, rows)
    places = {role: settings.find(sheet, header, role) for role in (*required, "split", "group")}
    label_places = [named_column(sheet, header, name, "labels") for name in settings.labels]
    empty = Column("", columns[0].sources, [""] * len(rows))
    of_role = {role: empty if at is None else columns[at] for role, at in places.items()}
    paths, label_column = of_role["image"], of_role.get("label", empty)
    labels, groups = label_column.names(), of_role["group"].names()
    for row, (path, label, group) in enumerate(zip(paths.texts, labels, groups, strict=True)):
        if not (path and (label or settings.labels or settings.separator)):
            raise CbmError(f"{paths.where(row)} lacks a path or a label. Fill it in.")
        if settings.group and not group:
            raise CbmError(f"{paths.where(row)} lacks its {settings.group!r}. Fill it in.")
    if any(of_role["split"].texts) or settings.split_values:
        splits = _splits_of_cells(of_role["split"], settings.split_values)
    else:
        splits = _splits_of_paths(file, paths.texts) or [file_split or "train"] * len(rows)
    ids = _find_files(folder, paths, splits)
    found = list(map(Found, splits, labels, ids, map(str.casefold, groups)))
    known = {"", *PATH_HEADERS, *settings.headers("label")["label"]}
    known.update(map(header_key, (*settings.concepts, *settings.categorical)))
    unused = (c for at, c in enumerate(columns) if at not in (*places.values(), *label_places))
    others = {key: c for c in unused if (key := header_key(c.name)) not in known}
    return _Table(found, folder, [columns[at] for at in label_places] or [label_column], others)


def _splits_of_files(files: Sequence[Path]) -> list[str | None]:
    if len(files) == 1:
        return [None]
    splits = [split_named_in(file.stem) or split_named_in(file.parent.name) for file in files]
    if any(splits) and not all(splits):
        raise CbmError(
            f"Of several tables, each file's name says which split it lists, and that of "
            f"{files[splits.index(None)]} does not. Put train, val or test in it."
        )
    return splits


def _splits_of_cells(column: Column, values: Sequence[str]) -> list[str]:
    """Each row's split. 0, 1 and 2 are as in CelebA, unless they look like folds."""
    written = [label_key(text) for text in column.texts]
    counts = Counter(written)
    if not values and counts.keys() == set("012") and 2 * counts["0"] >= len(written):
        progress.say(f"In the column {column.name!r}, 0, 1 and 2 are taken as train, val and test")
        values = "012"
    names = SPLITS if len(values) == len(SPLITS) else ("train", "test")
    split_of = dict(zip(map(label_key, values), names, strict=False)) or SPLIT_OF_NAME
    if odd := [row for row, text in enumerate(written) if text not in split_of]:
        raise CbmError(
            f"{column.where(odd[0])} has the split {column.texts[odd[0]]!r}. Write train, val or "
            f"test, or give the table's own words as {argument('table.split_values', 'A,B,C')}."
        )
    return [split_of[text] for text in written]


def _splits_of_paths(file: Path, paths: Sequence[str]) -> list[str] | None:
    """Hugging Face's one table for all splits leaves them to the images' folders."""
    if file.stem.lower() != METADATA:
        return None
    splits = list(filter(None, map(_split_of_folders, paths)))
    return splits if len(splits) == len(paths) and "train" in splits else None


def _split_of_folders(path: str) -> str | None:
    folders = path.replace("\\", "/").split("/")[:-1]
    return next(filter(None, map(split_named_in, folders)), None)


def _find_files(folder: Path, paths: Column, splits: list[str]) -> list[str]:
    """Each row's picture: at its path from `folder`, or else the one whose path ends alike."""

    @cache
    def index() -> PathIndex:
        files = (file for file in files_under(folder) if IMAGE_SUFFIX.fullmatch(file.suffix))
        return PathIndex(file.relative_to(folder).as_posix() for file in files)

    def matches(written: str, split: str) -> list[str]:
        name = Path(written.replace("\\", "/")).as_posix()
        # An editor may have composed the accents that the disk keeps apart.
        for form in (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name), name):
            if (folder / form).is_file():
                return [form]
        # A file that its own folder lacks is missing, whatever other folders have.
        found = index().matches(name, may_be_longer=not (folder / name).parent.is_dir())
        return [path for path in found if _split_of_folders(path) == split] or found

    rows: dict[str, int] = {}
    missing = []
    for row, (path, split) in enumerate(zip(paths.texts, splits, strict=True)):
        if not (found := matches(path, split)):
            missing.append(path)
        elif len(found) > 1:
            raise CbmError(
                f"{paths.where(row)}: {path!r} could be any of {some(found)}. Write its whole "
                "path, or name the images' own folder in table.folder."
            )
        elif (first := rows.setdefault(found[0], row)) != row:
            line = paths.sources[first][1]
            raise CbmError(f"{paths.where(row)} lists {found[0]!r}, as line {line} does.")
    if missing:
        raise CbmError(
            f"{paths.sources[0][0]} lists files that do not exist: {some(missing, 3)}. They were "
            f"looked for in {folder.resolve()}. If they are elsewhere, set table.folder."
        )
    return list(rows)


def _from_one_folder(tables: list[_Table]) -> tuple[Path, list[Found]]:
    """The folder that holds every table's, and the images with ids that start from it."""
    if len({table.folder for table in tables}) == 1:
        return tables[0].folder, [image for table in tables for image in table.found]
    folders = [table.folder.resolve() for table in tables]
    base = Path(os.path.commonpath(folders))
    return base, [
        image._replace(id=(folder.relative_to(base) / image.id).as_posix())
        for table, folder in zip(tables, folders, strict=True)
        for image in table.found
    ]


def _check_for_leaks(
    found: list[Found], others: list[Column], settings: TableSettings, source: Source
) -> None:
    """Hold out no images at random while an unused column seems to give splits or patients."""
    splits = [image.split for image in found]
    patients = [c for c in others if settings.group is None and _seems_to_group(c, found)]
    if set(splits) != {"train"}:
        for column in patients:
            if divided_groups(column.texts, splits):
                warn(
                    f"{source} has one {column.name!r} in several splits. If that is a patient or "
                    "a specimen, the test accuracy is flattered."
                )
        return
    for column in others:
        named = {SPLIT_OF_NAME.get(text.lower()) for text in column.texts}
        if None not in named and len(named) > 1:
            raise CbmError(
                f"The column {column.name!r} of {source} names splits. Give "
                f"{argument('table.split', column.name)}, or remove it."
            )
    if patients:
        raise CbmError(
            f"Images of {source} share their {patients[0].name!r}, and a fifth of the images is to "
            f"be held out. Give {argument('table.group', patients[0].name)} to keep such images "
            f"on one side, or {argument('table.group', False)} if they are unrelated."
        )
    if others and settings.group is None:
        warn(
            f"{source} has no column `split`, so a fifth of each class is held out. If "
            f"{some(column.name for column in others)} gives the split, or a patient or specimen "
            f"that must stay in one split, give {argument('table.split', 'COLUMN')} or "
            f"{argument('table.group', 'COLUMN')}."
        )


def _seems_to_group(column: Column, found: list[Found]) -> bool:
    """Whether a column is named like a patient's id, repeats, and is no other name of the class."""
    if not _GROUP_HEADER.search(column.name) or None not in column.meanings().values():
        return False
    values = list(filter(None, column.texts))
    pairs = set(zip((image.label for image in found), column.texts, strict=True))
    return len(set(values)) < len(values) and len(pairs) > len(dict(pairs))


def _from_label_columns(
    found: list[Found], columns: list[Column], settings: TableSettings, source: Source
) -> tuple[Listing, np.ndarray | None]:
    """A column for each label. If every row has exactly one, they are classes."""
    names = [tidy(column.name) for column in columns]
    flags = [column.flags("Write 1, 0, or -1 where it is uncertain.") for column in columns]
    targets = resolve_flags(np.stack(flags, axis=1), settings, source, beside_zero="missing")
    if len(names) > 1 and is_one_hot(targets):
        progress.say(f"Every image has exactly one of {some(names)}, so these are its classes")
        pairs = zip(found, targets.argmax(axis=1), strict=True)
        found = [image._replace(label=names[at]) for image, at in pairs]
        return arrange(found, names, source), None
    if unknown := int((targets == MISSING).sum()):
        progress.say(
            f"{unknown:,} of {targets.size:,} labels are blank or uncertain, and count as missing. "
            "table.blank and table.uncertain say otherwise."
        )
    return arrange_targets(found, names, targets, source)


def _from_label_cells(
    found: list[Found], columns: list[Column], settings: TableSettings, source: Source
) -> tuple[Listing, np.ndarray | None]:
    """A class in each cell; or several labels, as `A|B` or `["A", "B"]`, and no others."""
    spellings, separator = Spellings(label_key), settings.separator

    @cache
    def labels_in(cell: str) -> list[str]:
        parts = None if separator is False else listed_in(cell)
        if parts is None:
            parts = cell.split(separator) if separator else [cell]
        return [spellings.first(name) for name in filter(None, map(tidy, parts))]

    labels = [labels_in(image.label) for image in found]
    spellings.report("label", columns[0].sources[0][0])
    if not (names := sorted_classes(spellings.kept.values())):
        raise CbmError(f"{source} gives no image a label. Check table.label.")
    if not separator and all(len(each) == 1 for each in labels):
        if separator is None:
            _refuse_joined_labels(names, source)
        found = [image._replace(label=each[0]) for image, each in zip(found, labels, strict=True)]
        return arrange(found, training_classes(found), source), None
    position = {name: at for at, name in enumerate(names)}
    targets = np.zeros((len(found), len(names)), np.int8)
    for row, present in zip(targets, labels, strict=True):
        row[[position[name] for name in present]] = 1
    return arrange_targets(found, names, targets, source)


def _refuse_joined_labels(classes: list[str], source: Source) -> None:
    """Refuse classes that look like several: `A|B`, or `A#B` where A and B are classes too."""
    keys = set(map(label_key, classes))
    for mark in sorted(set(re.findall(r"\W", "".join(classes))), reverse=True):
        joined = [name for name in classes if mark in name]
        if mark != "|":
            joined = [name for name in joined if keys.issuperset(map(label_key, name.split(mark)))]
        if mark == "|" or len(joined) >= _LEAST_SHARE_JOINED * len(classes):
            key, quoted = "table.separator", f"\"'{mark}'\"" if mark == " " else f"'{mark}'"
            raise CbmError(
                f"{some(joined, 3)} in {source} may be several labels. If so, give "
                f"{argument(key, quoted)}; if each is one class, {argument(key, False)}."
            )
