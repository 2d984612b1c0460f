"""Picture files, and class folders of them."""

import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from PIL import Image

from cbm_jax.data.splits import SPLITS
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io.files import sha256
from cbm_jax.io.layouts import IMAGE_SUFFIX as IMAGE_SUFFIX
from cbm_jax.io.layouts import files_under as files_under
from cbm_jax.io.layouts import folder_names, split_folders, visible
from cbm_jax.io.listing import (
    Found,
    Images,
    arrange,
    look_like_splits,
    split_named_in,
    training_classes,
)
from cbm_jax.io.pictures import decode, open_file


def open_image(path: Path, bits: int | None = None) -> Image.Image:
    """Open a picture upright and in RGB. `bits` is how many of 16 bits it uses, if not all."""
    return decode(open_file(path), str(path), bits)


def file_digest(file: Path) -> str:
    return sha256(file)[:16]


@dataclass(frozen=True)
class ImageFolder(Images):
    """Files, whose ids are their paths from `base`."""

    base: Path

    def file(self, row: int) -> tuple[IO[bytes], str]:
        return open_file(path := self.base / self.ids[row]), str(path)

    @property
    def location(self) -> str:
        return str(self.base.resolve())

    def contents(self, known: pa.Table | None) -> dict[str, list[Any]]:
        """Each file's digest and date. It is read only if its dates or size differ in `known`."""
        seen = {}
        if known is not None:
            rows = known.select(["id", "modified", "digest"]).to_pydict()
            dated = zip(rows["id"], rows["modified"], strict=True)
            seen = dict(zip(dated, rows["digest"], strict=True))
        # The modification time alone survives a move, and is the same for a whole unpacked archive.
        stats = ((self.base / name).stat() for name in self.ids)
        dates = [hash((stat.st_mtime_ns, stat.st_ctime_ns, stat.st_size)) for stat in stats]
        files = list(zip(self.ids, dates, strict=True))
        unseen = [file for file in files if file not in seen]
        with ThreadPoolExecutor() as pool:
            digests = pool.map(file_digest, [self.base / name for name, _ in unseen])
            seen.update(zip(unseen, digests, strict=True))
        return {"digest": [seen[file] for file in files], "modified": dates}


def scan_images(root: Path, class_names: list[str] | None = None) -> ImageFolder:
    """List `ROOT/CLASS/…` or `ROOT/SPLIT/CLASS/…`.

    `class_names` name the sorted class folders, where those are codes such as `n01440764`.
    """
    if not root.is_dir():
        raise CbmError(f"{root} is not a folder. Name one that holds a folder for each class.")
    folders = split_folders(root)
    ignored = _beside(list(folders.values()), root)
    found = [
        Found(split, name, file.relative_to(root).as_posix())
        for split, folder in folders.items()
        for name, file in _labelled_files(folder, ignored)
    ]
    classes = training_classes(found)
    if len(classes) < 2:
        raise CbmError(
            f"{root} has training images of {len(classes)} classes, and two are needed. Lay "
            "them out as CLASS/photo.jpg or as train/CLASS/photo.jpg."
        )
    if odd := [image.id for image in found if re.search("[\ud800-\udfff]", image.id)]:
        raise CbmError(f"{root} has file names that are not UTF-8: {some(odd)}. Rename them.")
    _warn_of_hidden_splits(folders["train"], classes)
    for paths, what in (
        ([path for path in ignored if path.is_dir()], "folders with no images of a class"),
        ([path for path in ignored if not path.is_dir()], "not images in a class folder"),
    ):
        if names := [path.relative_to(root).as_posix() for path in paths]:
            warn(f"Ignored in {root}, as {what}: {some(names)}.")
    return ImageFolder(*arrange(found, classes, class_names, root), root=root, base=root)


def _beside(folders: list[Path], root: Path) -> list[Path]:
    """What lies under `root`, but neither in one of `folders` nor on the way to one."""
    ways = {
        parent for folder in folders for parent in folder.parents if parent.is_relative_to(root)
    }
    kept = ways | set(folders)
    return [path for way in sorted(ways) for path in visible(way) if path not in kept]


def _warn_of_hidden_splits(folder: Path, classes: list[str]) -> None:
    """Warn of folders that look like splits, under unknown names or inside the classes."""
    named = [name for name in classes if split_named_in(name) and (folder / name).is_dir()]
    nested = [name for name in named if len(folder_names(folder / name)) > 1]
    if nested and len(classes) <= len(SPLITS):
        warn(
            f"{some(classes)} are taken as the classes, though {nested[0]!r} looks like a split. "
            "If it is one, name the splits train, val and test."
        )
        return
    inside = (folder_names(path) for path in visible(folder) if path.name in classes)
    first = next(inside, frozenset[str]())
    if len(first) < 2 or any(names != first for names in inside):
        return
    folders = some(sorted(first), 3)
    if look_like_splits(first):
        warn(
            f"Each class in {folder} holds the folders {folders}, which are not taken as splits. "
            "To keep them apart, lay them out as train/CLASS/photo.jpg, or list them in a table."
        )
    elif len(classes) <= len(SPLITS):
        warn(
            f"{some(classes)} are taken as the classes, though each holds the folders {folders}. "
            "If they are splits, name them train, val and test."
        )


def _labelled_files(split: Path, ignored: list[Path]) -> Iterator[tuple[str, Path]]:
    for folder in visible(split):
        files = list(files_under(folder)) if folder.is_dir() else []
        images = [file for file in files if IMAGE_SUFFIX.fullmatch(file.suffix)]
        ignored += sorted(set(files) - set(images)) if images else [folder]
        name = unicodedata.normalize("NFC", folder.name)
        yield from ((name, file) for file in images)
