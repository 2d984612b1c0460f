"""Accelerators by name, with the peak figures that their makers publish."""

import re
from typing import NamedTuple

from cbm_jax.errors import CbmError, some


class Chip(NamedTuple):
    name: str
    memory: float  # bytes
    bandwidth: float  # bytes a second
    flops: dict[str, float]  # of dense matrix products, at each value of `train.precision`
    is_tpu: bool

    @property
    def usable_memory(self) -> float:
        """JAX keeps to three quarters of a GPU, unless it is told otherwise."""
        return self.memory if self.is_tpu else 0.75 * self.memory


def _gpu(name: str, gib: int, bandwidth: float, *teraflops: float) -> Chip:
    rates = zip(("float32", "default", "bfloat16"), teraflops, strict=True)
    return Chip(name, gib * 2**30, bandwidth, {key: rate * 1e12 for key, rate in rates}, False)


def _tpu(name: str, gib: int, bandwidth: float, teraflops: float) -> Chip:
    """A TPU makes a float32 product from six in bfloat16."""
    chip = _gpu(name, gib, bandwidth, teraflops / 6, teraflops, teraflops)
    return chip._replace(is_tpu=True)


CHIPS = {
    "a100": _gpu("A100", 80, 2.039e12, 19.5, 156, 312),
    "h100": _gpu("H100", 80, 3.35e12, 67, 495, 989),
    "h200": _gpu("H200", 141, 4.8e12, 67, 495, 989),
    "v5e": _tpu("TPU v5e", 16, 0.819e12, 197),
    "v6e": _tpu("TPU v6e", 32, 1.64e12, 918),
}
TPU_SLICES = {
    1: "1x1",
    4: "2x2",
    8: "2x4",
    16: "4x4",
    32: "4x8",
    64: "8x8",
    128: "8x16",
    256: "16x16",
}


class Machine(NamedTuple):
    kind: str  # a key of `CHIPS`
    chips: int

    @classmethod
    def named(cls, name: str) -> "Machine":
        """From a name such as "H100", "h100-8" or "v5e-8"."""
        match = re.fullmatch(r"(\w+)(?:-([1-9]\d*))?", name.lower().replace("v5litepod", "v5e"))
        if not match or match[1] not in CHIPS:
            raise CbmError(
                f"There are no figures for the device {name!r}. Name one of {some(CHIPS)}, and add "
                "a number for several chips, as in v5e-8."
            )
        machine = cls(match[1], int(match[2] or 1))
        if machine.chip.is_tpu and machine.chips not in TPU_SLICES:
            raise CbmError(f"A TPU slice has {some(TPU_SLICES, 8)} chips, not {machine.chips}.")
        return machine

    @property
    def chip(self) -> Chip:
        return CHIPS[self.kind]

    def __str__(self) -> str:
        return f"{self.chips} × {self.chip.name}"
