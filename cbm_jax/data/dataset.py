"""What one experiment reads from a store: its entries, and its rows by split."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cbm_jax.data.entry import Entry, Record
from cbm_jax.data.splits import stratified_fold, stratified_holdout
from cbm_jax.data.store import Store
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, some, warn


class Sources(NamedTuple):
    store: Store
    features: Entry
    labels: Entry | None = None  # detections, or imported concept labels
    crops: Entry | None = None

    def identity(self) -> Record:
        """Names the rows and the entries, wherever the store is."""
        entries = {"features": self.features, "labels": self.labels, "crops": self.crops}
        return {"rows": self.store.digest} | {k: e.name if e else None for k, e in entries.items()}


class Wanted(NamedTuple):
    """An entry by `name`, or else by what its recipe must say."""

    name: str | None = None
    recipe: Mapping[str, Any] = {}

    def matches(self, entry: Entry) -> bool:
        if self.name:
            return entry.name == self.name
        return all(entry.recipe.get(key) == value for key, value in self.recipe.items())


ANY = Wanted()


def find_sources(
    store: Store, features: Wanted = ANY, labels: Wanted = ANY, crops: int | None = None
) -> Sources:
    """The store's one wanted entry of each kind. Of crops, `crops` an image or else the most."""
    found = choose_entry(store, ("features",), features, "use.features")
    if found is None:
        raise CbmError(f"{store.path} has no features yet. Run `cbm embed` or `cbm import`.")
    marked = choose_entry(store, ("detections", "labels"), labels, "use.labels")
    recipe = {"features": found.name, "detections": marked.name if marked else None}
    wanted = Wanted(None, recipe if crops is None else recipe | {"per_image": crops})
    cut = filter(wanted.matches, store.entries("crops"))
    return Sources(
        store, found, marked, max(cut, key=lambda e: e.recipe["per_image"], default=None)
    )


def choose_entry(store: Store, kinds: tuple[str, ...], wanted: Wanted, key: str) -> Entry | None:
    """`None` if the store has no entry of these kinds. `key` is the setting that names one."""
    entries = store.entries(*kinds)
    matching = [entry for entry in entries if wanted.matches(entry)]
    if len(matching) == 1 or not (entries or wanted.name):
        return next(iter(matching), None)
    asked = f"named {wanted.name!r}" if wanted.name else f"with the {some(wanted.recipe)} asked for"
    problem = f"several sets of {kinds[0]}" if matching else f"no {kinds[0]} {asked}"
    listed = "".join(
        f"\n  {entry.name}: {entry.summary()}, made {time.ctime(entry.path.stat().st_mtime)}"
        for entry in entries
    )
    raise CbmError(f"{store.path} has {problem}. Choose one with --set {key}=NAME.{listed}")


class Split(NamedTuple):
    rows: np.ndarray  # in the store
    features: Table
    y: np.ndarray  # indices into the store's classes


@dataclass(frozen=True, eq=False)
class Dataset:
    """Validates on a fold of the training rows, else the store's own rows, else a share."""

    sources: Sources
    seed: int = 0
    validation_share: float = 0.1
    fold: tuple[int, int] | None = None  # which, of how many

    @cached_property
    def train(self) -> Split:
        rows = np.setdiff1d(self._readable("train"), self.val.rows)
        classes = self.sources.store.classes
        if absent := sorted(set(range(len(classes))) - set(self.sources.store.labels[rows])):
            raise CbmError(f"No training image of {some(classes[i] for i in absent)} is readable.")
        return self._split(rows)

    @cached_property
    def val(self) -> Split:
        rows = self._readable(
            "val" if self.sources.store.sizes["val"] and not self.fold else "train"
        )
        labels = self.sources.store.labels[rows]
        if self.fold:
            rows = rows[stratified_fold(labels, *self.fold, seed=self.seed)]
        elif not self.sources.store.sizes["val"]:
            rows = rows[stratified_holdout(labels, self.validation_share, self.seed)]
        if not len(rows):
            raise CbmError("No image is left for validation. Each class needs at least two.")
        return self._split(rows)

    @cached_property
    def test(self) -> Split:
        if not len(rows := self._readable("test")):
            raise CbmError(f"No test image in {self.sources.store.path} is readable.")
        return self._split(rows)

    @cached_property
    def _is_readable(self) -> np.ndarray:
        readable = np.asarray(self.sources.features.array("readable"))
        if not readable.all():
            ids = self.sources.store.rows["id"].filter(~readable).to_pylist()
            warn(f"Left out, as they could not be decoded: {some(ids)}.")
        return readable

    def _readable(self, split: str) -> np.ndarray:
        rows = np.array(self.sources.store.split(split), int)
        return rows[self._is_readable[rows]]

    def _split(self, rows: np.ndarray) -> Split:
        features = Table.of(self.sources.features.array("features"), "features")
        return Split(rows, features.take(rows), self.sources.store.labels[rows])
