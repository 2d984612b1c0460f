"""The stages that fill a store. Each returns its entry, and loads a model only if work is left."""

import shutil
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from cbm_jax import progress
from cbm_jax.data.limits import in_bytes
from cbm_jax.data.names import readable_class_name
from cbm_jax.data.origin import Json
from cbm_jax.data.places import Boxes
from cbm_jax.errors import CbmError, argument
from cbm_jax.extras import needs_extra
from cbm_jax.io.arrays import STORED_DTYPES
from cbm_jax.io.concepts import ConceptSet
from cbm_jax.io.listing import Images
from cbm_jax.io.store.entry import Compute, Entry, Parts, PlannedEntry, Shard, require_same_model
from cbm_jax.io.store.store import Store
from cbm_jax.precompute import pretrained
from cbm_jax.precompute.batching import batches, finite, row_by_row
from cbm_jax.precompute.crops import choose_crops, cut
from cbm_jax.precompute.forecast import Forecast
from cbm_jax.precompute.pretrained import (
    IMAGES_AT_ONCE,
    RowModel,
    backbone_rows,
    token_rows,
)
from cbm_jax.precompute.reuse import (
    covered_rows,
    detections_to_mask,
    known_boxes,
    known_crops,
    masked_detections,
)
from cbm_jax.precompute.specs import (
    BackboneSpec,
    DetectorInputs,
    Prompts,
    TokenShape,
    is_of_family,
    model_recipe,
)
from cbm_jax.progress import Advance


