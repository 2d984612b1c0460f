"""Keeping the sources on the devices when they fit, with their rows sharded."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from scipy.sparse import issparse

from cbm_jax import devices
from cbm_jax.training.examples import FlatRows, PackedBits, Source

_ELEMENTS_AT_ONCE = 2**26  # of a sparse array, while it is made dense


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
