"""A concept file as one store reads it."""

import warnings
from pathlib import Path

from cbm_jax.data.names import unsigned_concept_key
from cbm_jax.errors import CbmWarning, some, warn
from cbm_jax.io.concepts import Vocabulary, read_concepts
from cbm_jax.io.store.store import Store


def vocabulary_for(store: Store, path: Path) -> Vocabulary:
    """The file's concepts for the store's classes.

    Stores from before checksums merged concepts that differ only in a sign, as `HER2` and `HER2-`.
    One that has begun work on the merged concepts goes on with them, so that nothing is redone.
    """
    vocabulary = read_concepts(path).vocabulary(store.classes)
    if len(set(map(unsigned_concept_key, vocabulary.concepts))) == len(vocabulary.concepts):
        return vocabulary
    with warnings.catch_warnings(action="ignore", category=CbmWarning):
        merged = read_concepts(path, unsigned_concept_key).vocabulary(store.classes)
    older = [generation for generation in store.generations() if generation.predates_checksums]
    recipes = [r for each in older for r in each.recipes("detections", "labels", "texts")]
    if all(recipe["concepts"] != merged.concepts for recipe in recipes):
        return vocabulary
    lost = [name for name in vocabulary.concepts if name not in merged.concepts]
    warn(
        f"{store.path} was begun with {some(lost)} merged into concepts that differ only in a sign "
        "or a number's punctuation, and goes on so. To tell them apart, name a new store."
    )
    return merged
