"""Choosing among a store's entries for a config."""

from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from cbm_jax.analyses.trials import Point
from cbm_jax.data.origin import Json
from cbm_jax.io.concepts import ConceptSet, Vocabulary, read_concepts
from cbm_jax.io.hierarchy import read_hierarchy
from cbm_jax.io.store.dataset import (
    CHEAPER_FORMS,
    Sources,
    Wanted,
    find_sources,
)
from cbm_jax.io.store.store import Store
from cbm_jax.precompute.specs import model_recipe
from cbm_jax.runs.config import Config, local_path
from cbm_jax.runs.truth import parts_and_places, truth_entry

EMBEDDINGS = "embeddings"  # as `use.features`: the image–text model's, for a backbone's


class Demand(NamedTuple):
    """What one or more experiments read from a store."""

    needs: Collection[str]
    few_boxes: bool  # whether the cheaper entries of `needs_few_boxes` serve them all

    @classmethod
    def of(cls, config: Config, points: Iterable[Point] = ()) -> Self:
        """That of the config, or of these points of its grid."""
        trains = [point.experiment.train for point in points] or [config.train]
        configs = [config.model_copy(update={"train": train}) for train in trains]
        needs = {role for each in configs for role in each.needs}
        return cls(needs, all(each.train.needs_few_boxes for each in configs))


def stored_sources(config: Config, demand: Demand | None = None) -> Sources:
    """The store's entries, which must agree with whatever the config says about their making."""
    store, (needs, few_boxes) = Store(config.store_path), demand or Demand.of(config)
    uses = set(config.uses) - {"truth", "boxes"}
    recipes = _stated_recipes(config, store, needs)
    wanted = {role: Wanted(None, recipe) for role, recipe in recipes.items()}
    wanted |= {role: Wanted(name) for role, name in config.use if name}
    if config.use.features == EMBEDDINGS:
        needs = [EMBEDDINGS if role == "features" else role for role in needs]
    has_truth = config.truth or config.use.truth or store.entries("truth")
    if "truth" in needs and not has_truth and store.entries("labels"):
        needs = ["labels" if role == "truth" else role for role in needs]  # imported, so trusted
    if few_boxes:
        wanted |= _cheaper_forms(store, wanted)  # as a run from the images would have it
        has_boxes = any(map(wanted["boxes"].matches, store.entries("boxes")))
        if has_boxes and "boxes" in config.uses and not config.use.labels:
            needs, uses = {*needs, "boxes"} - {"labels"}, uses - {"labels"}
    sources = find_sources(store, set(needs) - {"truth"}, uses, wanted)
    parts, places = parts_and_places(config, store, needs)
    return sources._replace(truth=truth_entry(config, store, needs), parts=parts, places=places)


def _cheaper_forms(store: Store, wanted: dict[str, Wanted]) -> dict[str, Wanted]:
    """By role, the cheaper form of what is wanted, where the store has that."""
    forms = {
        role: wanted[role]._replace(recipe={**wanted[role].recipe, key: True})
        for role, key in CHEAPER_FORMS.items()
    }
    return {
        role: form for role, form in forms.items() if any(map(form.matches, store.entries(role)))
    }


def vocabulary_of(config: Config, store: Store) -> Vocabulary:
    if config.class_attributes:
        names = local_path(config.concepts) if config.concepts else None
        return read_hierarchy(local_path(config.class_attributes), names, store.classes)
    if config.concepts is None:  # the store's own, if it has just one set
        recipes = [entry.recipe for entry in store.entries("detections", "boxes", "texts")]
        held = [Vocabulary(recipe["concepts"], recipe["class_concepts"]) for recipe in recipes]
        if held and all(vocabulary == held[0] for vocabulary in held):
            return held[0]
    return read_concepts(local_path(config.required("concepts"))).vocabulary(store.classes)


def concept_set(vocabulary: Vocabulary, store: Store) -> ConceptSet:
    names, lists = vocabulary
    pairs = zip(map(str, store.classes), lists, strict=False)  # a flat list has no lists
    return ConceptSet(names, {key: [names[i] for i in listed] for key, listed in pairs})


def _stated_recipes(config: Config, store: Store, needs: Collection[str]) -> dict[str, Json]:
    """By role, what the config says of an entry. Defaults say nothing."""

    def stated(section: str, *keys: str) -> Json:
        settings = getattr(config, section)
        return settings.model_dump(include=settings.model_fields_set & set(keys))

    preset = "preset" in config.model_fields_set
    recipes = {
        "features": stated("embed", "dtype") | {"projected": config.embed.projected or None},
        "labels": stated("annotate", "prompts", "floor"),
        "crops": {"per_image": config.embed.crops} if stated("embed", "crops") else {},
        EMBEDDINGS: stated("embed", "dtype")
        | stated("encode", "resize")
        | {"per_class": config.encode.per_class},
        "patches": stated("encode", "grid", "mode"),
        "texts": stated("encode", "template"),
        "tokens": {
            key.removeprefix("token_"): value
            for key, value in stated("embed", "token_grid", "token_width").items()
        },
    }
    if preset or stated("embed", "backbone", "checkpoint"):
        recipes["features"] |= config.backbone.recipe()
        recipes["tokens"] |= config.backbone.recipe()
    asked_about_all = any(e.recipe.get("prompts") == "all" for e in store.entries("detections"))
    if config.train.prompts and asked_about_all:
        recipes["labels"].setdefault("prompts", "all")
    if inputs := config.annotate.inputs:
        recipes["labels"]["inputs"] = None if inputs == "verbatim" else inputs
    if preset or stated("annotate", "detector"):
        recipes["labels"] |= model_recipe(config.detector)
    if preset or stated("encode", "model", "checkpoint"):
        recipes[EMBEDDINGS] |= {"resize": None} | config.encoder.recipe()
    if (config.concepts or config.class_attributes) and {"labels", "texts"} & set(needs):
        vocabulary = vocabulary_of(config, store)
        recipes["texts"] |= vocabulary._asdict()
        asked = concept_set(vocabulary, store).vocabulary(store.classes)
        recipes["labels"]["concepts"] = asked.concepts
    return recipes | {"boxes": recipes["labels"]}
