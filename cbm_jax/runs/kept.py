"""The models that a comparison keeps. Each is a trained run, in `models/ROW/seed-N` of `out`."""

import csv
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cbm_jax.analyses.sweep import plan_sweep
from cbm_jax.analyses.trials import Point, label
from cbm_jax.errors import CbmError, warn
from cbm_jax.io.files import read_text, reading_saved
from cbm_jax.io.outputs import Output
from cbm_jax.io.store.dataset import Sources
from cbm_jax.models.families import FAMILIES
from cbm_jax.models.model import Model
from cbm_jax.runs import run_folder
from cbm_jax.runs.config import Config
from cbm_jax.runs.runs import describe_run
from cbm_jax.runs.saving import write_model

RUNS = "runs.csv"
_LONGEST_NAME = 100


@dataclass
class KeptModels:
    """Those of one row.

    Attributes:
        folders: for the `label` of each point's values, its folder within the config's `out`.
        sources: the entries that the row reads, unless it was given arrays.
    """

    config: Config
    folders: dict[str, str]
    sources: Sources | None = None

    @classmethod
    def of(cls, config: Config, folder: str, seeds: list[int]) -> "KeptModels":
        """Raises if anything but a comparison's model is in the way of one."""
        points = plan_sweep(config, {**config.sweep.grid, "seed": seeds}, folds=None)
        names = folder_names(label(point.values) for point in points)
        kept = cls(config, {values: f"models/{folder}/{name}" for values, name in names.items()})
        for path in map(kept._path, points):
            Output(path, run_folder.FILES)
            if _trial_in(path) is None:
                raise CbmError(
                    f"This would replace the run in {path}, which no comparison made. Move it, or "
                    "write somewhere else."
                )
        return kept

    def holding(self, point: Point, trial: str) -> str | None:
        return self.folders[label(point.values)] if _trial_in(self._path(point)) == trial else None

    def keep(self, point: Point, trial: str, model: Model) -> None:
        if type(model) not in FAMILIES.values():
            warn(f"The models are not kept. Call cbm.register_family({type(model).__name__}).")
            return
        path, about = self._path(point), {}
        if self.sources:
            changes = dict(point.experiment) | {"store": self.config.store_path, "out": path}
            about = describe_run(self.config.model_copy(update=changes), self.sources, [])
        write_model(model, path, about | {"trial": trial})

    def _path(self, point: Point) -> Path:
        return self.config.required("out") / self.folders[label(point.values)]


def _trial_in(path: Path) -> str | None:
    """Which trial the folder holds: "" if no whole run, and `None` if a run that is no trial."""
    with suppress(CbmError):
        return run_folder.read_record(path).get("trial")
    return ""


def folder_names(names: Iterable[str]) -> dict[str, str]:
    """For each name, one that any disk takes. They are distinct even where case is ignored."""
    folders: dict[str, str] = {}
    for name in names:
        folder = re.sub(r"[^\w.]+", "-", name)[:_LONGEST_NAME].strip("-.") or "row"
        while folder.casefold() in map(str.casefold, folders.values()):
            folder += "_"
        folders[name] = folder
    return folders


def first_models(comparison: Path) -> dict[str, Path]:
    """By the name of each row of a comparison, the folder of its first seed's model."""
    models: dict[str, Path] = {}
    with reading_saved(comparison / RUNS):
        for row in csv.DictReader(read_text(comparison / RUNS).splitlines()):
            if row.get("model"):
                models.setdefault(row["name"], comparison / row["model"])
    if not models:
        raise CbmError(f"The comparison in {comparison} has kept no model. Run it again.")
    return models
