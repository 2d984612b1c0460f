"""Several images' explanations in one figure: a row for each image, and a column for each model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from cbm_jax.drawing import BLUE, GREY, ORANGE, new_figure, wrapped
from cbm_jax.report.decision_figure import draw_points
from cbm_jax.tasks.explanation import Explanation

# In inches.
_PHOTO, _BARS, _LINE, _GAP = 1.3, 2.3, 0.185, 0.16
_POINTS = 7.5
_MOST_PIXELS = 400  # of a photo's side, which is about 300 to the inch
_NAME_LETTERS = 34


class Example(NamedTuple):
    """An image, with its true classes if they are known."""

    name: str
    picture: Image.Image | None
    classes: list[Any] | None


def draw_grid(
    examples: Sequence[Example], columns: Mapping[str, Sequence[Explanation]], path: Path
) -> None:
    """A model that places its reasons gets its own copy of each photo, with their numbers on it."""
    most = max(len(why.reasons) for each in columns.values() for why in each)
    has_pictures = any(example.picture for example in examples)
    height = max(_PHOTO * has_pictures, _LINE * (most + 1))
    tops = [-row * (height + _LINE + _GAP) for row in range(len(examples))]
    with new_figure(path, 1, 1) as figure:  # so that places are in inches; saving takes in it all
        for top, example in zip(tops, examples, strict=True):
            caption = ", ".join(map(str, example.classes or [example.name]))
            _heading(figure, 0, top, wrapped(caption, 26, 2), "black")
            if example.picture:
                _photo(figure, 0, top, example.picture)
            else:
                figure.text(0, top - 0.05, wrapped(example.name, 22), size=_POINTS, va="top")
        left = _PHOTO + 3 * _GAP
        for name, explanations in columns.items():
            is_placed = has_pictures and any(r.place for why in explanations for r in why.reasons)
            bars = left + (_PHOTO + _GAP / 2) * is_placed
            figure.text(left, _LINE + _GAP, wrapped(name, 28, 2), size=10, weight="bold")
            for top, example, why in zip(tops, examples, explanations, strict=True):
                _draw_heading(figure, left, top, why, example.classes)
                if is_placed and example.picture:
                    places = [reason.place for reason in why.reasons if reason.place]
                    draw_points(_photo(figure, left, top, example.picture), places, size=5.5)
                box = bars, top - _LINE * (most + 1), _BARS, _LINE * (most + 1)
                _draw_reasons(figure.add_axes(box), why, most, is_placed)
            left = bars + _BARS + 2 * _GAP


def _heading(figure: Figure, left: float, top: float, text: str, colour: str) -> None:
    figure.text(left, top + 0.04, text, size=_POINTS + 0.5, c=colour, va="bottom")


def _draw_heading(
    figure: Figure, left: float, top: float, why: Explanation, classes: list[Any] | None
) -> None:
    """The decision, with a tick or a cross if the truth is known."""
    text = replace(why, label=wrapped(why.label, 30, 1)).text
    is_wrong = classes is not None and (why.label in classes) != why.affirms
    mark = "" if classes is None else "✗ " if is_wrong else "✓ "
    _heading(figure, left, top, mark + text, ORANGE if is_wrong else "black")


def _photo(figure: Figure, left: float, top: float, picture: Image.Image) -> Axes:
    width, height = (_PHOTO * side / max(picture.size) for side in picture.size)
    axes = figure.add_axes((left, top - height, width, height))
    small = picture.copy()
    small.thumbnail((_MOST_PIXELS, _MOST_PIXELS))
    axes.imshow(small, extent=(0, 1, 1, 0), aspect="auto", interpolation="none")
    axes.set_axis_off()
    return axes


def _draw_reasons(axes: Axes, why: Explanation, lines: int, is_numbered: bool) -> None:
    """Each name lies on its bar. The last bar is the rest of the logit."""
    names = [
        f"{at}. {each.text}" if is_numbered and each.place and each.place.point else each.text
        for at, each in enumerate(why.reasons, start=1)
    ]
    values = [reason.contribution for reason in why.reasons]
    colours = [BLUE if value >= 0 else ORANGE for value in values]
    names, values = [*names, "all else"], [*values, sum(why.other_terms().values())]
    longest = max(map(abs, values)) or 1
    widths = [abs(value) / longest for value in values]
    axes.barh(range(len(values)), widths, 0.86, color=[*colours, GREY], alpha=0.25, lw=0)
    for at, (name, value) in enumerate(zip(names, values, strict=True)):
        axes.text(0.015, at, wrapped(name, _NAME_LETTERS, 1), size=_POINTS, va="center")
        axes.text(0.99, at, f"{value:+.2f}", size=_POINTS, va="center", ha="right")
    axes.set(xlim=(0, 1), ylim=(lines + 0.5, -0.5))
    axes.set_axis_off()
