"""Labelled images in class folders, and the store whose rows they are."""

import os
import re
import unicodedata
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from cbm_jax import progress
from cbm_jax.data.files import sha256
from cbm_jax.data.splits import SPLITS, TEST_SHARE, stratified_holdout
from cbm_jax.data.store import Store
from cbm_jax.errors import CbmError, some, warn

_SUFFIX = re.compile(r"\.(avif|bmp|gif|jfif|jpe?g|p[bgp]m|png|tiff?|webp)", re.IGNORECASE)
_STRAY = ("__macosx", "thumbs.db", "desktop.ini")
_SPLIT_OF_FOLDER = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class UnreadableImageError(CbmError):
    """The file is there, but is not a picture that can be decoded."""


def open_image(path: Path) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with transparency over white."""
    try:
        file = path.open("rb")
    except OSError as error:
        raise CbmError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    with file:
        try:
            image = ImageOps.exif_transpose(stored := Image.open(file))
        except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
            if getattr(error, "errno", None):  # the disk failed, and not the picture
                raise CbmError(f"Cannot read {path}: {error}. Run the command again.") from error
            reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
            raise UnreadableImageError(f"{path} is not a readable image ({reason}).") from error
    if image.mode == "F" or (image.mode == "I" and stored.format not in ("PNG", "PPM")):
        raise UnreadableImageError(
            f"{path} is not a readable image (32-bit pixels have no set range)."
        )
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 255 rather than scale
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True)
class ImageFolder:
    """`ROOT/CLASS/…` or `ROOT/SPLIT/CLASS/…`, listed in the order of a store's rows."""

    root: Path
    classes: list[str]
    sizes: dict[str, int]
    ids: list[str]
    labels: list[int]

    def open(self, row: int) -> Image.Image:
        return open_image(self.root / self.ids[row])

    def store_at(self, path: Path) -> Store:
        """The store of these images at `path`: a new one, or one made from the same files."""
        if Store.exists(path):
            self._require_rows_of(store := Store(path))
            return store
        sizes = ", ".join(f"{size:,} {split}" for split, size in self.sizes.items() if size)
        progress.say(
            f"New store of {len(self.classes):,} classes ({some(self.classes, 3)}): {sizes}"
        )
        files = [self.root / name for name in self.ids]
        with ThreadPoolExecutor() as pool:
            digests = list(pool.map(_digest, files))
        rows = {
            "id": self.ids,
            "label": pa.array(self.labels, pa.int32()),
            "digest": digests,
            "modified": [file.stat().st_mtime_ns for file in files],
        }
        try:
            return Store.create(path, self.classes, self.sizes, pa.table(rows), self.root)
        except (CbmError, OSError):
            if not Store.exists(path):
                raise
            return self.store_at(path)  # another shard was quicker

    def _require_rows_of(self, store: Store) -> None:
        rows = store.rows.to_pydict()
        changes = {
            "new": sorted(set(self.ids) - set(rows["id"])),
            "gone": sorted(set(rows["id"]) - set(self.ids)),
        }
        if not any(changes.values()):
            changes["class names"] = [
                new for new, old in zip(self.classes, store.classes, strict=True) if new != old
            ]
        if not any(changes.values()):  # only a file whose date has changed is read again
            changes["edited"] = [
                name
                for name, date, digest in zip(
                    rows["id"], rows["modified"], rows["digest"], strict=True
                )
                if (self.root / name).stat().st_mtime_ns != date
                and _digest(self.root / name) != digest
            ]
        if any(changes.values()):
            found = "; ".join(f"{how}: {some(ids, 3)}" for how, ids in changes.items() if ids)
            raise CbmError(
                f"{store.path} was made from other images than those in {self.root} ({found}). "
                "Undo that, or leave out --images to use the store as it is, or name a new store."
            )


