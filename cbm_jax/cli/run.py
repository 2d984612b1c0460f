"""`cbm run`, `cbm train` and `cbm evaluate`."""

from typing import Annotated

import typer

from cbm_jax.cli import options as o


def run(
    file: o.ConfigFile = None,
    images: o.Images = None,
    concepts: o.Concepts = None,
    out: o.Out = None,
    store: o.Store = None,
    preset: o.Preset = None,
    method: o.Method = None,
    backbone: o.Backbone = None,
    checkpoint: o.Checkpoint = None,
    detector: o.Detector = None,
    prompts: o.Prompts = None,
    device: o.Device = None,
    nec: o.Nec = None,
    seed: o.Seed = None,
    changes: o.Changes = None,
    overwrite: o.Overwrite = False,
) -> None:
    """From photos to a tested model, skipping what is done."""
    from cbm_jax.pipeline import runs
    from cbm_jax.report.tables import anec_table

    data = {"images": images, "concepts": concepts, "out": out, "store": store}
    models = {"backbone": backbone, "checkpoint": checkpoint, "detector": detector}
    rest = {"preset": preset, "method": method, "prompts": prompts, "device": device}
    config = o.configure(file, changes, **data, **models, **rest, nec=nec, seed=seed)
    o.show(anec_table(runs.run(config, overwrite)))
    o.show(f"The run is in {config.out}")


def train(
    file: o.ConfigFile = None,
    store: o.Store = None,
    out: o.Out = None,
    method: o.Method = None,
    nec: o.Nec = None,
    seed: o.Seed = None,
    changes: o.Changes = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Fit the concept layer and its heads on a store."""
    from cbm_jax.pipeline import fill, runs

    config = o.configure(file, changes, store=store, out=out, method=method, nec=nec, seed=seed)
    model, _, _ = runs.train(config, fill.stored_sources(config), overwrite)
    o.show(f"{model} is in {config.out}. Test it with: cbm evaluate {config.out}")


def evaluate(
    run: o.RunFolder,
    store: o.Store = None,
    baselines: Annotated[
        bool, typer.Option(help="Also fit a random CBL and a dense probe.")
    ] = True,
) -> None:
    """Test a run, and write its metrics and plot.

    Give --store only if the run's store has moved.
    """
    from cbm_jax.pipeline import runs
    from cbm_jax.report.tables import anec_table

    o.show(anec_table(runs.evaluate(run, store, baselines)))
