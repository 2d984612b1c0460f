"""Labelled images from any source, in the order of a store's rows."""

import difflib
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from cbm_jax.data.names import label_key, name_codes
from cbm_jax.data.splits import SPLIT_OF_NAME, SPLITS, TEST_SHARE, holdout_by_name, kept_together
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io.pictures import decode
from cbm_jax.strata import rarest_label

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT_OF_WORD = SPLIT_OF_NAME | {f"{word}set": split for word, split in SPLIT_OF_NAME.items()}


class Found(NamedTuple):
    split: str
    label: str
    id: str
    group: str = ""  # such as its patient, if the images have groups


class Source(NamedTuple):
    """Where pictures were found."""

    name: str  # for messages
    class_names: list[str] | None  # the user's, in place of the source's own
    fingerprints: Callable[[list[str]], Sequence[Hashable]]  # of ids; equal for identical files

    def __str__(self) -> str:
        return self.name


class Listing(NamedTuple):
    classes: list[str]
    sizes: dict[str, int]
    ids: list[str]
    labels: list[int]


@dataclass(frozen=True)
class Images(ABC):
    """Pictures with their labels, by split.

    Attributes:
        labels: Each row's index into `classes`. With `targets`, only a stratum for splitting.
        root: The folder that was searched for the pictures, if one was.
        groups: Each row's specimen or patient, if the pictures have them.
        targets: For several labels an image, rows × `classes`: 1, 0, or -1 where not known.
        bits: How many bits of a 16-bit picture are in use, if the user has said.
        tables: The tables that list the pictures, if any do.
    """

    classes: list[str]
    sizes: dict[str, int]
    ids: list[str]
    labels: list[int]
    root: Path | None
    _: KW_ONLY
    groups: list[str] | None = None
    targets: np.ndarray | None = None
    bits: int | None = None
    tables: Sequence[Path] = ()

    def open(self, row: int) -> Image.Image:
        """A row's picture, upright and in RGB. Threads may call this."""
        return decode(*self.file(row), self.bits)

    @abstractmethod
    def file(self, row: int) -> tuple[IO[bytes], str]:
        """The encoded picture, and its name for messages."""

    @property
    @abstractmethod
    def location(self) -> str:
        """What a store records, so that a row's id finds its picture again."""

    @abstractmethod
    def contents(self, known: pa.Table | None) -> dict[str, list[Any]]:
        """Columns for the store: `digest`, and any that save computing it again.

        `known` are the rows that a store already has of the pictures at this location.
        """


def split_named_in(name: str) -> str | None:
    """The split that a name such as `seg_train`, `TestSet` or `val2017` stands for, if any."""
    splits = {_SPLIT_OF_WORD.get(word.lower()) for word in [name, *_WORD.findall(name)]} - {None}
    return splits.pop() if len(splits) == 1 else None


def look_like_splits(classes: Iterable[str]) -> bool:
    splits = set(map(split_named_in, classes)) - {None}
    return "train" in splits and len(splits) > 1


def arrange(found: Sequence[Found], classes: list[str], source: Source) -> Listing:
    """Order by split. Without a test split, that is `val`, or else a fifth of each class.

    `classes` are in the source's own order.
    """
    trained = {image.label for image in found if image.split == "train"}
    if empty := [name for name in classes if name not in trained]:
        warn(f"{source} has no training images of {some(empty)}.")
    classes = [name for name in classes if name in trained]
    if len(classes) < 2:
        raise CbmError(f"{source} has training images of {len(classes)} classes. Two are needed.")
    if len(classes) < 2 * len(SPLITS) and look_like_splits(classes) and not source.class_names:
        raise CbmError(
            f"The classes of {source} would be {some(classes)}, which look like splits. Put a "
            "folder for each class in each of them, or list the images in a table. If they are "
            "classes, set class_names to a file of their names."
        )
    index = _index({image.label for image in found}, classes, source)
    labels = np.array([index[image.label] for image in found])
    splits = _assign_splits(found, labels, source)
    for split in np.unique(splits):
        if absent := [classes[i] for i in np.setdiff1d(labels, labels[splits == split])]:
            warn(f"The {SPLITS[split]} split of {source} has no images of {some(absent)}.")
    return _by_split(found, labels, splits, _renamed(classes, source))


