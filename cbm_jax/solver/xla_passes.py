"""The passes of a round in XLA: for any loss, device and precision, and sharded or streamed rows.

`ShardedRows` holds the rows in chunks of blocks, and adds a function up over them. `XlaPasses` asks
it for the loss, its gradient and its curvature.
"""

from collections.abc import Callable
from copy import copy
from functools import partial, reduce
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float

from cbm_jax import devices
from cbm_jax.data.table import apply_steps
from cbm_jax.devices import BY_ROWS, EVERYWHERE, on_each_device
from cbm_jax.solver.arrays import AnyArray, divide_up
from cbm_jax.solver.losses import Loss
from cbm_jax.solver.penalty import GroupPenalty
from cbm_jax.solver.solution import Params, Point, Purpose
from cbm_jax.solver.step import MomentumState, Proposal, Subproblem, coordinate_descent, fista, step
from cbm_jax.solver.training_set import TrainingSet
from cbm_jax.solver.working_set import (
    SampledMoments,
    WorkingSet,
    compiled_capacity,
    require_room,
    systematic_sample,
)

_CPU_BLOCK_LOGITS = 2**16  # a block's logits then stay in cache
_CPU_BLOCK_ROWS = (128, 512)
_ACCELERATOR_BLOCK_ROWS = 2**14
_CHUNK_ELEMENTS = 2**26  # in all lanes together
_LEAST_LANE_ROWS = 2048

_GROUP = 8  # slots that are multiplied at a time
_GATHER_COST = 8  # on a CPU, of a gathered product against a dense one of the same size
_ACCELERATOR_SAMPLE = 2**24  # elements, of the classes that are sampled together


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


_CHUNK_LAYOUT = Chunk(BY_ROWS, BY_ROWS, BY_ROWS, EVERYWHERE, EVERYWHERE)


class ShardedRows:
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


@jax.jit
def _concept_major(chunk: Chunk) -> Array:
    def transposed(shard: Chunk) -> Array:
        return jax.lax.map(shard.concepts, shard.data)

    return on_each_device(devices.mesh(), transposed, (_CHUNK_LAYOUT,), BY_ROWS)(chunk)


@partial(jax.jit, static_argnums=0)
def _sum_over_devices(kernel: Callable[..., Any], chunk: Chunk, args: tuple[Any, ...]) -> Any:
    def summed(shard: Chunk, args: tuple[Any, ...]) -> Any:
        # Accelerators multiply float32 in fewer bits by default, too few for the certificate.
        with jax.default_matmul_precision("highest"):
            return jax.lax.psum(kernel(shard, *args), devices.ROWS)

    layout = (_CHUNK_LAYOUT, EVERYWHERE)
    return on_each_device(devices.mesh(), summed, layout, EVERYWHERE)(chunk, args)


def sum_over_blocks(term: Callable[[Array, Array, Array], Any], chunk: Chunk) -> Any:
    """The sum of `term(concepts, targets, weights)` over the blocks of `chunk`."""

    def of_block(block: tuple[Array, ...]) -> Any:
        return term(chunk.concepts(block[0]), block[1], block[2])

    def add(total: Any, block: tuple[Array, ...]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, total, of_block(block)), None

    blocks = (chunk.data, chunk.targets, chunk.weights)
    shapes = jax.eval_shape(of_block, tuple(array[0] for array in blocks))
    return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]


_compiled_step = jax.jit(step, static_argnums=0)


class XlaPasses:
    def __init__(self, data: TrainingSet) -> None:
        self._rows = ShardedRows(data)

    def reweighted(self, data: TrainingSet) -> Self:
        other = type(self)(data)
        other._rows = self._rows.reweighted(data)
        return other

    def over_rounded_rows(self, chosen: WorkingSet, params: np.ndarray) -> None:
        return None

    def capacity(self, width: int) -> int:
        table, classes = self._rows.data.table, len(self._rows.data.classes)
        capacity = compiled_capacity(width, table.width, least=96 if classes <= 256 else 32)
        require_room(classes, capacity, table.dtype, on_device=True)
        return capacity

    def dense(self, params: Params, purpose: Purpose | None = None) -> Point:
        widest, form = int(np.count_nonzero(params.weight, axis=1).max()), params
        if _gathering_pays(widest, params.weight.shape[1]):
            chosen = WorkingSet.of_nonzeros(params.weight, self.capacity(widest))
            form = SparseParams.of(chosen, chosen.gather(params))  # type: ignore[assignment]
        return Point(params, *self._rows.total(loss_and_gradient, form))

    def on_slots(self, chosen: WorkingSet, params: np.ndarray) -> Proposal:
        if not _gathering_pays(chosen.widths.max(), chosen.concepts):
            loss, gradient = self._rows.total(loss_and_gradient, chosen.scatter(params))
            return Proposal(params, loss, chosen.gather(gradient))
        sparse = SparseParams.of(chosen, params)
        loss, (weight, bias) = self._rows.total(_loss_and_slot_gradient, sparse)
        weight = weight[:, : chosen.capacity] * chosen.used
        return Proposal(params, loss, np.column_stack([weight, bias]))

    def moments(
        self, chosen: WorkingSet, params: np.ndarray, count: int
    ) -> tuple[SampledMoments, None]:
        layout, slots = SparseParams.of(chosen, params), slice(chosen.capacity)
        gathering = _gathering_pays(chosen.widths.max(), chosen.concepts)
        form = layout if gathering else chosen.scatter(params)
        # The sample's size is static, so it travels as a shape.
        mass, first, second = self._rows.total(_sampled_moments, form, layout, np.zeros(count))
        return SampledMoments(mass, first[:, slots], second[:, slots, slots]), None

    def step(
        self, subproblem: Subproblem, state: MomentumState, proposal: Proposal
    ) -> tuple[np.ndarray, MomentumState, AnyArray]:
        by_coordinate = devices.on_cpu() and not isinstance(subproblem.penalty, GroupPenalty)
        solve_blocks = coordinate_descent if by_coordinate else fista
        with jax.default_matmul_precision("highest"):
            result = _compiled_step(solve_blocks, subproblem, state, proposal)
        return jax.device_get(result)


