"""A picture beside the concepts that decided it, with their places or each patch's attributes."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from cbm_jax.data.places import Frame, patch_corners
from cbm_jax.drawing import BLUE, GREY, ORANGE, new_figure, wrapped
from cbm_jax.reasons import Place, Reason
from cbm_jax.tasks.explanation import Explanation

_MOST_PIXELS = 1200
_POINTS = 8.5  # of a patch's text
_PATCH_INCHES = 1.9
_NOTE_INCHES = 0.2  # of a line
_NAMES_INCHES, _BARS_INCHES, _BAR_INCHES = 2.4, 3.2, 0.42
_PANEL_INCHES, _GAP_INCHES, _CAPTION_INCHES = 1.7, 0.14, 0.62
_PANELS_IN_A_ROW = 5
_PANEL_PIXELS = 320
_DARKEST = 0.2  # of the photo's brightness, where a map is zero
_MARKER = {"boxstyle": "round,pad=0.25", "fc": "white", "ec": "black", "lw": 0.8, "alpha": 0.9}


def draw_decision(
    explanation: Explanation,
    image: Image.Image | None,
    frame: Frame,
    path: Path,
    more_notes: Sequence[str] = (),
) -> None:
    """Draw a picture and its reasons, in the format that the suffix of `path` names."""
    regions = explanation.regions
    width, height = _inches(image.size, math.isqrt(len(regions)), frame) if image else (0, 0)
    bars = _BAR_INCHES * (len(explanation.reasons) + len(explanation.other_terms()))
    with new_figure(path, 1, 1) as figure:  # so that places are in inches; saving takes in it all
        title = replace(explanation, label=wrapped(explanation.label, 60, 1)).text
        figure.text(0, 0.14, title, size=14, weight="bold")
        _draw_bars(figure.add_axes((width + _NAMES_INCHES, -bars, _BARS_INCHES, bars)), explanation)
        notes = "\n".join(wrapped(note, 76, 8) for note in (*explanation.notes(), *more_notes))
        figure.text(width + 0.3, -bars - 0.2, notes, size=9, va="top", linespacing=1.5)
        if image is None:
            return
        picture = figure.add_axes((0, -height, width, height))
        picture.imshow(_reduced(image), extent=(0, 1, 1, 0), aspect="auto")
        picture.set_axis_off()
        if regions:
            _draw_patches(picture, regions, image.size, frame, (width, height))
        if placed := [
            (reason.text, reason.place) for reason in explanation.reasons if reason.place
        ]:
            draw_points(picture, [place for _, place in placed])
            lowest = max(height, bars + 0.2 + _NOTE_INCHES * len(notes.splitlines()))
            draw_heat_maps(figure, placed, image, top=-lowest - 0.25)


def _inches(size: tuple[int, int], grid: int, frame: Frame) -> tuple[float, float]:
    """The picture's size in the figure: larger with a grid, so that a patch has room for names."""
    if not grid:
        return 3.4 * size[0] / max(size), 3.4 * size[1] / max(size)
    side = max(_PATCH_INCHES * grid, 4.4)
    scale = min(side / (np.mean(size) if frame == "whole" else min(size)), 2 * side / max(size))
    return size[0] * float(scale), size[1] * float(scale)


def _reduced(image: Image.Image) -> Image.Image:
    return image.reduce(math.ceil(max(image.size) / _MOST_PIXELS))


def _draw_patches(
    axes: Axes,
    patches: tuple[tuple[str, ...], ...],
    size: tuple[int, int],
    frame: Frame,
    inches: tuple[float, float],
) -> None:
    cells = patch_corners(size, math.isqrt(len(patches)), frame)
    margin = 0.09 / np.array(inches)
    room = (cells[0, 2:] - cells[0, :2] - 2 * margin) * inches * 72 / _POINTS
    columns, lines = max(8, int(room[0] / 0.58)), int(np.clip(room[1] / 3, 2, 6))
    backing = {"boxstyle": "round,pad=0.3", "fc": "black", "ec": "none", "alpha": 0.65}
    for (x0, y0, x1, y1), names in zip(cells, patches, strict=True):
        for colour, thickness in (("black", 2.4), ("white", 1.2)):
            outline = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, ec=colour, lw=thickness)
            axes.add_patch(outline)
        if names:
            text, (x, y) = _fitted(names, columns, lines), margin + np.array([x0, y0])
            axes.text(x, y, text, size=_POINTS, c="white", va="top", bbox=backing)