@dataclass(frozen=True)
class Precompute:
    """Runs models over `images` into their `store`. Device, batch size and shard change no recipe.

    A stage returns `None` while other shards have work left. With a `forecast` it does no work:
    it adds to that what it has left to do, and returns `None` if that is anything.
    """

    images: Images
    store: Store
    device: str | None = None
    shard: Shard = (0, 1)
    dtype: str = "float32"  # of stored features and embeddings
    batch_size: int | None = None  # of the models that embed pictures
    forecast: Forecast | None = None
    _pooled: dict[BackboneSpec, dict[int, np.ndarray]] = field(default_factory=dict)

    def embed(self, spec: BackboneSpec) -> Entry | None:
        """Backbone features of every image. One that cannot be decoded keeps its row, marked."""
        plan, pooled = self.plan("features", spec), self._pooled.pop(spec, None)
        if entry := plan.finished():
            return entry
        stored = self.unprojected(spec) if spec.projected else None
        pictures = len(self.store) if stored is None and pooled is None else 0
        if self.is_only_forecast(spec.name, pictures):
            return None
        backbone = pretrained.load_backbone(spec, self.device)
        model = self.batched(pretrained.fastest_backbone_rows(backbone, pictures))
        quicker = self.projecting(spec, stored) if stored else None
        by_model = quicker or row_by_row(model, self.images, self.store, plan)

        def compute(rows: range, advance: Advance) -> Parts:
            if not (pooled and all(row in pooled for row in rows)):
                return by_model(rows, advance)
            advance(len(rows))
            features = np.array([pooled.pop(row) for row in rows], STORED_DTYPES[self.dtype])
            return {"features": finite(features, spec.name), "readable": np.ones(len(rows), bool)}

        return self.fill(plan, model, "Embedding images", compute)

    def embed_tokens(self, spec: BackboneSpec, shape: TokenShape) -> Entry | None:
        """A grid of backbone tokens for every image.

        If `spec` is stretched, the same pass gives its features, which are kept for `embed`.
        """
        plain = replace(spec, stretched=False)
        plan = self.plan("tokens", plain, dtype="float16", **shape._asdict())
        if entry := plan.finished():
            return entry
        pooled = self._pooled.setdefault(spec, {}) if spec.stretched else None
        if self.is_only_forecast(spec.name, len(self.store)):
            return None
        model = self.batched(token_rows(pretrained.load_token_backbone(plain, shape, self.device)))
        _announce_size(model.example()["tokens"], len(self.store), plan)
        compute = row_by_row(model, self.images, self.store, plan, pooled)
        return self.fill(plan, model, "Embedding token grids", compute)

    def annotate(
        self,
        detector_name: str,
        concepts: ConceptSet,
        prompts: Prompts | None = None,
        floor: float | None = None,
        test_too: bool = False,
        batch_size: int | None = None,
        inputs: DetectorInputs | None = None,
        per_class: int | None = None,
    ) -> Entry | None:
        """Detect concepts in each image: those of its class if there are lists, or else all.

        With `per_class`, so many images of each class will do. Their entry is of the kind `boxes`.
        """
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
        few = recipe | {"per_class": per_class, "rows": self.store.sizes["train"]}
        is_free = detections_to_mask(self.store, recipe) is not None
        if per_class and not is_free and self.is_worth_saving("boxes", few, "detections", recipe):
            recipe = few
        plan = self.store.plan("boxes" if recipe is few else "detections", recipe)
        if entry := plan.finished() or masked_detections(self.store, plan):
            return entry
        is_covered = covered_rows(self.store, recipe)[: recipe["rows"]]
        if self.is_only_forecast(detector_name, is_covered.sum()):
            return None
        progress.stage(f"Loading the detector {detector_name}")
        with needs_extra("precompute", f"The detector {detector_name}"):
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
            known = {row: boxes for row, boxes in known_in(rows).items() if is_covered[row]}
            left = [row for row in rows if is_covered[row] and row not in known]
            advance(len(known))
            if by_prompt:
                left.sort(key=lambda row: self.store.labels[row])
            parts = batches(left, prepare, batch_size, advance)
            found = [detector.detect(list(batch.values()), lowest) for batch in parts]
            return {"boxes": Boxes.concatenate([*known.values(), *found]).in_order().to_table()}

        label, rows = "Detecting concepts", recipe["rows"]
        return plan.fill(origin, rows, compute, label, self.shard, least_chunk, is_covered)

    def embed_crops(
        self, spec: BackboneSpec, detections: Entry | None, per_image: int
    ) -> Entry | None:
        """Features of a few boxes of each training image, above the detector's own threshold."""
        most = per_image * self.store.sizes["train"]
        if detections is None:  # they are unfinished
            self.is_only_forecast(spec.name, most)
            return None
        features = self.plan("features", spec)
        recipe = {
            "features": features.path.name,
            "detections": detections.name,
            "per_image": per_image,
        }
        plan = self.store.plan("crops", recipe)
        if entry := plan.finished():
            return entry
        if self.is_only_forecast(spec.name, most):
            return None
        backbone = pretrained.load_backbone(spec, self.device)
        require_same_model(features.origin(), backbone.origin, f"made {features.path}")
        boxes = Boxes.from_table(detections.table("boxes", above=detections.origin["threshold"]))
        seeds = [int(digest, 16) for digest in self.store.rows["digest"].to_pylist()]
        crops = choose_crops(boxes.take(boxes.row < self.store.sizes["train"]), per_image, seeds)
        known_in = known_crops(self.store, plan, backbone.origin, crops)
        width, dtype = backbone_rows(backbone).example()["features"].size, STORED_DTYPES[self.dtype]

        def prepare(i: int) -> Any:
            return backbone.prepare(cut(self.images.open(crops.row[i]), crops.corners[i]))

        def compute(which: range, advance: Advance) -> Parts:
            advance(len(done := known_in(which)))
            left = [i for i in which if i not in done]
            for batch in batches(left, prepare, self.batch_size or IMAGES_AT_ONCE, advance):
                done.update(zip(batch, backbone.embed(list(batch.values())), strict=True))
            kept = sorted(done)
            embedded = np.array([done[i] for i in kept], dtype).reshape(-1, width)
            return {
                "features": finite(embedded, spec.name),
                "boxes": crops.take(np.array(kept, int)).to_table(),
            }

        return plan.fill(backbone.origin, len(crops.row), compute, "Embedding crops", self.shard)

    def plan(self, kind: str, spec: BackboneSpec, **settings: Any) -> PlannedEntry:
        return self.store.plan(kind, self.recipe(spec) | settings)

    def recipe(self, spec: BackboneSpec) -> Json:
        return spec.recipe() | {"dtype": self.dtype}

    def is_worth_saving(self, kind: str, cheaper: Json, full_kind: str, full: Json) -> bool:
        """Whether to make the cheaper of two entries: yes, unless only the full one was begun."""

        def was_begun(kind: str, recipe: Json) -> bool:
            held = (each for store in self.store.generations() for each in store.recipes(kind))
            return any(each | {"rows": None} == recipe | {"rows": None} for each in held)

        return was_begun(kind, cheaper) or not was_begun(full_kind, full)

    def is_only_forecast(self, model: str, pictures: int) -> bool:
        if self.forecast is not None:
            self.forecast[model] += int(pictures)
        return self.forecast is not None

    def batched(self, model: RowModel) -> RowModel:
        return model._replace(most_passes=self.batch_size or IMAGES_AT_ONCE)

    def fill(
        self, plan: PlannedEntry, model: RowModel, label: str, compute: Compute | None = None
    ) -> Entry | None:
        """Fill an entry that has a row for each picture. `compute` is a quicker way, if any."""
        compute = compute or row_by_row(self.batched(model), self.images, self.store, plan)
        rows = covered_rows(self.store, plan.recipe)
        return plan.fill(model.origin, len(rows), compute, label, self.shard, is_work=rows)

    def unprojected(self, spec: BackboneSpec) -> Entry | None:
        """The store's features from which one matrix product gives CLIP's embeddings, if any."""
        if self.dtype != "float32" or spec.parse()[0] != "open_clip":
            return None
        return self.plan("features", replace(spec, projected=False)).finished()

    def projecting(self, spec: BackboneSpec, features: Entry) -> Compute:
        backbone = pretrained.load_backbone(replace(spec, projected=False), "cpu")
        require_same_model(features.origin, backbone.origin, f"made {features.path}")
        stored, readable = features.array("features"), features.array("readable")

        def compute(rows: range, advance: Advance) -> Parts:
            advance(len(rows))
            at = slice(rows.start, rows.stop)
            projected = backbone.project(stored[at]) * readable[at, None]
            return {"features": projected, "readable": readable[at]}

        return compute

    def _usual_inputs(self, detector_name: str) -> DetectorInputs:
        """The default `inputs`: VLG-CBM's for Grounding DINO, unless the store began otherwise."""
        if not is_of_family(detector_name, "grounding-dino"):
            return "verbatim"
        model, kinds = model_recipe(detector_name).items(), ("detections", "boxes")
        recipes = [r for store in self.store.generations() for r in store.recipes(*kinds)]
        used = {recipe.get("inputs") for recipe in recipes if model <= recipe.items()}
        return "verbatim" if used == {None} else "vlg-cbm"


def _announce_size(one: np.ndarray, images: int, plan: PlannedEntry) -> None:
    """Say how large an entry of rows like `one` will be, and refuse it if the disk has no room."""
    size, folder = images * one.nbytes, plan.path.parent
    what = f"{' × '.join(map(str, one.shape))} tokens of {images:,} images take {in_bytes(size)}"
    written = sum(file.stat().st_size for file in folder.glob(f"{plan.path.name}.partial/*/*.npy"))
    if 2 * size - written > (free := shutil.disk_usage(folder).free):
        raise CbmError(
            f"The {what}, and twice that while their chunks are joined, but {folder} has "
            f"{in_bytes(free)} free. Pool them with {argument('embed.token_grid', 7)}, or keep "
            "the store on a larger disk."
        )
    progress.say(f"The {what}")
