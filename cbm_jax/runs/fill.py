"""From a config to a store that holds what its method needs."""

import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cbm_jax.errors import CbmError, argument
from cbm_jax.io.concepts import Vocabulary, read_names
from cbm_jax.io.store.dataset import (
    Sources,
    Wanted,
    choose_entry,
)
from cbm_jax.io.store.entry import Entry, Shard
from cbm_jax.io.store.images import store_images
from cbm_jax.io.store.sources import open_images
from cbm_jax.io.store.store import Store
from cbm_jax.methods.heads import no_own_concepts
from cbm_jax.precompute.embedder import Embedder
from cbm_jax.precompute.forecast import Forecast, announce
from cbm_jax.precompute.pretrained import release_gpu_memory
from cbm_jax.precompute.specs import TokenShape, is_of_family
from cbm_jax.precompute.stages import Precompute
from cbm_jax.runs.claims import claimed
from cbm_jax.runs.config import Config, local_path
from cbm_jax.runs.stored import EMBEDDINGS, Demand, concept_set, stored_sources, vocabulary_of
from cbm_jax.runs.truth import parts_and_places, truth_entry
from cbm_jax.tasks import task_of

_LEAST_BOXED, _LEAST_BOXED_OF_A_CLASS = 150, 2  # photos, for the maps of a located model


def claim_out(config: Config, may_be_done: bool = False) -> AbstractContextManager[None]:
    """`claimed`, for the config's `out` if it has one."""
    if config.out is None:
        return nullcontext()
    # A claim makes the folder, with a file in it. Among the images that would look like a class,
    # and a store must begin in an empty folder. So in those cases the images are read first.
    out, images = config.out.resolve(), config.images
    is_among_images = isinstance(images, str) and out.is_relative_to(Path(images).resolve())
    if is_among_images or (images and config.store_path.resolve() == out):
        Stages(config)
    return claimed(config.out, may_be_done)


def sources_for(
    config: Config,
    demand: Demand | None = None,
    approve: Callable[[Store], None] | None = None,
) -> Sources:
    """Run the stages that are left. Without images, take the store as it is.

    `demand` is that of several experiments, in place of the config's. `approve` sees the images'
    store before any stage does.
    """
    if config.images is None:
        if not Store.exists(config.store_path) and config.store is None:
            raise CbmError(
                f"Give {argument('images')}, or a {argument('store')} that is already filled."
            )
        return stored_sources(config, demand)
    if config.use.model_dump(exclude_none=True, exclude={"truth"}) not in (
        {},
        {"features": EMBEDDINGS},
    ):
        raise CbmError(
            f"[use] chooses among a store's entries, so it cannot go with {argument('images')}."
        )
    demand = demand or Demand.of(config)
    stages = checked_stages(config, demand.needs)
    if approve:
        approve(stages.store)
    truth = truth_entry(config, stages.store, demand.needs, stages.images.tables)
    parts, places = parts_and_places(config, stages.store, demand.needs)
    forecast = Forecast()
    stages.with_forecast(forecast).fill(demand)
    announce(forecast, config.device)
    entries = stages.fill(demand)
    release_gpu_memory()  # JAX is next
    features = entries.pop("features", None) or entries[EMBEDDINGS]
    assert features is not None  # only a shard leaves an entry unfinished
    return Sources(stages.store, features, **entries, truth=truth, parts=parts, places=places)


def checked_stages(config: Config, needs: Collection[str]) -> "Stages":
    """The images' store, once the concepts are known to suit it. No pretrained model is run."""
    reads_concepts = bool({"labels", "texts"} & set(needs))
    if reads_concepts and not (config.class_attributes or Store.exists(config.store_path)):
        config.required("concepts")
    stages = Stages(config)
    lists = reads_concepts and stages.concepts.class_concepts
    if reads_concepts and config.head.own_concepts and not lists and "truth" not in needs:
        raise no_own_concepts()
    return stages


def embed(config: Config, shard: Shard = (0, 1)) -> list[Entry | None]:
    """All the embeddings that the method needs, and those of crops if the store has detections."""
    stages, detections = Stages(config, shard), None
    if _wants_crops(config):
        wanted = Wanted(config.use.labels)
        detections = choose_entry(stages.store, ("detections",), wanted, "use.labels")
    parts_and_places(config, stages.store, ())
    entries = list(stages.embed(Demand.of(config), test_too=True).values())
    return entries if detections is None else [*entries, stages.crop(detections)]


