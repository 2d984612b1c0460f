"""The text files of the CUB_200_2011 folder (Wah et al. 2011)."""

from pathlib import Path

import numpy as np

from cbm_jax.data.groups import groups_by_name
from cbm_jax.data.names import tidy
from cbm_jax.errors import CbmError, some
from cbm_jax.io.files import read_text
from cbm_jax.io.images import ImageFolder, source_of_files
from cbm_jax.io.listing import Found, arrange
from cbm_jax.io.pictures import open_file, stored_frame
from cbm_jax.io.truth import TrueLabels, TruePlaces

_NOT_VISIBLE = 1  # the lowest of an annotator's four certainties


def cub_root(folder: Path) -> Path | None:
    """CUB's folder, if `folder` is it or is where its archive was unpacked."""
    for root in (folder, folder / "CUB_200_2011"):
        if (root / "images.txt").is_file() and (
            (root / "image_class_labels.txt").is_file() or (root / "attributes").is_dir()
        ):
            return root
    return None


def read_cub(root: Path, class_names: list[str] | None = None) -> ImageFolder:
    """The official split, with the classes in the order of their numbers."""
    names = _read_numbered(root / "classes.txt")
    paths, labels, in_train = (
        _read_numbered(root / f"{name}.txt")
        for name in ("images", "image_class_labels", "train_test_split")
    )
    classes = {str(number): name for number, name in names.items()}
    splits = {"1": "train", "0": "test"}
    if odd := [n for n in paths if labels.get(n) not in classes or in_train.get(n) not in splits]:
        raise CbmError(
            f"{root}: image {some(odd)} of images.txt lacks a class in image_class_labels.txt, or "
            "a 0 or 1 in train_test_split.txt. Restore CUB's own files."
        )
    found = [
        Found(splits[in_train[n]], classes[labels[n]], f"images/{paths[n]}")
        for n in sorted(paths, key=paths.__getitem__)
    ]
    if missing := [image.id for image in found if not (root / image.id).is_file()]:
        raise CbmError(f"{root} lacks {some(missing, 3)}, which images.txt lists. Unpack it again.")
    listing = arrange(found, list(names.values()), source_of_files(root, class_names, root))
    return ImageFolder(*listing, root=root, base=root)


def _read_numbered(path: Path) -> dict[int, str]:
    """Lines of a number and then a value, in the order of the numbers."""
    values: dict[int, str] = {}
    for line, text in enumerate(read_text(path).split("\n"), 1):
        if not (fields := text.split(maxsplit=1)):
            continue
        if len(fields) < 2 or not fields[0].isdecimal() or int(fields[0]) in values:
            raise CbmError(
                f"{path}, line {line}: expected a new number and then a value, not {text!r}. "
                "Restore CUB's own file."
            )
        values[int(fields[0])] = fields[1].strip()
    return dict(sorted(values.items()))


def read_attributes(root: Path, keep_invisible_marks: bool = False) -> TrueLabels:
    """Each image's attributes.

    An attribute is missing where its part was not visible.

    With `keep_invisible_marks`, one that was marked present all the same counts, as in Koh et al.
    """
    places = [folder / "attributes.txt" for folder in (root / "attributes", root, root / "..")]
    if (names_file := next(filter(Path.is_file, places), None)) is None:
        raise CbmError(f"There is no attributes.txt in or beside {root}. Copy it from the archive.")
    images, names = _read_numbered(root / "images.txt"), _read_numbered(names_file)
    path = root / "attributes" / "image_attribute_labels.txt"
    try:  # a few lines have a sixth field, before the time at their end
        image, attribute, present, certainty = np.loadtxt(
            path, np.int32, usecols=range(4), ndmin=2, encoding="utf-8-sig"
        ).T
    except (OSError, ValueError) as error:
        raise CbmError(f"Cannot read {path} ({error}). Restore CUB's own file.") from error
    known = np.isin(image, list(images)) & np.isin(attribute, list(names))
    if len(odd := np.flatnonzero(~(known & np.isin(present, (0, 1))))):
        raise CbmError(
            f"{path} gives image {image[odd[0]]} the value {present[odd[0]]} for attribute "
            f"{attribute[odd[0]]}. Values are 0 or 1, and the numbers those of images.txt and "
            "attributes.txt."
        )
    values = np.full((len(images), len(names)), -1, np.int8)
    at = np.searchsorted(list(images), image), np.searchsorted(list(names), attribute)
    is_unknown = (certainty == _NOT_VISIBLE) & ~((present == 1) & keep_invisible_marks)
    values[at] = np.where(is_unknown, -1, present)
    concepts = list(map(_readable, names.values()))
    groups = groups_by_name(list(names.values()), concepts)
    return TrueLabels(list(images.values()), concepts, values, groups)


def read_parts(folder: Path) -> TruePlaces:
    """CUB's part locations. They are in pixels, so each photo's header is read for its size."""
    root = cub_root(folder.parent if folder.name == "parts" else folder)
    if root is None or not (file := root / "parts" / "part_locs.txt").is_file():
        raise CbmError(
            f"{folder} is not CUB's folder with parts/part_locs.txt. Name that, or a table."
        )
    images, parts = (
        _read_numbered(root / "images.txt"),
        _read_numbered(root / "parts" / "parts.txt"),
    )
    try:
        table = np.loadtxt(file, usecols=range(5), ndmin=2, encoding="utf-8-sig")
        visible = table[table[:, 4] == 1]
        paths = [images[int(number)] for number in visible[:, 0]]
        names = [parts[int(number)] for number in visible[:, 1]]
    except (ValueError, KeyError) as error:
        raise CbmError(f"Cannot read {file} ({error!r}). Restore CUB's own file.") from error
    sizes = {name: stored_frame(open_file(root / "images" / name), name)[0] for name in set(paths)}
    points = visible[:, 2:4] / np.array([sizes[name] for name in paths]).reshape(-1, 2)
    return TruePlaces(paths, names, np.tile(points, 2).astype(np.float32).clip(0, 1))


def _readable(name: str) -> str:
    """`has_wing_color::blue` as `wing color blue`."""
    return tidy(name.removeprefix("has_").replace("::", " ").replace("_", " "))
