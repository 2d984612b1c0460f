"""Models in folders: a description in `run.json`, and a checkpoint of plain named arrays."""

from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NoReturn

import jax
from pydantic import ConfigDict

from cbm_jax.data.origin import Json, Origin
from cbm_jax.errors import CbmError, argument, warn
from cbm_jax.io import remote
from cbm_jax.io.files import reading_saved
from cbm_jax.io.outputs import Output
from cbm_jax.methods import METHODS, register_method
from cbm_jax.methods.base import Method, TrainSettings
from cbm_jax.models.families import from_saved, to_saved
from cbm_jax.models.model import Model
from cbm_jax.models.provenance import Provenance
from cbm_jax.runs import run_folder

_SETTINGS = ("method", "seed", "validation_share", "train", "head")


@remote.uploading()
def save(model: Model, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write a model to `folder`, from which `load` reads it. `model.save(folder)` does the same.

    Args:
        overwrite: replace a model or results that the folder holds.
    """
    require_no_model(path := remote.local_copy(folder), overwrite)
    write_model(model, path, {})


def require_no_model(path: Path, overwrite: bool) -> None:
    """Raise unless a model can be saved in this folder."""
    Output(path, run_folder.FILES)
    if not overwrite and (run_folder.is_run(path) or (path / run_folder.METRICS).exists()):
        raise CbmError(
            f"{path} already holds a model or results. Name another folder, or pass "
            f"{argument('overwrite', True)}."
        )


def write_model(model: Model, path: Path, about_the_run: Json) -> None:
    """Write the model to a folder, replacing any that is there.

    `about_the_run` has what `run.json` says of the whole config and of the store, if any.
    """
    provenance, (description, arrays) = model.provenance, to_saved(model)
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
        **({"method": _describe_method(provenance)} if provenance.method in METHODS else {}),
        **({"banned": list(provenance.banned)} if provenance.banned else {}),
        **about_the_run,
        "model": description,
    }
    run_folder.write_run(path, record, arrays)


def load(run: str | Path, *, layer: Any = None) -> Model:
    """The model in a folder that `model.save` or a run wrote. Needs neither a store nor PyTorch.

    Args:
        layer: if the concept layer was a Flax module of your own, one that is built like it. Its
            weights are saved, and its code is not.
    """
    path = remote.local_copy(run, without="store")
    record = run_folder.read_record(path)
    with reading_saved(path / "run.json", run_folder.retrain()):
        recall_method(record)
        METHODS.get(record["config"].get("method"))  # a method's file registers its family
        arrays = run_folder.read_arrays(path, record)
        model = from_saved(record["model"], arrays, _provenance(record, layer))
    if layer is not None and "module" not in record["model"]:
        raise CbmError(f"The model in {path} has no layer of your own. Leave out layer.")
    return model


def _provenance(record: Json, layer: Any) -> Provenance:
    # Runs from a store once said what they take only through the name of an entry.
    inputs = record.get("input") or {"field": record["sources"]["features"].partition("-")[0]}
    return Provenance(
        settings={key: value for key, value in record["config"].items() if key in _SETTINGS},
        training=record["training"],
        origin=Origin(backbone=record["backbone"], patches=record["patches"], **inputs),
        detector=record.get("detector"),
        banned=tuple(record.get("banned", ())),
        versions=record.get("versions", {}),
        given={} if layer is None else {"layer": layer},
    )


def _describe_method(provenance: Provenance) -> Json:
    """What the analyses ask of a method, for a process in which it is not registered."""
    method = METHODS[provenance.method]
    settings = method.settings.model_construct(**provenance.settings.get("train", {}))
    return {
        "needs": list(settings.needs),
        "ban_refusal": settings.ban_refusal,
        "has_concepts": method.has_concepts,
        "multilabel": method.multilabel,
        "learns_concept_labels": method.annotations is not None,
        "controls": list(method.controls),
    }


class _RecalledSettings(TrainSettings):
    """Those of a method that is known only from a saved run. They are taken as they were saved."""

    model_config = ConfigDict(extra="allow")


def recall_method(record: Json) -> None:
    """If the run's method is not registered, register what the run says of it.

    That serves for all but training, as the method's code is not saved.
    """
    name, facts = record["config"].get("method"), record.get("method", {})
    if name is None or (
        name in METHODS and not issubclass(METHODS[name].settings, _RecalledSettings)
    ):
        return

    class Settings(_RecalledSettings):
        @property
        def needs(self) -> tuple[str, ...]:
            return tuple(facts.get("needs", ()))

        @property
        def ban_refusal(self) -> str | None:
            return facts.get("ban_refusal")

    def refuse(*_: object) -> NoReturn:
        raise CbmError(f"To train {name}, call cbm_jax.register_method in this process first.")

    def leave_out(control: str, _: object) -> None:
        warn(f"{control!r} is left out, as the method {name} is not registered in this process.")

    labels = attrgetter("true_labels" if "truth" in facts.get("needs", ()) else "annotations")
    method = Method(
        settings=Settings,
        fit=refuse,
        has_concepts=facts.get("has_concepts", True),
        multilabel=facts.get("multilabel", False),
        annotations=labels if facts.get("learns_concept_labels") else None,
        controls={control: partial(leave_out, control) for control in facts.get("controls", ())},
    )
    register_method(name, method)
