"""A plan: the stages of a job on a machine, and whether they fit."""

from dataclasses import dataclass

from cbm_jax.analyses.plan import tpu
from cbm_jax.analyses.plan.compiler import with_compilers_bytes
from cbm_jax.analyses.plan.estimate import Stage, estimate
from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.analyses.plan.workload import Workload


@dataclass(frozen=True)
class Plan:
    work: Workload
    machine: Machine
    stages: list[Stage]

    @property
    def too_large(self) -> list[str]:
        """The stages that a chip cannot hold, even with their rows streamed."""
        limit = self.machine.chip.usable_memory
        return [stage.name for stage in self.stages if stage.bytes_a_chip > limit]


def make_plan(work: Workload, machine: Machine, use_compiler: bool = True) -> Plan:
    """For a TPU the bytes are the compiler's, if `libtpu` is installed. No device is needed."""
    stages = estimate(work, machine)
    if use_compiler and machine.chip.is_tpu and tpu.has_compiler():
        stages = with_compilers_bytes(stages, work, machine)
    return Plan(work, machine, stages)
