"""The stages that fill a store. Each returns its entry, and loads a model only if work is left."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cbm_jax import progress
from cbm_jax.data.boxes import Boxes
from cbm_jax.data.names import readable_class_name
from cbm_jax.errors import CbmError, argument
from cbm_jax.io.arrays import STORED_DTYPES
from cbm_jax.io.concepts import ConceptSet
from cbm_jax.io.listing import Images
from cbm_jax.io.store.entry import Compute, Entry, Parts, PlannedEntry, Shard, require_same_model
from cbm_jax.io.store.store import Store
from cbm_jax.precompute.batching import (
    IMAGES_AT_ONCE,
    RowModel,
    batches,
    finite,
    needs_precompute_extra,
    row_by_row,
)
from cbm_jax.precompute.class_masks import masked_detections
from cbm_jax.precompute.crops import choose_crops, cut
from cbm_jax.precompute.reuse import known_boxes, known_crops
from cbm_jax.precompute.specs import (
    BackboneSpec,
    DetectorInputs,
    Prompts,
    is_grounding_dino,
    model_recipe,
)
from cbm_jax.progress import Advance

if TYPE_CHECKING:
    from cbm_jax.precompute.backbones import Backbone


def load_backbone(spec: BackboneSpec, device: str | None = None) -> "Backbone":
    progress.stage(f"Loading the backbone {spec.name}")
    with needs_precompute_extra():
        from cbm_jax.precompute.backbones import Backbone
    return Backbone(spec, device)


def from_stored_features(store: Store, spec: BackboneSpec, dtype: str) -> Compute | None:
    """Computes CLIP's embeddings from its features, if the store has those: one matrix product."""
    plain = replace(spec, projected=False)
    if dtype != "float32" or spec.parse()[0] != "open_clip":
        return None
    if (features := store.plan("features", plain.recipe() | {"dtype": dtype}).finished()) is None:
        return None
    backbone = load_backbone(plain, "cpu")
    require_same_model(
        features.origin, backbone.origin, f"made {features.path}", "name a new store"
    )
    stored, readable = features.array("features"), features.array("readable")

    def compute(rows: range, advance: Advance) -> Parts:
        advance(len(rows))
        at = slice(rows.start, rows.stop)
        projected = backbone.project(stored[at]) * readable[at, None]
        return {"features": projected, "readable": readable[at]}

    return compute


