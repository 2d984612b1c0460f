"""Choosing the entries of a store that one experiment reads."""

import time
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, MissingDataError, argument, some
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.store import Store

_ROLES = ("features", "labels", "boxes", "embeddings", "truth", "texts", "patches", "tokens")
CHEAPER_FORMS = {"features": "stretched", "embeddings": "without_test"}
"""By role, the key of a recipe that marks a cheaper form of an entry."""
_KINDS = {"labels": ("detections", "labels")}
_HOW_TO_MAKE = {"features": "Run `cbm embed`", "labels": "Run `cbm annotate`"}
_IMPORTED_AS = {
    "features": "X_train",
    "labels": "C_train",
    "embeddings": "embeddings_train",
    "texts": "texts",
    "patches": "patches_train",
}


class Sources(NamedTuple):
    store: Store
    features: Entry  # what the model takes: a backbone's features, or else the embeddings
    labels: Entry | None = None  # detections, or imported concept labels
    crops: Entry | None = None
    embeddings: Entry | None = None  # this and the next two are of one image–text model
    texts: Entry | None = None
    patches: Entry | None = None
    truth: Entry | None = None
    tokens: Entry | None = None  # a backbone's grid of each image
    parts: Entry | None = None  # the concepts' parts, if the concept file names any
    places: Entry | None = None  # where concepts or parts truly are
    boxes: Entry | None = None  # in place of `labels`: detections in a few images of each class

    def identity(self) -> Json:
        """Names the rows and the entries, wherever the store is."""
        entries = {key: value for key, value in self._asdict().items() if key != "store"}
        return {"rows": self.store.digest} | {k: e.name for k, e in entries.items() if e}

    def entry(self, role: str) -> Entry:
        """The entry in a role that the method needs. Raises if the store has none."""
        entry = getattr(self, role)
        if role == "truth" and self.labels and self.labels.name.startswith("labels"):
            entry = entry or self.labels  # imported concept labels stand in for true ones
        if entry is None:
            raise missing(self.store, role)
        return entry


class Wanted(NamedTuple):
    """An entry by `name`, or else by what its recipe must say."""

    name: str | None = None
    recipe: Mapping[str, Any] = {}

    def matches(self, entry: Entry) -> bool:
        if self.name:
            return entry.name == self.name
        return all(entry.recipe.get(key) == value for key, value in self.recipe.items())


def find_sources(
    store: Store,
    needs: Collection[str] = ("features",),
    uses: Collection[str] = (),
    wanted: Mapping[str, Wanted] = {},
) -> Sources:
    """The store's one wanted entry for each role in `needs`, and in `uses` if it has any."""
    found: dict[str, Entry] = {}

    def choose(role: str, agree: Json) -> None:
        name, recipe = wanted.get(role, Wanted())
        kinds = _KINDS.get(role, (role,))
        if role == "features" and name and name.startswith("embeddings"):
            kinds = ("embeddings",)
        if entry := choose_entry(store, kinds, Wanted(name, {**recipe, **agree}), f"use.{role}"):
            found[role] = entry
        elif role in needs:
            raise missing(store, role)

    for role in _ROLES:
        if role in needs or role in uses:
            of_encoder = role in ("texts", "patches") and "embeddings" in found
            model = found["embeddings"].recipe if of_encoder else {}
            shared = ("model", "files", "resize") if role == "patches" else ("model", "files")
            choose(role, {key: model.get(key) for key in shared if model})
    features = found.pop("features", None) or found["embeddings"]
    if "crops" in uses and "labels" in found:
        recipe = {"features": features.name, "detections": found["labels"].name}
        asked = Wanted(None, {**recipe, **wanted.get("crops", Wanted()).recipe})
        if cut := list(filter(asked.matches, store.entries("crops"))):
            found["crops"] = max(cut, key=lambda entry: entry.recipe["per_image"])
    return Sources(store, features, **found)


def missing(store: Store, role: str) -> MissingDataError:
    what = {"labels": "concept labels", "truth": "true concept labels"}.get(role, role)
    how = _HOW_TO_MAKE.get(role, "Run `cbm embed` with this method and its concepts")
    if role == "boxes" or (role == "labels" and store.entries("boxes")):
        how = f"Train with {argument('images')} as well as {argument('store')}"
    if not store.has_images:
        how = "It was made from arrays, so make a store from the images with `cbm embed`"
        if role in _IMPORTED_AS:
            how = f"It was made from arrays, so give `cbm import` {_IMPORTED_AS[role]} too"
    if role == "truth":
        how = f"Name a CSV or CUB's folder with {argument('truth', 'PATH')}"
    if role == "places":
        how = f"Name a CSV or CUB's folder with {argument('places', 'PATH')}"
    return MissingDataError(f"{store.path} has no {what} yet. {how}.")


def choose_entry(store: Store, kinds: tuple[str, ...], wanted: Wanted, key: str) -> Entry | None:
    """The store's one entry that matches `wanted`.

    `None` if the store has no entry of these kinds. `key` is the setting that names one.
    """
    entries = store.entries(*kinds)
    matching = [entry for entry in entries if wanted.matches(entry)]
    matching = [entry for entry in matching if not _is_stand_in(entry, matching)]
    if len(matching) == 1 or not (entries or wanted.name):
        return next(iter(matching), None)
    keys = [k for k, v in wanted.recipe.items() if any(e.recipe.get(k) != v for e in entries)]
    asked = f"named {wanted.name!r}" if wanted.name else f"with the {some(keys)} asked for"
    problem = f"several sets of {kinds[0]}" if matching else f"no {kinds[0]} {asked}"
    listed = "".join(
        f"\n  {entry.name}: {entry.summary()}, made {time.ctime(entry.path.stat().st_mtime)}"
        for entry in entries
    )
    raise CbmError(f"{store.path} has {problem}. Choose one with {argument(key, 'NAME')}.{listed}")


def _is_stand_in(entry: Entry, others: list[Entry]) -> bool:
    """Whether it is the cheaper form of one of the others."""
    full = {k: v for k, v in entry.recipe.items() if k not in CHEAPER_FORMS.values()}
    return full != entry.recipe and any(other.recipe == full for other in others)
