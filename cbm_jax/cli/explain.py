"""`cbm explain`."""

from pathlib import Path
from typing import Annotated

import typer

from cbm_jax.cli import options as o


def explain(
    run: o.RunFolder,
    images: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Pictures to classify.")],
    nec: Annotated[int | None, typer.Option(help="The head to use. [default: 5]")] = None,
    top: Annotated[int, typer.Option(min=0, help="How many concepts to show.")] = 5,
    checkpoint: o.Checkpoint = None,
    device: o.Device = None,
) -> None:
    """Show a picture's class and the concepts that decided it."""
    from cbm_jax import load
    from cbm_jax.pipeline.explain import features_for
    from cbm_jax.report.tables import explanation_table

    explanations = load(run).explain(features_for(run, images, checkpoint, device), nec, top)
    for image, explanation in zip(images, explanations, strict=True):
        o.show(explanation_table(image.name, explanation))
        o.show("")
