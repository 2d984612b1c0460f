"""Images that tables list: one table, or a table for each split."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from cbm_jax.data.names import Spellings, label_key, tidy
from cbm_jax.data.splits import SPLIT_OF_NAME
from cbm_jax.errors import CbmError, argument, some, warn
from cbm_jax.io import multilabel
from cbm_jax.io.columns import Cells, Columns, cells_of, named_column
from cbm_jax.io.delimited import PATH_HEADERS, Row, Sheet, header_key
from cbm_jax.io.images import ImageFolder
from cbm_jax.io.layouts import IMAGE_SUFFIX, METADATA, files_under
from cbm_jax.io.listing import Found, arrange, split_named_in, training_classes


class _Table(NamedTuple):
    found: list[Found]  # whose ids are absolute, or start from `folder`
    folder: Path
    label_columns: list[Cells]
    unused_columns: list[str]


def lists_images(path: Path, columns: Columns | None = None) -> bool:
    return Sheet.read(path).has(_required(columns or Columns()))


def read_image_tables(
    files: Sequence[Path], class_names: list[str] | None, columns: Columns
) -> ImageFolder:
    """The images that tables list, in their order. With several, a file's name gives its split."""
    source = files[0] if len(files) == 1 else ", ".join(map(str, files))
    splits = _splits_of_files(files)
    tables = [_read_table(file, split, columns) for file, split in zip(files, splits, strict=True)]
    base, found = _from_one_folder(tables)
    _require_distinct(found, source)
    if not found:
        raise CbmError(f"{source} lists no images. Add a row for each.")
    if all(image.split == "train" for image in found) and (unused := tables[0].unused_columns):
        warn(
            f"{files[0].name} has no column `split`, so a fifth of each class is held out. If "
            f"{some(unused)} gives the split, or a patient or specimen that must stay in one "
            f"split, give {argument('table.split', 'COLUMN')} or "
            f"{argument('table.group', 'COLUMN')}."
        )
    targets = None
    if columns.labels or columns.separator:
        label_columns = [table.label_columns for table in tables]
        listing, targets = multilabel.arrange(found, label_columns, columns, class_names, source)
    else:
        spellings = Spellings(label_key)
        found = [image._replace(label=spellings.first(image.label)) for image in found]
        spellings.report("class", files[0])
        multilabel.warn_of_joined_labels(list(spellings.kept.values()), files[0])
        listing = arrange(found, training_classes(found), class_names, source)
    group_of = {image.id: image.group for image in found}
    groups = [group_of[name] for name in listing.ids] if columns.group else None
    return ImageFolder(*listing, None, base, groups=groups, targets=targets, tables=tuple(files))


def require_files(folder: Path, found: Sequence[Found], source: Path) -> None:
    if missing := [image.id for image in found if not (folder / image.id).is_file()]:
        raise _not_found(missing, folder, source)


def _required(columns: Columns) -> dict[str, Sequence[str]]:
    return dict(columns.headers("image") if columns.labels else columns.headers("image", "label"))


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


def _read_table(file: Path, file_split: str | None, columns: Columns) -> _Table:
    sheet = Sheet.read(file)
    try:
        header, body = sheet.table(_required(columns))
    except CbmError as error:
        settings = " and ".join(argument(f"table.{role}", "NAME") for role in _required(columns))
        raise CbmError(f"{error} If its columns have other names, give {settings}.") from None
    rows = list(body)
    roles = ["image", "split", "group", *([] if columns.labels else ["label"])]
    place = {role: columns.find(sheet, header, role) for role in roles}
    label_places = [named_column(sheet, header, name, "labels") for name in columns.labels]

    def cells(role: str) -> list[str]:
        at = place.get(role)
        return ["" if at is None else row.cells[at] for row in rows]

    folder = columns.folder or file.parent
    if not folder.is_dir():
        raise CbmError(f"table.folder is {folder}, which is not a folder. Check the path.")
    paths, labels, groups = cells("image"), [*map(tidy, cells("label"))], cells("group")
    for row, path, label, group in zip(rows, paths, labels, groups, strict=True):
        if not (path and (label or columns.labels or columns.separator)):
            raise CbmError(f"{sheet.where(row.line)} lacks a path or a label. Fill it in.")
        if columns.group and not group:
            raise CbmError(f"{sheet.where(row.line)} lacks its {columns.group!r}. Fill it in.")
    splits = list(_splits_of_rows(sheet, rows, cells("split"), paths, file_split))
    names = _find_files(sheet, rows, _Finder(folder), paths, splits)
    found = list(map(Found, splits, labels, names, (tidy(g).casefold() for g in groups)))
    used = {*place.values(), *label_places}
    known = {*PATH_HEADERS, *map(header_key, (*columns.concepts, *columns.categorical))}
    known.update(columns.headers("label")["label"])
    unused = [
        c for at, c in enumerate(header.cells) if at not in used and header_key(c) not in known
    ]
    label_columns = cells_of(sheet, header, rows, label_places)
    return _Table(found, folder, label_columns, [] if columns.group else list(filter(None, unused)))


