"""A model's inputs, in whichever form they come, checked and cut into batches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbm_jax.data.checks import as_numbers, with_columns
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Origin
from cbm_jax.errors import CbmError, some

Shapes = Mapping[str, tuple[int | None, ...]]
"""By the name of an array of `ConceptData`, the shape of one image's part. `None` is any size."""

_SMALLEST_BATCH = 8


class Embeddings(NamedTuple):
    """Of whole images and of their patches. A gated model takes this in place of both arguments."""

    features: Any  # images × width
    patches: Any  # images × patches × width


@dataclass(frozen=True, eq=False)
class Inputs:
    """The arrays that a model reads.

    Attributes:
        arrays: by name, each with a row for every image.
        shapes: what the model expects of them.
        rows: which images are meant; by default all.
        classifier: the one that is to decide, if not the default.
    """

    arrays: dict[str, Any]
    shapes: Shapes
    rows: np.ndarray | None = None
    classifier: str | None = None

    @classmethod
    def of(cls, given: Any, shapes: Shapes, origin: Origin) -> "Inputs":
        """From a `ConceptData`, a dictionary of arrays by name, or the model's first array."""
        if isinstance(given, Inputs):
            return given
        if isinstance(given, ConceptData):
            if origin.columns:
                given.require_columns(origin)
            return cls({name: given.source(name) for name in shapes}, shapes, given.rows)
        if not isinstance(given, dict):
            given = {next(iter(shapes)): with_columns(given, origin.columns)}
        return cls(given, shapes)

    @property
    def are_for_jax(self) -> bool:
        return any(isinstance(array, jax.Array) for array in self.arrays.values())

    def on_host(self) -> "Inputs":
        """As NumPy arrays with one axis of images, and with the `rows` filled in."""
        arrays = {name: as_numbers(array, name) for name, array in self.arrays.items()}
        for name, array in arrays.items():
            if array.ndim != len(self.shapes[name]) + 1 or not array.size:
                raise self._refusal(name, array)
        (count,) = self._leading_axes(arrays)
        rows = np.arange(count) if self.rows is None else self.rows
        return Inputs(arrays, self.shapes, rows, self.classifier)

    def batches(self, most: int) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Of `on_host` inputs. The last is filled up with its last image, to compile few shapes."""
        assert self.rows is not None
        size = min(most, max(_SMALLEST_BATCH, 1 << (len(self.rows) - 1).bit_length()))
        for start in range(0, len(self.rows), size):
            rows = self.rows.take(range(start, start + size), mode="clip")
            batch = {name: _finite(array, rows, name) for name, array in self.arrays.items()}
            yield slice(start, min(start + size, len(self.rows))), batch

    def as_one_batch(self) -> tuple[dict[str, jax.Array], tuple[int, ...]]:
        """JAX arrays with one axis of images, and the leading axes that were flattened into it."""
        arrays = {
            name: jnp.asarray(array if self.rows is None else array[self.rows], jnp.float32)
            for name, array in self.arrays.items()
        }
        axes = self._leading_axes(arrays)
        return {name: a.reshape(-1, *a.shape[len(axes) :]) for name, a in arrays.items()}, axes

    def _leading_axes(self, arrays: Mapping[str, Any]) -> tuple[int, ...]:
        """Those before an image's own, once every array is known to have the right shape."""
        leading = set()
        for name, array in arrays.items():
            wanted = self.shapes[name]
            sizes = zip(wanted, array.shape[-len(wanted) :], strict=False)
            if array.ndim < len(wanted) or any(size not in (None, found) for size, found in sizes):
                raise self._refusal(name, array)
            leading.add(array.shape[: -len(wanted)])
        if len(leading) > 1:
            raise CbmError(f"{' and '.join(arrays)} differ in their images: {some(leading)}.")
        return leading.pop()

    def _refusal(self, name: str, array: Any) -> CbmError:
        wanted = " × ".join(["images", *(str(size or "any") for size in self.shapes[name])])
        return CbmError(
            f"The model takes {name} of shape {wanted}, and these have shape {array.shape}. Use "
            "the backbone that it was trained on, as model.embed does."
        )


def _finite(array: np.ndarray, rows: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        batch = np.asarray(array[rows], np.float32)
    if not np.isfinite(batch).all():
        row, *within = np.argwhere(~np.isfinite(batch))[0].tolist()
        at = (int(rows[row]), *within)
        problem = "too large for float32" if np.isfinite(array[at]) else "not finite"
        raise CbmError(
            f"{name}{list(at)} is {array[at]}, which is {problem}. Mend or drop that row."
        )
    return batch
