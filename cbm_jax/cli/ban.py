"""`cbm ban`."""

from pathlib import Path
from typing import Annotated

import typer

import cbm_jax
from cbm_jax.cli import options as o


def ban(
    run: o.RunFolder,
    concepts: Annotated[list[str], typer.Argument(metavar="CONCEPT...", help="Those to remove.")],
    out: Annotated[Path, typer.Option(help="The folder for the new run.")],
    store: o.MovedStore = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Remove concepts from a run, and refit any heads."""
    from cbm_jax.errors import some
    from cbm_jax.io.files import read_json
    from cbm_jax.report.tables import metrics_table, percent
    from cbm_jax.runs.run_folder import METRICS

    narrower = cbm_jax.ban(run, concepts, out, store=store, overwrite=overwrite)
    o.show(metrics_table(read_json(out / METRICS)))
    if (run / METRICS).exists():
        before = read_json(run / METRICS)
        at = f" at NEC {before['nec']}" if narrower.heads else ""
        o.show(f"Before this ban: {percent(before['accuracy'])}{at}")
    o.show(f"The run without {some(narrower.provenance.banned)} is in {out}")
