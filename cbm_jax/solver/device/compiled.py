"""The accelerator's few compiled calls, each run on every device of a mesh for its own rows."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from cbm_jax.data.table import Moments
from cbm_jax.devices import ROWS
from cbm_jax.solver.curvature import sample_size
from cbm_jax.solver.device.round import Report, Request, RoundSize, run_round
from cbm_jax.solver.device.rows import Blocks, DeviceRows
from cbm_jax.solver.either import divide_up
from cbm_jax.solver.losses import Sigmoids, Softmax
from cbm_jax.solver.penalty import Penalty
from cbm_jax.solver.solution import Params, Point
from cbm_jax.solver.working_set import compiled_capacity

_BY_ROWS: Any = PartitionSpec(ROWS)
_EVERYWHERE: Any = PartitionSpec()
_ROWS_LAYOUT = DeviceRows(_BY_ROWS, _EVERYWHERE, _BY_ROWS, _BY_ROWS, _BY_ROWS, _EVERYWHERE, ROWS)
_LEAST_CAPACITY = 96
_LEAST_SPARE = 8


def round_size(widest: int, concepts: int, effort: int = 1) -> RoundSize:
    """For a solution whose densest class has `widest` weights."""
    capacity = compiled_capacity(widest + _LEAST_SPARE, concepts, _LEAST_CAPACITY)
    return RoundSize(capacity, sample_size(capacity, effort))


def _on_each_device(mesh: Mesh, function: Any, in_specs: Any, out_specs: Any) -> Any:
    return jax.shard_map(
        function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
    )


@partial(jax.jit, static_argnums=(0, 1))
def rounded_rows(mesh: Mesh, blocks: Blocks, X: Array, mean: Array) -> Array:
    return _on_each_device(mesh, blocks.rounded, (_BY_ROWS, _EVERYWHERE), _BY_ROWS)(X, mean)


@partial(jax.jit, static_argnums=0)
def exact_pass(mesh: Mesh, rows: DeviceRows, params: Params) -> Point:
    layout = (_ROWS_LAYOUT, _EVERYWHERE)
    return _on_each_device(mesh, DeviceRows.exact_pass, layout, _EVERYWHERE)(rows, params)


@partial(jax.jit, static_argnums=(0, 1))
def one_round(mesh: Mesh, size: RoundSize, rows: DeviceRows, *shared: Any) -> tuple[Point, Report]:
    """`shared` are the other arguments of `run_round`."""
    layout = (_ROWS_LAYOUT, *[_EVERYWHERE] * len(shared))
    return _on_each_device(mesh, partial(run_round, size=size), layout, _EVERYWHERE)(rows, *shared)


def trace_round(
    mesh: Mesh, rows: int, concepts: int, classes: int, nec: int = 30, multilabel: bool = False
) -> jax.stages.Traced:
    """A round on float32 data of this shape, ready to lower. The mesh need not be at hand.

    The densest class is taken to have twice the mean number of weights, `nec`.
    """

    def array(*shape: int, dtype: Any = jnp.float32, layout: Any = _EVERYWHERE) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, layout))

    blocks = Blocks.of(divide_up(rows, mesh.size), max(concepts, classes))
    X, vector = array(blocks.rows * mesh.size, concepts, layout=_BY_ROWS), array(concepts)
    rounded = jax.eval_shape(partial(rounded_rows, mesh, blocks), X, vector)
    by_block = (blocks.number * mesh.size, *[classes] * multilabel, blocks.size)
    data = DeviceRows(
        X,
        vector,
        array(*rounded.shape, dtype=rounded.dtype, layout=_BY_ROWS),
        array(*by_block, dtype=jnp.float32 if multilabel else jnp.int32, layout=_BY_ROWS),
        array(*by_block, layout=_BY_ROWS),
        Sigmoids() if multilabel else Softmax(),
        ROWS,
    )
    params, scalar = Params(array(classes, concepts), array(classes)), array()
    penalty = Penalty(scalar, scalar, scalar, scalar, array(dtype=bool))
    shared = (Moments(vector, vector), Point(params, scalar, params), penalty)
    request = Request(scalar, array(dtype=jnp.int32), scalar)
    return one_round.trace(mesh, round_size(2 * nec, concepts), data, *shared, request)
