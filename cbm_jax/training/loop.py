"""The training loop: epochs of compiled segments, keeping the best epoch on validation.

The host runs one segment ahead of the devices. It reads and sends the next segment while they
train on this one, so they do not wait for it.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from cbm_jax import devices, progress
from cbm_jax.data.limits import require_memory
from cbm_jax.errors import CbmError
from cbm_jax.training import steps
from cbm_jax.training.checkpoints import Arrays, fingerprint
from cbm_jax.training.copies import DeviceCopies
from cbm_jax.training.examples import row_type
from cbm_jax.training.feed import Feed, Segment
from cbm_jax.training.job import EpochReport, Job, Trained
from cbm_jax.training.steps import PARAMETER_COPIES, Best, State, program_of, split, starting_point

_TIMED_BATCHES = 32

_VALIDATION_BATCH = 1024


class Trainer:
    """Jobs of one shape, with their data, set up on the devices to be trained as one.

    Most often there is a single job. Several are stacked under `vmap`.
    """

    def __init__(self, jobs: Sequence[Job], copies: DeviceCopies) -> None:
        self.jobs, first = jobs, jobs[0]
        parameters = sum(leaf.size for leaf in jax.tree.leaves(split(first.model)[1]))
        size = 4 * parameters * PARAMETER_COPIES * len(jobs)
        require_memory(size, "Training", "Use fewer concepts or layers.", on_device=True)

        starts = [starting_point(job) for job in jobs]
        stacked = starts[0] if len(jobs) == 1 else jax.tree.map(lambda *a: np.stack(a), *starts)
        self._fixed, self.first_state = devices.replicate(stacked)
        no_loss = np.full(self.first_state.train_loss.shape, np.inf, np.float32)
        self.first_best = Best(self.first_state.params, devices.replicate(no_loss))

        self._train, self._validation = _feeds(jobs, copies)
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


def _feeds(jobs: Sequence[Job], copies: DeviceCopies) -> tuple[Feed, Feed]:
    """The feeds of the training and of the validation examples."""
    sources = [job.train.flatten()[0] for job in jobs]
    sources += [job.validation.flatten()[0] for job in jobs]
    each = iter(copies.place([source for of_job in sources for source in of_job]))
    placed = [[next(each) for _ in of_job] for of_job in sources]
    count = len(jobs)
    return Feed(sources[:count], placed[:count]), Feed(sources[count:], placed[count:])


def _flops_an_example(job: Job, parameters: int) -> float:
    """An estimate: three products with every parameter, for each patch of an example."""
    patches = max(math.prod(row_type(source).shape[:-1]) for source in job.train.flatten()[0])
    return 6.0 * max(parameters, 1) * patches


class Position(NamedTuple):
    state: State
    best: Best
    history: tuple[jax.Array, ...]  # the summed validation loss of each finished epoch


class Resumer:
    """Saves and restores the position of jobs that train together, if they have checkpoints.

    Nothing else is needed to resume exactly: an epoch's order follows from the seed and the epoch's
    number, and the gates' noise from the seed and the step.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._checkpoints = jobs[0].checkpoints
        self.saved: Arrays | None = None
        if self._checkpoints:
            starts = [
                (starting_point(job), job.rows_of_epoch(0), job.epochs, job.batch_size)
                for job in jobs
            ]
            subjects = [job.checkpoints and job.checkpoints.subject for job in jobs]
            self._name = f"training-{fingerprint((subjects, starts))}"
            self.saved = self._checkpoints.restore(self._name)

    def restore(self, start: Position) -> Position:
        """Where an earlier attempt got to, or else `start`."""
        if self.saved is None:
            return start
        initial, structure = jax.tree.flatten((start.state, start.best))
        leaves = [self.saved[f"leaf{i}"] for i in range(len(initial))]
        state, best = devices.replicate(jax.tree.unflatten(structure, leaves))
        return Position(state, best, tuple(self.saved.get("history", ())))

    def offer(self, position: Position, finished: bool = False) -> None:
        if self._checkpoints:
            self._checkpoints.offer(self._name, lambda: _as_arrays(position), finished)


def _as_arrays(position: Position) -> Arrays:
    state, best, history = jax.device_get(position)
    leaves = {f"leaf{i}": leaf for i, leaf in enumerate(jax.tree.leaves((state, best)))}
    # Orbax refuses an empty array.
    return leaves | ({"history": np.array(history, np.float32)} if history else {})


