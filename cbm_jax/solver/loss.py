"""One pass over a chunk: the cross-entropy and its gradient, dense or on a working set."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from cbm_jax.solver.design import Chunk, sum_over_blocks

GROUP = 8  # slots that are multiplied at a time


class Params(NamedTuple):
    """Weights (classes × concepts) and biases, or a gradient in them."""

    weight: Any
    bias: Any

    def logits(self, x: Float[Array, "concepts rows"]) -> Float[Array, "classes rows"]:
        return self.weight @ x + self.bias[:, None]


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

    def logits(self, x: Float[Array, "concepts rows"]) -> Float[Array, "classes rows"]:
        def add_group(group: Array, logits: Array) -> Array:
            slots, weight = slot_group(self.slots, group), slot_group(self.weight, group)
            # Unrolled, this is one fused loop; as a reduction it would copy the gathered rows.
            return logits + sum(_rows(x, slots[:, j]) * weight[:, j, None] for j in range(GROUP))

        start = jnp.broadcast_to(self.bias[:, None], (len(self.bias), x.shape[1]))
        return jax.lax.fori_loop(0, self.filled, add_group, start)


def loss_and_gradient(chunk: Chunk, params: Params | SparseParams) -> tuple[Array, Params]:
    """The loss, and its gradient in every weight."""

    def term(x: Array, labels: Array, weights: Array) -> tuple[Array, Params]:
        loss, residual = _cross_entropy(params.logits(x), labels, weights)
        return loss, Params(residual @ x.T, residual.sum(axis=1))

    return sum_over_blocks(term, chunk)


def loss_and_slot_gradient(chunk: Chunk, params: SparseParams) -> tuple[Array, Array]:
    """The loss, and its gradient in the wanted slots and, as a last column, the bias."""

    def term(x: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
        loss, residual = _cross_entropy(params.logits(x), labels, weights)

        def set_group(group: Array, gradient: Array) -> Array:
            part = jnp.einsum("cjn,cn->cj", _rows(x, slot_group(params.slots, group)), residual)
            return jax.lax.dynamic_update_slice_in_dim(gradient, part, group * GROUP, axis=1)

        gradient = jax.lax.fori_loop(0, params.wanted, set_group, jnp.zeros_like(params.weight))
        return loss, jnp.column_stack([gradient, residual.sum(axis=1)])

    return sum_over_blocks(term, chunk)


def _cross_entropy(
    logits: Float[Array, "classes rows"], labels: Int[Array, " rows"], weights: Array
) -> tuple[Array, Float[Array, "classes rows"]]:
    """The weighted loss and its derivative in the logits.

    Both are built from the wrong classes' mass and not from 1 − p, which float32 rounds to zero
    on the well-separated rows that decide the end of a path.
    """
    is_label = jnp.arange(len(logits))[:, None] == labels
    top = logits.max(axis=0)
    margin = jnp.take_along_axis(logits, labels[None], axis=0, mode="clip")[0] - top
    wrong = jnp.where(is_label, 0, jnp.exp(logits - top))
    wrong_mass = wrong.sum(axis=0)
    excess = jnp.expm1(margin) + wrong_mass  # the softmax's denominator, less one
    loss = weights @ (jnp.log1p(excess) - margin)
    return loss, jnp.where(is_label, -wrong_mass, wrong) * (weights / (1 + excess))


def slot_group(array: Array, group: Array) -> Array:
    return jax.lax.dynamic_slice_in_dim(array, group * GROUP, GROUP, axis=-1)


def _rows(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
