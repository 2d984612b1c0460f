"""A saved run, with the settings and the store that made it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, argument
from cbm_jax.io import remote
from cbm_jax.io.columns import TableSettings
from cbm_jax.io.store.attributes import newest_truth, store_truth
from cbm_jax.io.store.dataset import Sources, imported_labels, newest
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.loading import splits_of
from cbm_jax.io.store.places import store_places
from cbm_jax.io.store.store import Store
from cbm_jax.methods.experiment import Experiment
from cbm_jax.methods.settings import validated
from cbm_jax.models.base import Model
from cbm_jax.runs import run_folder
from cbm_jax.runs.saving import load

SAMPLE_STORE = Path(__file__).parents[1] / "sample" / "store"


@dataclass(frozen=True)
class Run:
    """Each part is read on first use. `moved_store` says where the store is, if that has moved."""

    path: Path
    moved_store: Path | None = None
    truth_file: Path | None = None
    places_file: Path | None = None
    truth_entry: Entry | None = None  # in place of `truth_file`, if that is in the store already

    @cached_property
    def record(self) -> Json:
        return run_folder.read_record(self.path)

    @cached_property
    def model(self) -> Model:
        return load(self.path)

    @cached_property
    def experiment(self) -> Experiment:
        settings = {k: v for k, v in self.record["config"].items() if k in Experiment.model_fields}
        return validated(Experiment, settings, str(self.path / "run.json"))

    @cached_property
    def store(self) -> Store:
        if self.record["store"] is None:
            raise CbmError(
                f"{self.path} was saved from Python, and has no store. Give cbm_jax.load(folder) "
                "and your data to the functions of the library, such as cbm_jax.evaluate."
            )
        rows = self.record["sources"]["rows"]
        location = recorded = self.moved_store or run_folder.store_of(self.path, self.record)
        assert location
        if self.moved_store is None and not Store.exists(location):
            location = SAMPLE_STORE  # a demo's store moves with the package
            if Store(location).digest != rows:
                raise CbmError(
                    f"The store of {self.path} is not at {recorded}. Give {argument('store')}."
                )
        if (store := Store.find(location, rows)) is None:
            raise CbmError(
                f"{location} has other rows than the store that {self.path} was trained on. To "
                f"test on other images, evaluate it with {argument('shifted')}."
            )
        return store

    @cached_property
    def sources(self) -> Sources:
        """The entries that it was trained on. All but the features may since have been deleted."""
        store = self.store
        names = {role: name for role, name in self.record["sources"].items() if role != "rows"}
        features = store.entry(names.pop("features"))
        kept = {role: name for role, name in names.items() if (store.folder / name).is_dir()}
        return Sources(store, features, **{k: store.entry(v) for k, v in kept.items()})

    @cached_property
    def splits(self) -> Splits:
        """The data that it was trained and tested on."""
        return self.splits_with()

    @property
    def test(self) -> ConceptData:
        return self.splits.require_test()

    def splits_with(self, **entries: Any) -> Splits:
        """That data, with other entries in some roles, as in `truth=…`."""
        if self.record["patches"]:
            self.sources.entry("patches")  # raises if they have been deleted
        if "tokens" in self.record["sources"]:
            self.sources.entry("tokens")
        return splits_of(self.sources._replace(**entries))

    def inputs(self, rows: np.ndarray, key: str | None = None) -> dict[str, Any]:
        """The arguments that make the model decide on these rows of the store by a classifier."""
        return self.model.arguments(self.test.with_(rows=rows), key)

    @cached_property
    def truth(self) -> Entry | None:
        """True concept labels: those of `truth_file`, else the run's own, else the store's."""
        if self.truth_file:
            config, aside = self.record["config"], Path(self._scratch.name)
            table = validated(TableSettings, config.get("table", {}), str(self.path / "run.json"))
            majority = config.get("truth_majority")
            return store_truth(self.store, self.truth_file, aside, table.columns, majority)
        return self.truth_entry or self.sources.truth or newest_truth(self.store)

    @cached_property
    def places(self) -> Entry | None:
        """True places: those of `places_file`, else the run's own, else the store's."""
        if self.places_file:
            return store_places(self.store, self.places_file, Path(self._scratch.name))
        return self.sources.places or newest(self.store, "places")

    @cached_property
    def judged_splits(self) -> Splits:
        """Its data, with whatever true labels and places there are to judge it by."""
        labels = self.sources.labels or imported_labels(self.store)
        return self.splits_with(labels=labels, truth=self.truth, places=self.places)

    @cached_property
    def _scratch(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(prefix="cbm-jax-")


def open_run(
    path: str | Path, data: object, store: str | Path | None, truth: str | Path | None = None
) -> Run:
    """The run at `path`, for a function that takes either a model with `data`, or a run."""
    if not isinstance(path, str | Path):
        raise CbmError(f"Give a model or a run's folder, not a {type(path).__name__}.")
    if data is not None:
        raise CbmError("A run has its own data. To use other `data`, give cbm.load(run).")
    return Run(
        remote.local_copy(path),
        remote.local_copy(store) if store else None,
        Path(truth) if truth else None,
    )


def refuse_run_arguments(**arguments: object) -> None:
    """Refuse the arguments that apply only to a run's folder, when a model was given."""
    if given := [name for name, value in arguments.items() if value is not None]:
        raise CbmError(f"{argument(given[0])} goes with a run's folder, and not with a model.")
