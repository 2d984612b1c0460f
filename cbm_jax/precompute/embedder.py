"""The stages of an image–text model: embeddings of images, patches and texts for a store."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from cbm_jax.data.names import readable_class_name
from cbm_jax.data.origin import Json
from cbm_jax.io.concepts import Vocabulary
from cbm_jax.io.store.entry import Entry, require_same_model
from cbm_jax.precompute import pretrained
from cbm_jax.precompute.pretrained import (
    encoder_rows,
)
from cbm_jax.precompute.specs import (
    BackboneSpec,
    PatchMode,
)
from cbm_jax.precompute.stages import Precompute

if TYPE_CHECKING:
    from cbm_jax.precompute.encoders import Encoder


@dataclass(frozen=True)
class Embedder:
    """The model is loaded once, when a stage has work left, and freed with this object."""

    stages: Precompute
    spec: BackboneSpec

    def embed_images(self, per_class: int | None = None, test_too: bool = True) -> Entry | None:
        """Embed every image, or only `per_class` training images of each class.

        Without `test_too`, the test images may be left out.
        """
        full, limit = self.stages.recipe(self.spec), dict[str, Any]()
        if per_class:
            limit = {"per_class": per_class}
        elif not test_too and self.stages.is_worth_saving(
            "embeddings", full | {"without_test": True}, "embeddings", full
        ):
            limit = {"without_test": True}
        plan = self.stages.plan("embeddings", self.spec, **limit)
        if entry := plan.finished():
            return entry
        for entry in self.stages.store.entries("patches"):  # their pass gave the whole images too
            if entry.recipe == plan.recipe | {"grid": entry.recipe["grid"], "mode": "tokens"}:
                arrays = {name: entry.array(name) for name in ("features", "readable")}
                return plan.write(entry.origin, arrays)
        stored = None if limit else self.stages.unprojected(self.spec)
        if self.stages.is_only_forecast(self.spec.name, 0 if stored else plan):
            return None
        compute = self.stages.projecting(self.spec, stored) if stored else None
        model = encoder_rows(self._encoder)
        return self.stages.fill(plan, model, "Embedding images for text", compute)

    def embed_patches(self, grid: int, mode: PatchMode) -> Entry | None:
        plan = self.stages.plan("patches", self.spec, grid=grid, mode=mode)
        if entry := plan.finished():
            return entry
        if self.stages.is_only_forecast(self.spec.name, plan, grid**2 if mode == "crops" else 1):
            return None
        model = encoder_rows(self._encoder, grid, mode, whole=False)
        return self.stages.fill(plan, model, f"Embedding {grid} × {grid} patches")

    def embed_texts(self, vocabulary: Vocabulary, template: str = "{}") -> Entry:
        """Embed the concepts and the class names, each put into `template`."""
        store = self.stages.store
        plan = store.plan("texts", self._model | {"template": template} | vocabulary._asdict())
        if entry := plan.finished():
            return entry
        classes = [readable_class_name(str(name)) for name in store.classes]
        parts = {
            part: self._encoder.texts([template.replace("{}", name) for name in names])
            for part, names in (("concepts", vocabulary.concepts), ("classes", classes))
            if names
        }
        return plan.write(self._encoder.origin, parts)

    @cached_property
    def _model(self) -> Json:
        """The part of a recipe that names the model, whatever it is shown of a picture."""
        return replace(self.spec, resize=None).recipe()

    @cached_property
    def _encoder(self) -> "Encoder":
        """Raises if the model has changed since it made any of the store's embeddings."""
        encoder = pretrained.load_encoder(self.spec, self.stages.device)
        for entry in self.stages.store.entries("embeddings", "patches", "texts"):
            if self._model.items() <= entry.recipe.items():
                require_same_model(entry.origin, encoder.origin, f"made {entry.path}")
        return encoder
