"""Putting a training set's rows on the devices, each with an equal number of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.tree_util import Partial
from jaxtyping import Array

from cbm_jax import devices
from cbm_jax.data.table import apply_steps
from cbm_jax.solver.device.rows import Blocks
from cbm_jax.solver.either import divide_up
from cbm_jax.solver.training_set import TrainingSet

MOST_OF_MEMORY = 0.85
_LOGIT_COPIES = 2  # of rows × classes in a round: the logits, and their variances


def blocks_of(data: TrainingSet) -> Blocks:
    rows = divide_up(len(data.table), devices.mesh().size)
    return Blocks.of(rows, max(data.table.width, len(data.classes)))


def fits(data: TrainingSet) -> bool:
    """Whether the devices can hold the rows in both precisions, and a round's logits."""
    rows, table = blocks_of(data).rows, data.table
    exact = rows * table.width * table.dtype.itemsize
    by_class = _LOGIT_COPIES + 2 * data.multilabel
    rest = rows * (2 * table.width + by_class * len(data.classes) * table.dtype.itemsize)
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    within_budget = table.on_device or exact <= devices.memory_budget(table.mapped)
    return within_budget and exact + rest <= MOST_OF_MEMORY * limit


def place_rows(data: TrainingSet) -> Array:
    """X, sharded by rows. A JAX array that is already laid out so is used as it is."""
    table, blocks, mesh = data.table, blocks_of(data), devices.mesh()
    if table.on_device and not table.steps and table.is_whole and len(table) % mesh.size == 0:
        by_rows = NamedSharding(mesh, PartitionSpec(devices.ROWS))
        return jax.device_put(table.source, by_rows, may_alias=True)

    def of_device(index: int) -> Array:
        share, device = devices.share(len(table), index), mesh.devices[index]

        def block(start: int) -> Array:
            stop = min(start + blocks.size, len(share))
            raw = table.read_for_jax(share.start + start, share.start + stop, blocks.size)
            return jax.device_put(raw, device)

        steps = jax.device_put(table.steps, device)
        if blocks.number == 1 and not steps:
            return block(0)
        X = jnp.zeros((blocks.rows, table.width), table.dtype, device=device)
        for start in blocks.starts.tolist():
            X = _write_block(X, steps, block(start), start).block_until_ready()
        return X

    return devices.place(of_device)


def place_targets(data: TrainingSet) -> tuple[Array, Array]:
    """Targets and weights, by block."""
    blocks = blocks_of(data)

    def of_device(index: int) -> tuple[np.ndarray, np.ndarray]:
        return blocks.arrange(*data.padded(devices.share(len(data.table), index), blocks.rows))

    return devices.place(of_device)


@partial(jax.jit, donate_argnums=0)
def _write_block(X: Array, steps: tuple[Partial, ...], raw: Array, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(X, apply_steps(steps, raw).astype(X.dtype), start, 0)
