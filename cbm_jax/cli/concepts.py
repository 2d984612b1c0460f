"""`cbm concepts`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from cbm_jax.data.concepts import read_concepts

app = typer.Typer(help="Work with concept lists.", no_args_is_help=True)


@app.command()
def show(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A per-class JSON or a flat list.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print a concept file as it was understood."""
    found = read_concepts(file)
    if as_json:
        typer.echo(json.dumps(asdict(found), indent=2, ensure_ascii=False))
        return
    layout = f"in {len(found.classes):,} classes" if found.classes else "in a flat list"
    typer.echo(f"{len(found.concepts):,} concepts {layout}")
    lines = [f"{name}: {' | '.join(own)}" for name, own in found.classes.items()]
    typer.echo("\n".join(lines or found.concepts))
