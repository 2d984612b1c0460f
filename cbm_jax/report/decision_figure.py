"""A picture beside the concepts that decided it, with their places or each patch's attributes."""

import math
import textwrap
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from cbm_jax.data.grid import Frame, patch_corners
from cbm_jax.models.explanation import Explanation, GatedExplanation, LocatedReason, Reason
from cbm_jax.report.explanations import Decision, flip_sentence
from cbm_jax.report.heat_maps import draw_heat_maps, draw_points
from cbm_jax.report.lettering import save_figure, wrapped
from cbm_jax.report.plots import BLUE, GREY, ORANGE
from cbm_jax.report.tables import explanation_notes, other_terms

_MOST_PIXELS = 1200
_MOST_ACTIVE = 6
_POINTS = 8.5  # of a patch's text
_PATCH_INCHES = 1.9
_NOTE_INCHES = 0.2  # of a line
_NAMES_INCHES, _BARS_INCHES, _BAR_INCHES = 2.4, 3.2, 0.42


def draw_decision(decision: Decision, image: Image.Image, frame: Frame, path: Path) -> None:
    """Draw a picture and its reasons, in the format that the suffix of `path` names."""
    explanation = decision.explanation
    patches = explanation.patches if isinstance(explanation, GatedExplanation) else ()
    width, height = _inches(image.size, math.isqrt(len(patches)), frame)
    bars = _BAR_INCHES * (len(explanation.reasons) + len(other_terms(explanation)))
    with matplotlib.rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        figure = Figure(figsize=(1, 1))  # so that places are in inches; saving takes in all of it
        picture = figure.add_axes((0, -height, width, height))
        picture.imshow(_reduced(image), extent=(0, 1, 1, 0), aspect="auto")
        picture.set_axis_off()
        title = replace(explanation, label=wrapped(explanation.label, 60, 1)).text
        figure.text(0, 0.14, title, size=14, weight="bold")
        if patches:
            _draw_patches(picture, patches, image.size, frame, (width, height))
        chart = figure.add_axes((width + _NAMES_INCHES, -bars, _BARS_INCHES, bars))
        _draw_bars(chart, explanation)
        notes = "\n".join(wrapped(note, 76, 8) for note in _notes(decision))
        figure.text(width + 0.3, -bars - 0.2, notes, size=9, va="top", linespacing=1.5)
        if located := [r for r in explanation.reasons if isinstance(r, LocatedReason)]:
            draw_points(picture, located)
            lowest = max(height, bars + 0.2 + _NOTE_INCHES * len(notes.splitlines()))
            draw_heat_maps(figure, located, image, top=-lowest - 0.25)
        save_figure(figure, path, dpi=150, pad_inches=0.2)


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
    reasons, others = explanation.reasons, other_terms(explanation)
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
    axes.set_title(f"Contributions to the logit, {explanation.logit:+.2f}", size=10, loc="left")
    axes.axvline(0, c=GREY, lw=0.8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _bar_name(reason: Reason, number: int) -> str:
    name = f"{number}. {reason.text}" if isinstance(reason, LocatedReason) else reason.text
    if reason.probability is None or reason.group:
        return textwrap.fill(name, 28, max_lines=2, placeholder="…")
    return f"{textwrap.fill(name, 23, max_lines=2, placeholder='…')} (p {reason.probability:.2f})"


def _notes(decision: Decision) -> list[str]:
    explanation, notes = decision.explanation, list(explanation_notes(decision.explanation))
    if isinstance(explanation, GatedExplanation):
        if active := explanation.active:
            more = f" and {len(active) - _MOST_ACTIVE} more" * (len(active) > _MOST_ACTIVE)
            notes.append(f"Active in the whole image: {', '.join(active[:_MOST_ACTIVE])}{more}")
        if explanation.uncertainty is not None:
            notes.append(f"{explanation.uncertainty:.0%} of the draws choose another class")
    return [*notes, flip_sentence(decision)] if decision.flipped else notes
