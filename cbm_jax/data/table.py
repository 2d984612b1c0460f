"""A matrix that is read, and computed, a batch of rows at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from cbm_jax import devices
from cbm_jax.errors import CbmError

_BATCH_ELEMENTS = 2**20
_THREAD_ELEMENTS = 2**23
_ACCELERATOR_BATCH_ELEMENTS = 2**26
_ROUNDING_ONLY = 4 * np.finfo(float).eps  # a deviation below this share of the mean is no signal
_LEAST_LEVELS = 16  # rounding must leave at least this many values to a column's deviation


class Moments(NamedTuple):
    """Each column's mean and deviation, with as many digits as the columns have."""

    mean: np.ndarray
    std: np.ndarray  # exactly zero for a constant column

    def standardizer(self) -> Partial:
        """Maps rows to zero mean and unit deviation, and a constant column to zero."""
        scale = np.divide(1, self.std, out=np.zeros_like(self.std), where=self.std > 0)
        return Partial(_standardize, self.mean, scale)


def _standardize(mean: jax.Array, scale: jax.Array, rows: jax.Array) -> jax.Array:
    return (rows - mean) * scale


def apply_steps(steps: tuple[Partial, ...], rows: jax.Array) -> jax.Array:
    """`rows`, in at least 32 bits, through each step in turn."""
    rows = rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
    with jax.default_matmul_precision("highest"):
        for step in steps:
            rows = step(rows)
    return rows


_apply_steps = jax.jit(apply_steps)


