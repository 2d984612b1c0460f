"""The error of actual draws of the layer, for every k from one QR factorisation each."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.theory.eigenbasis import Eigenbasis

_CPU_BATCH_ELEMENTS = 2**20
_ACCELERATOR_BATCH_ELEMENTS = 2**26


def draw_errors(basis: Eigenbasis, ks: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """Draws × `ks`. A draw's layer of k concepts is the start of its wider ones."""
    errors, inexact = np.zeros((draws, len(ks))), ks < basis.rank
    if not (inexact.any() and basis.variance):
        return errors
    # Outputs beyond the rank add columns but no information: their R has the same distances.
    targets = basis.targets / np.sqrt(basis.variance)
    if len(targets) > basis.rank:
        targets = np.asarray(np.linalg.qr(targets, mode="r"))
    scales = np.sqrt(basis.variances / basis.variances[0])
    problem = jax.device_put((scales.astype(np.float32), targets.astype(np.float32)))

    width = int(ks[inexact].max())
    elements = (width + len(targets)) * basis.rank
    require_memory(
        12 * elements, f"A layer of {width:,} concepts", "Ask for fewer.", on_device=True
    )
    size = _batch_size(draws, elements)
    batches = [
        _coordinates(np.uint32(seed), np.arange(start, start + size), *problem, width)
        for start in range(0, draws, size)
    ]
    squares = np.concatenate(batches)[:draws].astype(float) ** 2
    # Summed from the far end, as the variance less the explained part would cancel.
    tails = np.cumsum(squares[:, ::-1], axis=1)[:, ::-1]
    errors[:, inexact] = basis.variance * tails[:, ks[inexact]]
    return errors


def _batch_size(draws: int, elements: int) -> int:
    """How many draws to simulate at once. All batches are as large, to be compiled once."""
    budget = _CPU_BATCH_ELEMENTS if devices.on_cpu() else _ACCELERATOR_BATCH_ELEMENTS
    batches = math.ceil(draws / max(1, budget // elements))
    return math.ceil(draws / batches)


@partial(jax.jit, static_argnames="width")
def _coordinates(
    seed: Int[Array, ""],
    draws: Int[Array, " draws"],
    scales: Float[Array, " rank"],
    targets: Float[Array, "outputs rank"],
    width: int,
) -> Float[Array, "draws rank"]:
    """How far the targets reach along each vector of a basis whose first k span k concepts.

    The targets ride along as further columns of the factorisation, so R holds Qᵀ·targets and Q is
    never formed. Float32 is enough only because `scales` falls: Householder's rounding is then
    relative to each row, and not to the largest.
    """

    def one(draw: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seed), draw)
        layer = scales * jax.random.normal(key, (width, len(scales)), scales.dtype)
        transposed, _ = jnp.linalg.qr(jnp.vstack([layer, targets]).T, mode="raw")
        return jnp.linalg.norm(jnp.tril(transposed[width:], width), axis=0)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(draws)
