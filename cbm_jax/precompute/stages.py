"""The stages that fill a store. Each returns its entry, and loads a model only if work is left."""

import shutil
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cbm_jax import progress
from cbm_jax.data.limits import in_bytes
from cbm_jax.data.origin import Json
from cbm_jax.data.places import Boxes
from cbm_jax.errors import CbmError, argument
from cbm_jax.io.arrays import STORED_DTYPES
from cbm_jax.io.concepts import ConceptSet
from cbm_jax.io.listing import Images
from cbm_jax.io.store.entry import Compute, Entry, Parts, PlannedEntry, Shard, require_same_model
from cbm_jax.io.store.store import Store
from cbm_jax.precompute import pretrained
from cbm_jax.precompute.batching import batches, finite, row_by_row
from cbm_jax.precompute.crops import choose_crops, cut
from cbm_jax.precompute.detecting import detect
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
    known_crops,
    masked_detections,
    pictures_left,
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

    def embed(self, spec: BackboneSpec) -> Entry | None:
        """Backbone features of every image. One that cannot be decoded keeps its row, marked."""
        plan = self.plan("features", spec)
        if entry := plan.finished():
            return entry
        stored = self.unprojected(spec) if spec.projected else None
        is_free = stored is not None or spec.stretched  # which `embed_tokens` has given
        if self.is_only_forecast(spec.name, 0 if is_free else plan):
            return None
        backbone = pretrained.load_backbone(spec, self.device)
        model = pretrained.fastest_backbone_rows(backbone, 0 if is_free else len(self.store))
        quicker = self.projecting(spec, stored) if stored else None
        return self.fill(plan, model, "Embedding images", quicker)

    def embed_tokens(self, spec: BackboneSpec, shape: TokenShape) -> Entry | None:
        """A grid of backbone tokens for every image.

        If `spec` is stretched, the same pass gives its features, and `embed` finds them written.
        """
        plain = replace(spec, stretched=False)
        plan = self.plan("tokens", plain, dtype="float16", **shape._asdict())
        if entry := plan.finished():
            return entry
        if self.is_only_forecast(spec.name, plan):
            return None
        backbone = pretrained.load_token_backbone(plain, shape, self.device)
        model, pooled = self.batched(token_rows(backbone)), dict[int, np.ndarray]()
        _announce_size(model.example()["tokens"], len(self.store), plan)
        tokens_of = row_by_row(model, self.images, self.store, plan, pooled)
        of_features = self.plan("features", spec) if spec.stretched else None

        def compute(rows: range, advance: Advance) -> Parts:
            pooled.clear()
            tokens = tokens_of(rows, advance)
            if of_features and len(pooled) == len(rows):
                features = np.array([pooled[row] for row in rows], STORED_DTYPES[self.dtype])
                parts = {"features": finite(features, spec.name), "readable": tokens["readable"]}
                origin = backbone.origin_of_features | spec.options
                of_features.write_ahead(origin, len(self.store), rows, parts)
            return tokens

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
        is_few = per_class and self.is_worth_saving("boxes", few, "detections", recipe, is_free)
        plan = self.store.plan("boxes", few) if is_few else self.store.plan("detections", recipe)
        if entry := plan.finished() or (None if is_few else masked_detections(self.store, plan)):
            return entry
        if self.is_only_forecast(detector_name, plan):
            return None
        return detect(
            detector_name, self.store, plan, self.images.open, self.device, self.shard, batch_size
        )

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

    def is_worth_saving(
        self, kind: str, cheaper: Json, full_kind: str, full: Json, is_free: bool = False
    ) -> bool:
        """Whether to make the cheaper of two entries.

        Yes if it was begun, and else unless the full one was begun or `is_free`.
        """

        def was_begun(kind: str, recipe: Json) -> bool:
            held = (each for store in self.store.generations() for each in store.recipes(kind))
            return any(each | {"rows": None} == recipe | {"rows": None} for each in held)

        return was_begun(kind, cheaper) or not (is_free or was_begun(full_kind, full))

    def is_only_forecast(self, model: str, work: PlannedEntry | int, passes: int = 1) -> bool:
        """`work` is a number of pictures, or an entry whose pictures each take `passes`."""
        if self.forecast is not None:
            pictures = work if isinstance(work, int) else pictures_left(self.store, work)
            self.forecast[model] += passes * pictures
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
