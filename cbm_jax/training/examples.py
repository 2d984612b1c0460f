"""The arrays that training reads, and how their rows reach the devices.

A *source* is anything with one row for each example: a NumPy or JAX array, a memory map, a SciPy
sparse array, or one of the lazy views below. The views are pytrees, so the same view can be read
on the host, or placed on the devices and read inside a compiled step.

`DeviceCopies` keeps the sources on the devices when they fit, with their rows sharded. `Feed` cuts
a pass over the examples into segments, each of as many batches as one compiled call takes.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import register_dataclass
from scipy.sparse import issparse

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.data.table import Table

_ELEMENTS_AT_ONCE = 2**26  # of a sparse array, while it is made dense

SEGMENT_BYTES = 2**28  # of streamed rows

# A call that takes at most some seconds, so that a long epoch can be saved as it goes.
_SEGMENT_FLOPS_ON_CPU = 2e11
_SEGMENT_FLOPS_ON_ACCELERATOR = 5e13
_LEAST_COSTED_BATCH = 64  # a smaller batch takes as long, as its time goes into the update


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


class DeviceCopies:
    """The devices' copies of arrays. Jobs that read the same array share one copy of it."""

    def __init__(self) -> None:
        # The original is kept beside its copy, so that no other array can take over its address.
        self._copies: dict[Hashable, tuple[Any, Any]] = {}

    def place(self, sources: Sequence[Source]) -> list[Source | None]:
        """Each source on the devices, or `None` for one that has to be streamed.

        Host arrays are placed if all of them fit together. JAX arrays are never moved to the host.
        """
        arrays = {identity(array): array for array in jax.tree.leaves(list(sources))}
        self._copies = {key: pair for key, pair in self._copies.items() if key in arrays}
        on_host = [array for array in arrays.values() if not isinstance(array, jax.Array)]
        size = sum(bytes_a_device(array, devices.mesh().size) for array in on_host)
        fits = size <= devices.memory_budget(mapped=True)
        return [
            jax.tree.map(self._copy, source) if fits or _holds_jax_array(source) else None
            for source in sources
        ]

    def _copy(self, array: Any) -> Any:
        if (key := identity(array)) not in self._copies:
            self._copies[key] = (array, _to_devices(array))
        return self._copies[key][1]


def identity(array: Any) -> Hashable:
    """Equal for two views of the same memory, and for two read-only maps of the same file."""
    if not isinstance(array, np.ndarray):
        return id(array)
    layout, whole = (array.shape, array.strides, array.dtype), array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if isinstance(whole, np.memmap) and whole.mode == "r":
        return (whole.filename, whole.offset + array.ctypes.data - whole.ctypes.data, layout)
    return (array.ctypes.data, layout)


def bytes_a_device(array: Any, device_count: int) -> float:
    """Vectors, such as labels and row numbers, are copied to every device. The rest is sharded."""
    itemsize = 1 / 8 if is_packed(array) else jax.dtypes.canonicalize_dtype(array.dtype).itemsize
    return math.prod(array.shape) * itemsize / (device_count if array.ndim > 1 else 1)


def is_packed(array: Any) -> bool:
    """Whether the devices hold this array as `PackedBits`."""
    return issparse(array) and array.dtype == bool


def _holds_jax_array(source: Source) -> bool:
    return any(isinstance(array, jax.Array) for array in jax.tree.leaves(source))


def _to_devices(array: Any) -> Any:
    if isinstance(array, jax.Array):
        return _on_mesh(array)
    if array.ndim == 1:
        return devices.replicate(array)
    rows_a_device = math.ceil(array.shape[0] / devices.mesh().size)

    def piece(device: int) -> np.ndarray:
        part = array[min(device * rows_a_device, array.shape[0]) :][:rows_a_device]
        dense = _dense(part) if issparse(array) else np.asarray(part)
        dense = dense.reshape(len(dense), math.prod(dense.shape[1:]))
        if padding := rows_a_device - len(dense):
            return np.concatenate([dense, np.zeros((padding, *dense.shape[1:]), dense.dtype)])
        return dense

    return view_of(array, devices.place(piece))


def view_of(array: Any, matrix: Any) -> Any:
    """What reads the rows of a host `array` from the `matrix` that the devices hold for it."""
    if is_packed(array):
        return PackedBits(matrix, array.shape[1])
    return FlatRows(matrix, array.shape[1:]) if array.ndim > 2 else matrix


def _dense(matrix: Any) -> np.ndarray:
    if not is_packed(matrix):
        return matrix.toarray()
    step = max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])
    parts = (matrix[start : start + step] for start in range(0, max(matrix.shape[0], 1), step))
    return np.concatenate([np.packbits(part.toarray(), axis=1) for part in parts])


