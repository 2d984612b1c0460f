"""The stages that fill a store. Each returns its entry, and loads a model only if work is left."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cbm_jax.data.arrays import STORED_DTYPES
from cbm_jax.data.boxes import Boxes
from cbm_jax.data.concepts import ConceptSet, readable_class_name
from cbm_jax.data.entry import Entry, Parts, PlannedEntry, Shard, require_same_model
from cbm_jax.data.images import ImageFolder, UnreadableImageError
from cbm_jax.data.store import Store
from cbm_jax.errors import CbmError, warn
from cbm_jax.precompute.crops import choose_crops, cut
from cbm_jax.precompute.specs import BackboneSpec, Prompts, model_recipe
from cbm_jax.progress import Advance

if TYPE_CHECKING:
    from cbm_jax.precompute.backbones import Backbone

_BACKBONE_BATCH = 32
_DETECTOR_BATCH = 4


@contextmanager
def _needs_precompute_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CbmError(
            f"Reading images needs PyTorch models, and {error.name} is not installed. "
            'In the cbm-jax folder, run: pip install ".[precompute]"'
        ) from error


def load_backbone(spec: BackboneSpec, device: str | None = None) -> "Backbone":
    with _needs_precompute_extra():
        from cbm_jax.precompute.backbones import Backbone
    return Backbone(spec, device)


@dataclass(frozen=True)
class Precompute:
    """Runs models over `images` into their `store`. Device, batch size and shard change no recipe.

    A stage returns `None` while other shards have work left.
    """

    images: ImageFolder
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
        width = _width(backbone)

        def prepare(row: int) -> Any:
            return backbone.prepare(self.images.open(row))

        def compute(rows: range, advance: Advance) -> Parts:
            features, readable = (
                np.zeros((len(rows), width), STORED_DTYPES[dtype]),
                np.zeros(len(rows), bool),
            )
            for batch in _batches(rows, prepare, batch_size or _BACKBONE_BATCH, advance):
                at = np.array(list(batch)) - rows.start
                features[at], readable[at] = backbone.embed(list(batch.values())), True
            return {"features": _finite(features, spec), "readable": readable}

        return plan.fill(backbone.origin, len(self.store), compute, "Embedding images", self.shard)

    def annotate(
        self,
        detector_name: str,
        concepts: ConceptSet,
        prompts: Prompts | None = None,
        floor: float | None = None,
        test_too: bool = False,
        batch_size: int | None = None,
    ) -> Entry | None:
        """Boxes of concepts: each image's own class's where lists allow it, or all of them."""
        if prompts == "class" and not concepts.classes:
            raise CbmError(
                "Class-conditional prompts need a list of concepts for each class, and this is a "
                "flat list. Give a per-class JSON file, or use --prompts all."
            )
        concepts = concepts.for_classes(self.store.classes)
        index = {concept: i for i, concept in enumerate(concepts.concepts)}
        recipe: dict[str, Any] = {
            **model_recipe(detector_name),
            "prompts": prompts or ("class" if concepts.classes else "all"),
            "floor": floor,
            "rows": len(self.store) if test_too else self.store.split("test").start,
            "concepts": concepts.concepts,
            "class_concepts": [
                [index[concept] for concept in concepts.classes[name]]
                for name in (self.store.classes if concepts.classes else ())
            ],
        }
        plan = self.store.plan("detections", recipe)
        if entry := plan.finished():
            return entry
        with _needs_precompute_extra():
            from cbm_jax.precompute.detectors import load_detector
            from cbm_jax.precompute.detectors.base import Prompt
        detector = load_detector(detector_name, concepts.concepts, self.device)
        lowest = detector.floor if floor is None else floor
        by_class = [Prompt(tuple(index.values()))] * len(self.store.classes)
        if recipe["prompts"] == "class":
            lists = zip(recipe["class_concepts"], self.store.classes, strict=True)
            by_class = [Prompt(tuple(own), readable_class_name(name)) for own, name in lists]

        def prepare(row: int) -> Any:
            return detector.request(row, self.images.open(row), by_class[self.store.labels[row]])

        def compute(rows: range, advance: Advance) -> Parts:
            batches = _batches(rows, prepare, batch_size or _DETECTOR_BATCH, advance)
            found = [detector.detect(list(batch.values()), lowest) for batch in batches]
            return {"boxes": Boxes.concatenate(found).to_table()}

        origin = {**detector.origin, "floor": lowest, "threshold": max(detector.threshold, lowest)}
        return plan.fill(origin, recipe["rows"], compute, "Detecting concepts", self.shard)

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
        crops = choose_crops(boxes.take(boxes.row < self.store.sizes["train"]), per_image)
        none = np.zeros((0, _width(backbone)), STORED_DTYPES[dtype])

        def prepare(i: int) -> Any:
            return backbone.prepare(cut(self.images.open(crops.row[i]), crops.corners[i]))

        def compute(which: range, advance: Advance) -> Parts:
            embedded = [none]
            kept: list[int] = []
            for batch in _batches(which, prepare, batch_size or _BACKBONE_BATCH, advance):
                embedded.append(backbone.embed(list(batch.values())))
                kept += batch
            return {
                "features": _finite(
                    np.concatenate([part.astype(none.dtype) for part in embedded]), spec
                ),
                "boxes": crops.take(np.array(kept, int)).to_table(),
            }

        return plan.fill(backbone.origin, len(crops.row), compute, "Embedding crops", self.shard)

    def _features(self, spec: BackboneSpec, dtype: str) -> PlannedEntry:
        return self.store.plan("features", {**spec.recipe(), "dtype": dtype})


def _batches(
    items: range, prepare: Callable[[int], Any], size: int, advance: Advance
) -> Iterator[dict[int, Any]]:
    """Prepared items by batch. Threads decode the next batch while the model has this one."""
    with ThreadPoolExecutor() as pool:

        def submit(start: int) -> dict[int, Future[Any]]:
            return {item: pool.submit(prepare, item) for item in items[start : start + size]}

        upcoming = submit(0)
        for start in range(0, len(items), size):
            current, upcoming = upcoming, submit(start + size)
            batch = {}
            for item, future in current.items():
                try:
                    batch[item] = future.result()
                except UnreadableImageError as error:
                    warn(f"{error} It is left out.")
            if batch:
                yield batch
            advance(len(current))


def _width(backbone: "Backbone") -> int:
    return backbone.embed([backbone.prepare(Image.new("RGB", (64, 64)))]).shape[1]


def _finite(features: np.ndarray, spec: BackboneSpec) -> np.ndarray:
    if not np.isfinite(features).all():
        raise CbmError(
            f"{spec.name} gave features that are NaN or too large for {features.dtype}. "
            "Check its weights, and store float32."
        )
    return features
