"""Tables of where concepts or parts truly are: points or boxes, and CUB's part locations."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from cbm_jax.data.names import tidy
from cbm_jax.errors import CbmError, warn
from cbm_jax.io.cub import cub_root, read_numbered
from cbm_jax.io.delimited import PATH_HEADERS, Sheet
from cbm_jax.io.pictures import open_file, stored_frame

_WHAT = {"path": PATH_HEADERS, "concept or part": ("concept", "attribute", "part", "name")}
_POINT = {"x": ("x",), "y": ("y",)}
_BOX = {
    "x0": ("x0", "xmin", "left"),
    "y0": ("y0", "ymin", "top"),
    "x1": ("x1", "xmax", "right"),
    "y1": ("y1", "ymax", "bottom"),
}
_SLACK = 0.05  # a place may lie this far outside the image, as labelling tools allow


class PlaceTable(NamedTuple):
    """One entry for each place. `corners` are fractions of the image; a point's two are equal."""

    paths: list[str]
    names: list[str]
    corners: np.ndarray


def read_places(path: Path) -> PlaceTable:
    """A table with the columns path, concept (or part), and x, y or x0, y0, x1, y1; or CUB."""
    if path.is_dir():
        return _read_cub_parts(path)
    sheet = Sheet.read(path)
    coordinates = _BOX if sheet.has(_WHAT | _BOX) else _POINT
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
    return PlaceTable(paths, names, np.array(corners, np.float32).clip(0, 1))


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


def _read_cub_parts(folder: Path) -> PlaceTable:
    """CUB's part locations. They are in pixels, so each photo's header is read for its size."""
    root = cub_root(folder.parent if folder.name == "parts" else folder)
    if root is None or not (file := root / "parts" / "part_locs.txt").is_file():
        raise CbmError(
            f"{folder} is not CUB's folder with parts/part_locs.txt. Name that, or a table."
        )
    images, parts = read_numbered(root / "images.txt"), read_numbered(root / "parts" / "parts.txt")
    try:
        table = np.loadtxt(file, usecols=range(5), ndmin=2, encoding="utf-8-sig")
        visible = table[table[:, 4] == 1]
        paths = [images[int(number)] for number in visible[:, 0]]
        names = [parts[int(number)] for number in visible[:, 1]]
    except (ValueError, KeyError) as error:
        raise CbmError(f"Cannot read {file} ({error!r}). Restore CUB's own file.") from error
    sizes = {name: stored_frame(open_file(root / "images" / name), name)[0] for name in set(paths)}
    points = visible[:, 2:4] / np.array([sizes[name] for name in paths]).reshape(-1, 2)
    return PlaceTable(paths, names, np.tile(points, 2).astype(np.float32).clip(0, 1))
