"""From a config to a store that holds what its method needs."""

from cbm_jax.data.concepts import ConceptSet, read_concepts, read_names
from cbm_jax.data.dataset import Sources, Wanted, choose_entry, find_sources
from cbm_jax.data.entry import Entry, Shard
from cbm_jax.data.images import scan_images
from cbm_jax.data.store import Store
from cbm_jax.errors import CbmError
from cbm_jax.methods import METHODS
from cbm_jax.pipeline.config import Config, local_path
from cbm_jax.precompute.specs import model_recipe
from cbm_jax.precompute.stages import Precompute


def embed(config: Config, shard: Shard = (0, 1)) -> list[Entry | None]:
    """Embed the images, and their crops if the store has detections."""
    stages = _stages(config, shard)
    detections = None
    if _wants_crops(config):
        detections = choose_entry(
            stages.store, ("detections",), Wanted(config.use.labels), "use.labels"
        )
    features = _embed(stages, config)
    return [features] if detections is None else [features, _crop(stages, config, detections)]


def annotate(config: Config, shard: Shard = (0, 1)) -> Entry | None:
    concepts = read_concepts(local_path(config.required("concepts")))
    return _annotate(_stages(config, shard), config, concepts)


def sources_for(config: Config) -> Sources:
    """Run the stages that are left. Without images, take the store as it is."""
    if config.images is None:
        if not Store.exists(config.store_path) and config.store is None:
            raise CbmError("Give --images, or --store with a store that is already filled.")
        return stored_sources(config)
    if config.use.features or config.use.labels:
        raise CbmError("[use] chooses among a store's entries, so it cannot go with --images.")
    if not METHODS[config.method].needs_labels:
        stages = _stages(config)
        return Sources(stages.store, _whole(_embed(stages, config)))
    concepts = read_concepts(local_path(config.required("concepts")))
    stages = _stages(config)
    concepts = concepts.for_classes(stages.store.classes)  # a mismatch shows before any model runs
    features = _whole(_embed(stages, config))
    detections = _whole(_annotate(stages, config, concepts))
    crops = _whole(_crop(stages, config, detections)) if _wants_crops(config) else None
    return Sources(stages.store, features, detections, crops)


def stored_sources(config: Config) -> Sources:
    """The store's entries, which must agree with whatever the config says about their making."""
    store = Store(config.store_path)
    crops = config.embed.crops if "crops" in config.embed.model_fields_set else None
    return find_sources(store, _wanted_features(config), _wanted_labels(config, store), crops)


def _wanted_features(config: Config) -> Wanted:
    stated, recipe = config.embed.model_fields_set, {}
    if config.use.features:
        return Wanted(config.use.features)
    if stated & {"backbone", "checkpoint"} or "preset" in config.model_fields_set:
        recipe = config.backbone.recipe()
    return Wanted(None, recipe | config.embed.model_dump(include=stated & {"dtype"}))


def _wanted_labels(config: Config, store: Store) -> Wanted:
    if config.use.labels:
        return Wanted(config.use.labels)
    stated = config.annotate.model_fields_set
    recipe = config.annotate.model_dump(include=stated & {"prompts", "floor"})
    if "detector" in stated or "preset" in config.model_fields_set:
        recipe |= model_recipe(config.detector)
    if config.concepts:
        concepts = read_concepts(local_path(config.concepts))
        recipe["concepts"] = concepts.for_classes([str(name) for name in store.classes]).concepts
    return Wanted(None, recipe)


def _whole(entry: Entry | None) -> Entry:
    assert entry is not None  # only a shard leaves one unfinished
    return entry


def _stages(config: Config, shard: Shard = (0, 1)) -> Precompute:
    store = config.store_path
    names = read_names(local_path(config.class_names)) if config.class_names else None
    images = scan_images(config.required("images"), names)
    if store.resolve().is_relative_to(images.root.resolve()):
        raise CbmError(f"{store} would be inside the image folder. Name a place outside it.")
    return Precompute(images, images.store_at(store), config.device, shard)


def _embed(stages: Precompute, config: Config) -> Entry | None:
    return stages.embed(config.backbone, config.embed.dtype, config.embed.batch_size)


def _annotate(stages: Precompute, config: Config, concepts: ConceptSet) -> Entry | None:
    own = config.annotate
    return stages.annotate(
        config.detector, concepts, own.prompts, own.floor, own.test, own.batch_size
    )


def _crop(stages: Precompute, config: Config, detections: Entry) -> Entry | None:
    own = config.embed
    return stages.embed_crops(config.backbone, detections, own.crops, own.dtype, own.batch_size)


def _wants_crops(config: Config) -> bool:
    key = "train.crop_probability"
    probabilities = config.sweep.grid.get(key, [getattr(config.train, "crop_probability", 0)])
    return config.embed.crops > 0 and any(p != 0 for p in probabilities)
