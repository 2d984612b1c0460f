"""Running the real TPU compiler, which is part of `libtpu`, on a machine that has no TPU."""

import os
import re
from importlib.util import find_spec

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from cbm_jax import devices
from cbm_jax.analyses.plan.hardware import TPU_SLICES, Machine

COMPILER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # a program cannot be loaded back without its chips
    # Without these, libtpu asks a cloud's metadata server what machine it is on.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_LOG_DIR": "disabled",
}
"""Must be set before JAX is imported, so the compiler gets a process of its own."""

_OUT_OF_MEMORY = re.compile(r"Used ([\d.]+)([KMGT]) of [\d.]+[KMGT] hbm")


def has_compiler() -> bool:
    return "TPU_LIBRARY_PATH" in os.environ or find_spec("libtpu") is not None


def tpu_mesh(machine: Machine) -> Mesh:
    """A mesh of chips that are only described, to compile for."""
    if missing := [k for k, value in COMPILER_ENVIRONMENT.items() if os.environ.get(k) != value]:
        raise RuntimeError(f"Start this process with COMPILER_ENVIRONMENT. It lacks {missing}.")
    shape = TPU_SLICES[max(machine.chips, 4)]  # one chip is described as part of the least slice
    chips = topologies.get_topology_desc(f"{machine.kind}:{shape}", platform="tpu").devices
    return Mesh(np.array(chips[: machine.chips]), (devices.ROWS,), axis_types=(AxisType.Auto,))


def bytes_a_chip(program: jax.stages.Traced) -> int:
    """Compile, and count a call's arguments, results, temporaries and code, even if too many."""
    try:
        memory = program.lower().compile().memory_analysis()
    except jax.errors.JaxRuntimeError as error:
        if not (used := _OUT_OF_MEMORY.search(str(error))):
            raise
        return round(float(used[1]) * 1024 ** ("KMGT".index(used[2]) + 1))
    assert memory is not None
    arrays = (
        memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    )
    return arrays + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes
