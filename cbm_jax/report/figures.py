"""The papers' figures, in the format that the path's suffix names. Their text stays text."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from PIL import Image

from cbm_jax.drawing import BLUE, GREY, new_figure, percent_axis, wrapped
from cbm_jax.report.paths import draw_weights
from cbm_jax.report.survey import Survey
from cbm_jax.solver.history import CoefficientPath

_MOST_NAMED_CLASSES = 40
_SIDE = 480


def plot_top_images(
    survey: Survey, concepts: Sequence[int], pictures: Mapping[int, Image.Image], path: Path
) -> None:
    """A row of test images for each concept, with their scores and any patch that scored so."""
    examples = survey.findings.examples
    shape = len(concepts), len(examples.row)
    with new_figure(path, 1.6 + 1.3 * shape[1], 1.5 * shape[0], layout="constrained") as figure:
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
    with new_figure(path, 6.5, 3.6, layout="constrained") as figure:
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
    with new_figure(path, 7.5, 6.5, layout="constrained") as figure:
        nec, accuracy, weights = figure.subplots(3, sharex=True, height_ratios=(2, 2, 3))
        if model.provenance.path:
            nec.plot(passed.lambdas, passed.nec, c=BLUE)
        nec.plot(lambdas, [head.source_nec for head in heads.values()], "o", c=BLUE)
        nec.set(title="Regularisation path", ylabel="NEC before pruning")
        accuracy.plot(lambdas, [survey.results.scores[str(key)] for key in heads], "o-", c=BLUE)
        accuracy.set(ylabel=f"Test {model.task.score_name}")
        percent_axis(accuracy.yaxis)
        draw_weights(weights, passed, model.classes, model.concepts, label)


def _show(axes: Axes, picture: Image.Image) -> None:
    """Draw a picture, in coordinates that are fractions of it."""
    small = picture.copy()
    small.thumbnail((_SIDE, _SIDE))
    axes.imshow(small, extent=(0, 1, 1, 0), aspect=picture.height / picture.width)
    axes.set(xticks=[], yticks=[], frame_on=False)
