"""Cutting an epoch into segments: as many batches as one compiled call takes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cbm_jax import devices
from cbm_jax.data.limits import require_memory

_SEGMENT_BYTES = 2**28
_SMALLER = "Lower train.batch_size."


class Examples(NamedTuple):
    """One pass: `read` gives a tree of arrays, with a row for each index, for part of `order`."""

    order: np.ndarray
    read: Callable[[np.ndarray], Any]


Epochs = Callable[[int], Examples]


def shuffled(rows: np.ndarray, read: Callable[[np.ndarray], Any], seed: int) -> Epochs:
    return lambda epoch: Examples(np.random.default_rng([seed, epoch]).permutation(rows), read)


class Segment(NamedTuple):
    """Arrays of batches × examples × …, with each batch sharded over the devices."""

    examples: Any
    weights: jax.Array  # zero for padding
    batches: int  # any later ones are all padding


def row_shapes(examples: Examples) -> Any:
    return jax.tree.map(lambda a: (a.shape[1:], a.dtype.str), examples.read(examples.order[:1]))


def segments(passes: Sequence[Examples], batch_size: int) -> Iterator[Segment]:
    """Equal-shaped segments that cover a pass. Several passes are stacked along a first axis.

    A batch holds the same examples however many devices share it, and a host reads only its part.
    """
    size, first = len(passes[0].order), passes[0].read(passes[0].order[:1])
    batch_size = min(batch_size, size)
    batches = -(-size // batch_size)
    batch_bytes = batch_size * len(passes) * sum(leaf.nbytes for leaf in jax.tree.leaves(first))
    what = f"A batch of {batch_size:,} examples"
    require_memory(batch_bytes / devices.mesh().size, what, _SMALLER, on_device=True)
    room = min(_SEGMENT_BYTES, devices.memory_budget(mapped=True) / 2)
    count = -(-batches // max(1, int(room // batch_bytes)))
    length = -(-batches // count)
    per_device = -(-batch_size // devices.mesh().size)

    position = np.full((count * length, per_device * devices.mesh().size), size)
    position[:, :batch_size] = np.arange(count * length * batch_size).reshape(-1, batch_size)
    for start in range(0, batches, length):

        def piece(device: int, start: int = start) -> tuple[Any, np.ndarray]:
            own = position[start : start + length, device * per_device :][:, :per_device]
            read = [_read(examples, own) for examples in passes]
            return read[0] if len(passes) == 1 else jax.tree.map(lambda *a: np.stack(a), *read)

        examples, weights = devices.place(piece, axis=1 if len(passes) == 1 else 2)
        yield Segment(examples, weights, min(length, batches - start))


def _read(examples: Examples, position: np.ndarray) -> tuple[Any, np.ndarray]:
    rows = examples.read(examples.order.take(position.ravel(), mode="clip"))
    shaped = jax.tree.map(lambda a: a.reshape(*position.shape, *a.shape[1:]), rows)
    return shaped, (position < len(examples.order)).astype(np.float32)
