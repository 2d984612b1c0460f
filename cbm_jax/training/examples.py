"""The arrays that training reads.

A *source* is anything with one row for each example: a NumPy or JAX array, a memory map, a SciPy
sparse array, or one of the lazy views below. The views are pytrees, so the same view can be read
on the host, or placed on the devices and read inside a compiled step.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import register_dataclass
from scipy.sparse import issparse

from cbm_jax.data.table import Table

Source = Any


@register_dataclass
@dataclass(frozen=True, eq=False)
class Rows:
    """`source[rows]`, without the copy."""

    source: Source
    rows: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.source.shape[1:])


@register_dataclass
@dataclass(frozen=True, eq=False)
class Concatenated:
    """The rows of `first` and then those of `second`, without the copy."""

    first: Source
    second: Source
    boundary: int = field(default=-1, metadata={"static": True})
    """The number of rows in `first`. It is kept apart, as the devices' copy may be padded."""

    def __post_init__(self) -> None:
        if self.boundary < 0:
            object.__setattr__(self, "boundary", _without_tables(self.first).shape[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.boundary + self.second.shape[0], *self.second.shape[1:])


@register_dataclass
@dataclass(frozen=True, eq=False)
class PackedBits:
    """A boolean matrix with eight columns to a byte: how the devices hold sparse concept labels."""

    bits: Any
    columns: int = field(metadata={"static": True})


@register_dataclass
@dataclass(frozen=True, eq=False)
class FlatRows:
    """Rows of several axes, held as a matrix. A TPU would otherwise pad and copy the whole."""

    matrix: Any
    row_shape: tuple[int, ...] = field(metadata={"static": True})


class Examples(NamedTuple):
    """A pytree of sources, and which of their `rows` to use: by default all."""

    arrays: Any
    rows: np.ndarray | None = None

    def flatten(self) -> tuple[list[Source], Any]:
        """The sources, and the structure that puts their batches together again."""
        return jax.tree.flatten(_without_tables(self.arrays), is_leaf=_is_view)

    @property
    def chosen_rows(self) -> np.ndarray:
        return np.arange(self.flatten()[0][0].shape[0]) if self.rows is None else self.rows

    def read(self, rows: np.ndarray) -> Any:
        """The batch that the loss would see for these rows, in NumPy."""
        sources, structure = self.flatten()
        return structure.unflatten([read(source, rows) for source in sources])


def read(source: Source, rows: np.ndarray) -> np.ndarray:
    """Some rows of a source, on the host."""
    if isinstance(source, Rows):
        return read(source.source, np.asarray(source.rows[rows]))
    if isinstance(source, Concatenated):
        later = rows >= source.boundary
        first = read(source.first, rows[~later])
        second = read(source.second, rows[later] - source.boundary)
        batch = np.empty(
            (len(rows), *first.shape[1:]), jnp.promote_types(first.dtype, second.dtype)
        )
        batch[~later], batch[later] = first, second
        return batch
    return source[rows].toarray() if issparse(source) else np.asarray(source[rows])


def gather(source: Source, rows: jax.Array) -> jax.Array:
    """Some rows of a source that is on the devices, inside a compiled step."""
    if isinstance(source, Rows):
        return gather(source.source, gather(source.rows, rows))
    if isinstance(source, Concatenated):
        first, second = gather(source.first, rows), gather(source.second, rows - source.boundary)
        later = (rows >= source.boundary).reshape(-1, *[1] * (first.ndim - 1))
        return jnp.where(later, second, first)
    if isinstance(source, PackedBits):
        return jnp.unpackbits(gather(source.bits, rows), axis=-1, count=source.columns) > 0
    if isinstance(source, FlatRows):
        return gather(source.matrix, rows).reshape(len(rows), *source.row_shape)
    return jnp.take(source, rows, axis=0, mode="clip")


def row_type(source: Source) -> jax.ShapeDtypeStruct:
    """The shape and the type of one row, as a device holds it. No row is read."""
    if isinstance(source, Rows):
        return row_type(source.source)
    if isinstance(source, Concatenated):
        first, second = row_type(source.first), row_type(source.second)
        return jax.ShapeDtypeStruct(first.shape, jnp.promote_types(first.dtype, second.dtype))
    return jax.ShapeDtypeStruct(source.shape[1:], jax.dtypes.canonicalize_dtype(source.dtype))


def _is_view(node: Any) -> bool:
    return isinstance(node, Rows | Concatenated)


def _without_tables(tree: Any) -> Any:
    def view(leaf: Any) -> Source:
        if not isinstance(leaf, Table):
            return leaf
        assert not leaf.steps, "Training reads a table's source. Put its steps into the model."
        return Rows(leaf.source, leaf.rows)

    return jax.tree.map(view, tree, is_leaf=lambda node: isinstance(node, Table))
