"""Each class's block of the Hessian on its working set, estimated from a sample of rows."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from cbm_jax.data.limits import require_memory
from cbm_jax.solver.either import AnyArray, namespace
from cbm_jax.solver.working_set import WorkingSet

_SAMPLES_PER_SLOT = 12
_LEAST_SAMPLES = 256
_RUN = 128
_LEAST_VARIANCE = 0.01  # as a share of the concept's variance over all rows
_RIDGE = 1e-4


class SampledMoments(NamedTuple):
    """For each class, sums over the rows, where h is the loss's second derivative in its logit."""

    mass: AnyArray  # of h
    first: AnyArray  # of h·x, classes × slots
    second: AnyArray  # of h·xxᵀ, classes × slots × slots; only the lower triangle is read


class Curvature(NamedTuple):
    """Class c's block of `[X 1]ᵀ diag(h) [X 1]`, with the bias eliminated.

    A step `(dw, db)` has the curvature `dwᵀ·block·dw + mass·(db + centre·dw)²`.
    """

    block: Float[Array, "classes slots slots"]
    centre: Float[Array, "classes slots"]
    mass: Float[Array, " classes"]

    @classmethod
    def of(cls, moments: SampledMoments, chosen: WorkingSet, std: AnyArray) -> Self:
        """`std` is that of each concept over all rows."""
        xp, used = namespace(moments), chosen.used
        mass = xp.maximum(moments.mass, np.finfo(moments.mass.dtype).eps ** 2)
        first = moments.first * used
        centre = first / mass[:, None]
        covariance = moments.second - first[:, :, None] * centre[:, None, :]
        # The sample can miss all the rows on which a rare concept varies, or that tell two apart.
        least = _LEAST_VARIANCE * mass[:, None] * chosen.by_slot(std) ** 2
        diagonal = xp.maximum(xp.einsum("cjj->cj", covariance), least) * (1 + _RIDGE)
        slot = np.arange(chosen.capacity)
        lower = xp.where(slot[:, None] == slot, diagonal[:, :, None], covariance) * used[:, :, None]
        return cls(xp.where(slot[:, None] >= slot, lower, lower.swapaxes(1, 2)), centre, mass)


def sample_size(capacity: int, effort: int) -> int:
    """How many rows each class's block is estimated from."""
    return effort * max(_SAMPLES_PER_SLOT * capacity, _LEAST_SAMPLES)


def require_room(classes: int, capacity: int, dtype: np.dtype, *, on_device: bool) -> None:
    require_memory(
        4 * classes * capacity**2 * dtype.itemsize,
        f"A step with room for {capacity:,} weights in each of {classes:,} classes",
        "Use a larger λ, or a smaller NEC.",
        on_device=on_device,
    )


def systematic_sample(weights: Float[Array, " rows"], count: int) -> tuple[Array, Array]:
    """The total weight, and the rows at which its running sum passes `count` evenly spaced marks.

    The sum runs first over short runs of rows, and then only within the runs that hold a mark.
    """
    runs = jnp.pad(weights, (0, -len(weights) % _RUN)).reshape(-1, _RUN)
    totals = runs.sum(axis=1)
    ends = jnp.cumsum(totals)
    marks = (jnp.arange(count, dtype=weights.dtype) + 0.5) / count * ends[-1]
    run = jnp.searchsorted(ends, marks, method="scan_unrolled").clip(max=len(ends) - 1)
    within = runs[run] @ np.triu(np.ones((_RUN, _RUN), weights.dtype))  # a fast `cumsum`
    place = (within[:, :-1] < (marks - (ends - totals)[run])[:, None]).sum(axis=1)
    return ends[-1], (run * _RUN + place).clip(max=len(weights) - 1)
