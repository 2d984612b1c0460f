"""The papers' figures, in the format that the path's suffix names. Their text stays text."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from PIL import Image

from cbm_jax.models.explanation import Explanation
from cbm_jax.report.lettering import save_figure, wrapped
from cbm_jax.report.paths import draw_weights
from cbm_jax.report.plots import BLUE, GREY, ORANGE, percent_axis
from cbm_jax.report.survey import Survey
from cbm_jax.solver.history import CoefficientPath

_MOST_NAMED_CLASSES = 40
_SIDE = 480


def plot_decision(explanation: Explanation, picture: Image.Image | None, path: Path) -> None:
    """Draw a decision as bars of contributions, which add up to the last bar, the logit."""
    bars = [
        (r.text, r.contribution, BLUE if r.contribution >= 0 else ORANGE)
        for r in explanation.reasons
    ]
    bars += [("remainder", explanation.remainder, GREY), ("bias", explanation.bias, GREY)]
    names, values, colours = zip(*bars, ("logit", explanation.logit, "black"), strict=True)
    with _figure(path, 9 if picture else 6.5, 3.4) as figure:
        if picture:
            left, axes = figure.subplots(1, 2, width_ratios=(2, 3))
            _show(left, picture)
        else:
            axes = figure.subplots()
        drawn = axes.barh(range(len(names)), values, 0.65, color=colours)
        axes.bar_label(drawn, fmt="%+.2f", padding=3)
        axes.set_yticks(range(len(names)), [wrapped(name, 32, 2) for name in names])
        axes.axvline(0, c=GREY, lw=0.8)
        axes.set(title=replace(explanation, label=wrapped(explanation.label, 40, 2)).text)
        axes.set(xlabel="Contribution to the logit")
        axes.use_sticky_edges = False
        axes.margins(x=0.2)
        axes.invert_yaxis()
        axes.tick_params(left=False)
        axes.spines.left.set_visible(False)


def plot_top_images(
    survey: Survey, concepts: Sequence[int], pictures: Mapping[int, Image.Image], path: Path
) -> None:
    """A row of test images for each concept, with their scores and any patch that scored so."""
    examples = survey.findings.examples
    shape = len(concepts), len(examples.row)
    with _figure(path, 1.6 + 1.3 * shape[1], 1.5 * shape[0]) as figure:
        for row, concept in zip(figure.subplots(*shape, squeeze=False), concepts, strict=True):
            name = wrapped(survey.concepts[concept], 18)
            row[0].set_ylabel(name, rotation=0, ha="right", va="center")
            columns = (column[:, concept].tolist() for column in examples)
            for axes, score, at, patch in zip(row, *columns, strict=True):
                _show(axes, picture := pictures[at])
                axes.set_xlabel(f"{score:.2f}", fontsize=8, labelpad=2)
                if patch >= 0:
                    x0, y0, x1, y1 = survey.patch_corners(picture.size)[patch]
                    box = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, ec="gold", lw=2)
                    axes.add_patch(box)


def plot_nonzero_weights(survey: Survey, key: str, path: Path) -> None:
    """How the head's weights are shared out among the classes."""
    counts = np.count_nonzero(survey.classifiers[key].linear.weight, axis=1)
    order = np.argsort(-counts, kind="stable")
    with _figure(path, 6.5, 3.6) as figure:
        axes = figure.subplots()
        if len(counts) <= _MOST_NAMED_CLASSES:
            axes.bar(range(len(counts)), counts[order], color=BLUE)
            names = [wrapped(survey.model.classes[label], 30, 1) for label in order]
            axes.set_xticks(
                range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor"
            )
        else:
            axes.stairs(counts[order], fill=True, color=BLUE)
            axes.set(xlabel="Classes, from the most weights to the fewest")
        axes.axhline(counts.mean(), c=GREY, ls="--", label=f"mean (NEC): {counts.mean():.3g}")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(ylabel="Non-zero weights")
        axes.legend(frameon=False)


def plot_path(survey: Survey, label: int, path: Path) -> None:
    """Against λ: the NEC before pruning, each head's accuracy, and one class's weights."""
    model, heads = survey.model, survey.model.heads
    lambdas = [head.lam for head in heads.values()]
    passed = model.provenance.path or CoefficientPath.of(
        (head.lam, np.asarray(head.weight)) for head in heads.values()
    )
    with _figure(path, 7.5, 6.5) as figure:
        nec, accuracy, weights = figure.subplots(3, sharex=True, height_ratios=(2, 2, 3))
        if model.provenance.path:
            nec.plot(passed.lambdas, passed.nec, c=BLUE)
        nec.plot(lambdas, [head.source_nec for head in heads.values()], "o", c=BLUE)
        nec.set(title="Regularisation path", ylabel="NEC before pruning")
        accuracy.plot(lambdas, [survey.metrics["anec"][str(key)] for key in heads], "o-", c=BLUE)
        accuracy.set(ylabel="Test accuracy")
        percent_axis(accuracy.yaxis)
        draw_weights(weights, passed, model.classes, model.concepts, label)


def _show(axes: Axes, picture: Image.Image) -> None:
    """Draw a picture, in coordinates that are fractions of it."""
    small = picture.copy()
    small.thumbnail((_SIDE, _SIDE))
    axes.imshow(small, extent=(0, 1, 1, 0), aspect=picture.height / picture.width)
    axes.set(xticks=[], yticks=[], frame_on=False)


@contextmanager
def _figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    with matplotlib.rc_context(
        {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
    ):
        yield (figure := Figure(figsize=(width, height), layout="constrained"))
        save_figure(figure, path, dpi=200)


@contextmanager
def editable_text() -> Iterator[None]:
    """SVG keeps text as text, and PDF embeds TrueType rather than the Type 3 that venues refuse."""
    with matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        yield
