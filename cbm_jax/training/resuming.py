"""Training's position as named arrays, for a checkpoint.

Nothing else is needed to resume exactly: an epoch's order follows from the seed and the epoch's
number, and the gates' noise from the seed and the step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from cbm_jax import devices
from cbm_jax.training.checkpoints import Arrays, fingerprint
from cbm_jax.training.job import Job
from cbm_jax.training.steps import Best, State
from cbm_jax.training.team import starting_point


class Position(NamedTuple):
    state: State
    best: Best
    history: tuple[jax.Array, ...]  # the summed validation loss of each finished epoch


class Resumer:
    """Saves and restores the position of jobs that train together, if they have checkpoints."""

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
