"""The structures of the C kernels, and NumPy's arrays as its arguments."""

import ctypes
from typing import Any, Self

import numpy as np

from cbm_jax.solver.working_set import WorkingSet

TILE = 6  # as in gradients.h
_SPARE_SLOTS = 24  # which the kernels read past the end of a list
_BAND = 1024  # concepts whose rows of a block stay in the cache
_ALIGNMENT = 64  # bytes: a cache line, and the widest vector


def _fields(integers: str, pointers: str) -> list[tuple[str, Any]]:
    kinds = ((integers, ctypes.c_int64), (pointers, ctypes.c_void_p))
    return [(name, kind) for names, kind in kinds for name in names.split()]


class _Structure(ctypes.Structure):
    def __init__(self, *fields: Any) -> None:
        super().__init__(*map(for_c, fields))
        self._owned = fields  # the arrays must live as long as the pointers to them


class Rows(_Structure):
    _fields_ = _fields("count width", "values mean")


class Data(_Structure):
    _fields_ = _fields("blocks concepts classes", "x streamed labels targets weights used")


class Sparse(_Structure):
    _fields_ = _fields("rows pitch", "entries counts panel product")


class Members(_Structure):
    _fields_ = _fields("capacity", "widths members")

    @classmethod
    def of(cls, chosen: WorkingSet) -> Self:
        arrays = (np.ascontiguousarray(a, np.int32) for a in (chosen.widths, chosen.members))
        return cls(chosen.capacity, *arrays)


class Model(_Structure):
    _fields_ = _fields("slot_count weight_count rounded", "slots nonzeros weights biases")


class SlotOrder:
    """A working set's slots in the kernels' order: by band of concepts, and in a band by class."""

    def __init__(self, chosen: WorkingSet) -> None:
        self.chosen, used = chosen, chosen.used
        (classes, slots), concepts = used.nonzero(), chosen.members[used]
        order, pitch = (concepts // _BAND).argsort(kind="stable"), chosen.capacity + 1
        self._slots = np.zeros((len(order) + _SPARE_SLOTS, 2), np.int32)
        self._slots[:-_SPARE_SLOTS] = np.column_stack([concepts, classes])[order]
        self._places = (classes * pitch + slots)[order]

    def __len__(self) -> int:
        return len(self._places)

    def model(self, params: np.ndarray, rounded: bool = False) -> Model:
        params = np.asarray(params, np.float32)
        values = params.take(self._places)
        nonzero = np.flatnonzero(values != 0)
        nonzeros = self._slots.take(np.append(nonzero, [len(self)] * _SPARE_SLOTS), axis=0)
        arrays = self._slots, nonzeros, values[nonzero], params[:, -1].copy()
        return Model(len(self), len(nonzero), rounded, *arrays)

    def gradient(self, sums: np.ndarray) -> np.ndarray:
        """Laid out like the parameters, from what the kernels' `add_slots` gave in each thread."""
        classes, total = len(self.chosen.members), sums.sum(axis=0)
        gradient = np.zeros((classes, self.chosen.capacity + 1), np.float32)
        gradient[:, -1] = total[:classes].sum(axis=1)
        gradient.put(self._places, total[classes:])
        return gradient


def for_c(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return ctypes.addressof(argument) if isinstance(argument, ctypes.Structure) else argument


def aligned_zeros(*shape: int) -> np.ndarray:
    size, spare = int(np.prod(shape)), _ALIGNMENT // 4
    buffer = np.zeros(size + spare, np.float32)
    return buffer[-buffer.ctypes.data % _ALIGNMENT // 4 :][:size].reshape(shape)


def aligned(array: np.ndarray) -> np.ndarray:
    """A copy, of numbers of four bytes."""
    copy = aligned_zeros(*array.shape).view(array.dtype)
    copy[:] = array
    return copy
