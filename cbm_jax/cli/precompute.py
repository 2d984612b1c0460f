"""`cbm embed` and `cbm annotate`."""

from typing import TYPE_CHECKING, Annotated

import typer

from cbm_jax.cli import options as o
from cbm_jax.cli.startup import parse_part

if TYPE_CHECKING:
    from cbm_jax.io.store.entry import Entry

Shard = Annotated[str, typer.Option(metavar="I/N", help="Do one of N parts of the work, from 0.")]


def embed(
    file: o.ConfigFile = None,
    images: o.Images = None,
    store: o.Store = None,
    preset: o.Preset = None,
    method: o.Method = None,
    concepts: o.Concepts = None,
    backbone: o.Backbone = None,
    checkpoint: o.Checkpoint = None,
    device: o.Device = None,
    shard: Shard = "0/1",
    changes: o.Changes = None,
) -> None:
    """Store the embeddings that a method needs: of images, crops, patches or concepts.

    Crops are cut from detections, so they are embedded only after `cbm annotate`.
    """
    from cbm_jax.runs import fill

    data = {"images": images, "concepts": concepts, "store": store, "method": method}
    model = {"preset": preset, "backbone": backbone, "checkpoint": checkpoint, "device": device}
    config = o.configure(file, changes, **data, **model)
    for entry in fill.embed(config, parse_part(shard, "--shard")):
        _report(entry)


def annotate(
    file: o.ConfigFile = None,
    images: o.Images = None,
    concepts: o.Concepts = None,
    store: o.Store = None,
    preset: o.Preset = None,
    method: o.Method = None,
    detector: o.Detector = None,
    prompts: o.Prompts = None,
    device: o.Device = None,
    shard: Shard = "0/1",
    changes: o.Changes = None,
) -> None:
    """Store a detector's boxes of concepts in images."""
    from cbm_jax.runs import fill

    model = {"preset": preset, "detector": detector, "prompts": prompts, "device": device}
    config = o.configure(
        file, changes, images=images, concepts=concepts, store=store, method=method, **model
    )
    _report(fill.Stages(config, parse_part(shard, "--shard")).annotate())


def _report(entry: "Entry | None") -> None:
    pending = "This shard is done. The last one to finish completes the entry."
    typer.echo(f"{entry.path}: {entry.summary()}" if entry else pending)