def _on_mesh(array: jax.Array) -> jax.Array:
    """The array on the mesh. One that is on the only device, or sharded by rows, is not copied."""
    mesh = devices.mesh()
    if array.ndim == 1:
        return jax.device_put(array, NamedSharding(mesh, devices.EVERYWHERE))
    if padding := -len(array) % mesh.size:
        array = jnp.pad(array, [(0, padding), *[(0, 0)] * (array.ndim - 1)])
    return jax.device_put(array, NamedSharding(mesh, devices.BY_ROWS))


class Segment(NamedTuple):
    """Arrays of batches × examples × …, with each batch sharded over the devices.

    For several jobs at once, each array has one more axis in front.
    """

    rows: Any  # which example stands at each place
    weights: Any  # 1, or 0 for padding
    streamed: list[Any]  # for each source its rows, or `None` if the devices hold the source


class Layout(NamedTuple):
    """How a pass is cut. The last segment may be shorter, and the last batch is padded."""

    examples: int
    batch_size: int
    batches_a_segment: int

    @property
    def batches(self) -> int:
        return math.ceil(self.examples / self.batch_size)


class Feed:
    """The training or the validation examples of jobs that run together, a segment at a time.

    Attributes:
        resident: for each source its copy on the devices, or `None` if it is streamed.
        job_axes: for each array of `resident`, 0 if it is stacked over the jobs, and `None` if
            they all share it.
    """

    def __init__(
        self, sources: Sequence[list[Source]], placed: Sequence[list[Source | None]]
    ) -> None:
        """Both have a list for each job: its sources, and what `DeviceCopies` made of them."""
        self._streamed = [
            [source if copy is None else None for source, copy in zip(*pair, strict=True)]
            for pair in zip(sources, placed, strict=True)
        ]
        by_array = list(zip(*map(jax.tree.leaves, placed), strict=True))
        self.job_axes = tuple(
            None if all(copy is copies[0] for copy in copies) else 0 for copies in by_array
        )
        self.resident = jax.tree.unflatten(
            jax.tree.structure(placed[0]),
            (
                copies[0] if axis is None else jnp.stack(copies)
                for copies, axis in zip(by_array, self.job_axes, strict=True)
            ),
        )

    @property
    def streamed_bytes(self) -> int:
        """For one example of every job."""
        rows = [row_type(s) for sources in self._streamed for s in sources if s is not None]
        return sum(row.size * row.dtype.itemsize for row in rows)

    def layout(self, examples: int, batch_size: int, flops_an_example: float) -> Layout:
        batch_size = min(batch_size, examples)
        batch_bytes = batch_size * self.streamed_bytes
        what, fix = f"A batch of {batch_size:,} examples", "Lower train.batch_size."
        require_memory(batch_bytes / devices.mesh().size, what, fix, on_device=True)
        room = min(SEGMENT_BYTES, devices.memory_budget(mapped=True) / 2)
        flops = _SEGMENT_FLOPS_ON_CPU if devices.on_cpu() else _SEGMENT_FLOPS_ON_ACCELERATOR
        most = flops / (flops_an_example * max(batch_size, _LEAST_COSTED_BATCH))
        most = min(most, room / batch_bytes) if batch_bytes else most
        batches = math.ceil(examples / batch_size)
        segments = math.ceil(batches / max(1, int(most)))
        return Layout(examples, batch_size, math.ceil(batches / segments))

    def segments(
        self, orders: Sequence[np.ndarray], layout: Layout, first_batch: int = 0
    ) -> Iterator[Segment]:
        """Cover each job's order of rows, from `first_batch` on.

        A batch holds the same examples however many devices share it, and a host reads only the
        part of it that its devices train on.
        """
        device_count = devices.mesh().size
        places = np.full(
            (layout.batches, math.ceil(layout.batch_size / device_count) * device_count),
            layout.examples,  # past the end, which marks padding
        )
        in_order = np.arange(layout.batches * layout.batch_size)
        places[:, : layout.batch_size] = in_order.reshape(-1, layout.batch_size)
        for start in range(first_batch, layout.batches, layout.batches_a_segment):
            parts = np.split(places[start : start + layout.batches_a_segment], device_count, axis=1)
            yield self._segment(orders, parts)

    def _segment(self, orders: Sequence[np.ndarray], places: list[np.ndarray]) -> Segment:
        def piece(device: int) -> Segment:
            jobs = zip(self._streamed, orders, strict=True)
            each = [_read(sources, order, places[device]) for sources, order in jobs]
            return each[0] if len(each) == 1 else jax.tree.map(lambda *a: np.stack(a), *each)

        return devices.place(piece, axis=1 if len(orders) == 1 else 2)


def _read(sources: list[Source | None], order: np.ndarray, places: np.ndarray) -> Segment:
    rows = order.take(places, mode="clip")
    streamed = [
        None
        if source is None
        else read(source, rows.ravel()).reshape(*rows.shape, *source.shape[1:])
        for source in sources
    ]
    return Segment(rows.astype(np.int32), (places < len(order)).astype(np.float32), streamed)
