"""The forms in which a gated model takes its embeddings."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cbm_jax.data.data import ConceptData
from cbm_jax.errors import CbmError, some
from cbm_jax.nn.discovery import HIGH, LOW

_ARGUMENT = {HIGH: "features", LOW: "patches"}


class Embeddings(NamedTuple):
    """Of whole images and of their patches. A gated model takes this in place of both arguments."""

    features: Any  # images × width
    patches: Any  # images × patches × width


class GatedInputs(NamedTuple):
    """The array that each level reads, and the shape that it expects of one image."""

    arrays: dict[str, Any]
    shapes: Mapping[str, tuple[Any, ...]]
    rows: np.ndarray | None = None  # which images of the arrays; by default all

    @classmethod
    def of(cls, features: Any, patches: Any, shapes: Mapping[str, tuple[Any, ...]]) -> Self:
        """The inputs among a method's arguments: two arrays, `Embeddings`, or a `ConceptData`."""
        if isinstance(features, ConceptData):
            fields = {HIGH: "embeddings", LOW: "patches"}
            return cls({k: features.source(fields[k]) for k in shapes}, shapes, features.rows)
        if isinstance(features, Embeddings):
            features, patches = features
        if patches is not None and LOW not in shapes:
            raise CbmError("This model reads whole images. Leave out patches.")
        arrays = {HIGH: features} if HIGH in shapes else {}
        if patches is not None or HIGH not in shapes:
            arrays[LOW] = patches
        return cls(arrays, shapes)

    def on_host(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """NumPy arrays of images × patches × width, and the rows to read."""
        arrays = {level: np.asanyarray(array) for level, array in self.arrays.items()}
        for level, array in arrays.items():
            if array.shape[1:] != self.shapes[level] or not len(array) or array.dtype.kind in "OSU":
                raise self._refusal(level, array)
        if len(counts := {len(array) for array in arrays.values()}) > 1:
            raise CbmError(f"features and patches differ in their images: {some(counts)}.")
        by_patch = {k: array[:, None] if k == HIGH else array for k, array in arrays.items()}
        return by_patch, np.arange(counts.pop()) if self.rows is None else self.rows

    def as_one_batch(self) -> tuple[dict[str, jax.Array], tuple[int, ...]]:
        """JAX arrays of images × patches × width, and the leading axes that were flattened."""
        batch, leading = {}, set()
        for level, given in self.arrays.items():
            shape = self.shapes[level]
            if np.shape(given)[-len(shape) :] != shape:
                raise self._refusal(level, given)
            array = jnp.asarray(given if self.rows is None else given[self.rows], jnp.float32)
            leading.add(array.shape[: -len(shape)])
            batch[level] = array.reshape(-1, shape[0] if level == LOW else 1, shape[-1])
        if len(leading) > 1:
            raise CbmError(f"features and patches differ in their images: {some(leading)}.")
        return batch, leading.pop()

    def _refusal(self, level: str, array: Any) -> CbmError:
        name, shape = _ARGUMENT[level], " × ".join(map(str, self.shapes[level]))
        found = "is missing" if self.arrays[level] is None else f"is {array.dtype} {array.shape}"
        return CbmError(
            f"{name} must be numbers, images × {shape}, but {found}. Give {name}= the embeddings "
            "of the image–text model that this was trained on."
        )