def _gathering_pays(width: int, concepts: int) -> bool:
    """Whether products on the slots alone beat dense ones."""
    return devices.on_cpu() and max(width, _GROUP) * _GATHER_COST <= concepts


class SparseParams(NamedTuple):
    """`weight[c, j]` belongs to concept `slots[c, j]`.

    The two counts are of groups of slots. They bound loops at run time, so that the work follows
    the sparsity while the shapes, and with them the compiled code, stay the same.
    """

    weight: Any
    bias: Any
    slots: Any
    filled: int  # every later weight is zero
    wanted: int  # no later gradient is needed

    @classmethod
    def of(cls, chosen: WorkingSet, params: np.ndarray) -> Self:
        padding = ((0, 0), (0, -chosen.capacity % _GROUP))
        weight, slots = np.pad(params[:, :-1], padding), np.pad(chosen.members, padding)
        filled = int(np.flatnonzero(weight.any(axis=0)).max(initial=-1)) // _GROUP + 1
        return cls(
            weight, params[:, -1], slots, filled, divide_up(int(chosen.widths.max()), _GROUP)
        )

    def logits(self, x: Float[Array, "concepts rows"]) -> Float[Array, "classes rows"]:
        def add_group(group: Array, logits: Array) -> Array:
            slots, weight = _slot_group(self.slots, group), _slot_group(self.weight, group)
            # Unrolled, this is one fused loop; as a reduction it would copy the gathered rows.
            return logits + sum(_rows(x, slots[:, j]) * weight[:, j, None] for j in range(_GROUP))

        start = jnp.broadcast_to(self.bias[:, None], (len(self.bias), x.shape[1]))
        return jax.lax.fori_loop(0, self.filled, add_group, start)


def loss_and_gradient(chunk: Chunk, params: Params | SparseParams) -> tuple[Array, Params]:
    """The loss, and its gradient in every weight."""

    def term(x: Array, targets: Array, weights: Array) -> tuple[Array, Params]:
        loss, residual = chunk.loss.value_and_residual(params.logits(x), targets, weights)
        return loss, Params(residual @ x.T, residual.sum(axis=1))

    return sum_over_blocks(term, chunk)


def _loss_and_slot_gradient(chunk: Chunk, params: SparseParams) -> tuple[Array, Params]:
    def term(x: Array, targets: Array, weights: Array) -> tuple[Array, Params]:
        loss, residual = chunk.loss.value_and_residual(params.logits(x), targets, weights)

        def set_group(group: Array, gradient: Array) -> Array:
            part = jnp.einsum("cjn,cn->cj", _rows(x, _slot_group(params.slots, group)), residual)
            return jax.lax.dynamic_update_slice_in_dim(gradient, part, group * _GROUP, axis=1)

        gradient = jax.lax.fori_loop(0, params.wanted, set_group, jnp.zeros_like(params.weight))
        return loss, Params(gradient, residual.sum(axis=1))

    return sum_over_blocks(term, chunk)


def _sampled_moments(
    chunk: Chunk, params: Params | SparseParams, layout: SparseParams, samples: Array
) -> tuple[Array, Array, Array]:
    concept_major, count = chunk.steps is None, len(samples)
    if chunk.steps:
        data = jax.lax.map(partial(apply_steps, chunk.steps), chunk.data)
        chunk = chunk._replace(data=data, steps=())
    classes, capacity = layout.slots.shape

    def variances(block: tuple[Array, Array]) -> Array:
        return chunk.loss.variances(params.logits(chunk.concepts(block[0])), block[1])

    def of_class(variance_and_slots: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        variance, slots = variance_and_slots
        mass, rows = systematic_sample(variance, count)
        block, row = jnp.divmod(rows, chunk.weights.shape[-1])

        def add_group(group: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            put = partial(jax.lax.dynamic_update_slice_in_dim, start_index=group * _GROUP, axis=0)
            wanted = _slot_group(slots, group)[:, None]
            where = (block, wanted, row) if concept_major else (block, row, wanted)
            values = chunk.data.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)
            sample = put(sums[0], values)
            return sample, put(sums[1], values @ sample.T)

        empty = tuple(jnp.zeros((capacity, size), chunk.data.dtype) for size in (count, capacity))
        sample, products = jax.lax.fori_loop(0, layout.wanted, add_group, empty)
        return mass, mass * sample.mean(axis=1), mass / count * products

    at_once = None if devices.on_cpu() else max(1, _ACCELERATOR_SAMPLE // (capacity * count))
    by_block = jax.lax.map(variances, (chunk.data, chunk.weights))
    by_class = by_block.swapaxes(0, 1).reshape(classes, -1)
    return jax.lax.map(of_class, (by_class, layout.slots), batch_size=at_once)


def _slot_group(array: Array, group: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, group * _GROUP, _GROUP, axis=-1)


def _rows(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
