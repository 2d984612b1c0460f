"""Picture files, and folders of them, however an archive named and nested its splits."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
from PIL import Image

from cbm_jax.data.limits import MOST_NESTED_FOLDERS
from cbm_jax.data.splits import SPLIT_OF_NAME, SPLITS
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io import sheets
from cbm_jax.io.files import file_version, sha256
from cbm_jax.io.listing import (
    Found,
    Images,
    Source,
    arrange,
    look_like_splits,
    split_named_in,
    training_classes,
)
from cbm_jax.io.pictures import decode, open_file

IMAGE_SUFFIX = re.compile(
    r"\.(avif|bmp|gif|hei[cf]|hif|jfif|jpe?g|p[bgp]m|png|tiff?|webp)", re.IGNORECASE
)
METADATA = "metadata"  # Hugging Face's name for the table in a folder of images
_STRAY = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
_MASK_WORD = re.compile(
    r"[-_. ]?(?<![a-z])(masks?|seg|segmentations?)(?![a-z])(_\d+)?", re.IGNORECASE
)


def open_image(path: Path, bits: int | None = None) -> Image.Image:
    """Open a picture upright and in RGB. `bits` is how many of 16 bits it uses, if not all."""
    return decode(open_file(path), str(path), bits)


def file_digest(file: Path) -> str:
    return sha256(file)[:16]


def source_of_files(name: object, class_names: list[str] | None, base: Path) -> Source:
    """The `Source` of pictures whose ids are their paths from `base`."""
    return Source(str(name), class_names, partial(_fingerprints, base))


def _fingerprints(base: Path, ids: list[str]) -> list[Hashable]:
    """A file is read whole only if another has its size, and the same bytes in its middle."""
    keys: list[Hashable] = [None] * len(ids)
    for read in (os.path.getsize, _middle_bytes, file_digest):
        counts, pairs = Counter(keys), zip(keys, ids, strict=True)
        keys = [(key, read(base / name)) if counts[key] > 1 else key for key, name in pairs]
    return keys


def _middle_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        file.seek(path.stat().st_size // 2)
        return file.read(64)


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
        dates = [hash(file_version(self.base / name)) for name in self.ids]
        files = list(zip(self.ids, dates, strict=True))
        unseen = [file for file in files if file not in seen]
        with ThreadPoolExecutor() as pool:
            digests = pool.map(file_digest, [self.base / name for name, _ in unseen])
            seen.update(zip(unseen, digests, strict=True))
        return {"digest": [seen[file] for file in files], "modified": dates}


class PathIndex:
    """Finds a picture by a path that lacks its suffix or leading folders, or has other ones."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._whole = {_endings(path)[0]: path for path in paths}
        self._by_ending = defaultdict(list)
        for name, path in self._whole.items():
            endings, suffix = _endings(name), Path(name).suffix
            bare = [end.removesuffix(suffix) for end in endings if IMAGE_SUFFIX.fullmatch(suffix)]
            for ending in endings[1:] + bare:
                self._by_ending[ending].append(path)

    def matches(self, written: str, may_be_longer: bool = True) -> list[str]:
        """The longest path that `written` ends with, or else all that end with `written`."""
        endings = _endings(written)[: None if may_be_longer else 1]
        whole = [self._whole[ending] for ending in endings if ending in self._whole]
        return whole[:1] or self._by_ending.get(endings[0], [])