def _fitted(names: tuple[str, ...], columns: int, lines: int) -> str:
    """The first names that fit, and a count of the others."""
    shown: list[str] = []
    for i, name in enumerate(names):
        name_lines = textwrap.wrap(
            name, columns, subsequent_indent="  ", max_lines=2, placeholder="…"
        )
        if shown and len(shown) + len(name_lines) + (i < len(names) - 1) > lines:
            return "\n".join([*shown, f"and {len(names) - i} more"])
        shown += name_lines
    return "\n".join(shown)


def _draw_bars(axes: Axes, explanation: Explanation) -> None:
    reasons, others = explanation.reasons, explanation.other_terms()
    names = [_bar_name(reason, number) for number, reason in enumerate(reasons, start=1)]
    values = [*(r.contribution for r in reasons), *others.values()]
    colours = [BLUE if r.contribution >= 0 else ORANGE for r in reasons] + ["#b0b0b0"] * len(others)
    bars = axes.barh(range(len(values)), values, 0.62, color=colours)
    axes.bar_label(bars, fmt="%+.2f", padding=3, size=9)
    axes.set_yticks(range(len(values)), [*names, *others], size=9.5)
    for label in axes.get_yticklabels()[len(reasons) :]:
        label.set_color(GREY)
    low, high = min(0, *values), max(0, *values)
    room = 0.26 * ((high - low) or 1)
    axes.set(xlim=(low - room * (low < 0), high + room), ylim=(len(values) - 0.5, -0.5), xticks=[])
    total = "logit" if explanation.versus is None else "gap"
    axes.set_title(f"Contributions to the {total}, {explanation.logit:+.2f}", size=10, loc="left")
    axes.axvline(0, c=GREY, lw=0.8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _bar_name(reason: Reason, number: int) -> str:
    name = f"{number}. {reason.text}" if reason.place else reason.text
    if reason.probability is None or reason.group:
        return textwrap.fill(name, 28, max_lines=2, placeholder="…")
    return f"{textwrap.fill(name, 23, max_lines=2, placeholder='…')} (p {reason.probability:.2f})"


def draw_points(picture: Axes, places: Sequence[Place], size: float = 8) -> None:
    """Each reason's number at its point. Those that would hide one another share a marker."""
    inches = np.array(picture.bbox.size) / picture.figure.dpi
    markers = inches * 72 / (1.3 * size)  # how many fit along each side
    numbers: dict[tuple[float, float], list[str]] = {}
    for number, (point, _) in enumerate(places, start=1):
        if point:
            near = (at for at in numbers if (abs(np.subtract(at, point)) * markers < 1).all())
            numbers.setdefault(next(near, point), []).append(str(number))
    for point, labels in numbers.items():
        picture.text(*point, ",".join(labels), size=size, ha="center", va="center", bbox=_MARKER)


def draw_heat_maps(
    figure: Figure, reasons: Sequence[tuple[str, Place]], image: Image.Image, top: float
) -> None:
    """Rows of panels below `top`, in a figure whose coordinates are inches."""
    photo = image.convert("RGB")
    photo.thumbnail((_PANEL_PIXELS, _PANEL_PIXELS))
    width, height = (_PANEL_INCHES * side / max(photo.size) for side in photo.size)
    for at, (text, place) in enumerate(reasons):
        row, column = divmod(at, _PANELS_IN_A_ROW)
        left = column * (_PANEL_INCHES + _GAP_INCHES)
        bottom = top - (row + 1) * height - row * _CAPTION_INCHES
        panel = figure.add_axes((left, bottom, width, height))
        panel.imshow(_lit(photo, place), extent=(0, 1, 1, 0), aspect="auto")
        panel.set_axis_off()
        caption = textwrap.fill(f"{at + 1}. {text}", 26, max_lines=2, placeholder="…")
        if place.point:
            panel.scatter(*place.point, s=40, c="#ffd400", edgecolors="black", clip_on=False)
        else:
            caption += "\ncannot be placed"
        figure.text(left, bottom - 0.06, caption, size=8.5, va="top")


def _lit(photo: Image.Image, place: Place) -> np.ndarray:
    """The photo, darkened where the model did not look."""
    heat = np.array(place.heat_map, np.float32)
    smooth = Image.fromarray(heat / heat.max()).resize(photo.size, Image.Resampling.BICUBIC)
    light = _DARKEST + (1 - _DARKEST) * np.asarray(smooth).clip(0, 1)
    return (np.asarray(photo) * light[..., None]).astype(np.uint8)