class Stages:
    """The config's images and their store, with a method for each kind of work."""

    def __init__(self, config: Config, shard: Shard = (0, 1)) -> None:
        names = read_names(local_path(config.class_names)) if config.class_names else None
        self.config = config
        columns, bits = config.table, config.pixel_bits
        self.images = open_images(config.required("images"), names, columns, bits)
        config.require_task(task_of(self.images.targets is not None))
        self.store = store_images(self.images, config.store_path)
        dtype, batch = config.embed.dtype, config.embed.batch_size
        self._precompute = Precompute(self.images, self.store, config.device, shard, dtype, batch)

    @cached_property
    def concepts(self) -> Vocabulary:
        return vocabulary_of(self.config, self.store)

    def with_forecast(self, forecast: Forecast) -> "Stages":
        """Stages that do no work, but add to `forecast` what they have left to do."""
        other = copy(self)
        other._precompute = replace(self._precompute, forecast=forecast)
        return other

    def fill(self, demand: Demand) -> dict[str, Entry | None]:
        """The entry of each role, without what only another method would read."""
        config, entries = self.config, self.embed(demand, test_too=not demand.few_boxes)
        if "labels" in demand.needs or ("labels" in config.uses and config.concepts):
            found = self.annotate(demand.few_boxes and not config.annotate.test)
            entries["boxes" if found and found.name.startswith("boxes") else "labels"] = found
            if _wants_crops(config):
                entries["crops"] = self.crop(found)
        return entries

    def embed(self, demand: Demand, test_too: bool) -> dict[str, Entry | None]:
        """`test_too` is whether the image–text model sees the test photos, even if none is read."""
        config, settings, entries = self.config, self.config.embed, dict[str, Entry | None]()
        stages, backbone, needs = self._precompute, config.backbone, demand.needs
        encoder = Embedder(stages, config.encoder)
        reads_embeddings = config.use.features == EMBEDDINGS
        if "texts" in needs and stages.forecast is None:
            entries["texts"] = encoder.embed_texts(self.concepts, config.encode.template)
        if "patches" in needs:  # before the whole images, which pooled tokens give for free
            entries["patches"] = encoder.embed_patches(config.encode.grid, config.encode.mode)
        if EMBEDDINGS in needs or reads_embeddings:
            test_too |= reads_embeddings
            entries[EMBEDDINGS] = encoder.embed_images(config.encode.per_class, test_too)
        if "tokens" in needs:  # before the features, which the same pass may give
            if demand.few_boxes and not backbone.projected:
                stretched = replace(backbone, stretched=True)
                cheaper, full = stages.recipe(stretched), stages.recipe(backbone)
                if stages.is_worth_saving("features", cheaper, "features", full):
                    backbone = stretched
            shape = TokenShape(settings.token_grid, settings.token_width)
            entries["tokens"] = stages.embed_tokens(backbone, shape)
        if "features" in needs and not reads_embeddings:
            entries["features"] = stages.embed(backbone)
        return entries

    def annotate(self, only_a_few: bool = False) -> Entry | None:
        settings, concepts = self.config.annotate, concept_set(self.concepts, self.store)
        detector, train, prompts = self.config.detector, self.config.train, settings.prompts
        # An OWL detector scores all concepts in the time that it takes for a few.
        is_cheap = is_of_family(detector, "owlv")
        if train.prompts == "all" or (train.prompts == "all if cheap" and is_cheap):
            prompts = prompts or "all"
        return self._precompute.annotate(
            detector,
            concepts,
            prompts,
            settings.floor,
            settings.test,
            settings.batch_size,
            settings.inputs,
            _boxed_of_a_class(self.store) if only_a_few else None,
        )

    def crop(self, detections: Entry | None) -> Entry | None:
        config = self.config
        return self._precompute.embed_crops(config.backbone, detections, config.embed.crops)


def _boxed_of_a_class(store: Store) -> int | None:
    """How many photos of each class get boxes. `None` if that would be most of them anyway."""
    count = max(_LEAST_BOXED_OF_A_CLASS, math.ceil(_LEAST_BOXED / len(store.classes)))
    return count if 2 * count * len(store.classes) <= store.sizes["train"] else None


def _wants_crops(config: Config) -> bool:
    if "crops" not in config.uses or config.use.features == EMBEDDINGS:
        return False
    if getattr(config.train, "labels", "detector") != "detector":  # only it labels crops
        return False
    key = "train.crop_probability"
    probabilities = config.sweep.grid.get(key, [getattr(config.train, "crop_probability", 0)])
    return config.embed.crops > 0 and any(p != 0 for p in probabilities)