def _endings(path: str) -> list[str]:
    """`a/b/c`, `b/c` and `c`."""
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").removeprefix("./").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def scan_images(root: Path, class_names: list[str] | None = None) -> ImageFolder:
    """List `ROOT/CLASS/…`, `ROOT/SPLIT/CLASS/…` or `ROOT/CLASS/SPLIT/…`.

    `class_names` name the sorted class folders, where those are codes such as `n01440764`.
    """
    folders = split_folders(root)
    found, masks, ignored = [], [], _beside(list(folders.values()), root)
    for split, classes_folder in folders.items():
        for folder in visible(classes_folder):
            files = list(files_under(folder)) if folder.is_dir() else []
            images = [file for file in files if IMAGE_SUFFIX.fullmatch(file.suffix)]
            ignored += sorted(set(files) - set(images)) if images else [folder]
            masks += sorted(of_class := _masks_among(images, folder))
            name = unicodedata.normalize("NFC", folder.name)
            ids = (file.relative_to(root).as_posix() for file in images if file not in of_class)
            found += [Found(split, name, each) for each in ids]
    if len(folders) == 1:
        found = _with_splits_inside_classes(found, len(folders["train"].relative_to(root).parts))
    classes = training_classes(found)
    if len(classes) < 2:
        raise CbmError(
            f"{root} has training images of {len(classes)} classes, and two are needed. Lay "
            "them out as CLASS/photo.jpg or as train/CLASS/photo.jpg."
        )
    if odd := [image.id for image in found if re.search("[\ud800-\udfff]", image.id)]:
        raise CbmError(f"{root} has file names that are not UTF-8: {some(odd)}. Rename them.")
    if not class_names and len({image.split for image in found}) == 1 and not masks:
        _check_for_hidden_splits(folders["train"], classes)
    for paths, what in (
        ([path for path in ignored if path.is_dir()], "folders with no images of a class"),
        ([path for path in ignored if not path.is_dir()], "not images in a class folder"),
        (masks, "masks of other images"),
    ):
        if names := [path.relative_to(root).as_posix() for path in paths]:
            warn(f"Ignored in {root}, as {what}: {some(names)}.")
    listing = arrange(found, classes, source_of_files(root, class_names, root))
    return ImageFolder(*listing, root=root, base=root)


def _beside(folders: list[Path], root: Path) -> list[Path]:
    """What lies under `root`, but neither in one of `folders` nor on the way to one."""
    ways = {
        parent for folder in folders for parent in folder.parents if parent.is_relative_to(root)
    }
    kept = ways | set(folders)
    return [path for way in sorted(ways) for path in visible(way) if path not in kept]


def _masks_among(images: list[Path], folder: Path) -> set[Path]:
    """Those that are named after another image, as `a_mask.png` or `masks/a.png` after `a.jpg`."""
    start = len(str(folder))
    marked = {file for file in images if _MASK_WORD.search(str(file), start)}
    photos = {file.stem for file in images if file not in marked} if marked else set()
    return {file for file in marked if _MASK_WORD.sub("", file.stem).strip("-_ ") in photos}


def _with_splits_inside_classes(found: list[Found], depth: int) -> list[Found]:
    """The splits of `CLASS/SPLIT/photo.jpg`, where the classes are `depth` folders down."""
    inner = [image.id.split("/")[depth + 1 : -1][:1] for image in found]
    split_of = {name: split_named_in(name) for name in {names[0] for names in inner if names}}
    if not look_like_splits(split_of):
        return found
    splits = [split_of[names[0]] if names else None for names in inner]
    if odd := [image.id for image, split in zip(found, splits, strict=True) if not split]:
        raise CbmError(
            f"The classes hold the splits {some(sorted(filter(split_of.get, split_of)))}, and "
            f"{some(odd, 3)} are in none. Move each into one, or list the images in a table."
        )
    return [image._replace(split=str(split)) for image, split in zip(found, splits, strict=True)]


def _check_for_hidden_splits(folder: Path, classes: list[str]) -> None:
    """Two or three classes that hold folders may be splits under unknown names."""
    if len(classes) > len(SPLITS):
        return
    inside = {path.name: folder_names(path) for path in _folders(folder) if path.name in classes}
    is_named = any(split_named_in(name) and len(held) > 1 for name, held in inside.items())
    if is_named or (len(kinds := set(inside.values())) == 1 and len(kinds.pop()) > 1):
        held = sorted(set().union(*inside.values()))
        raise CbmError(
            f"The classes of {folder} would be {some(classes)}, which look like splits, as they "
            f"hold the folders {some(held, 3)}. Name the splits "
            "train, val and test. If they are classes, set class_names to a file of their names."
        )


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
    return [path for path in visible(folder) if path.suffix.lower() in sheets.SUFFIXES]
