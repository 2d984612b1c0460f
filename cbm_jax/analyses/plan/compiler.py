"""The compiler's own count of a job's memory, from stand-ins of its arrays."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_array

from cbm_jax import nn, progress
from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.analyses.plan.tpu import COMPILER_ENVIRONMENT, bytes_a_chip, tpu_mesh
from cbm_jax.analyses.plan.workload import GATES, HEADS, LAYER, LOCATED, Stage, Training, Workload
from cbm_jax.errors import warn
from cbm_jax.methods import gated, labelled, located
from cbm_jax.nn.discovery import HIGH, LOW
from cbm_jax.solver.device_rounds import trace_round
from cbm_jax.training import Examples, Job
from cbm_jax.training.steps import trace_training

_TRAINING_ROWS = 1000
_ONE = np.float32(1)


def with_compilers_bytes(stages: list[Stage], work: Workload, machine: Machine) -> list[Stage]:
    """The stages, with the compiler's count in place of each estimate that it can replace.

    Streamed heads keep theirs, as the host drives them through many small programs.
    """
    is_streamed = {stage.name: stage.data == "streamed" for stage in stages}
    if is_streamed[HEADS]:
        del is_streamed[HEADS]
    progress.stage(f"Compiling for {machine}")
    request = json.dumps([asdict(work), machine, is_streamed])
    child = subprocess.run(
        [sys.executable, "-m", __name__, request],
        env=os.environ | COMPILER_ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    counts = dict(json.loads(line) for line in child.stdout.splitlines() if line.startswith('["'))
    if failed := [name for name in is_streamed if name not in counts]:
        lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
        cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
        warn(f"The TPU compiler gave no figure for the {' and the '.join(failed)}: {cause[:300]}")
    return [
        replace(stage, bytes_a_chip=counts[stage.name], counted_by="compiler")
        if stage.name in counts
        else stage
        for stage in stages
    ]


def print_counts(request: str) -> None:
    """A line of JSON for each stage, as soon as it has compiled."""
    sizes, chips, is_streamed = json.loads(request)
    work, machine = Workload(**sizes), Machine(*chips)
    mesh, trainings = tpu_mesh(machine), {each.name: each for each in work.trainings()}

    def trace(name: str) -> jax.stages.Traced:
        if name == HEADS:
            return trace_round(mesh, work.rows, work.concepts, work.classes, work.nec)
        return trace_training(stand_in(work, trainings[name]), mesh, work.rows, is_streamed[name])

    for name in is_streamed:
        print(json.dumps([name, bytes_a_chip(trace(name))]), flush=True)


if __name__ == "__main__":
    print_counts(sys.argv[1])


def stand_in(work: Workload, training: Training) -> Job:
    """Its arrays have as many rows for each training row as the real ones have."""
    rows = round(_TRAINING_ROWS * training.stored_rows / work.rows)
    build = {LAYER: _concept_layer, LOCATED: _located_layer, GATES: _gates}[training.name]
    model, loss, constants, arrays = build(work, rows)
    examples = Examples(arrays, np.arange(_TRAINING_ROWS))
    schedule = {"epochs": 1, "batch_size": training.batch_size, "learning_rate": 1}
    return Job(model, loss, constants, examples, examples, **schedule, precision=work.precision)  # type: ignore[arg-type]


def _concept_layer(work: Workload, rows: int) -> tuple[Any, ...]:
    layer = nn.ConceptLayer(work.features, work.concepts, work.hidden_layers, rngs=None)
    present = csr_array((rows, work.concepts), dtype=bool)
    batch = labelled.LabelledBatch(_zeros(work.itemsize, rows, work.features), present)
    constants = labelled.LossConstants(np.ones(work.concepts, np.float32), _ONE, np.uint32(0))
    return layer, labelled.ConceptLoss(), constants, batch


def _located_layer(work: Workload, rows: int) -> tuple[Any, ...]:
    parts = np.arange(work.concepts) % (work.parts or work.concepts)
    layer = nn.LocatedConceptLayer(work.token_width, work.concepts, parts, rngs=None)
    batch = located.LocatedBatch(
        tokens=_zeros(2, rows, work.token_grid, work.token_grid, work.token_width),
        labels=_zeros(4, rows, work.concepts),
        box_weights=_zeros(4, rows, work.concepts),
        boxes=_zeros(2, rows, work.concepts, 4),
    )
    return layer, located.located_loss, located.LossWeights(_ONE, _ONE), batch


def _gates(work: Workload, rows: int) -> tuple[Any, ...]:
    width = work.embedding_width
    high, low = (
        nn.DiscoveryBlock(width, size, work.classes, texts=np.zeros((size, width)), rngs=None)
        for size in (work.classes, work.concepts)
    )
    network = nn.DiscoveryNetwork(high, low, owners=np.zeros((work.classes, work.concepts)))
    constants = gated.Constants(np.uint32(0), _ONE, _ONE, {HIGH: _ONE, LOW: _ONE})
    embeddings = {
        HIGH: _zeros(work.itemsize, rows, 1, width),
        LOW: _zeros(work.itemsize, rows, work.patches, width),
    }
    loss = gated.NegativeElbo(straight_through=False)
    return network, loss, constants, (embeddings, np.zeros(rows, np.int32))


def _zeros(itemsize: int, *shape: int) -> np.ndarray:
    return np.broadcast_to(np.zeros((), f"f{itemsize}"), shape)
