"""The training rows on JAX's devices, in chunks of blocks, and sums over them."""

from collections.abc import Callable
from copy import copy
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array, Float

from cbm_jax import devices
from cbm_jax.data.table import apply_steps
from cbm_jax.solver.either import divide_up
from cbm_jax.solver.losses import Loss
from cbm_jax.solver.training_set import TrainingSet

_CPU_BLOCK_LOGITS = 2**16  # a block's logits then stay in cache
_CPU_BLOCK_ROWS = (128, 512)
_ACCELERATOR_BLOCK_ROWS = 2**14
_CHUNK_ELEMENTS = 2**26  # in all lanes together
_LEAST_LANE_ROWS = 2048


class Chunk(NamedTuple):
    """Blocks of rows. Padding has weight zero, and the weights of all chunks add up to one."""

    data: Float[Array, "blocks _ _"]
    targets: Array
    weights: Array
    steps: tuple[Partial, ...] | None  # what the data has still to go through; `None` if ready
    loss: Loss

    def concepts(self, block: Array) -> Float[Array, "concepts rows"]:
        """One block of `data`, concept-major: gathering a concept then reads a run of memory."""
        return block if self.steps is None else apply_steps(self.steps, block).T


_BY_ROWS: Any = PartitionSpec(devices.ROWS)
_EVERYWHERE: Any = PartitionSpec()
_CHUNK_LAYOUT = Chunk(_BY_ROWS, _BY_ROWS, _BY_ROWS, _EVERYWHERE, _EVERYWHERE)


class Design:
    """Centred rows sharded over all devices: kept there if they fit, else streamed on every pass.

    On a CPU, XLA keeps a loop of small steps on one core, so chunks are dealt to `lanes` threads.
    """

    def __init__(self, data: TrainingSet) -> None:
        self.data = data
        table, classes = data.table, len(data.classes)
        self._steps = (*table.steps, Partial(jnp.add, -data.centre))

        rows = divide_up(len(table), devices.mesh().size)
        budget = devices.memory_budget(table.mapped)
        self._streamed = rows * table.width * table.dtype.itemsize > budget
        self._block = _block_rows(rows, classes)
        widest = max(table.width, table.source.shape[1], 4 * classes)
        elements = min(_CHUNK_ELEMENTS, budget / table.dtype.itemsize / 2)
        blocks = divide_up(rows, self._block)
        self._lanes = max(1, min(devices.concurrent_calls(), rows // _LEAST_LANE_ROWS))
        most_blocks = max(1, int(elements) // (widest * self._block * self._lanes))
        self._count = self._lanes * divide_up(blocks, most_blocks * self._lanes)
        self._size = divide_up(blocks, self._count) * self._block
        self._kept_rows: dict[int, Array] = {}
        self._kept_targets: dict[int, tuple[Array, Array]] = {}

    def reweighted(self, data: TrainingSet) -> Self:
        other = copy(self)
        other.data, other._kept_targets = data, {}
        return other

    def total(self, kernel: Callable[..., Any], *args: Any) -> Any:
        """The sum, on the host, of `kernel(chunk, *args)` over all chunks and devices."""

        def lane_total(lane: int) -> Any:
            total, pending = None, None
            for chunk in map(self._chunk, range(lane, self._count, self._lanes)):
                total = _add(total, pending)  # so one chunk is read while one is computed
                pending = _sum_over_devices(kernel, chunk, args)
            return _add(total, pending)

        others = [devices.start_thread(lane_total, lane) for lane in range(1, self._lanes)]
        return reduce(_add, (other.result() for other in others), lane_total(0))

    def _chunk(self, index: int) -> Chunk:
        kept = self._kept_targets.get(index)
        targets, weights = kept or devices.place(partial(self._targets, index))
        if not self._streamed:
            self._kept_targets[index] = targets, weights
        if index not in self._kept_rows:
            rows = devices.place(partial(self._rows, index))
            chunk = Chunk(rows, targets, weights, self._steps, self.data.loss)
            if self._streamed:
                return chunk
            self._kept_rows[index] = _concept_major(chunk)
        return Chunk(self._kept_rows[index], targets, weights, None, self.data.loss)

    def _share(self, index: int, device: int) -> range:
        return devices.share(len(self.data.table), device)[index * self._size :][: self._size]

    def _rows(self, index: int, device: int) -> np.ndarray:
        share = self._share(index, device)
        rows = self.data.table.read(share.start, share.stop, self._size)
        return rows.reshape(-1, self._block, rows.shape[1])

    def _targets(self, index: int, device: int) -> tuple[np.ndarray, ...]:
        padded = self.data.padded(self._share(index, device), self._size)
        return tuple(in_blocks(array, self._block) for array in padded)


def in_blocks(array: np.ndarray, rows: int) -> np.ndarray:
    """From (…, all rows) to (blocks, …, rows)."""
    return np.ascontiguousarray(np.moveaxis(array.reshape(*array.shape[:-1], -1, rows), -2, 0))


def _block_rows(rows: int, classes: int) -> int:
    enough = max(32, 1 << (rows - 1).bit_length())
    if not devices.on_cpu():
        return min(enough, _ACCELERATOR_BLOCK_ROWS)
    fitting = 1 << (_CPU_BLOCK_LOGITS // classes).bit_length() >> 1
    return min(enough, int(np.clip(fitting, *_CPU_BLOCK_ROWS)))


def _add(total: Any, part: Any) -> Any:
    part = jax.device_get(part)
    return part if total is None else jax.tree.map(np.add, total, part)


def _on_each_device(function: Callable[..., Any], out: PartitionSpec) -> Callable[..., Any]:
    layout = (_CHUNK_LAYOUT, _EVERYWHERE)
    return jax.shard_map(
        function, mesh=devices.mesh(), in_specs=layout, out_specs=out, check_vma=False
    )


@jax.jit
def _concept_major(chunk: Chunk) -> Array:
    return _on_each_device(lambda shard, _: jax.lax.map(shard.concepts, shard.data), _BY_ROWS)(
        chunk, ()
    )


@partial(jax.jit, static_argnums=0)
def _sum_over_devices(kernel: Callable[..., Any], chunk: Chunk, args: tuple[Any, ...]) -> Any:
    def summed(shard: Chunk, args: tuple[Any, ...]) -> Any:
        # Accelerators multiply float32 in fewer bits by default, too few for the certificate.
        with jax.default_matmul_precision("highest"):
            return jax.lax.psum(kernel(shard, *args), devices.ROWS)

    return _on_each_device(summed, _EVERYWHERE)(chunk, args)


def sum_over_blocks(term: Callable[[Array, Array, Array], Any], chunk: Chunk) -> Any:
    """The sum of `term(concepts, targets, weights)` over the blocks of `chunk`."""

    def of_block(block: tuple[Array, ...]) -> Any:
        return term(chunk.concepts(block[0]), block[1], block[2])

    def add(total: Any, block: tuple[Array, ...]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, of_block(block)), None

    blocks = (chunk.data, chunk.targets, chunk.weights)
    shapes = jax.eval_shape(of_block, tuple(array[0] for array in blocks))
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]
