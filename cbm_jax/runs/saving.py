"""Models in folders: a description in `run.json`, and a checkpoint of plain named arrays."""

from pathlib import Path
from typing import Any

import jax

from cbm_jax.data.origin import Json, Origin
from cbm_jax.errors import CbmError, argument
from cbm_jax.io import remote
from cbm_jax.io.files import reading_saved
from cbm_jax.models import FAMILIES
from cbm_jax.models.base import Model
from cbm_jax.models.provenance import Provenance
from cbm_jax.runs import run_folder
from cbm_jax.solver.coefficient_path import CoefficientPath

_SETTINGS = ("method", "seed", "validation_share", "train", "head")


@remote.uploading()
def save(model: Model, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write a model to `folder`, from which `load` reads it. `model.save(folder)` does the same.

    Args:
        overwrite: replace a model or results that the folder holds.
    """
    path = remote.local_copy(folder)
    if not overwrite and run_folder.is_run(path):
        raise CbmError(
            f"{path} already holds a model. Name another folder, or pass "
            f"{argument('overwrite', True)}."
        )
    if not overwrite or path.is_file():
        run_folder.require_no_results(path)
    write_model(model, path, {})


def write_model(model: Model, path: Path, about_the_run: Json) -> None:
    """Write the model to a folder, replacing any that is there.

    `about_the_run` has what `run.json` says of the whole config and of the store, if any.
    """
    provenance, (description, arrays) = model.provenance, model.saved()
    record = {
        "config": provenance.settings,
        "versions": provenance.versions,
        "devices": [device.device_kind for device in jax.devices()],
        "store": None,
        "sources": {},
        "input": {"field": provenance.origin.field, "columns": provenance.origin.columns},
        "backbone": provenance.origin.backbone,
        "detector": provenance.detector,
        "patches": provenance.origin.patches,
        "training": provenance.training,
        **({"banned": list(provenance.banned)} if provenance.banned else {}),
        **about_the_run,
        "model": {"kind": model.kind, **description},
    }
    if provenance.path:
        arrays = arrays | {"path": provenance.path.to_arrays()}
    run_folder.write_run(path, record, arrays)


def load(run: str | Path) -> Model:
    """The model in a folder that `model.save` or a run wrote. Needs neither a store nor PyTorch.

    It is a `GatedModel` for `cf-cbm` and `cdm`, and a `ConceptModel` for the other methods.
    """
    path = remote.local_copy(run, without="store")
    record = run_folder.read_record(path)
    with reading_saved(path / "run.json", run_folder.retrain()):
        family, arrays = FAMILIES[record["model"]["kind"]], run_folder.read_arrays(path, record)
        return family.from_saved(record["model"], arrays, _provenance(record, arrays))


def _provenance(record: Json, arrays: dict[str, Any]) -> Provenance:
    # Runs from a store once said what they take only through the name of an entry.
    inputs = record.get("input") or {"field": record["sources"]["features"].partition("-")[0]}
    return Provenance(
        settings={key: value for key, value in record["config"].items() if key in _SETTINGS},
        training=record["training"],
        origin=Origin(backbone=record["backbone"], patches=record["patches"], **inputs),
        detector=record.get("detector"),
        banned=tuple(record.get("banned", ())),
        versions=record.get("versions", {}),
        path=CoefficientPath.from_arrays(arrays["path"]) if "path" in arrays else None,
    )
