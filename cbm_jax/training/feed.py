"""Cutting a pass over the examples into segments of as many batches as one compiled call takes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.training.examples import Source, read, row_type

SEGMENT_BYTES = 2**28  # of streamed rows

# A call that takes at most some seconds, so that a long epoch can be saved as it goes.
_SEGMENT_FLOPS_ON_CPU = 2e11
_SEGMENT_FLOPS_ON_ACCELERATOR = 5e13
_LEAST_COSTED_BATCH = 64  # a smaller batch takes as long, as its time goes into the update


class Segment(NamedTuple):
    """Arrays of batches × examples × …, with each batch sharded over the devices.

    For several jobs at once, each array has one more axis in front.
    """

    rows: Any  # which example stands at each place
    weights: Any  # 1, or 0 for padding
    streamed: list[Any]  # for each source its rows, or `None` if the devices hold the source


class Layout(NamedTuple):
    """How a pass is cut. The last segment may be shorter, and the last batch is padded."""

    examples: int
    batch_size: int
    batches_a_segment: int

    @property
    def batches(self) -> int:
        return math.ceil(self.examples / self.batch_size)


class Feed:
    """The training or the validation examples of jobs that run together, a segment at a time.

    Attributes:
        resident: for each source its copy on the devices, or `None` if it is streamed.
        job_axes: for each array of `resident`, 0 if it is stacked over the jobs, and `None` if
            they all share it.
    """

    def __init__(
        self, sources: Sequence[list[Source]], placed: Sequence[list[Source | None]]
    ) -> None:
        """Both have a list for each job: its sources, and what `DeviceCopies` made of them."""
        self._streamed = [
            [source if copy is None else None for source, copy in zip(*pair, strict=True)]
            for pair in zip(sources, placed, strict=True)
        ]
        by_array = list(zip(*map(jax.tree.leaves, placed), strict=True))
        self.job_axes = tuple(
            None if all(copy is copies[0] for copy in copies) else 0 for copies in by_array
        )
        self.resident = jax.tree.unflatten(
            jax.tree.structure(placed[0]),
            (
                copies[0] if axis is None else jnp.stack(copies)
                for copies, axis in zip(by_array, self.job_axes, strict=True)
            ),
        )

    @property
    def streamed_bytes(self) -> int:
        """For one example of every job."""
        rows = [row_type(s) for sources in self._streamed for s in sources if s is not None]
        return sum(row.size * row.dtype.itemsize for row in rows)

    def layout(self, examples: int, batch_size: int, flops_an_example: float) -> Layout:
        batch_size = min(batch_size, examples)
        batch_bytes = batch_size * self.streamed_bytes
        what, fix = f"A batch of {batch_size:,} examples", "Lower train.batch_size."
        require_memory(batch_bytes / devices.mesh().size, what, fix, on_device=True)
        room = min(SEGMENT_BYTES, devices.memory_budget(mapped=True) / 2)
        flops = _SEGMENT_FLOPS_ON_CPU if devices.on_cpu() else _SEGMENT_FLOPS_ON_ACCELERATOR
        most = flops / (flops_an_example * max(batch_size, _LEAST_COSTED_BATCH))
        most = min(most, room / batch_bytes) if batch_bytes else most
        batches = math.ceil(examples / batch_size)
        segments = math.ceil(batches / max(1, int(most)))
        return Layout(examples, batch_size, math.ceil(batches / segments))

    def segments(
        self, orders: Sequence[np.ndarray], layout: Layout, first_batch: int = 0
    ) -> Iterator[Segment]:
        """Cover each job's order of rows, from `first_batch` on.

        A batch holds the same examples however many devices share it, and a host reads only the
        part of it that its devices train on.
        """
        device_count = devices.mesh().size
        places = np.full(
            (layout.batches, math.ceil(layout.batch_size / device_count) * device_count),
            layout.examples,  # past the end, which marks padding
        )
        in_order = np.arange(layout.batches * layout.batch_size)
        places[:, : layout.batch_size] = in_order.reshape(-1, layout.batch_size)
        for start in range(first_batch, layout.batches, layout.batches_a_segment):
            parts = np.split(places[start : start + layout.batches_a_segment], device_count, axis=1)
            yield self._segment(orders, parts)

    def _segment(self, orders: Sequence[np.ndarray], places: list[np.ndarray]) -> Segment:
        def piece(device: int) -> Segment:
            jobs = zip(self._streamed, orders, strict=True)
            each = [_read(sources, order, places[device]) for sources, order in jobs]
            return each[0] if len(each) == 1 else jax.tree.map(lambda *a: np.stack(a), *each)

        return devices.place(piece, axis=1 if len(orders) == 1 else 2)


def _read(sources: list[Source | None], order: np.ndarray, places: np.ndarray) -> Segment:
    rows = order.take(places, mode="clip")
    streamed = [
        None
        if source is None
        else read(source, rows.ravel()).reshape(*rows.shape, *source.shape[1:])
        for source in sources
    ]
    return Segment(rows.astype(np.int32), (places < len(order)).astype(np.float32), streamed)
