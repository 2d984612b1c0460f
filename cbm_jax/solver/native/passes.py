"""The passes of a round by the kernels of `kernels.c`: float32, on the cores of one CPU.

Nothing here is compiled at run time, and the steps between the passes are NumPy's.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from typing import Any, Self

import numpy as np

from cbm_jax import devices
from cbm_jax.solver.arrays import AnyArray, divide_up, round_up
from cbm_jax.solver.native import library
from cbm_jax.solver.native.structures import (
    TILE,
    Data,
    Members,
    Model,
    Rows,
    SlotOrder,
    Sparse,
    aligned,
    aligned_zeros,
    for_c,
)
from cbm_jax.solver.penalty import GroupPenalty
from cbm_jax.solver.solution import Params, Point, Purpose
from cbm_jax.solver.step import BlockProblem, MomentumState, Proposal, Subproblem, fista, step
from cbm_jax.solver.thinning import ThinnedPass, Thinning
from cbm_jax.solver.training_set import TrainingSet
from cbm_jax.solver.working_set import SampledMoments, WorkingSet, require_room
from cbm_jax.solver.xla_passes import in_blocks

_CHUNK_ELEMENTS = 2**26
_PACKING_ELEMENTS = 2**22
_LEAST_THREAD_ROWS = 1024
_MOST_GROUP_ROWS = 1024
_LEAST_ROUNDED_ELEMENTS = 2**23  # fewer stay in the cache, and average less of the error away
_MOST_ROUNDED_TERMS = 12  # the norm of a logit's terms at which bfloat16 puts it off by about 0.02

_Rooms = tuple[Any, ...]  # each has an entry for each thread


class NativePasses:
    """Keeps the centred rows in the kernels' blocks if they fit, and streams them otherwise."""

    def __init__(self, data: TrainingSet) -> None:
        kernels = library.chosen()
        assert kernels is not None
        self._kernels, self._data = kernels, data
        table, self._classes = data.table, len(data.classes)
        self._concepts = round_up(table.width, TILE)
        budget = devices.memory_budget(table.mapped)
        self._streamed = len(table) * table.width * 4 > budget
        # A chunk's variances are held at once, and so are its rows if they are streamed.
        elements = int(min(_CHUNK_ELEMENTS, budget / 8) if self._streamed else _CHUNK_ELEMENTS)
        rows = elements // max(self._classes, table.width * self._streamed)
        self._chunk_rows = round_up(max(rows, 1), kernels.block_rows)
        self._threads = max(1, min(devices.concurrent_calls(), len(table) // _LEAST_THREAD_ROWS))
        self._pool = ThreadPoolExecutor(self._threads)
        self._packed: list[np.ndarray] = []  # each chunk's rows, which other weights share
        self._kept: list[Data] = []
        self._thinning = Thinning(data)
        self._last_order: SlotOrder | None = None
        self._rounded = False

    def over_rounded_rows(self, chosen: WorkingSet, params: np.ndarray) -> Self | None:
        table, terms = self._data.table, params[:, :-1] * chosen.by_slot(self._data.std)
        pays = not self._streamed and len(table) * table.width >= _LEAST_ROUNDED_ELEMENTS
        if not pays or np.linalg.norm(terms, axis=1).max() > _MOST_ROUNDED_TERMS:
            return None
        other = copy(self)
        other._rounded = True
        return other

    def reweighted(self, data: TrainingSet) -> Self:
        other = copy(self)
        other._data, other._kept, other._thinning = data, [], Thinning(data)
        return other

    def capacity(self, width: int) -> int:
        capacity = min(width, self._data.table.width)
        require_room(self._classes, capacity, np.dtype(np.float32), on_device=False)
        return capacity

    def dense(self, params: Params, purpose: Purpose | None = None) -> Point:
        chosen = WorkingSet.of_nonzeros(params.weight)
        if self._data.loss.kernel == "softmax" and not chosen.capacity:
            return self._without_weights(params)
        if purpose and (point := self._thinning.evaluate(self, params, chosen, purpose)):
            return point
        model, (_, functions, lanes) = SlotOrder(chosen).model(chosen.gather(params)), self._kernels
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

    def on_slots(self, chosen: WorkingSet, params: np.ndarray) -> Proposal:
        return self._slot_pass(chosen, params, self._slot_kernel)

    def thinned(
        self, chosen: WorkingSet, params: np.ndarray, threshold: float, at_random: bool
    ) -> ThinnedPass:
        sparse, product = self._sparse_rooms()
        squares = self._room(self._classes, self._kernels.lanes)

        def of_chunk(chunk: Data, model: Model, rooms: _Rooms) -> float:
            shared, kernel = (chunk, model, threshold, at_random), self._kernels.functions
            return self._in_threads(kernel.thinned_gradient, shared, (*rooms, squares, sparse))

        passes = (at_random and self.over_rounded_rows(chosen, params)) or self
        _, loss, on_slots = passes._slot_pass(chosen, params, of_chunk)
        return ThinnedPass(loss, on_slots, product(), np.sqrt(squares.sum(axis=(0, 2))))

    def moments(
        self, chosen: WorkingSet, params: np.ndarray, count: int
    ) -> tuple[SampledMoments, Proposal]:
        (_, functions, lanes), classes = self._kernels, self._classes
        pitch, mass = round_up(chosen.capacity, max(8, lanes)), np.zeros(classes, np.float32)
        first, second = aligned_zeros(classes, pitch), aligned_zeros(classes, pitch, pitch)
        members = Members.of(chosen)

        def of_chunk(chunk: Data, model: Model, rooms: _Rooms) -> float:
            variances = np.empty((chunk.blocks, classes, self._kernels.block_rows), np.uint16)
            masses = aligned_zeros(chunk.blocks, classes)
            loss = self._slot_kernel(chunk, model, rooms, variances, masses)
            totals = masses.sum(axis=0, dtype=np.float64)
            mass[:] += totals
            shared = chunk, members, variances, masses, totals, count, pitch, first, second
            self._in_threads(functions.sampled_moments, shared, (self._room(count, pitch),))
            return loss

        here, slots = self._slot_pass(chosen, params, of_chunk), slice(chosen.capacity)
        return SampledMoments(mass, first[:, slots], second[:, slots, slots]), here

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
        self._kernels.functions.coordinate_descent(*map(for_c, arguments))
        return weight, gradient

    def _slot_pass(
        self,
        chosen: WorkingSet,
        params: np.ndarray,
        of_chunk: Callable[[Data, Model, _Rooms], float],
    ) -> Proposal:
        """The loss and its gradient on the working set, by a kernel that may compute more."""
        order, lanes = self._order(chosen), self._kernels.lanes
        sums = self._room(self._classes + divide_up(len(order), lanes), lanes)
        rooms = self._room(self._classes, self._kernels.block_rows), sums
        model = order.model(params, self._rounded)
        loss = sum(of_chunk(chunk, model, rooms) for chunk in self._chunks())
        return Proposal(params, np.float32(loss), order.gradient(sums))

    def _slot_kernel(
        self, chunk: Data, model: Model, rooms: _Rooms, variances: Any = None, masses: Any = None
    ) -> float:
        shared = chunk, model, variances, masses
        return self._in_threads(self._kernels.functions.slot_gradient, shared, rooms)

    def _order(self, chosen: WorkingSet) -> SlotOrder:
        """The last one is kept, as a round makes many passes on one working set."""
        order = self._last_order
        if order is None or order.chosen is not chosen:
            order = self._last_order = SlotOrder(chosen)
        return order

    def _without_weights(self, params: Params) -> Point:
        """Every row then has the same probabilities, so the classes' sums give the gradient."""
        sparse, product = self._sparse_rooms()
        for chunk in self._chunks():
            self._in_threads(self._kernels.functions.class_sums, (chunk,), (sparse,))
        sums, shares = product(), self._data.frequencies()
        log_p = params.bias - np.logaddexp.reduce(params.bias, dtype=float)
        weight = np.outer(np.exp(log_p), sums.sum(axis=0, dtype=float)) - sums
        bias = np.exp(log_p) * shares.sum() - shares
        gradient = Params(weight.astype(np.float32), bias.astype(np.float32))
        return Point(params, np.float32(-shares @ log_p), gradient)

    def _sparse_rooms(self) -> tuple[list[Sparse], Callable[[], np.ndarray]]:
        """Each thread's room for a sparse product, and what adds them up as classes × concepts."""
        classes, size = self._classes, self._kernels.block_rows
        products = self._room(divide_up(self._concepts, size), classes, size)
        # In as many rows as there are classes, each has enough entries to pay for adding them up.
        rows = round_up(min(classes, _MOST_GROUP_ROWS), size)
        pitch = rows + 8  # which avoids cache conflicts
        rooms = self._room(classes, pitch, 2), self._room(classes), self._room(rows, size)

        def product() -> np.ndarray:
            by_class = products.sum(axis=0).swapaxes(0, 1).reshape(classes, -1)
            return by_class[:, : self._data.table.width]

        return [Sparse(rows, pitch, *own) for own in zip(*rooms, products, strict=True)], product

    def _room(self, *shape: int) -> np.ndarray:
        """Zeros of this shape for each thread."""
        return aligned_zeros(self._threads, *shape)

    def _in_threads(
        self, kernel: Callable[..., Any], shared: tuple[Any, ...], rooms: tuple[Any, ...]
    ) -> float:
        """Call `kernel(thread, threads, *shared, *that thread's rooms)`, and add up its results."""

        def call(thread: int) -> float:
            arguments = (*shared, *(room[thread] for room in rooms))
            return kernel(thread, self._threads, *map(for_c, arguments)) or 0.0

        others = [self._pool.submit(call, thread) for thread in range(1, self._threads)]
        return call(0) + sum(other.result() for other in others)

    def _chunks(self) -> Iterator[Data]:
        """Streamed chunks share their room, as fresh memory is slow: each lasts until the next."""
        table, size = self._data.table, self._kernels.block_rows
        starts = range(0, len(table), self._chunk_rows)
        shares = [range(start, min(start + starts.step, len(table))) for start in starts]
        if not self._streamed:  # the lists are filled in place, as copies share them
            self._packed[:] = self._packed or map(self._pack, shares)
            self._kept[:] = self._kept or map(self._chunk, shares, self._packed)
            yield from self._kept
            return
        x, room = self._room(self._concepts, size), aligned_zeros(len(shares[0]), table.width)
        for rows in shares:
            yield self._chunk(rows, x, self._rows(table.view(rows, room)))

    def _chunk(self, rows: range, x: np.ndarray, streamed: Rows | None = None) -> Data:
        size = self._kernels.block_rows
        blocks = divide_up(len(rows), size)
        padded = self._data.padded(rows, blocks * size)
        targets, weights = (aligned(in_blocks(array, size)) for array in padded)
        used = weights.reshape(blocks, -1).any(axis=1)
        # The kernels tell the loss by which of two pointers holds the targets.
        by_kernel = {"softmax": (targets, None), "sigmoid": (None, targets)}
        kinds = by_kernel[str(self._data.loss.kernel)]
        return Data(blocks, self._concepts, self._classes, x, streamed, *kinds, weights, used)

    def _rows(self, values: np.ndarray) -> Rows:
        arrays = (np.ascontiguousarray(a, np.float32) for a in (values, self._data.centre))
        return Rows(*values.shape, *arrays)

    def _pack(self, rows: range) -> np.ndarray:
        table, size = self._data.table, self._kernels.block_rows
        x = aligned_zeros(divide_up(len(rows), size), self._concepts, size)
        length = round_up(divide_up(_PACKING_ELEMENTS, table.width), size * self._threads)
        room = aligned_zeros(min(length, len(rows)), table.width)
        for start in range(0, len(rows), length):
            values = self._rows(table.view(rows[start:][:length], room))
            shared = values, self._concepts, x[start // size :]
            self._in_threads(self._kernels.functions.pack_rows, shared, ())
        return x
