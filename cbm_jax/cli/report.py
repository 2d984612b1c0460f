"""The commands that take a finished run, and look into it or make something of it."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

import cbm_jax
from cbm_jax.cli import options as o
from cbm_jax.errors import CbmError
from cbm_jax.extras import needs_extra

Format = StrEnum("Format", "text json csv")
FigureFormat = StrEnum("FigureFormat", "png svg pdf")
Paths = Annotated[
    list[Path], typer.Argument(metavar="PATH...", help="Pictures, or folders of them.")
]
Head = Annotated[str | None, typer.Option(metavar="N|dense", help="The head to use. [default: 5]")]
On = Annotated[
    list[str] | None, typer.Option(metavar="CONCEPT", help="Take it as present. Repeatable.")
]
Off = Annotated[
    list[str] | None, typer.Option(metavar="CONCEPT", help="Take it as absent. Repeatable.")
]


def explain(
    run: o.RunFolder,
    paths: Paths,
    nec: Head = None,
    top: Annotated[int, typer.Option(min=0, help="How many concepts to show.")] = 5,
    on: On = None,
    off: Off = None,
    as_evidence: Annotated[
        bool | None,
        typer.Option(
            "--as-evidence/--as-scores",
            help="Weigh --on and --off, or overwrite scores. [default: weigh, given true labels]",
        ),
    ] = None,
    versus: Annotated[
        str | None,
        typer.Option(metavar="CLASS|runner-up", help="Explain the gap to this class."),
    ] = None,
    flip: Annotated[
        bool, typer.Option("--flip", help="Find the fewest concept changes that alter the class.")
    ] = False,
    to: Annotated[
        str | None, typer.Option(metavar="CLASS", help="Flip to this class, or flip this label.")
    ] = None,
    form: Annotated[Format, typer.Option("--format", help="Of standard output.")] = Format.text,
    figures: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Draw each decision into this folder.")
    ] = None,
    figure_format: Annotated[FigureFormat, typer.Option(help="Of --figures.")] = FigureFormat.png,
    checkpoint: o.Checkpoint = None,
    device: o.Device = None,
) -> None:
    """Show pictures' classes and the concepts that decided them."""
    from cbm_jax.report.explanations import as_csv, as_json, as_terminal
    from cbm_jax.runs.explain import Figures, Question, explain_files, picture_files
    from cbm_jax.runs.reopening import Run

    opened = Run(run)
    question = Question(_parse_head(nec), top, flip=flip, to=to, versus=versus)
    question = question.checked(opened.model, on or [], off or []).with_evidence(
        opened, as_evidence
    )
    files = picture_files(paths)
    drawing = figures and Figures(opened.model, files, figures, figure_format)
    decisions = explain_files(opened, files, question, checkpoint, device)
    if form == Format.text:
        for decision in decisions:
            o.show(as_terminal(decision))
    else:
        print((as_json if form == Format.json else as_csv)(decisions), end="")
    if drawing:
        drawing.draw(decisions)


def _parse_head(text: str | None) -> int | Literal["dense"] | None:
    if text is None:
        return None
    if text == "dense":
        return "dense"
    if not text.isdecimal():
        raise CbmError(f"--nec takes one number, or dense, not {text!r}.")
    return int(text)


Figures = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Also save the papers' figures in this folder.")
]
Suffix = Annotated[
    FigureFormat | None,
    typer.Option("--format", help="Of the figures. [default: png]"),
]
ShownHead = Annotated[int | None, typer.Option(help="The head that the figures show. [default: 5]")]
Image = Annotated[
    str | None,
    typer.Option(metavar="ID", help="Whose decision to draw. [default: the first test image]"),
]
ShownConcepts = Annotated[
    list[str] | None,
    typer.Option(
        "--concept",
        metavar="NAME",
        help="Whose top images to draw. Repeatable. [default: the six with the most weight]",
    ),
]


def report(
    run: o.RunFolder,
    store: o.MovedStore = None,
    figures: Figures = None,
    suffix: Suffix = None,
    nec: ShownHead = None,
    image: Image = None,
    concepts: ShownConcepts = None,
) -> None:
    """Write a run's report.html again, and save its figures."""
    from cbm_jax.runs import reports
    from cbm_jax.runs.reopening import Run

    choices = {"--format": suffix, "--nec": nec, "--image": image, "--concept": concepts or None}
    if figures is None and (given := [k for k, v in choices.items() if v is not None]):
        raise CbmError(f"{given[0]} goes with --figures DIR.")
    opened = Run(run, store)
    metrics = reports.saved_metrics(opened)
    if figures:
        chosen = (suffix or FigureFormat.png, nec, image, concepts or ())
        paths = reports.write_figures(opened, metrics, figures, *chosen)
        o.show(f"The figures are in {figures}: {', '.join(path.name for path in paths)}")
    o.show(f"The report is {reports.write_run_report(opened, metrics)}")


Labels = Annotated[
    str | None,
    typer.Option(metavar="ENTRY", help="Judge by these detections of the store, not the run's."),
]


