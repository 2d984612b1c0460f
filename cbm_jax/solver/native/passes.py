"""The passes of a round by the kernels of `kernels.c`: float32, on the cores of one CPU.

Nothing here is compiled at run time, and the steps between the passes are NumPy's.
"""

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any, Self

import numpy as np

from cbm_jax import devices
from cbm_jax.solver.arrays import AnyArray, divide_up, round_up
from cbm_jax.solver.native import library
from cbm_jax.solver.penalty import GroupPenalty
from cbm_jax.solver.solution import Params, Point
from cbm_jax.solver.step import BlockProblem, MomentumState, Proposal, Subproblem, fista, step
from cbm_jax.solver.training_set import TrainingSet
from cbm_jax.solver.working_set import SampledMoments, WorkingSet, require_room
from cbm_jax.solver.xla_passes import in_blocks

_TILE = 6  # as in kernels.c
_CHUNK_ELEMENTS = 2**26
_LEAST_THREAD_ROWS = 1024
_ALIGNMENT = 64  # bytes: a cache line, and the widest vector


class _Data(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in ("blocks", "concepts", "classes")] + [
        (name, ctypes.c_void_p) for name in ("x", "labels", "targets", "weights", "used")
    ]


class _Model(ctypes.Structure):
    _fields_ = [("capacity", ctypes.c_int64)] + [
        (name, ctypes.c_void_p) for name in ("widths", "members", "params")
    ]


