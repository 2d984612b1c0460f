"""The rows in an accelerator's memory: in full precision to certify, and in bfloat16 for steps.

The methods of `DeviceRows` are traced, and see one device's rows. The functions after it put a
training set on the devices, each with an equal number of its rows.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.tree_util import Partial
from jaxtyping import Array, Float

from cbm_jax import devices
from cbm_jax.data.table import apply_steps
from cbm_jax.solver.arrays import AnyArray, divide_up, namespace, round_up
from cbm_jax.solver.losses import Loss
from cbm_jax.solver.solution import Params, Point
from cbm_jax.solver.training_set import TrainingSet
from cbm_jax.solver.working_set import SampledMoments, systematic_sample

_BLOCK_ELEMENTS = 2**27  # of a block of X or of its logits, whichever is wider
_SAMPLE_ELEMENTS = 2**27  # of the rows that are gathered at once for the curvature
_BIAS_STEPS = 2
_ROW_ALIGNMENT = 128
_COLUMN_ALIGNMENT = 16  # matrix units want whole tiles; XLA would pad a copy on every product

MOST_OF_MEMORY = 0.85
_LOGIT_COPIES = 2  # of rows × classes in a round: the logits, and their variances


Logits = Float[Array, "blocks classes rows"]


class Blocks(NamedTuple):
    """Equal runs of rows. The last is moved back to end with the rows, so X needs no padding."""

    rows: int
    size: int
    number: int

    @classmethod
    def of(cls, rows: int, width: int) -> Self:
        number = divide_up(rows * width, _BLOCK_ELEMENTS)
        size = min(rows, round_up(divide_up(rows, number), _ROW_ALIGNMENT))
        return cls(rows, size, divide_up(rows, size))

    @property
    def starts(self) -> np.ndarray:
        return np.minimum(self.size * np.arange(self.number), self.rows - self.size)

    def take(self, X: Array, index: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(X, jnp.asarray(self.starts)[index], self.size)

    def arrange(self, targets: AnyArray, weights: AnyArray) -> tuple[AnyArray, AnyArray]:
        """By block, in NumPy or JAX. A row that two blocks hold has its weight in the first."""
        xp = namespace(targets, weights)
        rows = xp.asarray(self.starts)[:, None] + xp.arange(self.size)
        is_new = rows >= self.size * xp.arange(self.number)[:, None]
        targets, weights = targets[..., rows], weights[..., rows] * is_new
        return xp.moveaxis(targets, -2, 0), xp.moveaxis(weights, -2, 0)

    def rounded(self, X: Array, mean: Array) -> Array:
        """Centred before it is rounded, so that an offset costs no bits."""

        def of_block(index: Array) -> Array:
            return _for_products(self.take(X, index) - mean)

        return jax.lax.map(of_block, jnp.arange(self.number))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DeviceRows:
    X: Float[Array, "all_rows concepts"]  # as given: often the user's own array
    mean: Float[Array, " concepts"]
    rounded: Float[Array, "blocks rows padded_concepts"]
    targets: Array  # by block
    weights: Array
    loss: Loss
    axis: str | None = field(default=None, metadata={"static": True})

    def exact_pass(self, params: Params) -> Point:
        """The loss and its gradient in full precision: the only pass that certifies."""

        def add_block(index: Array, total: Any) -> Any:
            x, logits = self._exact_block(params, index)
            loss, residual = self._value_and_residual(logits, index)
            gradient = Params(_exact_product("cn,nk->ck", residual, x), residual.sum(axis=1))
            return jax.tree.map(jnp.add, total, (loss, gradient))

        total = jax.lax.fori_loop(0, len(self.rounded), add_block, _zero_total(params))
        return Point(params, *self._over_devices(total))

    def bias_hessian(self, params: Params) -> Array:
        def of_block(index: Array) -> Array:
            return self.loss.bias_hessian(self._exact_block(params, index)[1], self.weights[index])

        return self._over_devices(jax.lax.map(of_block, jnp.arange(len(self.rounded))).sum(axis=0))

    def finish_bias(self, point: Point) -> Point:
        """Newton steps on the bias alone, with the classes' whole Hessian."""

        def newton_step(_: Array, point: Point) -> Point:
            bias = point.params.bias - inverse @ point.gradient.bias
            return self.exact_pass(point.params._replace(bias=bias))

        with jax.default_matmul_precision("highest"):
            inverse = jnp.linalg.pinv(self.bias_hessian(point.params), hermitian=True)
            return jax.lax.fori_loop(0, _BIAS_STEPS, newton_step, point)

    def rough_logits(self, params: Params) -> Logits:
        """To bfloat16's precision, which is plenty for how the gradient will *change*."""
        return jax.lax.map(lambda x: _rough_logits(params, x), self.rounded)

    def move(self, logits: Logits, change: Params) -> tuple[Logits, Array, Params]:
        """What a `change` of the parameters does, by products in bfloat16.

        Only changes are rounded, so the error shrinks with the step. Returns the new logits, the
        loss's change beyond its first-order term, and the gradient's change.
        """

        def add_block(index: Array, carry: tuple[Logits, Any]) -> tuple[Logits, Any]:
            logits, total = carry
            x, old = self.rounded[index], logits[index]
            moved = _rough_logits(change, x)
            loss, residual = self._value_and_residual(old, index)
            new_loss, new_residual = self._value_and_residual(old + moved, index)
            remainder = new_loss - loss - (residual * moved).sum()
            shift = new_residual - residual
            of_weights = _rough_product("cn,nk->ck", shift.astype(x.dtype), x)[:, : len(self.mean)]
            gradient = Params(of_weights, shift.sum(axis=1))
            logits = jax.lax.dynamic_update_index_in_dim(logits, old + moved, index, 0)
            return logits, jax.tree.map(jnp.add, total, (remainder, gradient))

        logits, total = jax.lax.fori_loop(0, len(logits), add_block, (logits, _zero_total(change)))
        remainder, gradient = self._over_devices(total)
        return logits, remainder, gradient

    def sampled_moments(self, logits: Logits, members: Array, count: int) -> SampledMoments:
        """For the curvature, from `count` of each device's rows for each class."""
        variances = jax.vmap(self.loss.variances, out_axes=1)(logits, self.weights)
        x = self.rounded.reshape(-1, self.rounded.shape[2])

        def of_class(variance_and_slots: tuple[Array, Array]) -> SampledMoments:
            variance, slots = variance_and_slots
            mass, rows = systematic_sample(variance.ravel(), count)
            # Whole rows and a product, as a TPU gathers single numbers slowly.
            picks = jax.nn.one_hot(slots, x.shape[1], dtype=x.dtype)
            sample = _rough_product("nk,jk->nj", x[rows], picks).astype(mass.dtype)
            second = _exact_product("ni,nj->ij", sample, sample)
            return SampledMoments(mass, mass * sample.mean(axis=0), mass / count * second)

        classes = len(members)
        fitting = max(1, _SAMPLE_ELEMENTS // (count * x.shape[1]))
        at_once = max(size for size in range(1, min(fitting, classes) + 1) if classes % size == 0)
        return self._over_devices(jax.lax.map(of_class, (variances, members), batch_size=at_once))

    def _exact_block(self, params: Params, index: Array) -> tuple[Array, Array]:
        """One block's centred rows, and their logits."""
        blocks = Blocks(len(self.X), self.rounded.shape[1], len(self.rounded))
        x = blocks.take(self.X, index) - self.mean
        return x, _exact_product("ck,nk->cn", params.weight, x) + params.bias[:, None]

    def _value_and_residual(self, logits: Array, index: Array) -> tuple[Array, Array]:
        return self.loss.value_and_residual(logits, self.targets[index], self.weights[index])

    def _over_devices(self, sums: Any) -> Any:
        return sums if self.axis is None else jax.lax.psum(sums, self.axis)


def _zero_total(params: Params) -> tuple[Array, Params]:
    return jnp.zeros((), params.bias.dtype), jax.tree.map(jnp.zeros_like, params)


def _for_products(matrix: Array) -> Array:
    padding = ((0, 0), (0, -matrix.shape[1] % _COLUMN_ALIGNMENT))
    return jnp.pad(matrix.astype(jnp.bfloat16), padding)


def _rough_logits(params: Params, x: Array) -> Array:
    return _rough_product("ck,nk->cn", _for_products(params.weight), x) + params.bias[:, None]


def _rough_product(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision="default", preferred_element_type=jnp.float32)


def _exact_product(subscripts: str, a: Array, b: Array) -> Array:
    # Accelerators multiply float32 in fewer bits by default, too few for the certificate.
    return jnp.einsum(subscripts, a, b, precision="highest")


def blocks_of(data: TrainingSet) -> Blocks:
    rows = divide_up(len(data.table), devices.mesh().size)
    return Blocks.of(rows, max(data.table.width, len(data.classes)))


def fits(data: TrainingSet) -> bool:
    """Whether the devices can hold the rows in both precisions, and a round's logits."""
    rows, table = blocks_of(data).rows, data.table
    exact = rows * table.width * table.dtype.itemsize
    numbers = _LOGIT_COPIES * len(data.classes) + 2 * data.targets[..., 0].size  # with its weights
    rest = rows * (2 * table.width + numbers * table.dtype.itemsize)
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", np.inf)
    within_budget = table.on_device or exact <= devices.memory_budget(table.mapped)
    return within_budget and exact + rest <= MOST_OF_MEMORY * limit


def place_rows(data: TrainingSet) -> Array:
    """X, sharded by rows. A JAX array that is already laid out so is used as it is."""
    table, blocks, mesh = data.table, blocks_of(data), devices.mesh()
    if table.on_device and not table.steps and table.is_whole and len(table) % mesh.size == 0:
        return jax.device_put(table.source, NamedSharding(mesh, devices.BY_ROWS), may_alias=True)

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


def place_targets(data: TrainingSet, dtype: np.dtype) -> tuple[Array, Array]:
    """Targets, and weights of this type, by block."""
    blocks = blocks_of(data)

    def of_device(index: int) -> tuple[np.ndarray, np.ndarray]:
        share = devices.share(len(data.table), index)
        return blocks.arrange(*data.padded(share, blocks.rows, dtype))

    return devices.place(of_device)


@partial(jax.jit, donate_argnums=0)
def _write_block(X: Array, steps: tuple[Partial, ...], raw: Array, start: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(X, apply_steps(steps, raw).astype(X.dtype), start, 0)
