"""What all tables and plots share. Users' names stay text in both, of any length and script.

Plots are drawn without pyplot, so that no backend or global state is touched.
"""

import re
import textwrap
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cbm_jax.errors import warn
from cbm_jax.io.files import staged

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#666666"
PALETTE = (BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", GREY, "#8c564b")
FORMATS = ("png", "pdf", "svg")

# SVG keeps text as text, and PDF embeds TrueType rather than the Type 3 that venues refuse.
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MISSING_GLYPH = re.compile(r"Glyph \d+ .*missing from|Matplotlib currently does not support")


class Grid(NamedTuple):
    """A table of texts, for the terminal, a page or a paper."""

    title: str
    header: list[str]
    rows: list[list[str]]

    def __rich__(self) -> Group:
        table = plain_table(*self.header)
        for row in self.rows:
            table.add_row(*map(Text, row), style="bold" if row[0].startswith("mean") else "")
        return Group(Text(self.title, "bold"), table)


def plain_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for i, header in enumerate(headers):
        table.add_column(Text(header), justify="right" if i else "left", overflow="fold")
    return table


def percent(fraction: float | None, otherwise: str = "") -> str:
    return otherwise if fraction is None else f"{fraction:.2%}"


def sentences(texts: Iterable[str]) -> Group:
    """Lines for the terminal, in which nothing is read as markup."""
    return Group(*map(Text, texts))


def wrapped(name: object, width: int, lines: int = 3) -> str:
    """What does not fit in these lines ends in an ellipsis."""
    return textwrap.fill(str(name), width, max_lines=lines, placeholder="…")


def in_every_format(*stems: str) -> tuple[str, ...]:
    """The names of the files that `save_figure` writes for paths that have no suffix."""
    return tuple(f"{stem}.{suffix}" for stem in stems for suffix in FORMATS)


def save_figure(figure: Figure, path: Path, **options: Any) -> None:
    """Save in the format that the suffix of `path` names, or without one in all `FORMATS`.

    There is one warning if the font lacks letters, where Matplotlib gives one for each letter.
    """
    names = [path.name] if path.suffix else in_every_format(path.name)
    with warnings.catch_warnings(record=True) as caught, matplotlib.rc_context(_STYLE):
        warnings.simplefilter("always", UserWarning)
        for name in names:
            with staged(path.with_name(name)) as draft:
                figure.savefig(draft, bbox_inches="tight", **options)
    others = [each for each in caught if not _MISSING_GLYPH.match(str(each.message))]
    for each in others:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    if len(others) < len(caught) and path.suffix != ".svg":  # whose viewer chooses the font
        warn(
            "The figures' font lacks some letters of the names, which show as boxes. Save them as "
            "SVG, or set font.family in a matplotlibrc file to a font that has the letters."
        )


@contextmanager
def new_figure(path: Path, width: float, height: float, **options: Any) -> Iterator[Figure]:
    """A figure that is then saved, as by `save_figure`."""
    with matplotlib.rc_context(_STYLE):
        yield (figure := Figure(figsize=(width, height), **options))
        save_figure(figure, path, dpi=150, pad_inches=0.2)


@contextmanager
def drawing(path: Path, height: float = 3.8) -> Iterator[Axes]:
    """One plot with a legend, likewise."""
    with new_figure(path, 6, height) as figure:
        axes = figure.subplots()
        axes.grid(alpha=0.25)
        yield axes
        axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def percent_axis(axis: Axis) -> None:
    axis.set_major_formatter(PercentFormatter(1))