class NativePasses:
    """Keeps the centred rows in the kernels' blocks if they fit, or packs them on each pass."""

    def __init__(self, data: TrainingSet) -> None:
        kernels = library.chosen()
        assert kernels is not None
        self._kernels, self._data = kernels, data
        table, self._classes = data.table, len(data.classes)
        self._concepts = round_up(table.width, _TILE)
        budget = devices.memory_budget(table.mapped)
        self._streamed = len(table) * table.width * 4 > budget
        # A chunk's variances are held at once, and so are its rows if they are streamed.
        elements = int(min(_CHUNK_ELEMENTS, budget / 8) if self._streamed else _CHUNK_ELEMENTS)
        rows = elements // max(self._classes, table.width * self._streamed)
        self._chunk_rows = round_up(max(rows, 1), kernels.block_rows)
        self._threads = max(1, min(devices.concurrent_calls(), len(table) // _LEAST_THREAD_ROWS))
        self._pool = ThreadPoolExecutor(self._threads)
        self._kept_rows: dict[int, np.ndarray] = {}
        self._kept_chunks: dict[int, _Data] = {}

    def reweighted(self, data: TrainingSet) -> Self:
        other = copy(self)
        other._data, other._kept_chunks = data, {}
        return other

    def capacity(self, width: int) -> int:
        capacity = min(width, self._data.table.width)
        require_room(self._classes, capacity, np.dtype(np.float32), on_device=False)
        return capacity

    def dense(self, params: Params) -> Point:
        widest = int(np.count_nonzero(params.weight, axis=1).max())
        chosen = WorkingSet.of_nonzeros(params.weight, widest)
        model, (_, functions, lanes) = _model(chosen, chosen.gather(params)), self._kernels
        rows, classes = self._kernels.block_rows, self._classes
        residual = self._room(classes, rows)
        by_row = self._room(rows, round_up(classes, 2 * lanes))
        weight, bias = (
            self._room(self._concepts, round_up(classes, lanes)),
            self._room(classes, lanes),
        )
        loss = sum(
            self._in_threads(
                functions.dense_gradient, (chunk, model), (residual, by_row, weight, bias)
            )
            for chunk in self._chunks()
        )
        total = weight.sum(axis=0)[: chosen.concepts, :classes]
        gradient = Params(np.ascontiguousarray(total.T), bias.sum(axis=(0, 2)))
        return Point(params, np.float32(loss), gradient)

    def on_slots(self, chosen: WorkingSet, params: np.ndarray) -> tuple[Any, np.ndarray]:
        model, (_, functions, lanes) = _model(chosen, params), self._kernels
        residual = self._room(self._classes, self._kernels.block_rows)
        gradient = self._room(*params.shape, lanes)
        loss = sum(
            self._in_threads(functions.slot_gradient, (chunk, model), (residual, gradient))
            for chunk in self._chunks()
        )
        return np.float32(loss), np.einsum("csl->cs", gradient.sum(axis=0))

    def moments(self, chosen: WorkingSet, params: np.ndarray, count: int) -> SampledMoments:
        model, (_, functions, lanes) = _model(chosen, params), self._kernels
        classes, pitch = self._classes, round_up(chosen.capacity, max(8, lanes))
        parts: list[np.ndarray] = []
        for chunk in self._chunks():
            variances = _zeros(chunk.blocks, classes, self._kernels.block_rows)
            masses = _zeros(chunk.blocks, classes)
            self._in_threads(functions.row_variances, (chunk, model, variances, masses), ())
            mass = masses.sum(axis=0, dtype=np.float64)
            first, second = _zeros(classes, pitch), _zeros(classes, pitch, pitch)
            inputs = (chunk, model, variances, masses, mass, count, pitch, first, second)
            self._in_threads(functions.sampled_moments, inputs, (self._room(count, pitch),))
            part = (mass.astype(np.float32), first, second)
            parts = [a + b for a, b in zip(parts, part, strict=True)] if parts else list(part)
        slots = slice(chosen.capacity)
        return SampledMoments(parts[0], parts[1][:, slots], parts[2][:, slots, slots])

    def step(
        self, subproblem: Subproblem, state: MomentumState, proposal: Proposal
    ) -> tuple[np.ndarray, MomentumState, AnyArray]:
        grouped = isinstance(subproblem.penalty, GroupPenalty)
        solve_blocks = fista if grouped else self._coordinate_descent
        with np.errstate(all="ignore"):  # a step that overflows is rejected, as it is under XLA
            return step(solve_blocks, subproblem, state, proposal)

    def _coordinate_descent(self, problem: BlockProblem) -> tuple[Any, Any]:
        weight, gradient = (np.array(array, np.float32, order="C") for array in problem[:2])
        penalty = problem.penalty
        block, l1, l2 = (
            np.ascontiguousarray(array, np.float32)
            for array in (problem.block, penalty.l1 * penalty.factor, penalty.l2 * penalty.factor)
        )
        allowed = np.ascontiguousarray(penalty.allowed, np.uint8)
        scalars = map(float, (penalty.lower, problem.damping, problem.accuracy))
        arguments = (*weight.shape, block, l1, l2, allowed, *scalars, weight, gradient)
        self._kernels.functions.coordinate_descent(*map(_for_c, arguments))
        return weight, gradient

    def _room(self, *shape: int) -> np.ndarray:
        """Zeros of this shape for each thread."""
        return _zeros(self._threads, *shape)

    def _in_threads(
        self, kernel: Callable[..., Any], shared: tuple[Any, ...], rooms: tuple[np.ndarray, ...]
    ) -> float:
        """Call `kernel(thread, threads, *shared, *that thread's rooms)`, and add up its results."""

        def call(thread: int) -> float:
            arguments = (*shared, *(room[thread] for room in rooms))
            return kernel(thread, self._threads, *map(_for_c, arguments)) or 0.0

        others = [self._pool.submit(call, thread) for thread in range(1, self._threads)]
        return call(0) + sum(other.result() for other in others)

    def _chunks(self) -> Iterator[_Data]:
        """Streamed chunks share one array, as fresh memory is slow: each lasts until the next."""
        rows, x = range(len(self._data.table)), None
        for start in rows[:: self._chunk_rows]:
            if start in self._kept_chunks:
                yield self._kept_chunks[start]
                continue
            share = rows[start : start + self._chunk_rows]
            if start in self._kept_rows:
                x = self._kept_rows[start]
            else:
                x = self._packed(share, reuse=x if self._streamed else None)
            chunk = self._chunk(share, x)
            if not self._streamed:
                self._kept_rows[start], self._kept_chunks[start] = x, chunk
            yield chunk

    def _chunk(self, rows: range, x: np.ndarray) -> _Data:
        size = self._kernels.block_rows
        targets, weights = (in_blocks(a, size) for a in self._data.padded(rows, len(x) * size))
        used = weights.reshape(len(x), -1).any(axis=1)
        # The kernels tell the loss by which of two pointers holds the targets.
        by_kernel = {"softmax": (targets, None), "sigmoid": (None, targets)}
        kinds = by_kernel[str(self._data.loss.kernel)]
        return _structure(_Data, len(x), self._concepts, self._classes, x, *kinds, weights, used)

    def _packed(self, rows: range, reuse: np.ndarray | None) -> np.ndarray:
        size, table = self._kernels.block_rows, self._data.table
        blocks = divide_up(len(rows), size)
        x = _zeros(blocks, self._concepts, size) if reuse is None else reuse[:blocks]
        x[-1] = 0  # where the rows do not fill it
        mean = np.ascontiguousarray(self._data.centre, np.float32)

        def pack(batch: tuple[slice, np.ndarray]) -> None:
            offset, values = batch[0].start - rows.start, np.ascontiguousarray(batch[1], np.float32)
            inputs = (values, offset, len(values), table.width, mean, self._concepts, x)
            self._kernels.functions.pack_rows(*map(_for_c, inputs))

        list(self._pool.map(pack, table.batches(rows)))
        return x


def _model(chosen: WorkingSet, params: np.ndarray) -> _Model:
    widths, members = (np.ascontiguousarray(a, np.int32) for a in (chosen.widths, chosen.members))
    params = np.ascontiguousarray(params, np.float32)
    return _structure(_Model, chosen.capacity, widths, members, params)


def _structure(kind: type[Any], *fields: Any) -> Any:
    structure = kind(*map(_for_c, fields))
    structure.owned = fields  # the arrays must live as long as the pointers to them
    return structure


def _for_c(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return ctypes.addressof(argument) if isinstance(argument, ctypes.Structure) else argument


def _zeros(*shape: int) -> np.ndarray:
    size, spare = int(np.prod(shape)), _ALIGNMENT // 4
    buffer = np.zeros(size + spare, np.float32)
    return buffer[-buffer.ctypes.data % _ALIGNMENT // 4 :][:size].reshape(shape)
