"""Choosing how rounds run: on the accelerator, by native kernels, or by XLA from the host."""

import os

import numpy as np

from cbm_jax import devices
from cbm_jax.errors import CbmError
from cbm_jax.solver.device.placement import fits
from cbm_jax.solver.device.rounds import DeviceRounds
from cbm_jax.solver.host.rounds import HostRounds
from cbm_jax.solver.host.xla import XlaPasses
from cbm_jax.solver.native import library
from cbm_jax.solver.native.passes import NativePasses
from cbm_jax.solver.solution import Rounds
from cbm_jax.solver.training_set import TrainingSet


def uses_accelerator_path() -> bool:
    """By the device that JAX has, unless `CBM_JAX_SOLVER` says otherwise."""
    path = os.environ.get("CBM_JAX_SOLVER") or ("cpu" if devices.on_cpu() else "accelerator")
    if path not in ("accelerator", "cpu"):
        raise CbmError(f"CBM_JAX_SOLVER is {path!r}. Set it to accelerator or cpu, or unset it.")
    return path == "accelerator"


def rounds_for(data: TrainingSet) -> Rounds:
    if uses_accelerator_path():
        return DeviceRounds(data) if fits(data) else HostRounds(data, XlaPasses(data))
    if data.table.dtype == np.float32 and devices.mesh().size == 1:
        if library.chosen():
            return HostRounds(data, NativePasses(data))
        library.announce_if_not_built()
    return HostRounds(data, XlaPasses(data))
