"""Each stage's memory and least time, from its shapes and a chip's peak figures."""

import math
from dataclasses import dataclass
from typing import Literal

from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.analyses.plan.workload import HEADS, Training, Workload
from cbm_jax.solver.device_rounds import round_size
from cbm_jax.solver.device_rows import MOST_OF_MEMORY
from cbm_jax.training.examples import SEGMENT_BYTES
from cbm_jax.training.steps import PARAMETER_COPIES

EXACT_PASSES, BFLOAT16_PASSES = 30, 200  # about what six heads take on CIFAR-100

# An Adam step reads each parameter and its two moments, and writes them back.
_BYTES_A_PARAMETER_A_STEP = 6 * 4
_HOST_LINK = 64e9  # bytes a second to one chip, over PCIe 5
_STREAMED_CHUNK = 2**30  # a generous bound on what a streamed pass holds of the rows


@dataclass(frozen=True)
class Stage:
    """One stage of a job on one machine.

    Attributes:
        bytes_a_chip: the most that it holds at once.
        data: whether its rows stay on the chips, or are read from the host on every pass.
        least_seconds: if every product ran at the chip's peak rate, and nothing else took time.
        counted_by: where `bytes_a_chip` is from.
    """

    name: str
    bytes_a_chip: float
    data: Literal["resident", "streamed"]
    least_seconds: float
    counted_by: Literal["estimate", "compiler"] = "estimate"


def estimate(work: Workload, machine: Machine) -> list[Stage]:
    trainings = [_training(training, work, machine) for training in work.trainings()]
    return [*trainings, _heads(work, machine)]


def _training(training: Training, work: Workload, machine: Machine) -> Stage:
    chip, batch_size = machine.chip, min(training.batch_size, work.rows)
    examples_a_chip = math.ceil(batch_size / machine.chips)
    steps = training.epochs * math.ceil(work.rows / batch_size)
    step_seconds = max(
        2 * training.multiplications * examples_a_chip / chip.flops[work.precision],
        # Every chip updates all the parameters.
        _BYTES_A_PARAMETER_A_STEP * training.parameters / chip.bandwidth,
    )
    working = 4 * (PARAMETER_COPIES * training.parameters + examples_a_chip * training.activations)
    data = training.stored_rows * training.row_bytes / machine.chips
    if data <= chip.usable_memory / 2:
        return Stage(training.name, data + working, "resident", steps * step_seconds)
    step_seconds = max(step_seconds, examples_a_chip * training.row_bytes / _HOST_LINK)
    segment = max(SEGMENT_BYTES / machine.chips, examples_a_chip * training.row_bytes)
    return Stage(training.name, 2 * segment + working, "streamed", steps * step_seconds)


def _heads(work: Workload, machine: Machine) -> Stage:
    chip, rows = machine.chip, math.ceil(work.rows / machine.chips)
    numbers, flops = rows * work.concepts, 4 * rows * work.concepts * work.classes
    slots = round_size(2 * work.nec, work.concepts).capacity
    # The blocks of the curvature, and copies of the weights and their gradient.
    working = 4 * work.classes * (3 * slots**2 + 8 * work.concepts)
    exact = max(flops / chip.flops["float32"], 4 * numbers / chip.bandwidth)
    rough = max(flops / chip.flops["bfloat16"], 2 * numbers / chip.bandwidth)
    data = (4 + 2) * numbers + 2 * 4 * rows * work.classes  # the scores twice, and two of logits
    if 4 * numbers <= chip.usable_memory / 2 and data <= MOST_OF_MEMORY * chip.usable_memory:
        seconds = EXACT_PASSES * exact + BFLOAT16_PASSES * rough
        return Stage(HEADS, data + working, "resident", seconds)
    sent = rows * (work.features or work.concepts) * work.itemsize
    seconds = (EXACT_PASSES + BFLOAT16_PASSES) * max(exact, sent / _HOST_LINK)
    return Stage(HEADS, _STREAMED_CHUNK + working, "streamed", seconds)
