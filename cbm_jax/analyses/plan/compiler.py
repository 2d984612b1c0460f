"""Asking the TPU compiler for each stage's bytes. It runs in a process of its own: this module."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace

import jax

from cbm_jax import progress
from cbm_jax.analyses.plan.estimate import Stage
from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.analyses.plan.stand_ins import stand_in
from cbm_jax.analyses.plan.tpu import COMPILER_ENVIRONMENT, bytes_a_chip, tpu_mesh
from cbm_jax.analyses.plan.workload import HEADS, Workload
from cbm_jax.errors import warn
from cbm_jax.solver.device_rounds import trace_round
from cbm_jax.training.steps import trace_training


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