def _splits_of_rows(
    sheet: Sheet, rows: list[Row], written: list[str], paths: list[str], file_split: str | None
) -> Iterator[str]:
    """Each row's split: by its column, else the file's name, else (Hugging Face) its folder."""
    if any(written):
        for row, split in zip(rows, written, strict=True):
            if split.lower() not in SPLIT_OF_NAME:
                raise CbmError(
                    f"{sheet.where(row.line)} has the split {split!r}. Write train, val or test."
                )
            yield SPLIT_OF_NAME[split.lower()]
        return
    by_folder = [_split_of_folders(path) for path in paths]
    if sheet.path.stem.lower() == METADATA and all(by_folder) and "train" in by_folder:
        yield from map(str, by_folder)
    else:
        yield from [file_split or "train"] * len(rows)


def _split_of_folders(path: str) -> str | None:
    folders = path.replace("\\", "/").split("/")[:-1]
    return next(filter(None, map(split_named_in, folders)), None)


class _Finder:
    """Finds a picture by its path from `folder`, or else by a name without folder or suffix."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def matches(self, written: str, split: str) -> list[str]:
        name = Path(written.replace("\\", "/")).as_posix()
        # An editor may have composed the accents that the disk keeps apart.
        forms = (unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name), name)
        if exact := next((f for f in dict.fromkeys(forms) if (self.folder / f).is_file()), None):
            return [exact]
        found = self._by_short_name.get(forms[0], [])
        return [path for path in found if _split_of_folders(path) == split] or found

    @cached_property
    def _by_short_name(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for file in files_under(self.folder):
            if IMAGE_SUFFIX.fullmatch(file.suffix):
                path = file.relative_to(self.folder).as_posix()
                for short in {file.name, file.stem, path.removesuffix(file.suffix)}:
                    paths[unicodedata.normalize("NFC", short)].append(path)
        return paths


def _find_files(
    sheet: Sheet, rows: list[Row], finder: _Finder, paths: list[str], splits: list[str]
) -> list[str]:
    lines: dict[str, int] = {}
    missing = []
    for (line, _), path, split in zip(rows, paths, splits, strict=True):
        if not (matches := finder.matches(path, split)):
            missing.append(path)
        elif len(matches) > 1:
            raise CbmError(
                f"{sheet.where(line)}: {path!r} could be any of {some(matches)}. Write its whole "
                "path, or name the images' own folder in table.folder."
            )
        elif (first := lines.setdefault(matches[0], line)) != line:
            raise CbmError(f"{sheet.where(line)} lists {matches[0]!r}, as line {first} does.")
    if missing:
        raise _not_found(missing, finder.folder, sheet.path)
    return list(lines)


def _not_found(missing: list[str], folder: Path, source: Path) -> CbmError:
    return CbmError(
        f"{source} lists files that do not exist: {some(missing, 3)}. Paths are absolute, or "
        f"start from {folder.resolve()}. To start elsewhere, set table.folder."
    )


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


def _require_distinct(found: list[Found], source: object) -> None:
    seen: set[str] = set()
    for image in found:
        if image.id in seen:
            raise CbmError(f"{image.id!r} is in more than one of {source}. List it once.")
        seen.add(image.id)
