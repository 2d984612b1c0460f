"""The cross-validation curve and the coefficient path, as plots and as a table."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, StrMethodFormatter
from rich.console import Group
from rich.text import Text

from cbm_jax.data.origin import Json
from cbm_jax.drawing import GREY, PALETTE, percent, plain_table, wrapped
from cbm_jax.errors import CbmError, some
from cbm_jax.solver.cross_validation import CrossValidation
from cbm_jax.solver.head import Head
from cbm_jax.solver.history import CoefficientPath

_NAMED_WEIGHTS = 7
_MEASURES = {"log_loss": "Held-out log loss", "error": "Held-out error"}
_CHOICES = {"best": "lowest", "one_se": "within one standard error"}


def plot_cv(cv: CrossValidation, axes: Axes | None = None) -> Figure:
    """Draw the held-out loss against λ, with its standard error and the two recommended heads.

    Args:
        cv: from `cv_path`.
        axes: where to draw. By default, on a new figure.

    Returns:
        The figure, to show in a notebook or to `savefig`.
    """
    axes = axes or _new_axes()
    rows = map(np.atleast_2d, (cv.lambdas, cv.mean, cv.standard_error))
    for ratio, lambdas, mean, error, colour in zip(
        np.atleast_1d(cv.l1_ratio), *rows, cycle(PALETTE), strict=False
    ):
        lambdas, mean, error = (array[np.argsort(lambdas)] for array in (lambdas, mean, error))
        axes.plot(lambdas, mean, ".-", c=colour, label=f"l1_ratio {ratio:g}")
        axes.fill_between(lambdas, mean - error, mean + error, color=colour, alpha=0.2, lw=0)
    for (name, meaning), style in zip(_CHOICES.items(), ("--", ":"), strict=True):
        head = getattr(cv, name)
        axes.axvline(head.lam, c=GREY, ls=style, label=f"{meaning}: NEC {head.nec:.1f}")
    axes.set(ylabel=f"{_MEASURES[cv.measure]} ± standard error")
    axes.legend(frameon=False)
    return _against_lambda(axes)


def plot_path(heads: Sequence[Head], label: Any = None, axes: Axes | None = None) -> Figure:
    """Draw every weight against λ, and name the largest.

    Args:
        heads: from `elastic_net_path`. Its `concepts`, or a DataFrame's columns, give the names.
        label: draw the weights of this class alone.
        axes: where to draw. By default, on a new figure.

    Returns:
        The figure, to show in a notebook or to `savefig`.
    """
    if not len(heads):
        raise CbmError("There are no heads to draw.")
    classes = heads[0].classes.tolist()
    if label is not None and label not in classes:
        raise CbmError(f"There is no class {label!r}. The heads have {some(classes)}.")
    path = CoefficientPath.of((head.lam, np.asarray(head.weight)) for head in heads)
    concepts = heads[0].concepts or [f"concept {k}" for k in range(path.concepts)]
    index = None if label is None else classes.index(label)
    return draw_weights(axes or _new_axes(), path, classes, concepts, index)


def draw_weights(
    axes: Axes,
    path: CoefficientPath,
    classes: Sequence[Any],
    concepts: Sequence[str],
    label: int | None,
) -> Figure:
    owners, columns, values = path.curves(label)
    points = np.stack(np.broadcast_arrays(path.lambdas, values), axis=2)
    rest = list(points[_NAMED_WEIGHTS:])
    axes.add_collection(LineCollection(rest, colors=GREY, alpha=0.3, lw=0.5, rasterized=True))
    lines, names = [], []
    for owner, column, curve, colour in zip(
        owners, columns, values, PALETTE[:_NAMED_WEIGHTS], strict=False
    ):
        lines += axes.plot(path.lambdas, curve, c=colour, marker="." if len(curve) == 1 else "")
        name = concepts[column] if label is not None else f"{classes[owner]}: {concepts[column]}"
        names.append(wrapped(name, 30))
    legend = axes.legend(lines, names, frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    for text in legend.get_texts():
        text.set_parse_math(False)
    title = "Weights" if label is None else f"Weights of {classes[label]}"
    axes.set_ylabel(wrapped(title, 30), parse_math=False)
    return _against_lambda(axes)


def cv_table(metrics: Json) -> Group:
    """The two heads that cross-validation recommends."""
    tested = "test_accuracy" in metrics["best"]
    headers = ["Head", "λ", "l1_ratio", "NEC", _MEASURES[metrics["measure"]]]
    table = plain_table(*headers, *["Test accuracy"] * tested)
    for name, meaning in _CHOICES.items():
        head = metrics[name]
        table.add_row(
            f"{name} ({meaning})",
            f"{head['lam']:.3g}",
            f"{head['l1_ratio']:g}",
            f"{head['source_nec']:.1f}",
            f"{head['mean']:.4f} ± {head['standard_error']:.4f}",
            *[percent(head.get("test_accuracy"))] * tested,
        )
    return Group(Text(f"Cross-validation over {metrics['folds']} folds", "bold"), table)


def _new_axes() -> Axes:
    axes = Figure(figsize=(7.5, 4), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _against_lambda(axes: Axes) -> Figure:
    axes.set(xscale="log", xlabel="λ, the strength of the penalty")
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    low, high = axes.get_xlim()
    within_a_decade = high < 10 * low
    minor = StrMethodFormatter("{x:g}") if within_a_decade else NullFormatter()
    axes.xaxis.set_minor_formatter(minor)
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure
