"""The stages that store an image–text model's embeddings: of images, patches and names."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from cbm_jax import progress
from cbm_jax.data.origin import Json
from cbm_jax.io.concepts import Vocabulary, readable_class_name
from cbm_jax.io.listing import Images
from cbm_jax.io.store.entry import Entry, PlannedEntry, Shard, require_same_model
from cbm_jax.io.store.store import Store
from cbm_jax.precompute.batching import IMAGES_AT_ONCE, RowModel, needs_precompute_extra, row_by_row
from cbm_jax.precompute.specs import BackboneSpec, PatchMode
from cbm_jax.precompute.stages import from_stored_features

if TYPE_CHECKING:
    from cbm_jax.precompute.encoders import Encoder


def open_encoder(spec: BackboneSpec, device: str | None = None) -> "Encoder":
    progress.stage(f"Loading the image–text model {spec.name}")
    with needs_precompute_extra():
        from cbm_jax.precompute.encoders import load_encoder
    return load_encoder(spec, device)


def prepare_patches(
    encoder: "Encoder", image: Image.Image, grid: int, mode: PatchMode
) -> list[Any]:
    if mode == "tokens":
        return [encoder.prepare(image)]
    return encoder.prepare_grid(image, grid)


def encode_patches(
    encoder: "Encoder", prepared: list[list[Any]], grid: int, mode: PatchMode
) -> dict[str, np.ndarray]:
    """`patches` (images × patches × width); from tokens, the whole images' `features` as well."""
    flat = [pixels for image in prepared for pixels in image]
    if mode == "tokens":
        return dict(zip(("features", "patches"), encoder.regions(flat, grid), strict=True))
    return {"patches": encoder.images(flat).reshape(len(prepared), grid * grid, -1)}


@dataclass(frozen=True)
class Embedder:
    """Loads the model once, if work is left. A stage gives `None` while other shards have some."""

    store: Store
    spec: BackboneSpec
    dtype: str = "float32"
    device: str | None = None
    batch_size: int | None = None
    shard: Shard = (0, 1)

    def embed_images(self, images: Images, per_class: int | None = None) -> Entry | None:
        """Embed every image, or only `per_class` training images of each class."""
        plan = self._plan("embeddings", **({"per_class": per_class} if per_class else {}))
        if entry := plan.finished():
            return entry
        for entry in self.store.entries("patches"):  # their pass gave the whole images too
            if entry.recipe == plan.recipe | {"grid": entry.recipe["grid"], "mode": "tokens"}:
                return plan.write(
                    entry.origin, {k: entry.array(k) for k in ("features", "readable")}
                )
        label = "Embedding images for text"
        if not per_class and (compute := from_stored_features(self.store, self.spec, self.dtype)):
            return plan.fill(self._origin, len(self.store), compute, label, self.shard)
        return self._fill(
            plan,
            images,
            self._encoder.prepare,
            lambda prepared: {"features": self._encoder.images(prepared)},
            label,
        )

    def embed_patches(self, images: Images, grid: int, mode: PatchMode) -> Entry | None:
        plan = self._plan("patches", grid=grid, mode=mode)
        return plan.finished() or self._fill(
            plan,
            images,
            lambda image: prepare_patches(self._encoder, image, grid, mode),
            lambda prepared: encode_patches(self._encoder, prepared, grid, mode),
            f"Embedding {grid} × {grid} patches",
            passes=1 if mode == "tokens" else grid * grid,
        )

    def embed_texts(self, vocabulary: Vocabulary, template: str = "{}") -> Entry:
        """Embed the concepts and the class names, each put into `template`."""
        recipe = self._model | {"template": template} | vocabulary._asdict()
        plan = self.store.plan("texts", recipe)
        if entry := plan.finished():
            return entry
        classes = [readable_class_name(str(name)) for name in self.store.classes]
        parts = {
            part: self._encoder.texts([template.replace("{}", name) for name in names])
            for part, names in (("concepts", vocabulary.concepts), ("classes", classes))
            if names
        }
        return plan.write(self._origin, parts)

    @cached_property
    def _model(self) -> Json:
        """The part of a recipe that names the model, whatever it is shown of a picture."""
        return replace(self.spec, resize=None).recipe()

    @cached_property
    def _encoder(self) -> "Encoder":
        return open_encoder(self.spec, self.device)

    @property
    def _origin(self) -> Json:
        """The model's origin. Raises if it has changed since it made the store's embeddings."""
        for entry in self.store.entries("embeddings", "patches", "texts"):
            if self._model.items() <= entry.recipe.items():
                what = f"made {entry.path}"
                require_same_model(entry.origin, self._encoder.origin, what, "name a new store")
        return self._encoder.origin

    def _plan(self, kind: str, **rest: Any) -> PlannedEntry:
        return self.store.plan(kind, self.spec.recipe() | {"dtype": self.dtype} | rest)

    def _fill(
        self,
        plan: PlannedEntry,
        images: Images,
        prepare: Any,
        encode: Any,
        label: str,
        passes: int = 1,
    ) -> Entry | None:
        size = max(1, (self.batch_size or IMAGES_AT_ONCE) // passes)
        model = RowModel(self._origin, prepare, encode, size)
        compute = row_by_row(model, images, self.store, plan)
        return plan.fill(model.origin, len(self.store), compute, label, self.shard)
