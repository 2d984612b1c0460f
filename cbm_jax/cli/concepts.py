"""`cbm concepts`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from cbm_jax.cli import options as o
from cbm_jax.cli.parsing import Command
from cbm_jax.io.concepts import read_concepts

app = typer.Typer(help="Work with concept lists.", no_args_is_help=True)


@app.command(cls=Command)
def show(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A per-class JSON or a flat list.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print a concept file as it was understood."""
    found = read_concepts(file)
    if as_json:
        content = {"concepts": found.concepts, "classes": found.classes}
        typer.echo(json.dumps(content, indent=2, ensure_ascii=False))
        return
    layout = f"in {len(found.classes):,} classes" if found.classes else "in a flat list"
    typer.echo(f"{len(found.concepts):,} concepts {layout}")
    lines = [f"{name}: {' | '.join(listed)}" for name, listed in found.classes.items()]
    typer.echo("\n".join(lines or found.concepts))


@app.command(cls=Command)
def propose(
    classes: Annotated[
        Path, typer.Argument(metavar="CLASSES", help="A list of class names, or an image folder.")
    ],
    out: Annotated[Path, typer.Option(help="The JSON file to write.")],
    model: Annotated[
        str | None,
        typer.Option(
            help="A chat model: a hub name, a folder, or its name at --endpoint. "
            "[default: Qwen/Qwen3-4B-Instruct-2507]"
        ),
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="An OpenAI-compatible server. Its key goes in CBM_JAX_API_KEY."
        ),
    ] = None,
    subject: Annotated[
        str | None, typer.Option(help="What the photos are of, as in 'birds'.")
    ] = None,
    questions: Annotated[
        str, typer.Option(help="What to ask about each class.")
    ] = "features,surroundings,categories",
    samples: Annotated[int, typer.Option(min=1, help="Replies to each question.")] = 2,
    max_tokens: Annotated[int, typer.Option(min=1, help="Of a reply.")] = 256,
    max_length: Annotated[int, typer.Option(min=1, help="Of a concept, in characters.")] = 30,
    text_encoder: Annotated[
        str,
        typer.Option(help="Judges likeness: a sentence model, LIBRARY:MODEL, paper or none."),
    ] = "sentence-transformers/all-mpnet-base-v2",
    class_cutoff: Annotated[
        float | None, typer.Option(min=0, max=1, help="Drop what is this similar to a class.")
    ] = None,
    concept_cutoff: Annotated[
        float | None, typer.Option(min=0, max=1, help="Merge concepts that are this similar.")
    ] = None,
    parallel: Annotated[int, typer.Option(min=1, help="Questions asked at once.")] = 8,
    timeout: Annotated[
        float, typer.Option(min=0.01, max=86400, help="Seconds that --endpoint may be silent.")
    ] = 120,
    device: o.Device = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Ask a language model for each class's concepts, and filter them.

    Replies are kept, so a rerun with other filters asks nothing again.
    """
    from cbm_jax.precompute.proposals.filters import apply_filters, open_likeness
    from cbm_jax.runs import proposals

    proposals.require_free(out, overwrite)
    names = proposals.class_names(classes, subject)
    requests = proposals.requests_for(names, questions, subject, samples, max_tokens)
    asked = proposals.language_model(model, endpoint, device, timeout, parallel)
    likeness = open_likeness(text_encoder, class_cutoff, concept_cutoff, device)
    proposal = apply_filters(proposals.gather(asked, requests), max_length, likeness)
    o.show(proposals.proposal_tables(proposal))
    proposals.save(proposal.lists, out, overwrite)
    sizes = [len(listed) for listed in proposal.lists.values()]
    o.show(f"Wrote {out}: {min(sizes):,} to {max(sizes):,} concepts a class.")
