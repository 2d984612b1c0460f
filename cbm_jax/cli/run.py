"""The commands that make a run: `demo` and `run`, and the stages of that one at a time."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cbm_jax.cli import options as o
from cbm_jax.cli.startup import parse_part
from cbm_jax.errors import CbmError, CbmWarning, some
from cbm_jax.methods import METHOD_FOR_PHOTOS

if TYPE_CHECKING:
    from cbm_jax.io.store.entry import Entry
    from cbm_jax.runs.config import Config

Shard = Annotated[str, typer.Option(metavar="I/N", help="Do one of N parts of the work, from 0.")]


def demo(
    out: o.Out = None,
    method: o.Method = None,
    changes: o.Changes = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Train, test and explain on the built-in sample, offline."""
    from cbm_jax.report.explanations import explanation_table
    from cbm_jax.report.results import Results
    from cbm_jax.runs import runs
    from cbm_jax.runs.reopening import SAMPLE_STORE, Run

    config = o.configure(None, changes, store=SAMPLE_STORE, out=out, method=method)
    if out is None:
        name = "demo" if config.method == METHOD_FOR_PHOTOS else f"demo-{config.method}"
        config = config.model_copy(update={"out": Path("runs", name)})
    with warnings.catch_warnings():  # of the sample, which the user cannot mend: it is said below
        warnings.filterwarnings("ignore", r"Dropped 1 of 105 concepts", CbmWarning)
        metrics = runs.run_config(config, overwrite)
    run = Run(config.required("out"))
    how = "concepts model-labelled by OWL-ViT" if run.sources.labels else "a model's concept lists"
    o.show(f"\n1,000 Fashion-MNIST images, with {how}")
    if dropped := run.model.provenance.training.get("dropped_concepts"):
        o.show(f"Left out, for want of examples: {some(dropped)}")
    o.show("")
    o.show(Results(metrics))

    rows = run.test.rows[:1]
    (explanation,) = run.model.explain(run.test[:1])
    o.show("")
    o.show(explanation_table(run.store.rows["id"][rows[0]].as_py(), explanation))
    o.show(f"\nThe run is in {config.out}. Open its report.html in a browser.")


@o.with_config(
    "images concepts truth places out store preset method "
    "backbone checkpoint detector prompts device nec seed"
)
def run(config: "Config", overwrite: o.Overwrite = False) -> None:
    """From photos to a tested model, skipping what is done."""
    from cbm_jax.report.results import Results
    from cbm_jax.runs import runs

    o.show(Results(runs.run_config(config, overwrite)))
    o.show(f"The run is in {config.out}. Open its report.html in a browser.")


@o.with_config("store out method nec seed")
def train(config: "Config", overwrite: o.Overwrite = False) -> None:
    """Fit the concept layer and its heads on a store."""
    from cbm_jax.runs import runs

    model = runs.train_config(config, overwrite).model
    o.show(f"{model} is in {config.out}. Test it with: cbm evaluate {config.out}")


def evaluate(
    run: o.RunFolder,
    store: o.MovedStore = None,
    truth: o.Truth = None,
    places: o.Places = None,
    baselines: Annotated[
        bool, typer.Option(help="Also fit a random CBL and a dense probe.")
    ] = True,
    shifted: Annotated[
        Path | None, typer.Option(metavar="STORE", help="Test on this store's images instead.")
    ] = None,
    all_rows: Annotated[
        bool, typer.Option("--all-rows", help="Use every split of --shifted, not just its test.")
    ] = False,
) -> None:
    """Test a run, and write its metrics and report."""
    from cbm_jax.report.results import Results
    from cbm_jax.runs import runs
    from cbm_jax.runs.reopening import Run
    from cbm_jax.runs.shifted import shifted_test

    if shifted is None:
        if all_rows:
            raise CbmError("--all-rows goes with --shifted STORE.")
        o.show(Results(runs.evaluate_run(Run(run, store, truth, places), baselines)))
        return
    if truth or places:
        option = "--truth" if truth else "--places"
        raise CbmError(f"{option} is of the run's own images, so it cannot go with --shifted.")
    metrics = shifted_test(Run(run), shifted, all_rows)
    o.show(Results(metrics))
    o.show(f"On {metrics['images']:,} {'' if all_rows else 'test '}images of {shifted}")


@o.with_config("images store preset method concepts backbone checkpoint device")
def embed(config: "Config", shard: Shard = "0/1") -> None:
    """Store the embeddings that a method needs: of images, crops, patches or concepts.

    Crops are cut from detections, so they are embedded only after `cbm annotate`.
    """
    from cbm_jax.runs import fill

    for entry in fill.embed(config, parse_part(shard, "--shard")):
        _show_entry(entry)


@o.with_config("images concepts store preset method detector prompts device")
def annotate(config: "Config", shard: Shard = "0/1") -> None:
    """Store a detector's boxes of concepts in images."""
    from cbm_jax.runs import fill

    _show_entry(fill.Stages(config, parse_part(shard, "--shard")).annotate())


def _show_entry(entry: "Entry | None") -> None:
    pending = "This shard is done. The last one to finish completes the entry."
    typer.echo(f"{entry.path}: {entry.summary()}" if entry else pending)
