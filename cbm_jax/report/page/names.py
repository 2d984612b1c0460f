"""Names as the page shows them: easy to read, and silent about the folders of the writer's disk."""

import os
import re
from pathlib import PurePath, PureWindowsPath
from typing import Any

from cbm_jax.data.names import readable_class_name, tidy

_PREFIXED = re.compile(r"(\w{2,}:)?(.*)", re.DOTALL)
_NUMBERED = re.compile(r"\d+[._ -]")


def class_titles(classes: list[Any]) -> list[str]:
    """`045.Northern_Fulmar` as "Northern Fulmar", unless two classes would then look alike.

    Numbers go only if every class has one, so that a "3-toed sloth" among others keeps its own.
    """
    names = [str(name) for name in classes]
    spaced = [tidy(name.replace("_", " ")) for name in names]
    bare = [readable_class_name(name) for name in names]
    choices = [bare, spaced] if all(map(_NUMBERED.match, names)) else [spaced]
    return next((each for each in choices if all(each) and len(set(each)) == len(names)), names)


def without_folders(text: str) -> str:
    """Only the last part of an absolute path, also after a prefix as in `timm:/models/vit`."""
    prefix, rest = _PREFIXED.fullmatch(text).groups("")  # type: ignore[union-attr]
    return prefix + PureWindowsPath(rest).name if _is_absolute(rest) else text


def image_titles(names: list[str]) -> list[str]:
    """Absolute paths lose the folder that they have in common."""
    folders = [PurePath(name).parent for name in names if PurePath(name).is_absolute()]
    common = os.path.commonpath(folders) if folders else ""
    if len(PurePath(common).parts) < 2:  # nothing but the root, which would hide nothing
        return [without_folders(name) for name in names]
    return [os.path.relpath(name, common) if _is_absolute(name) else name for name in names]


def _is_absolute(text: str) -> bool:
    return text.startswith(("/", "~/")) or PureWindowsPath(text).is_absolute()