def train(jobs: Sequence[Job], label: str, vmap: bool | None = None) -> list[Trained]:
    """Train each job, and return the model of its best epoch.

    Args:
        jobs: what to train.
        label: names this stage in the progress bar and to callbacks.
        vmap: whether jobs of one shape are trained at once. By default a few batches are timed
            both ways, and the faster way is taken.
    """
    groups = defaultdict(list)
    for index, job in enumerate(jobs):
        groups[shape_of(job)].append(index)
    trained: dict[int, Trained] = {}
    copies = DeviceCopies()
    with progress.track(label, sum(job.epochs for job in jobs)) as advance:
        for indices in groups.values():
            alike, results = [jobs[index] for index in indices], []
            together = _train_together(alike, copies, vmap)
            for members in [alike] if together else [[job] for job in alike]:
                results += _train_epochs(Trainer(members, copies), label, advance)
            trained.update(zip(indices, results, strict=True))
    return [trained[index] for index in range(len(jobs))]


def _train_epochs(trainer: Trainer, label: str, advance: progress.Advance) -> list[Trained]:
    job, resumer = trainer.jobs[0], Resumer(trainer.jobs)
    state, best, history = resumer.restore(Position(trainer.first_state, trainer.first_best, ()))
    first_batch = int(np.ravel(state.step)[0]) - len(history) * trainer.layout.batches
    if first_batch or history:
        progress.say(f"Resuming after {len(history)} epochs and {first_batch:,} batches")
        advance(len(history) * len(trainer.jobs))

    while len(history) < job.epochs and not _out_of_patience(job, history):
        for segment in trainer.segments(len(history), first_batch):
            reached, state = Position(state, best, history), trainer.train(state, segment)
            reached.state.step.block_until_ready()
            resumer.offer(reached)
        best, loss = trainer.validate(best, state.params)
        history += (loss,)
        advance(len(trainer.jobs))
        _report(trainer, label, len(history), state.train_loss, loss)
        state, first_batch = state._replace(train_loss=trainer.first_state.train_loss), 0
    advance((job.epochs - len(history)) * len(trainer.jobs))

    curves = (
        np.reshape(jax.device_get(history), (-1, len(trainer.jobs))).T / trainer.validation_size
    )
    if not np.isfinite(curves).any(axis=1).all():
        raise CbmError("Training diverged: no epoch had a finite loss. Lower the learning rate.")
    resumer.offer(Position(state, best, history), finished=True)
    return [
        Trained(model, int(np.nanargmin(curve)) + 1, curve.tolist())
        for model, curve in zip(trainer.models(best.params), curves, strict=True)
    ]


def _out_of_patience(job: Job, history: Sequence[jax.Array]) -> bool:
    if not (job.patience and history):
        return False
    best_epoch = int(np.argmin(jax.device_get(history))) + 1
    return len(history) - best_epoch >= job.patience


def _report(
    trainer: Trainer, label: str, epoch: int, train_sum: jax.Array, validation_sum: jax.Array
) -> None:
    for index, job in enumerate(trainer.jobs):
        if job.callback:
            train_loss = float(np.ravel(train_sum)[index]) / trainer.layout.examples
            validation_loss = float(np.ravel(validation_sum)[index]) / trainer.validation_size
            job.callback(EpochReport(label, epoch, job.epochs, train_loss, validation_loss))


def _train_together(jobs: list[Job], copies: DeviceCopies, vmap: bool | None) -> bool:
    if len(jobs) == 1 or any(job.patience for job in jobs):
        return False
    if vmap is not None:
        return vmap
    # Another timing could decide otherwise, and the saved progress would not fit.
    for members in (jobs, jobs[:1]):
        if Resumer(members).saved:
            return members is jobs
    return _vmap_is_faster(jobs, copies)


def _vmap_is_faster(jobs: list[Job], copies: DeviceCopies) -> bool:
    """Time a few batches both ways. All hosts follow the first host's clock."""

    def seconds_a_job(members: list[Job]) -> float:
        trainer = Trainer(members, copies)
        first_batch = max(trainer.layout.batches - _TIMED_BATCHES, 0)
        segment = next(trainer.segments(0, first_batch))
        times = []
        for _ in range(3):  # the first compiles
            start = time.perf_counter()
            jax.block_until_ready(trainer.train(trainer.first_state, segment))
            times.append(time.perf_counter() - start)
        return min(times) / segment.rows.shape[-2] / len(members)

    faster = np.array(seconds_a_job(jobs) < seconds_a_job(jobs[:1]))
    return bool(devices.gather_hosts(faster)[0])