def arrange_targets(
    found: Sequence[Found], names: list[str], targets: np.ndarray, source: Source
) -> tuple[Listing, np.ndarray]:
    """Like `arrange`, for several labels an image. The `targets` come back in the new order."""
    strata = rarest_label(targets == 1)
    splits = _assign_splits(found, strata, source)
    trained = targets[splits == SPLITS.index("train")]
    for value, what, fix in (
        (1, "has", "Add some, or leave the label out"),
        (0, "is known to lack", "If a blank means absent, set table.blank=absent"),
    ):
        if odd := [names[at] for at in np.flatnonzero(~(trained == value).any(axis=0))]:
            raise CbmError(f"No training image of {source} {what} {some(odd)}. {fix}.")
    listing = _by_split(found, strata, splits, _renamed(names, source))
    return listing, targets[np.argsort(splits, kind="stable")]


def _assign_splits(found: Sequence[Found], labels: np.ndarray, source: Source) -> np.ndarray:
    """Each image's index into `SPLITS`. A group is never in two."""
    splits = np.array([SPLITS.index(image.split) for image in found])
    test = SPLITS.index("test")
    if not splits.any():
        splits[_held_out(found, labels, source)] = test
    elif test not in splits:
        splits[splits > 0] = test
    if test not in splits:
        raise CbmError(
            f"{source} has no images to test on. Add some to each class: copies of one picture, "
            "and the pictures of one group, count as one."
        )
    if shared := divided_groups([image.group for image in found], splits.tolist()):
        raise CbmError(
            f"{source} has images of {some(shared)} in more than one split, which would flatter "
            "the test accuracy. Give each group one split, or leave out table.group."
        )
    return splits


def divided_groups(groups: Sequence[str], splits: Sequence[object]) -> list[str]:
    """The groups that have rows in more than one split. A row's group may be empty."""
    counts = Counter(group for group, _ in dict.fromkeys(zip(groups, splits, strict=True)))
    return [group for group, count in counts.items() if group and count > 1]


def _held_out(found: Sequence[Found], labels: np.ndarray, source: Source) -> np.ndarray:
    """Marks a fifth of each class. A group, and the copies of a picture, stay on one side."""
    copies = np.array(_first_alike(source.fingerprints([image.id for image in found])))
    groups = np.array(_first_alike([image.group or row for row, image in enumerate(found)]))
    units = kept_together(groups, copies)
    assert units is not None
    names = [image.group or image.id.rpartition("/")[2] for image in found]
    first_name = {unit: name for name, unit in sorted(zip(names, units, strict=True), reverse=True)}
    return holdout_by_name(labels, [first_name[unit] for unit in units], TEST_SHARE, units)


def _first_alike(keys: Sequence[Hashable]) -> list[int]:
    """For each key, the position where it first occurs."""
    first: dict[Hashable, int] = {}
    return [first.setdefault(key, at) for at, key in enumerate(keys)]


def _by_split(
    found: Sequence[Found], labels: np.ndarray, splits: np.ndarray, classes: list[str]
) -> Listing:
    order = np.argsort(splits, kind="stable")
    sizes = {name: int((splits == i).sum()) for i, name in enumerate(SPLITS)}
    return Listing(classes, sizes, [found[i].id for i in order], labels[order].tolist())


def _renamed(classes: list[str], source: Source) -> list[str]:
    if (names := source.class_names) is not None and len(names) != len(classes):
        raise CbmError(f"{source} has {len(classes)} classes, but {len(names)} names are given.")
    return name_codes(classes, names) if names else classes


def training_classes(found: Sequence[Found]) -> list[str]:
    return sorted_classes({image.label for image in found if image.split == "train"})


def sorted_classes(names: Iterable[str]) -> list[str]:
    """The class names in order: by value if all are numbers, and else as text."""
    names = sorted(names)
    return sorted(names, key=Decimal) if all(map(str.isdecimal, names)) else names


def _index(labels: set[str], classes: list[str], source: object) -> dict[str, int]:
    """Each label's class: the same text, else the only one that is alike."""
    index = {name: at for at, name in enumerate(classes)}
    keys = list(map(label_key, classes))
    for name in labels - set(classes):
        if keys.count(label_key(name)) == 1:
            index[name] = keys.index(label_key(name))
    if unseen := sorted(labels - set(index)):
        close = difflib.get_close_matches(unseen[0], classes)
        raise CbmError(
            f"{source} has no training images of {some(unseen)}, though another split has some"
            f"{f' (did you mean {some(close)}?)' if close else ''}. Use the same classes in each."
        )
    return index
