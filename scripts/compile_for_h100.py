"""Compile the solver's round and each method's training step for an H100, without having one.

    pip install --no-deps --target cuda jax-cuda12-pjrt jax-cuda12-plugin nvidia-cuda-nvcc-cu12
    PYTHONPATH=cuda JAX_PLATFORMS=cpu python scripts/compile_for_h100.py [--only solver]

The first two packages must have the version of JAX. The programs are those of `compile_for_tpu.py`,
and nothing is run. The operations and the bytes moved are counted before XLA fuses anything, and
the body of a loop counts once. A large copy is one that is left after XLA has optimised.
"""

import argparse
import math
import re
import warnings
from functools import partial

import jax
import numpy as np
from compile_for_tpu import SIZES, programs
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

import cbm_jax as cbm
from cbm_jax import devices
from cbm_jax.analyses.plan.hardware import Machine

LARGE_COPY = 5e8  # bytes: more than one block of rows, which a loop is meant to slice out
H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "threads_per_block_limit": 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


def h100_mesh() -> Mesh:
    """A mesh of one GPU that is only described, to compile for."""
    facts = " ".join(f"{name}: {value}" for name, value in H100.items())
    target = (
        f'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {facts} }}"
    )
    found = topologies.get_topology_desc("h100", "cuda", target_config=target, topology="1x1x1")
    return Mesh(np.array(found.devices), (devices.ROWS,), axis_types=(AxisType.Auto,))


def large_copies(program: str) -> list[str]:
    """The type and shape of each large copy in the text of a compiled program."""
    return [
        f"{kind}{bits}[{shape}]"
        for kind, bits, shape in re.findall(r"= ([a-z]+)(\d*)\[([\d,]+)\]\S* copy\(", program)
        if int(bits or 8) / 8 * math.prod(map(int, shape.split(","))) >= LARGE_COPY
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="imagenet")
    parser.add_argument("--only", nargs="+", help="solver, or the names of methods")
    args = parser.parse_args()
    warnings.simplefilter("ignore", cbm.CbmWarning)
    print(f"{SIZES[args.size]} on one H100, by the compiler of JAX {jax.__version__}")
    print("| Program | Rows | Arguments, GB | Temporaries, GB | GFLOP | GB moved | Large copies |")
    print("|---|---|---:|---:|---:|---:|---|")
    on_mesh = partial(programs, SIZES[args.size], Machine.named("h100"), only=args.only)
    # A GPU that is only described cannot count operations, so the CPU counts them.
    for (name, kept, program), (*_, twin) in zip(
        on_mesh(h100_mesh()), on_mesh(devices.mesh()), strict=True
    ):
        compiled = program.lower().compile()
        memory, cost = compiled.memory_analysis(), twin.lower().cost_analysis()
        sizes = memory.argument_size_in_bytes, memory.temp_size_in_bytes
        figures = (f"{n / 1e9:.4g}" for n in (*sizes, cost["flops"], cost["bytes accessed"]))
        copies = ", ".join(large_copies(compiled.as_text())) or "none"
        print(f"| {name} | {kept} | {' | '.join(figures)} | {copies} |", flush=True)


if __name__ == "__main__":
    main()
