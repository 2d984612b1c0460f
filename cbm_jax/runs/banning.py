"""`ban`, of a model or of a run's folder."""

from collections.abc import Iterable
from pathlib import Path

from cbm_jax.analyses.banning import ban_concepts, check_ban
from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.errors import CbmError, argument, keeping_warnings, warnings_from_now
from cbm_jax.io import remote
from cbm_jax.io.outputs import Output, another_folder
from cbm_jax.models.base import Model
from cbm_jax.runs import run_folder
from cbm_jax.runs.checkpoints import resumable
from cbm_jax.runs.claims import claimed
from cbm_jax.runs.reopening import Run, open_run, refuse_run_arguments
from cbm_jax.runs.runs import evaluate_run, with_warnings
from cbm_jax.runs.saving import require_no_model, write_model
from cbm_jax.training.checkpoints import Checkpoints


@remote.uploading()
@keeping_warnings()
def ban(
    run: str | Path | Model,
    concepts: str | Iterable[str],
    out: str | Path | None = None,
    *,
    data: ConceptData | Splits | None = None,
    store: str | Path | None = None,
    overwrite: bool = False,
) -> Model:
    """A model without some concepts. `run` is not changed.

    Sparse heads are fitted again at the same NECs, on the same concept layer. A gated model loses
    those gates, as if they were always shut, and keeps its other weights.

    Args:
        run: a model, or a run's folder.
        concepts: the names of those to remove.
        out: a folder for the result. A run needs one, and is tested there.
        data: for a model with sparse heads, the data that it was trained on.
        store: where the run's store is, if it has moved.
        overwrite: replace what `out` holds.

    Examples:
        >>> cbm.ban(model, ["ruler"], data=train).concepts
        ['red wings', 'crest', 'long tail']
    """
    names = [concepts] if isinstance(concepts, str) else list(concepts)
    if isinstance(run, Model):
        refuse_run_arguments(store=store)
        splits = data if data is None or isinstance(data, Splits) else Splits(train=data)
        if out is not None:
            require_no_model(remote.local_copy(out), overwrite)
        narrower = _narrowed(run, names, splits)
        if out is not None:
            narrower.save(out, overwrite=overwrite)
        return narrower
    if out is None:
        raise CbmError(f"A ban makes a new run. Name its folder as {argument('out')}.")
    source, out = open_run(run, data, store), remote.local_copy(out)
    check_ban(source.model, names)
    _require_room(out, source.path, overwrite)
    about_the_run = {
        "config": source.record["config"] | {"out": remote.location_of(out)},
        "store": run_folder.way_to(source.store.path, out),
        "sources": source.record["sources"],
        "digests": source.record.get("digests", {}),
        "warnings": {"data": source.record.get("warnings", {}).get("data", [])},
    }
    with claimed(out):
        with resumable(out) as checkpoints:
            of_ban = checkpoints.about(source.record["checkpoint"], sorted(names))
            narrower = _narrowed(source.model, names, source.splits, of_ban)
            write_model(narrower, out, about_the_run)
        evaluate_run(Run(out, source.store.path), source.record["config"]["baselines"])
    return narrower


def _narrowed(
    model: Model, names: list[str], splits: Splits | None, checkpoints: Checkpoints | None = None
) -> Model:
    earlier, warnings = model.provenance.training.get("warnings", []), warnings_from_now()
    narrower = ban_concepts(model, names, splits, checkpoints)
    return with_warnings(narrower, list(dict.fromkeys([*earlier, *warnings()])))


def _require_room(out: Path, source: Path, overwrite: bool) -> None:
    if out.resolve() == source.resolve():
        raise CbmError(f"A ban makes a new run. Name another {argument('out')} than {source}.")
    if not overwrite and run_folder.is_run(out):
        record = Run(out).record
        is_unfinished_ban = "banned" in record and not (out / run_folder.METRICS).exists()
        if not (is_unfinished_ban and record["store"]):
            raise CbmError(f"{out} already holds a run. {another_folder()}")
    Output(out, run_folder.FILES, overwrite)