@dataclass(frozen=True)
class Precompute:
    """Runs models over `images` into their `store`. Device, batch size and shard change no recipe.

    A stage returns `None` while other shards have work left.
    """

    images: Images
    store: Store
    device: str | None = None
    shard: Shard = (0, 1)

    def embed(
        self, spec: BackboneSpec, dtype: str = "float32", batch_size: int | None = None
    ) -> Entry | None:
        """Backbone features of every image. One that cannot be decoded keeps its row, marked."""
        plan = self._features(spec, dtype)
        if entry := plan.finished():
            return entry
        backbone = load_backbone(spec, self.device)
        model = RowModel(
            backbone.origin,
            backbone.prepare,
            lambda prepared: {"features": backbone.embed(prepared)},
            batch_size or IMAGES_AT_ONCE,
        )
        compute = from_stored_features(self.store, spec, dtype) if spec.projected else None
        compute = compute or row_by_row(model, self.images, self.store, plan)
        return plan.fill(backbone.origin, len(self.store), compute, "Embedding images", self.shard)

    def annotate(
        self,
        detector_name: str,
        concepts: ConceptSet,
        prompts: Prompts | None = None,
        floor: float | None = None,
        test_too: bool = False,
        batch_size: int | None = None,
        inputs: DetectorInputs | None = None,
    ) -> Entry | None:
        """Detect concepts in each image: those of its class if there are lists, or else all."""
        if prompts == "class" and not concepts.classes:
            raise CbmError(
                "Class-conditional prompts need a list of concepts for each class, and this is a "
                f"flat list. Give a per-class JSON file, or use {argument('prompts', 'all')}."
            )
        if self.store.targets is not None:  # an image has no one class to be asked about
            if prompts == "class":
                raise CbmError(
                    f"With several labels an image, prompts must be {argument('prompts', 'all')}."
                )
            prompts = "all"
        vocabulary = concepts.vocabulary(self.store.classes)
        recipe: dict[str, Any] = {
            **model_recipe(detector_name),
            "prompts": prompts or ("class" if concepts.classes else "all"),
            "floor": floor,
            "rows": len(self.store) if test_too else self.store.split("test").start,
            **vocabulary._asdict(),
        }
        inputs = inputs or self._usual_inputs(detector_name)
        if inputs != "verbatim":  # which goes unsaid, so that its entries keep their names
            recipe["inputs"] = inputs
        plan = self.store.plan("detections", recipe)
        if entry := plan.finished() or masked_detections(self.store, plan):
            return entry
        progress.stage(f"Loading the detector {detector_name}")
        with needs_precompute_extra():
            from cbm_jax.precompute.detectors import load_detector
            from cbm_jax.precompute.detectors.base import Prompt
        detector = load_detector(detector_name, vocabulary.concepts, self.device, inputs)
        batch_size = batch_size or detector.batch_size
        lowest = detector.floor if floor is None else floor
        by_class = [Prompt(tuple(range(len(vocabulary.concepts))))] * len(self.store.classes)
        if recipe["prompts"] == "class":
            lists = zip(vocabulary.class_concepts, self.store.classes, strict=True)
            by_class = [Prompt(tuple(listed), readable_class_name(name)) for listed, name in lists]

        def prepare(row: int) -> Any:
            return detector.request(row, self.images.open(row), by_class[self.store.labels[row]])

        origin = {**detector.origin, "floor": lowest, "threshold": max(detector.threshold, lowest)}
        known_in = known_boxes(self.store, plan, origin)
        # Only images with one prompt share a pass of Grounding DINO. Where the classes are
        # shuffled, an accelerator needs chunks large enough to hold a batch of each.
        by_prompt = inputs == "vlg-cbm" and recipe["prompts"] == "class"
        is_shuffled = (np.diff(self.store.labels[: self.store.sizes["train"]]) < 0).any()
        needs_room = by_prompt and is_shuffled and detector.model.device.type != "cpu"
        least_chunk = batch_size * len(self.store.classes) if needs_room else 0

        def compute(rows: range, advance: Advance) -> Parts:
            advance(len(known := known_in(rows)))
            left = [row for row in rows if row not in known]
            if by_prompt:
                left.sort(key=lambda row: self.store.labels[row])
            parts = batches(left, prepare, batch_size, advance)
            found = [detector.detect(list(batch.values()), lowest) for batch in parts]
            return {"boxes": Boxes.concatenate([*known.values(), *found]).in_order().to_table()}

        return plan.fill(
            origin, recipe["rows"], compute, "Detecting concepts", self.shard, least_chunk
        )

    def embed_crops(
        self,
        spec: BackboneSpec,
        detections: Entry,
        per_image: int,
        dtype: str = "float32",
        batch_size: int | None = None,
    ) -> Entry | None:
        """Features of a few boxes of each training image, above the detector's own threshold."""
        features = self._features(spec, dtype)
        recipe = {
            "features": features.path.name,
            "detections": detections.name,
            "per_image": per_image,
        }
        plan = self.store.plan("crops", recipe)
        if entry := plan.finished():
            return entry
        backbone = load_backbone(spec, self.device)
        require_same_model(
            features.origin(), backbone.origin, f"made {features.path}", "name a new store"
        )
        boxes = Boxes.from_table(detections.table("boxes", above=detections.origin["threshold"]))
        seeds = [int(digest, 16) for digest in self.store.rows["digest"].to_pylist()]
        crops = choose_crops(boxes.take(boxes.row < self.store.sizes["train"]), per_image, seeds)
        width, known_in = _width(backbone), known_crops(self.store, plan, backbone.origin, crops)

        def prepare(i: int) -> Any:
            return backbone.prepare(cut(self.images.open(crops.row[i]), crops.corners[i]))

        def compute(which: range, advance: Advance) -> Parts:
            advance(len(done := known_in(which)))
            left = [i for i in which if i not in done]
            for batch in batches(left, prepare, batch_size or IMAGES_AT_ONCE, advance):
                done.update(zip(batch, backbone.embed(list(batch.values())), strict=True))
            kept = sorted(done)
            embedded = np.array([done[i] for i in kept], STORED_DTYPES[dtype]).reshape(-1, width)
            return {
                "features": finite(embedded, spec.name),
                "boxes": crops.take(np.array(kept, int)).to_table(),
            }

        return plan.fill(backbone.origin, len(crops.row), compute, "Embedding crops", self.shard)

    def _usual_inputs(self, detector_name: str) -> DetectorInputs:
        """The default `inputs`: VLG-CBM's for Grounding DINO, unless the store began otherwise."""
        if not is_grounding_dino(detector_name):
            return "verbatim"
        model = model_recipe(detector_name).items()
        recipes = [r for store in self.store.generations() for r in store.recipes("detections")]
        used = {recipe.get("inputs") for recipe in recipes if model <= recipe.items()}
        return "verbatim" if used == {None} else "vlg-cbm"

    def _features(self, spec: BackboneSpec, dtype: str) -> PlannedEntry:
        return self.store.plan("features", {**spec.recipe(), "dtype": dtype})


def _width(backbone: "Backbone") -> int:
    return backbone.embed([backbone.prepare(Image.new("RGB", (64, 64)))]).shape[1]
