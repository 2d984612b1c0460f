"""Each class's block of the Hessian on its working set, estimated from a sample of rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cbm_jax.data.table import Moments
from cbm_jax.solver.design import Chunk, Design
from cbm_jax.solver.loss import Params, SparseParams

_SAMPLES_PER_SLOT = 8
_RUN = 32
_LEAST_VARIANCE = 0.01  # as a share of the concept's variance over all rows
_RIDGE = 1e-4


class Curvature(NamedTuple):
    """Class c's block of `[X 1]ᵀ diag(p(1 − p)) [X 1] / N`, with the bias eliminated.

    A step `(dw, db)` has the curvature `dwᵀ·block·dw + mass·(db + centre·dw)²`.
    """

    block: Float[Array, "slots slots classes"]
    centre: Float[Array, "classes slots"]
    mass: Float[Array, " classes"]

    def times(self, step: Params) -> Params:
        shift = self.mass * (step.bias + (self.centre * step.weight).sum(axis=1))
        spread = (self.block * step.weight.T).sum(axis=1).T
        return Params(spread + self.centre * shift[:, None], shift)

    def scaled(self, factor: Array) -> "Curvature":
        return Curvature(factor * self.block, self.centre, factor * self.mass)


def estimate_curvature(
    design: Design, params: Params | SparseParams, slots: np.ndarray, moments: Moments
) -> Curvature:
    origin = moments.mean[slots]
    mass, first, second = design.total(_sampled_moments, params, slots, origin)
    mass = np.maximum(mass, np.finfo(mass.dtype).eps ** 2)
    offset = first / mass[:, None]
    block = second - first[:, :, None] * offset[:, None, :]
    # The sample can miss all the rows on which a rare concept varies, or all that tell two apart.
    diagonal = np.einsum("cjj->cj", block)
    least = _LEAST_VARIANCE * mass[:, None] * moments.std[slots] ** 2
    diagonal[:] = np.maximum(diagonal, least) * (1 + _RIDGE)
    return jax.device_put(Curvature(block.transpose(1, 2, 0), origin + offset, mass))


def _sampled_moments(
    chunk: Chunk,
    params: Params | SparseParams,
    slots: Int[Array, "classes slots"],
    origin: Float[Array, "classes slots"],
) -> tuple[Array, Array, Array]:
    """For each class, the sums over rows of h, h·x and h·xxᵀ, where h = p(1 − p)."""
    x = chunk.data if chunk.steps is None else jax.lax.map(chunk.concepts, chunk.data)
    count = _SAMPLES_PER_SLOT * max(slots.shape[1], 32)

    def variances(block: tuple[Array, Array]) -> Array:
        p = jax.nn.softmax(params.logits(block[0]), axis=0)
        return p * (1 - p) * block[1]

    def of_class(own: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        variance, concepts, centre = own
        mass, rows = _systematic_sample(variance, count)
        block, row = jnp.divmod(rows, x.shape[2])
        where = (block[None], concepts[:, None], row[None])
        sample = x.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)
        sample -= centre[:, None]
        return mass, mass * sample.mean(axis=1), mass / count * (sample @ sample.T)

    by_class = jax.lax.map(variances, (x, chunk.weights)).swapaxes(0, 1).reshape(len(slots), -1)
    return jax.lax.map(of_class, (by_class, slots, origin), batch_size=_classes_at_once())


def _systematic_sample(weights: Array, count: int) -> tuple[Array, Array]:
    """The total weight, and `count` indices at even steps of the cumulative weight."""
    # Within short runs, a product with a triangle is many times faster than `cumsum`.
    within = weights.reshape(-1, _RUN) @ np.triu(np.ones((_RUN, _RUN), weights.dtype))
    ends = jnp.cumsum(within[:, -1])
    marks = (np.arange(count, dtype=weights.dtype) + 0.5) / count * ends[-1]
    run = jnp.searchsorted(ends, marks).clip(max=len(ends) - 1)
    remaining = marks - ends[run] + within[run, -1]
    place = (within[run, :-1] < remaining[:, None]).sum(axis=1)
    return ends[-1], run * _RUN + place


def _classes_at_once() -> int | None:
    return None if jax.default_backend() == "cpu" else 128