def scan_images(root: Path, class_names: list[str] | None = None) -> ImageFolder:
    """List the images under `root`. Without a test split, hold out a fifth of each class.

    `class_names` name the sorted class folders, where those are codes such as `n01440764`.
    """
    if not root.is_dir():
        raise CbmError(f"{root} is not a folder. Name one that holds a folder for each class.")
    ignored: list[Path] = []
    found = [
        (split, name, file.relative_to(root).as_posix())
        for split, folder in _split_folders(root, ignored).items()
        for name, file in _labelled_files(folder, ignored)
    ]
    classes = sorted({name for split, name, _ in found if split == "train"})
    if len(classes) < 2:
        raise CbmError(
            f"{root} has training images of {len(classes)} classes, and two are needed. Lay "
            "them out as CLASS/photo.jpg or as train/CLASS/photo.jpg."
        )
    if unseen := sorted({name for _, name, _ in found} - set(classes)):
        raise CbmError(
            f"{root} has no training images of {some(unseen)}, though another split has some. "
            "Use the same class folders in every split."
        )
    if class_names is not None and len(class_names) != len(classes):
        raise CbmError(
            f"{root} has {len(classes)} classes, but {len(class_names)} names are given."
        )
    if odd := [name for _, _, name in found if re.search("[\ud800-\udfff]", name)]:
        raise CbmError(f"{root} has file names that are not UTF-8: {some(odd)}. Rename them.")
    _warn_if_classes_look_like_splits(root, classes)
    if ignored:
        names = [path.relative_to(root).as_posix() for path in ignored]
        warn(f"Ignored in {root}, as not images in a class folder: {some(names)}.")

    index = {name: label for label, name in enumerate(classes)}
    labels = np.array([index[name] for _, name, _ in found])
    splits = np.array([SPLITS.index(split) for split, _, _ in found])
    if not splits.any():
        splits[stratified_holdout(labels, TEST_SHARE, seed=0)] = SPLITS.index("test")
    for split in np.unique(splits):
        if absent := [classes[i] for i in np.setdiff1d(labels, labels[splits == split])]:
            warn(f"The {SPLITS[split]} split of {root} has no images of {some(absent)}.")
    order = np.argsort(splits, kind="stable")
    sizes = {name: int((splits == i).sum()) for i, name in enumerate(SPLITS)}
    if not sizes["test"]:
        raise CbmError(f"{root} has no images to test on. Add some to each class.")
    ids = [found[i][2] for i in order]
    return ImageFolder(root, class_names or classes, sizes, ids, labels[order].tolist())


def _split_folders(root: Path, ignored: list[Path]) -> dict[str, Path]:
    children = _visible(root)
    named = [p for p in children if p.is_dir() and p.name.lower() in _SPLIT_OF_FOLDER]
    folders = {_SPLIT_OF_FOLDER[path.name.lower()]: path for path in named}
    # A folder of photos of trains is a class; a split holds folders.
    if "train" not in folders or not any(path.is_dir() for path in _visible(folders["train"])):
        return {"train": root}
    if len(folders) < len(named):
        raise CbmError(f"{root} has two folders for one split: {some(p.name for p in named)}.")
    ignored += [path for path in children if path not in named]
    if "val" in folders and "test" not in folders:
        folders["test"] = folders.pop("val")
    return folders


def _warn_if_classes_look_like_splits(root: Path, classes: list[str]) -> None:
    if len(classes) > len(SPLITS) or not all((root / name).is_dir() for name in classes):
        return
    inside = [{path.name for path in _visible(root / name) if path.is_dir()} for name in classes]
    if len(inside[0]) > 1 and all(names == inside[0] for names in inside):
        warn(
            f"{some(classes)} are taken as the classes, though each holds the folders "
            f"{some(sorted(inside[0]), 3)}. If they are splits, name them train, val and test."
        )


def _labelled_files(split: Path, ignored: list[Path]) -> Iterator[tuple[str, Path]]:
    for folder in _visible(split):
        files = list(_files_under(folder)) if folder.is_dir() else []
        images = [file for file in files if _SUFFIX.fullmatch(file.suffix)]
        ignored += sorted(set(files) - set(images)) if images else [folder]
        name = unicodedata.normalize("NFC", folder.name)
        yield from ((name, file) for file in images)


def _files_under(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        yield from _files_under(path) if path.is_dir() else [path]


def _visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))  # noqa: PTH208 (strings sort alike on every platform)
    return [folder / n for n in names if not n.startswith(".") and n.lower() not in _STRAY]


def _digest(file: Path) -> str:
    return sha256(file)[:16]
