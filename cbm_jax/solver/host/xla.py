"""The passes of a round in XLA: for any device, any precision, and sharded or streamed rows."""

from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cbm_jax import devices
from cbm_jax.data.table import apply_steps
from cbm_jax.solver.blocks import coordinate_descent, fista
from cbm_jax.solver.curvature import SampledMoments, require_room, systematic_sample
from cbm_jax.solver.either import AnyArray, divide_up
from cbm_jax.solver.host.design import Chunk, Design, sum_over_blocks
from cbm_jax.solver.momentum import MomentumState
from cbm_jax.solver.penalty import GroupPenalty
from cbm_jax.solver.solution import Params, Point
from cbm_jax.solver.step import Subproblem, step
from cbm_jax.solver.training_set import TrainingSet
from cbm_jax.solver.working_set import WorkingSet, compiled_capacity

_GROUP = 8  # slots that are multiplied at a time
_GATHER_COST = 8  # on a CPU, of a gathered product against a dense one of the same size
_ACCELERATOR_SAMPLE = 2**24  # elements, of the classes that are sampled together

_compiled_step = jax.jit(step, static_argnums=0)


class XlaPasses:
    def __init__(self, data: TrainingSet) -> None:
        self._design = Design(data)

    def reweighted(self, data: TrainingSet) -> Self:
        other = type(self)(data)
        other._design = self._design.reweighted(data)
        return other

    def capacity(self, width: int) -> int:
        table, classes = self._design.data.table, len(self._design.data.classes)
        capacity = compiled_capacity(width, table.width, least=96 if classes <= 256 else 32)
        require_room(classes, capacity, table.dtype, on_device=True)
        return capacity

    def dense(self, params: Params) -> Point:
        widest, form = int(np.count_nonzero(params.weight, axis=1).max()), params
        if _gathering_pays(widest, params.weight.shape[1]):
            chosen = WorkingSet.of_nonzeros(params.weight, self.capacity(widest))
            form = SparseParams.of(chosen, chosen.gather(params))  # type: ignore[assignment]
        return Point(params, *self._design.total(loss_and_gradient, form))

    def on_slots(self, chosen: WorkingSet, params: np.ndarray) -> tuple[float, np.ndarray]:
        if not _gathering_pays(chosen.widths.max(), chosen.concepts):
            loss, gradient = self._design.total(loss_and_gradient, chosen.scatter(params))
            return loss, chosen.gather(gradient)
        sparse = SparseParams.of(chosen, params)
        loss, (weight, bias) = self._design.total(_loss_and_slot_gradient, sparse)
        return loss, np.column_stack([weight[:, : chosen.capacity] * chosen.used, bias])

    def moments(self, chosen: WorkingSet, params: np.ndarray, count: int) -> SampledMoments:
        layout, slots = SparseParams.of(chosen, params), slice(chosen.capacity)
        gathering = _gathering_pays(chosen.widths.max(), chosen.concepts)
        form = layout if gathering else chosen.scatter(params)
        # The sample's size is static, so it travels as a shape.
        mass, first, second = self._design.total(_sampled_moments, form, layout, np.zeros(count))
        return SampledMoments(mass, first[:, slots], second[:, slots, slots])

    def step(
        self,
        subproblem: Subproblem,
        state: MomentumState,
        params: np.ndarray,
        loss: float,
        gradient: np.ndarray,
    ) -> tuple[np.ndarray, MomentumState, AnyArray]:
        by_coordinate = devices.on_cpu() and not isinstance(subproblem.penalty, GroupPenalty)
        solve_blocks = coordinate_descent if by_coordinate else fista
        with jax.default_matmul_precision("highest"):
            result = _compiled_step(solve_blocks, subproblem, state, params, loss, gradient)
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
