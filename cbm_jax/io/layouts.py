"""Where the splits of a folder of images are, however its archive named and nested them."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from cbm_jax.data.limits import MOST_NESTED_FOLDERS
from cbm_jax.data.splits import SPLIT_OF_NAME
from cbm_jax.errors import CbmError, some
from cbm_jax.io import delimited
from cbm_jax.io.listing import look_like_splits, split_named_in

IMAGE_SUFFIX = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|hif|jfif|jpe?g|p[bgp]m|png|tiff?|webp)", re.IGNORECASE
)
METADATA = "metadata"  # Hugging Face's name for the table in a folder of images
_STRAY = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def split_folders(root: Path) -> dict[str, Path]:
    """For each split, the folder that holds its class folders. With no splits, all is `train`."""
    root = _unwrapped(root)
    # A folder of photos of trains is a class; a split holds folders.
    named = [path for path in _folders(root) if path.name.lower() in SPLIT_OF_NAME]
    if not any(split_named_in(path.name) == "train" and _folders(path) for path in named):
        named = []
    named += _decorated_splits(root, named)
    folders = {str(split_named_in(path.name)): path for path in named}
    if "train" not in folders:
        return {"train": root}
    if len(folders) < len(named):
        raise CbmError(f"{root} has two folders for one split: {some(p.name for p in named)}.")
    classes = folder_names(_unwrapped(folders["train"]))
    return {split: _unwrapped(path, classes) for split, path in folders.items()}


def has_class_folders(root: Path) -> bool:
    classes = [path.name for path in _folders(split_folders(root)["train"])]
    return len(classes) > 1 and not look_like_splits(classes)


def is_wrapper(root: Path) -> bool:
    """Whether `root` has a single folder, in which the classes or splits are."""
    return _unwrapped(root) != root


def tables_in(root: Path) -> list[Path]:
    """The tables that list a folder's images: Hugging Face's `metadata`, or one for each split."""
    for folder in dict.fromkeys([root, _unwrapped(root)]):
        tables = _tables(folder)
        in_splits = [t for f in _folders(folder) if split_named_in(f.name) for t in _tables(f)]
        for found in (
            [table for table in tables if table.stem.lower() == METADATA],
            [table for table in in_splits if table.stem.lower() == METADATA],
            [table for table in tables if split_named_in(table.stem)],
            tables if len(tables) == 1 else [],
        ):
            if found:
                return found
    return []


def files_under(folder: Path, depth: int = 0) -> Iterator[Path]:
    if depth > MOST_NESTED_FOLDERS:
        raise CbmError(
            f"{folder} is more than {MOST_NESTED_FOLDERS} folders deep in its class. Remove the "
            "link that leads back to its own folder, or move the images up."
        )
    for path in visible(folder):
        yield from files_under(path, depth + 1) if path.is_dir() else [path]


def visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))  # noqa: PTH208 (strings sort alike on every platform)
    return [folder / n for n in names if not n.startswith((".", "~$")) and n.lower() not in _STRAY]


def folder_names(folder: Path) -> frozenset[str]:
    return frozenset(path.name for path in _folders(folder))


def _decorated_splits(root: Path, plain: list[Path]) -> list[Path]:
    """Folders such as `seg_test` for the splits that have no plainly named one.

    They count only if they hold the training split's classes, so `test_tube` stays a class.
    """
    taken = {SPLIT_OF_NAME[path.name.lower()] for path in plain}
    named = [(split_named_in(path.name), path) for path in _folders(root)]
    train = next((path for path in plain if SPLIT_OF_NAME[path.name.lower()] == "train"), None)
    if (train := train or next((path for split, path in named if split == "train"), None)) is None:
        return []
    classes = folder_names(_unwrapped(train))
    alike = [(s, path) for s, path in named if len(folder_names(_unwrapped(path)) & classes) > 1]
    if not plain and (len(alike) < 2 or any(split is None for split, _ in alike)):
        return []
    return [path for split, path in alike if split and split not in taken]


def _unwrapped(folder: Path, classes: frozenset[str] = frozenset()) -> Path:
    """Descend past folders that hold nothing but one folder of folders, as in `train/train/`."""
    for _ in range(MOST_NESTED_FOLDERS):
        inner = _folders(folder)
        if len(inner) != 1 or inner[0].name in classes or not _folders(inner[0]):
            break
        folder = inner[0]
    return folder


def _folders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        names = {entry.name for entry in entries if entry.is_dir()}
    return [path for path in visible(folder) if path.name in names] if names else []


def _tables(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.suffix.lower() in delimited.SUFFIXES]
