"""Jobs of one shape, set up on the devices to be trained as one. Most teams have a single job."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, get_args

import jax
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.errors import CbmError, some
from cbm_jax.training import steps
from cbm_jax.training.examples import row_type
from cbm_jax.training.job import Job, Precision
from cbm_jax.training.residency import Residents
from cbm_jax.training.segments import Feed, Segment
from cbm_jax.training.steps import Best, Fixed, Program, State

_VALIDATION_BATCH = 1024
PARAMETER_COPIES = 7  # the best, the gradient, and they and Adam's moments before and after a call


class Team:
    """The compiled steps of some jobs, with their data. Several jobs are stacked under `vmap`."""

    def __init__(self, jobs: Sequence[Job], residents: Residents) -> None:
        self.jobs, first = jobs, jobs[0]
        parameters = sum(leaf.size for leaf in jax.tree.leaves(split(first.model)[1]))
        size = 4 * parameters * PARAMETER_COPIES * len(jobs)
        require_memory(size, "Training", "Use fewer concepts or layers.", on_device=True)

        starts = [starting_point(job) for job in jobs]
        stacked = starts[0] if len(jobs) == 1 else jax.tree.map(lambda *a: np.stack(a), *starts)
        self._fixed, self.first_state = devices.replicate(stacked)
        no_loss = np.full(self.first_state.train_loss.shape, np.inf, np.float32)
        self.first_best = Best(self.first_state.params, devices.replicate(no_loss))

        self._train, self._validation = _feeds(jobs, residents)
        flops = len(jobs) * _flops_an_example(first, parameters)
        self.layout = self._train.layout(len(first.rows_of_epoch(0)), first.batch_size, flops)
        self._validation_rows = [job.validation.chosen_rows for job in jobs]
        self.validation_size = len(self._validation_rows[0])
        self._validation_layout = self._validation.layout(
            self.validation_size, _VALIDATION_BATCH, flops
        )
        self._train_program = program_of(first)._replace(
            job_axes=self._train.job_axes if len(jobs) > 1 else None,
            sums_train_loss=any(job.callback for job in jobs),
        )
        self._validation_program = program_of(first)._replace(
            optimizer="adam",  # unused, and so no reason to compile again
            batch_structure=first.validation.flatten()[1],
            job_axes=self._validation.job_axes if len(jobs) > 1 else None,
        )

    def segments(self, epoch: int, first_batch: int = 0) -> Iterator[Segment]:
        orders = [job.rows_of_epoch(epoch) for job in self.jobs]
        return self._train.segments(orders, self.layout, first_batch)

    def train(self, state: State, segment: Segment) -> State:
        resident = self._train.resident
        return steps.train_segment(self._train_program, resident, self._fixed, state, segment)

    def validate(self, best: Best, params: Any) -> tuple[Best, Array]:
        """The best parameters so far, and each job's summed validation loss with `params`."""
        arguments = (self._validation_program, self._validation.resident, self._fixed, params)
        sums: list[Array] = []
        for segment in self._validation.segments(self._validation_rows, self._validation_layout):
            sums.append(steps.summed_loss(*arguments, segment))
            jax.block_until_ready(sums[-2:-1])  # read no further ahead than one segment
        return steps.keep_better(best, params, sums)

    def models(self, params: Any) -> list[nnx.Module]:
        """Each job's model with these parameters, in NumPy."""
        parts = jax.device_get((params, self._fixed.buffers))
        if len(self.jobs) == 1:
            return [nnx.merge(self._train_program.graph, *parts)]
        each = [jax.tree.map(lambda a, i=i: a[i], parts) for i in range(len(self.jobs))]
        return [nnx.merge(self._train_program.graph, *of_job) for of_job in each]


def shape_of(job: Job) -> tuple[Any, ...]:
    """A key that is equal for jobs that can train together under `vmap`."""
    data = [job.train.flatten()[0], job.validation.flatten()[0]]
    arrays, structure = jax.tree.flatten((split(job.model)[1:], job.constants, data))
    types = tuple((type(a), np.shape(a), getattr(a, "dtype", None)) for a in arrays)
    rows = (len(job.rows_of_epoch(0)), len(job.validation.chosen_rows))
    settings = (job.epochs, job.batch_size, job.tuning is None)
    return program_of(job), structure, types, rows, settings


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
    initialise = steps.build_optimizer(job.optimizer, fixed).init
    if isinstance(job.optimizer, str):  # their state is all zeros, which needs no compilation
        shapes = jax.eval_shape(initialise, params)
        optimizer_state = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes)
    else:
        optimizer_state = jax.jit(initialise)(params)
    return fixed, State(params, optimizer_state, np.int32(0), np.float32(0))


def _tuning_at(job: Job, path: Any, _: Any) -> np.ndarray:
    assert job.tuning
    return np.array(job.tuning(jax.tree_util.keystr(path, simple=True, separator=".")), np.float32)


def _feeds(jobs: Sequence[Job], residents: Residents) -> tuple[Feed, Feed]:
    """The feeds of the training and of the validation examples."""
    sources = [job.train.flatten()[0] for job in jobs]
    sources += [job.validation.flatten()[0] for job in jobs]
    copies = iter(residents.place([source for of_job in sources for source in of_job]))
    placed = [[next(copies) for _ in of_job] for of_job in sources]
    count = len(jobs)
    return Feed(sources[:count], placed[:count]), Feed(sources[count:], placed[count:])


def _flops_an_example(job: Job, parameters: int) -> float:
    """An estimate: three products with every parameter, for each patch of an example."""
    patches = max(math.prod(row_type(source).shape[:-1]) for source in job.train.flatten()[0])
    return 6.0 * max(parameters, 1) * patches
