"""A plan of a job on a machine, and its table."""

from dataclasses import dataclass

from rich.console import Group
from rich.text import Text

from cbm_jax.analyses.plan import tpu
from cbm_jax.analyses.plan.compiler import with_compilers_bytes
from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.analyses.plan.workload import Stage, Workload, estimate
from cbm_jax.data.limits import in_bytes
from cbm_jax.drawing import plain_table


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


def plan_table(plan: Plan) -> Group:
    work, chip = plan.work, plan.machine.chip
    shape = f"{work.rows:,} rows × {work.concepts:,} concepts × {work.classes:,} classes"
    table = plain_table("stage", "rows", "on each chip", "counted by", "least time (estimate)")
    for stage in plan.stages:
        size, time = in_bytes(stage.bytes_a_chip), _duration(stage.least_seconds)
        table.add_row(stage.name, stage.data, size, stage.counted_by, time)
    verdict = f"It fits in the {in_bytes(chip.usable_memory)} that JAX may use of each chip."
    if plan.too_large:
        verdict = (
            f"It does not fit: JAX may use {in_bytes(chip.usable_memory)} of each chip, which is "
            f"too little for the {' and the '.join(plan.too_large)}."
        )
    elif any(stage.data == "streamed" for stage in plan.stages):
        verdict += " Streamed rows are sent again on every pass, and more chips would hold them."
    caveat = (
        "The times are estimates from the chip's peak arithmetic and bandwidth. Expect a real run "
        "to take longer."
    )
    return Group(Text(f"{shape}, on {plan.machine}", "bold"), table, Text(verdict), Text(caveat))


def _duration(seconds: float) -> str:
    for unit, length in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= length:
            return f"{seconds / length:,.1f} {unit}"
    return f"{seconds * 1000:.1f} ms"
