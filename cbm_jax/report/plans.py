"""A plan as a terminal table."""

from rich.console import Group
from rich.text import Text

from cbm_jax.analyses.plan.planning import Plan
from cbm_jax.data.limits import in_bytes
from cbm_jax.report.tables import plain_table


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