@jax.jit
def _mean_and_squares(
    steps: tuple[Partial, ...], rows: jax.Array, count: int, origin: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean of the first `count` rows minus `origin`, and their sum of squares about it."""
    counted = (jnp.arange(len(rows)) < count)[:, None]
    offsets = jnp.where(counted, apply_steps(steps, rows) - origin, 0)
    mean = offsets.sum(axis=0) / count
    return mean, jnp.square(jnp.where(counted, offsets - mean, 0)).sum(axis=0)


@jax.jit
def _take_rows(source: jax.Array, rows: jax.Array) -> jax.Array:
    return source.at[rows].get(mode="fill", fill_value=0)


@dataclass(frozen=True, eq=False)
class Table:
    """Chosen `rows` of `source`, often a memory map, seen through JAX functions of rows.

    The concept logits of a million images are a `Table` of their features and never an array.
    Rows are rounded to `dtype` before the functions see them. So that an offset costs float64 or
    integer columns no digits, standardising that comes first is done before that, in float64.
    """

    source: Any  # a NumPy array or memory map, or a JAX array, which stays on its device
    rows: np.ndarray
    name: str = "X"
    steps: tuple[Partial, ...] = ()
    before_rounding: Partial | None = None  # from `Moments.standardizer`

    @classmethod
    def of(cls, matrix: Any, name: str = "X") -> "Table":
        """A table of anything that NumPy reads as a matrix of real numbers, without a copy."""
        if isinstance(matrix, Table):
            return matrix
        if _is_concrete_jax_matrix(matrix):
            return cls(matrix, np.arange(len(matrix)), name)
        try:
            array = np.asanyarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)
            if array.dtype == object:
                array = array.astype(float)
        except (ValueError, TypeError, RuntimeError) as error:
            raise CbmError(f"{name} is not a matrix of numbers: {error}") from error
        if np.ma.is_masked(array):
            raise CbmError(f"{name} has masked values. Fill them in or drop their rows.")
        if array.dtype.kind not in "biuf" and array.dtype != jnp.bfloat16:
            raise CbmError(f"{name} must hold real numbers, but its dtype is {array.dtype}.")
        if array.ndim != 2 or not array.size:
            raise CbmError(
                f"{name} must be a matrix with a row for each example, but its shape is "
                f"{array.shape}."
            )
        return cls(
            array if isinstance(array, np.memmap) else np.asarray(array),
            np.arange(len(array)),
            name,
        )

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def width(self) -> int:
        one_row = jax.ShapeDtypeStruct((1, self.source.shape[1]), self.dtype)
        return jax.eval_shape(apply_steps, self.steps, one_row).shape[1]

    @property
    def dtype(self) -> np.dtype:
        """What JAX computes in: float64 for float64 data with `jax_enable_x64`, else float32."""
        wanted = np.float64 if self.source.dtype == np.float64 else np.float32
        return np.dtype(jax.dtypes.canonicalize_dtype(wanted))

    @property
    def is_rounded(self) -> bool:
        """Whether the source has digits that `dtype` lacks, and is rounded just as it is."""
        return self.before_rounding is None and not np.can_cast(self.source.dtype, self.dtype)

    @property
    def mapped(self) -> bool:
        """Whether the whole matrix exists only on disk, or not at all."""
        return isinstance(self.source, np.memmap) or self.width > self.source.shape[1]

    @property
    def on_device(self) -> bool:
        return isinstance(self.source, jax.Array)

    @property
    def is_whole(self) -> bool:
        """Whether the rows are all those of the source, in its order."""
        return np.array_equal(self.rows, np.arange(len(self.source)))

    def take(self, which: np.ndarray | range) -> "Table":
        return replace(self, rows=self.rows[which])

    def then(self, step: Partial) -> "Table":
        is_first = not (self.steps or self.before_rounding or self.on_device)
        if is_first and step.func is _standardize:
            precisions = {self.dtype, step.args[0].dtype}
            if self.is_rounded or len(precisions) > 1:
                return replace(self, before_rounding=step)
        return replace(self, steps=(*self.steps, step))

    def _unrounded(self, start: int, stop: int) -> np.ndarray:
        rows = self.rows[start:stop]
        source = np.asarray(self.source) if self.on_device else self.source  # JAX keeps that copy
        raw = np.asarray(source[rows[0] : rows[-1] + 1] if _are_consecutive(rows) else source[rows])
        return self.before_rounding(np.asarray(raw, float)) if self.before_rounding else raw

    def read(self, start: int, stop: int, size: int) -> np.ndarray:
        """Rows before any step, filled up to `size` with zeros. A view, where that is possible."""
        raw = self._unrounded(start, stop)
        if raw.dtype not in (np.float16, jnp.bfloat16):  # those are widened on the device
            with np.errstate(over="ignore"):
                raw = raw.astype(self.dtype, copy=False)
        return np.pad(raw, ((0, size - len(raw)), (0, 0))) if len(raw) < size else raw

    def read_for_jax(self, start: int, stop: int, size: int) -> Any:
        """As `read`, but the rows of a JAX array do not leave the device."""
        if not self.on_device:
            return self.read(start, stop, size)
        rows, beyond = self.rows[start:stop], len(self.source)
        return _take_rows(self.source, np.pad(rows, (0, size - len(rows)), constant_values=beyond))

    def batches(
        self, rows: range | None = None, *, in_float64: bool = False
    ) -> Iterator[tuple[slice, np.ndarray]]:
        """Where each batch of `rows` lies in the table, and its values.

        `in_float64`, those of a table without steps are never rounded.
        """
        rows = range(len(self)) if rows is None else rows
        size = max(1, _BATCH_ELEMENTS // max(self.width, self.source.shape[1]))
        size = min(size, 1 << len(rows).bit_length())  # few shapes, so few compilations
        for start in rows[::size]:
            stop = min(start + size, rows.stop)
            if self.steps or self.on_device:
                values = np.asarray(_apply_steps(self.steps, self.read_for_jax(start, stop, size)))
            else:
                values = self._unrounded(start, stop) if in_float64 else self.read(start, stop, 0)
            values = np.asarray(values[: stop - start], float if in_float64 else self.dtype)
            yield slice(start, stop), values

    def view(self, rows: range, room: np.ndarray) -> np.ndarray:
        """These rows as one array: the source's own memory if it can serve, or else `room`'s."""
        at = self.rows[rows.start : rows.stop]
        is_plain = not (self.steps or self.before_rounding or self.on_device)
        if is_plain and self.source.dtype == room.dtype and _are_consecutive(at):
            return self.read(rows.start, rows.stop, 0)
        for where, values in self.batches(rows):
            room[where.start - rows.start : where.stop - rows.start] = values
        return room[: len(rows)]

    def to_array(self) -> np.ndarray:
        return np.concatenate([values for _, values in self.batches()])

    def require_finite(self, rows: range | None = None) -> None:
        raw = replace(self, steps=(), before_rounding=None)
        for at, values in raw.batches(rows):
            if not np.isfinite(values).all():
                row, column = np.argwhere(~np.isfinite(values))[0]
                row = self.rows[at][row]
                value = self.source[row, column]
                problem = f"too large for {self.dtype}" if np.isfinite(value) else "not finite"
                raise CbmError(
                    f"{self.name}[{row}, {column}] is {value}, which is {problem}. "
                    "Mend or drop that row."
                )

    @cached_property
    def moments(self) -> Moments:
        """Each column's mean and deviation. Raises at a NaN or an infinity, saying where."""
        if self.is_rounded and self.steps:
            replace(self, steps=()).require_roundable()
        unrounded = self.is_rounded and not self.steps
        # Sums are taken about the first row: exact for a constant column, and stable for all.
        local_rows = devices.host_share(len(self))
        _, first_rows = next(self.batches(local_rows or None, in_float64=unrounded))
        origin = devices.gather_hosts(first_rows[0])[0]
        on_host = unrounded or (devices.on_cpu() and not self.on_device)
        with np.errstate(all="ignore"):
            sums = (self._sums_by_numpy if on_host else self._sums_by_jax)(local_rows, origin)
            first, second = devices.gather_hosts(sums).sum(axis=0) / len(self)
        largest = np.finfo(self.dtype).max
        if not (fits := (second < largest) & (abs(origin) <= largest)).all():
            self.require_finite()
            column = np.flatnonzero(~fits)[0]
            raise CbmError(f"Column {column} of {self.name} overflows {self.dtype}. Rescale it.")
        mean, std = origin + first, np.sqrt(np.maximum(second - first**2, 0))
        std[std < _ROUNDING_ONLY * abs(mean)] = 0
        return Moments(mean.astype(origin.dtype), std.astype(origin.dtype))

    def require_roundable(self) -> None:
        """Refuse a column whose values are too close together for `dtype` to tell them apart."""
        if not self.is_rounded:
            return
        mean, std = self.moments
        spacing = np.maximum(np.finfo(self.dtype).eps * abs(mean), np.finfo(self.dtype).tiny)
        if len(lost := np.flatnonzero((std > 0) & (std < _LEAST_LEVELS * spacing))):
            column = lost[0]
            raise CbmError(
                f"Column {column} of {self.name} varies by {std[column]:.3g} about "
                f"{mean[column]:.3g}, which is lost in a model's {self.dtype}. Standardise it."
            )

    def _sums_by_numpy(self, rows: range, origin: np.ndarray) -> np.ndarray:
        """Each column's sum and sum of squares about `origin`, in float64."""

        def of_share(share: range) -> np.ndarray:
            sums = np.zeros((2, self.width))
            for _, values in self.batches(share, in_float64=self.is_rounded):
                with np.errstate(all="ignore"):
                    offsets = np.subtract(values, origin, dtype=np.float64)
                    sums += offsets.sum(axis=0), np.einsum("nk,nk->k", offsets, offsets)
            return sums

        most = 1 if self.steps else devices.concurrent_calls()  # XLA has threads of its own
        threads = min(most, 1 + len(rows) * self.width // _THREAD_ELEMENTS)
        edges = np.linspace(0, len(rows), threads + 1).astype(int).tolist()
        first, *shares = (rows[start:stop] for start, stop in pairwise(edges))
        others = [devices.start_thread(of_share, share) for share in shares]
        return sum((other.result() for other in others), of_share(first))

    def _sums_by_jax(self, rows: range, origin: np.ndarray) -> np.ndarray:
        """Like `_sums_by_numpy`, but only each batch's moments leave the device."""
        sums = np.zeros((2, self.width))
        size = _ACCELERATOR_BATCH_ELEMENTS // max(self.width, self.source.shape[1])
        size = max(1, min(size, len(rows)))
        for start in rows[::size]:
            count = min(size, rows.stop - start)
            batch = self.read_for_jax(start, start + count, size)
            mean, squares = np.array(_mean_and_squares(self.steps, batch, count, origin), float)
            sums += count * mean, squares + count * mean**2
        return sums


def _are_consecutive(rows: np.ndarray) -> bool:
    return bool(len(rows) and (np.diff(rows) == 1).all())


def _is_concrete_jax_matrix(matrix: Any) -> bool:
    if not isinstance(matrix, jax.Array) or isinstance(matrix, jax.core.Tracer):
        return False
    return matrix.ndim == 2 and matrix.size > 0 and jnp.issubdtype(matrix.dtype, jnp.floating)