def audit(
    run: o.RunFolder,
    truth: o.Truth = None,
    labels: Labels = None,
    store: o.MovedStore = None,
    hide_in_photos: Annotated[
        bool,
        typer.Option("--hide-in-photos", help="Paint over concepts' places. Runs the backbone."),
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Tell a run's real concepts from renamed class logits."""
    from cbm_jax.analyses.audit.verdict import audit_table

    result = cbm_jax.audit(
        run, truth=truth, labels=labels, store=store, hide_in_photos=hide_in_photos
    )
    o.show(
        json.dumps(result.to_json(), indent=2, ensure_ascii=False)
        if as_json
        else audit_table(result)
    )


def correct(
    run: o.RunFolder,
    truth: o.Truth = None,
    nec: Head = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the random order.")] = 0,
    by_group: Annotated[
        bool, typer.Option("--by-group", help="Correct all the values of an attribute at once.")
    ] = False,
    store: o.MovedStore = None,
) -> None:
    """Accuracy as concepts are set to their true values."""
    from cbm_jax.analyses.corrections.display import corrections_table
    from cbm_jax.runs.run_folder import CORRECTIONS, CORRECTIONS_PLOT

    result = cbm_jax.correct(
        run, truth, nec=_parse_head(nec), seed=seed, by_group=by_group, store=store
    )
    o.show(corrections_table(result))
    o.show(f"{CORRECTIONS} and {CORRECTIONS_PLOT} are in {run}")


def ban(
    run: o.RunFolder,
    concepts: Annotated[list[str], typer.Argument(metavar="CONCEPT...", help="Those to remove.")],
    out: Annotated[Path, typer.Option(help="The folder for the new run.")],
    store: o.MovedStore = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Remove concepts from a run, and refit any heads."""
    from cbm_jax.analyses.banning import what_is_left
    from cbm_jax.drawing import percent, sentences
    from cbm_jax.errors import some
    from cbm_jax.io.files import read_json
    from cbm_jax.report.results import Results
    from cbm_jax.runs.run_folder import METRICS

    narrower = cbm_jax.ban(run, concepts, out, store=store, overwrite=overwrite)
    o.show(Results(read_json(out / METRICS)))
    if (run / METRICS).exists():
        before = read_json(run / METRICS)
        at = f" at NEC {before['nec']}" if narrower.necs else ""
        o.show(f"Before this ban: {percent(before['accuracy'])}{at}")
    o.show(sentences(what_is_left(narrower)))
    o.show(f"The run without {some(narrower.provenance.banned)} is in {out}")


def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The earlier run's folder.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The later run's folder.")],
    nec: Head = None,
    store: o.MovedStore = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with every row.")] = False,
) -> None:
    """List the classes and photos that got worse."""
    changes = cbm_jax.diff(old, new, nec=_parse_head(nec), store=store)
    o.show(json.dumps(changes.to_json(), indent=2, ensure_ascii=False) if as_json else changes)


def grid(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Runs, or a comparison.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .png, .pdf or .svg.")],
    images: Annotated[
        list[str] | None,
        typer.Option(
            "--image",
            metavar="ID|PATH",
            help="A test image, or another photo. Repeatable. [default: four test images]",
        ),
    ] = None,
    nec: Head = None,
    top: Annotated[int, typer.Option(min=0, help="How many concepts to show.")] = 5,
    store: o.MovedStore = None,
) -> None:
    """Draw several photos' explanations, run beside run."""
    path = cbm_jax.plot_grid(runs, out, images or (), nec=_parse_head(nec), top=top, store=store)
    o.show(f"The figure is {path}")


def export(
    run: o.RunFolder,
    out: Annotated[Path, typer.Option(help="The folder for the files.")],
    activations: Annotated[
        bool, typer.Option(help="Also write the ANEC-evaluator's folder, where NEC applies.")
    ] = True,
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Write model.onnx instead: from a photo to its reasons.")
    ] = False,
    nec: Head = None,
    backbone: Annotated[
        bool, typer.Option(help="Without it, model.onnx takes features in place of a photo.")
    ] = True,
    checkpoint: o.Checkpoint = None,
    store: o.MovedStore = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Write a run's model in files that other tools read."""
    from cbm_jax.runs import exports
    from cbm_jax.runs.reopening import Run

    if onnx:
        with needs_extra("onnx", "--onnx"):
            import onnxscript  # noqa: F401  PyTorch would miss it only after loading a backbone

            from cbm_jax.deploy.export import export_onnx
        path = export_onnx(Run(run, store), out, _parse_head(nec), backbone, checkpoint, overwrite)
        o.show(f"In {out}: {path.name}, which gives what the library gives")
        return
    choices = {"--nec": nec, "--no-backbone": not backbone, "--checkpoint": checkpoint}
    if given := [name for name, value in choices.items() if value]:
        raise CbmError(f"{given[0]} goes with --onnx.")
    written = exports.export(Run(run, store), out, activations, overwrite)
    o.show(f"In {out}: {', '.join(written)}")


def serve(
    folder: Annotated[
        Path, typer.Argument(metavar="EXPORT", help="A model.onnx, or the folder that holds it.")
    ],
    host: Annotated[
        str, typer.Option(help="The address to listen on. Others reach 0.0.0.0 with no password.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    max_megabytes: Annotated[int, typer.Option(min=1, help="Of an uploaded file.")] = 25,
    max_megapixels: Annotated[int, typer.Option(min=1, max=80, help="Of a photo.")] = 50,
) -> None:
    """Serve an ONNX export, as a page and a JSON endpoint."""
    with needs_extra("serve", "cbm serve"):
        from cbm_jax.deploy import server

    server.serve(folder, host, port, max_megabytes, max_megapixels)


def verify(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A store, a run or an export.")],
    add: Annotated[
        bool, typer.Option("--add", help="Give checksums to the files that have none.")
    ] = False,
) -> None:
    """Check every saved file against its checksum."""
    found = cbm_jax.verify(folder, add=add)
    if found.damaged:
        raise CbmError(
            "\n".join([*found.damaged, f"{len(found.intact):,} other files are intact."])
        )
    if found.intact:
        o.show(f"{len(found.intact):,} files are intact.")
    if found.unchecked:
        o.show(
            f"{len(found.unchecked):,} files have no checksum. To add them: "
            f"cbm verify {folder} --add"
        )
