"""The `cbm` command. Each module parses, calls the library and prints; heavy imports wait."""

import io
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import typer

from cbm_jax.cli import concepts, importing, plan, report, run, startup, studies
from cbm_jax.cli.parsing import Command, Group, as_flag
from cbm_jax.errors import CbmError, CbmWarning, arguments_spelled, keeping_warnings
from cbm_jax.io.remote import with_urls
from cbm_jax.progress import console, keep_talking

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.callback()(startup.cbm)
for command in (
    # A run, and what is done with one.
    run.demo,
    run.run,
    report.report,
    report.explain,
    report.audit,
    report.correct,
    report.ban,
    report.diff,
    report.grid,
    report.export,
    report.serve,
    report.verify,
    # Studies.
    studies.anec,
    studies.path,
    studies.sweep,
    studies.compare,
    studies.theory,
    # One stage at a time.
    plan.plan,
    importing.import_,
    run.annotate,
    run.embed,
    run.train,
    run.evaluate,
):
    app.command(command.__name__.removesuffix("_"), cls=Command)(command)
app.add_typer(concepts.app, name="concepts")


def main(args: Sequence[str] | None = None) -> None:
    """A user's mistake is one message and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        console.print(with_urls(f"Warning: {message}"), style="yellow")

    with warnings.catch_warnings(), arguments_spelled(as_flag):
        warnings.simplefilter("always", CbmWarning)
        warnings.showwarning = show
        try:
            with keep_talking(), keeping_warnings():
                app(args, prog_name="cbm")
        except (CbmError, OSError) as error:
            console.print(with_urls(f"Error: {error}"), style="red")
            sys.exit(2)
