"""A saved run, with the settings and the store that made it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.splits import Splits
from cbm_jax.errors import CbmError, argument
from cbm_jax.io import remote
from cbm_jax.io.columns import TableSettings
from cbm_jax.io.outputs import RUN_RECORD, Output
from cbm_jax.io.store.dataset import Sources
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.loading import splits_of
from cbm_jax.io.store.store import Store
from cbm_jax.io.store.truth import store_places, store_truth
from cbm_jax.methods import METHODS
from cbm_jax.methods.fitting import Experiment
from cbm_jax.methods.settings import validated
from cbm_jax.models.model import Model
from cbm_jax.runs import run_folder
from cbm_jax.runs.saving import load, recall_method

SAMPLE_STORE = Path(__file__).parents[1] / "sample" / "store"
_GIVEN = "a file given for this step"  # in place of an entry's name: the store does not keep it


@dataclass(frozen=True)
class Run:
    """Each part is read on first use. `moved_store` says where the store is, if that has moved."""

    path: Path
    moved_store: Path | None = None
    truth_file: Path | None = None
    places_file: Path | None = None

    @cached_property
    def record(self) -> Json:
        return run_folder.read_record(self.path)

    @cached_property
    def model(self) -> Model:
        return load(self.path)

    @cached_property
    def experiment(self) -> Experiment:
        recall_method(self.record)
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
        if features.origin.get("weights") != self.record["backbone"].get("weights"):
            raise CbmError(
                f"{features.path} was made again with other weights than those that {self.path} "
                f"was trained on. Restore it, or {run_folder.retrain()}."
            )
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

    @cached_property
    def truth(self) -> Entry | None:
        """True concept labels: those of `truth_file`, else the run's own, else the store's."""
        if self.truth_file:
            config, aside = self.record["config"], Path(self._scratch.name)
            table = validated(TableSettings, config.get("table", {}), str(self.path / "run.json"))
            majority = config.get("truth_majority")
            return store_truth(self.store, self.truth_file, aside, table, majority)
        return self.sources.truth or self.store.last_import("truth")

    @cached_property
    def places(self) -> Entry | None:
        """True places: those of `places_file`, else the run's own, else the store's."""
        if self.places_file:
            return store_places(self.store, self.places_file, Path(self._scratch.name))
        return self.sources.places or self.store.last_import("places")

    @cached_property
    def judged_splits(self) -> Splits:
        """Its data, with whatever true labels and places there are to judge it by."""
        return self.splits_with(**self._judges)

    @cached_property
    def _judges(self) -> dict[str, Entry | None]:
        labels = self.sources.labels or self.store.last_import("labels")
        return {"labels": labels, "truth": self.truth, "places": self.places}

    @property
    def has_concepts(self) -> bool:
        """Whether its outputs are named concepts, which true labels can judge."""
        return METHODS[self.experiment.method].has_concepts

    def judged_by(self, step: str) -> dict[str, str | None]:
        """By role, the names of the entries that would judge a step if it were done now."""
        if step != "evaluation":
            entries = {"truth": self.truth}
        else:
            entries = self._judges if self.has_concepts else {}
        files = {"truth": self.truth_file, "places": self.places_file}
        names = {role: entry.name if entry else None for role, entry in entries.items()}
        return {role: _GIVEN if files.get(role) else name for role, name in names.items()}

    def is_outdated(self, step: str) -> bool:
        """Whether a step's saved result was judged by labels or places that were since replaced."""
        if not (before := self.record.get("judged_by", {}).get(step)):
            return False
        pairs = ({before.get(role), now} for role, now in self.judged_by(step).items())
        return any(len(pair - {None, _GIVEN}) == 2 for pair in pairs)

    def output_of(self, step: str) -> Output:
        """Raises unless the step's files, and the report that shows them, can be written."""
        _ = self.record  # what is no run is called that
        Output(self.path, [run_folder.REPORT])
        return Output(self.path, run_folder.OF_STEP[step])

    @contextmanager
    def saving(self, step: str, warnings: list[str]) -> Iterator[Path]:
        """Yield a folder for a step's files. `run.json` notes its judges and its warnings."""
        with self.output_of(step).replacing() as draft:
            record = self._record_now()
            yield draft
            for key, value in {"judged_by": self.judged_by(step), "warnings": warnings}.items():
                record[key] = record.get(key, {}) | {step: value}
            run_folder.write_record(draft, record)
        self.record.update(record)

    def amend(self, changes: Json) -> None:
        """Change keys of `run.json`. The report is removed, as it shows some of them."""
        with Output(self.path, [run_folder.REPORT, RUN_RECORD]).replacing() as draft:
            run_folder.write_record(draft, self._record_now() | changes)

    def _record_now(self) -> Json:
        record = run_folder.read_record(self.path)
        if record["checkpoint"] != self.record["checkpoint"]:
            raise CbmError(f"{self.path} was trained again meanwhile. Run this command again.")
        return record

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
