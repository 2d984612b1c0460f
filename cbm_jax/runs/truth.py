"""Adding a config's true labels, parts and places to a store, or finding those that it has."""

from collections.abc import Collection, Sequence
from pathlib import Path

from cbm_jax.errors import CbmError, argument
from cbm_jax.io.concepts import read_concepts
from cbm_jax.io.store.dataset import (
    Sources,
    Wanted,
    choose_entry,
    missing,
)
from cbm_jax.io.store.entry import Entry
from cbm_jax.io.store.store import Store
from cbm_jax.io.store.truth import store_parts, store_places, store_truth
from cbm_jax.io.truth import has_concept_columns
from cbm_jax.runs.config import Config, local_path


def with_truth(sources: Sources) -> Sources:
    """The sources, plus the store's true labels and places to judge a model by."""
    return sources._replace(
        labels=sources.labels or sources.store.last_import("labels"),
        truth=sources.truth or sources.store.last_import("truth"),
        places=sources.places or sources.store.last_import("places"),
    )


def truth_entry(
    config: Config, store: Store, needs: Collection[str], image_tables: Sequence[Path] = ()
) -> Entry | None:
    """From the config's files; else from the tables of the images, if they have such columns."""
    columns, files = config.table, config.truth_files
    is_wanted = "truth" in needs or columns.concepts or columns.categorical
    if is_wanted and not (files or config.use.truth):
        files = [table for table in image_tables if has_concept_columns(table, columns)]
    if files:
        return store_truth(store, files, columns=columns, majority=config.truth_majority)
    if config.truth_majority:
        raise CbmError(
            f"truth_majority changes true labels as they are read. Give {argument('truth')}."
        )
    if "truth" not in needs and not config.use.truth:
        return store.last_import("truth") if "truth" in config.uses else None
    if config.use.truth:
        return choose_entry(store, ("truth",), Wanted(config.use.truth), "use.truth")
    if (entry := store.last_import("truth")) is None:
        raise missing(store, "truth")
    return entry


def parts_and_places(
    config: Config, store: Store, needs: Collection[str]
) -> tuple[Entry | None, Entry | None]:
    """The entries of the concepts' parts and of their true places.

    Those of the config's files, or else those that the store has kept, if training uses them.
    """
    parts, places = None, None
    uses_parts = "parts" in config.uses and bool({"tokens", "texts"} & set(config.needs))
    if uses_parts and config.concepts and not config.class_attributes:
        parts = store_parts(store, read_concepts(local_path(config.concepts)).parts)
    elif uses_parts:
        parts = store.last_import("parts")
    if config.places:
        places = store_places(store, config.places)
    elif learns_from_places(config, needs):
        places = store.last_import("places")
    if "places" in needs and places is None:
        raise missing(store, "places")
    return parts, places


def learns_from_places(config: Config, needs: Collection[str]) -> bool:
    """Whether training reads the true places of concepts.

    True places are for judging. They go into training only if asked for, or with true labels.
    """
    return "places" in needs or ("places" in config.uses and "truth" in needs)
