"""Users' names in figures: of any length, and in any script."""

import re
import textwrap
import warnings
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from cbm_jax.errors import warn
from cbm_jax.io.files import staged

_MISSING_GLYPH = re.compile(r"Glyph \d+ .*missing from|Matplotlib currently does not support")


def wrapped(name: object, width: int, lines: int = 3) -> str:
    """What does not fit in these lines ends in an ellipsis."""
    return textwrap.fill(str(name), width, max_lines=lines, placeholder="…")


def save_figure(figure: Figure, path: Path, **options: Any) -> None:
    """With one warning if the font lacks letters, where Matplotlib gives one for each letter."""
    with warnings.catch_warnings(record=True) as caught, staged(path) as draft:
        warnings.simplefilter("always", UserWarning)
        figure.savefig(draft, bbox_inches="tight", **options)
    others = [each for each in caught if not _MISSING_GLYPH.match(str(each.message))]
    for each in others:
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    if len(others) < len(caught) and path.suffix != ".svg":  # whose viewer chooses the font
        warn(
            "The figures' font lacks some letters of the names, which show as boxes. Save them as "
            "SVG, or set font.family in a matplotlibrc file to a font that has the letters."
        )
