"""The compiled part of training: a segment's updates, its validation loss, and the best so far.

Each loop here has a length that is known when it is compiled, and no branch, so an accelerator
runs a whole segment without asking the host anything. `trace_training` gives the same program for
devices that need not be present, at a size that need not fit here.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from cbm_jax import devices
from cbm_jax.errors import CbmError, some
from cbm_jax.training.copies import bytes_a_device, is_packed, view_of
from cbm_jax.training.examples import gather, row_type
from cbm_jax.training.feed import SEGMENT_BYTES, Segment
from cbm_jax.training.job import Job, Loss, Optimizer, Precision

PARAMETER_COPIES = 7  # the best, the gradient, and they and Adam's moments before and after a call
_MATMUL_PRECISION = {"float32": "highest", "bfloat16": "BF16_BF16_F32"}


class Program(NamedTuple):
    """What a compilation depends on, besides the shapes of the arrays."""

    graph: nnx.GraphDef
    loss: Loss
    optimizer: Optimizer
    precision: Precision
    mesh: Mesh
    batch_structure: Any  # puts a list of the sources' batches together for the loss
    job_axes: tuple[int | None, ...] | None  # `Feed.job_axes` for several jobs, or `None` for one
    sums_train_loss: bool  # the gradient alone is cheaper, so only for a callback


class Fixed(NamedTuple):
    """The arrays of a job that training reads and does not change."""

    buffers: Any  # the model's state, other than its parameters
    constants: Any
    learning_rate: Any
    weight_decay: Any
    momentum: Any
    tuning: Any  # for each parameter, its `Tuning` as an array; or `None`


class State(NamedTuple):
    params: Any
    optimizer: Any
    step: Any  # the number of updates so far
    train_loss: Any  # summed over the examples of this epoch so far


class Best(NamedTuple):
    params: Any
    loss: Any


def build_optimizer(choice: Optimizer, fixed: Fixed) -> optax.GradientTransformationExtraArgs:
    if not isinstance(choice, str):
        return optax.with_extra_args_support(choice)
    rate = fixed.learning_rate
    rule = optax.adam(rate) if choice == "adam" else optax.sgd(rate, fixed.momentum)

    def tune(update: Array, param: Array, tuning: Array) -> Array:
        factor, decay = tuning
        return factor * (update - rate * decay * param)

    chain = [optax.add_decayed_weights(fixed.weight_decay), rule]
    if fixed.tuning is not None:
        chain.append(optax.stateless(lambda *trees: jax.tree.map(tune, *trees, fixed.tuning)))
    return optax.chain(*chain)


@partial(jax.jit, static_argnums=0)
def train_segment(
    program: Program, resident: Any, fixed: Fixed, state: State, segment: Segment
) -> State:
    """One update for each batch of the segment."""

    def run(resident: Any, fixed: Fixed, state: State, segment: Segment) -> State:
        optimizer = build_optimizer(program.optimizer, fixed)

        def update(state: State, batch: Segment) -> tuple[State, None]:
            examples, count = _examples(program, resident, batch), batch.weights.sum()

            def mean_loss(params: Any) -> Array:
                return _loss(program, fixed, params, examples, batch.weights / count, state.step)

            loss, gradient = jax.value_and_grad(mean_loss)(state.params)
            # Else XLA may update a weight while the gradient still reads it, and so copies it.
            gradient, params = jax.lax.optimization_barrier((gradient, state.params))
            # Line searches and the like need the last three. Other optimisers ignore them.
            updates, optimizer_state = optimizer.update(
                gradient, state.optimizer, params, value=loss, grad=gradient, value_fn=mean_loss
            )
            total = state.train_loss + loss * count if program.sums_train_loss else state.train_loss
            params = optax.apply_updates(params, updates)
            return State(params, optimizer_state, state.step + 1, total), None

        return jax.lax.scan(update, state, segment)[0]

    return _for_each_job(program, run, resident, fixed, state, segment)


@partial(jax.jit, static_argnums=0)
def summed_loss(
    program: Program, resident: Any, fixed: Fixed, params: Any, segment: Segment
) -> Array:
    """The validation loss, summed over the segment's examples."""

    def run(resident: Any, fixed: Fixed, params: Any, segment: Segment) -> Array:
        def of_batch(batch: Segment) -> Array:
            examples = _examples(program, resident, batch)
            return _loss(program, fixed, params, examples, batch.weights, None)

        return jax.lax.map(of_batch, segment).sum()

    return _for_each_job(program, run, resident, fixed, params, segment)


@jax.jit
def keep_better(best: Best, params: Any, sums: list[Array]) -> tuple[Best, Array]:
    """The better of `best` and `params`, and the validation loss of `params`: the sum of `sums`."""

    def choose(best: Best, latest: Best) -> Best:
        return optax.tree.where(latest.loss < best.loss, latest, best)

    loss = jnp.stack(sums).sum(axis=0)
    return (jax.vmap(choose) if loss.ndim else choose)(best, Best(params, loss)), loss


def _examples(program: Program, resident: Any, batch: Segment) -> Any:
    arrays = [
        streamed if source is None else gather(source, batch.rows)
        for source, streamed in zip(resident, batch.streamed, strict=True)
    ]
    if program.mesh.size > 1:  # a batch's rows come from all devices, and are shared out again
        by_rows = NamedSharding(program.mesh, devices.BY_ROWS)
        arrays = jax.lax.with_sharding_constraint(arrays, by_rows)
    return program.batch_structure.unflatten(arrays)


def _loss(
    program: Program, fixed: Fixed, params: Any, examples: Any, weights: Array, step: Array | None
) -> Array:
    model = nnx.merge(program.graph, params, fixed.buffers)
    precision = _MATMUL_PRECISION.get(program.precision)
    with jax.default_matmul_precision(precision) if precision else nullcontext():
        return program.loss(model, examples, weights, fixed.constants, step)


def _for_each_job(program: Program, run: Callable[..., Any], resident: Any, *stacked: Any) -> Any:
    if program.job_axes is None:
        return run(resident, *stacked)
    resident_axes = jax.tree.unflatten(jax.tree.structure(resident), program.job_axes)
    return jax.vmap(run, (resident_axes, *[0] * len(stacked)))(resident, *stacked)


def split(model: nnx.Module) -> tuple[nnx.GraphDef, Any, Any]:
    """A model's structure, its parameters, and the rest of its state."""
    return nnx.split(model, nnx.Param, nnx.Not(nnx.Param))  # type: ignore[return-value]


def program_of(job: Job) -> Program:
    """The program that trains this job alone, with no callback."""
    if job.precision not in get_args(Precision):
        choices = some(get_args(Precision))
        raise CbmError(f"precision must be one of {choices}, but is {job.precision!r}.")
    is_optax = isinstance(job.optimizer, optax.GradientTransformation)
    if not (is_optax or job.optimizer in ("adam", "sgd")):
        raise CbmError(
            "optimizer must be 'adam', 'sgd' or an optax optimiser such as optax.adamw(1e-3), but "
            f"is {job.optimizer!r}."
        )
    graph, batch = split(job.model)[0], job.train.flatten()[1]
    return Program(
        graph, job.loss, job.optimizer, job.precision, devices.mesh(), batch, None, False
    )


def starting_point(job: Job) -> tuple[Fixed, State]:
    _, params, buffers = split(job.model)
    rates = map(np.float32, (job.learning_rate, job.weight_decay, job.momentum))
    tuning = job.tuning and jax.tree.map_with_path(partial(_tuning_at, job), params)
    fixed = Fixed(buffers, job.constants, *rates, tuning)  # type: ignore[call-arg]
    initialise = build_optimizer(job.optimizer, fixed).init
    if isinstance(job.optimizer, str):  # their state is all zeros, which needs no compilation
        shapes = jax.eval_shape(initialise, params)
        optimizer_state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
    else:
        optimizer_state = jax.jit(initialise)(params)
    return fixed, State(params, optimizer_state, np.int32(0), np.float32(0))


def _tuning_at(job: Job, path: Any, _: Any) -> np.ndarray:
    assert job.tuning
    return np.array(job.tuning(jax.tree_util.keystr(path, simple=True, separator=".")), np.float32)


def resident_bytes(job: Job, rows: int, device_count: int) -> float:
    """What each device would hold of the job's data, if the job had `rows` training rows."""
    arrays = jax.tree.leaves(job.train.flatten()[0])
    growth = rows / len(job.train.chosen_rows)
    return growth * sum(bytes_a_device(array, device_count) for array in arrays)


def trace_training(job: Job, mesh: Mesh, rows: int, streamed: bool = False) -> jax.stages.Traced:
    """An epoch of `job` on `mesh`, as if it had `rows` training rows; if `streamed`, one segment.

    Each of the job's arrays grows in proportion, so a job made from a few rows of the real width
    stands for the real one. Lower and compile the result to learn its memory on each device.
    """
    growth = rows / len(job.train.chosen_rows)

    def abstract(shape: tuple[int, ...], dtype: Any, *axes: str | None) -> jax.ShapeDtypeStruct:
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype), sharding=sharding)

    def for_all_devices(count: float) -> int:
        return math.ceil(count / mesh.size) * mesh.size

    def resident(array: Any) -> Any:
        length = for_all_devices(array.shape[0] * growth)
        if array.ndim == 1:
            return abstract((length,), array.dtype)
        width, dtype = math.prod(array.shape[1:]), array.dtype
        if is_packed(array):
            width, dtype = math.ceil(width / 8), np.uint8
        return view_of(array, abstract((length, width), dtype, devices.ROWS))

    sources, batch_size = job.train.flatten()[0], min(job.batch_size, rows)
    batches, row_types = math.ceil(rows / batch_size), [row_type(source) for source in sources]
    if streamed:
        batch_bytes = batch_size * sum(row.size * row.dtype.itemsize for row in row_types)
        batches = min(batches, max(1, SEGMENT_BYTES // batch_bytes))

    def by_batch(dtype: Any, row_shape: tuple[int, ...] = ()) -> jax.ShapeDtypeStruct:
        shape = (batches, for_all_devices(batch_size), *row_shape)
        return abstract(shape, dtype, None, devices.ROWS)

    held = [None if streamed else jax.tree.map(resident, source) for source in sources]
    sent = [by_batch(row.dtype, row.shape) if streamed else None for row in row_types]
    segment = Segment(by_batch(np.int32), by_batch(np.float32), sent)
    fixed, state = jax.tree.map(
        lambda array: abstract(np.shape(array), np.result_type(array)), starting_point(job)
    )
    program = program_of(job)._replace(mesh=mesh)
    return train_segment.trace(program, held, fixed, state, segment)
