"""Compile the solver's round and each method's training step for a TPU, without having one.

    pip install ".[tpu]"
    python scripts/compile_for_tpu.py [--size small] [--device v5e-8] [--stand-in]

Each method is set up by `fit`, on a few made-up rows of the real widths, and stopped as it begins
to train. Its epoch is then compiled for the real number of rows. Nothing is run on a TPU.

`--stand-in` needs no libtpu. Each program is then lowered for a TPU, which is as far as JAX goes
alone, and its bytes are counted by the CPU's compiler, with a virtual device for each chip.
"""

import argparse
import os
import re
import sys
import warnings
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh

import cbm_jax as cbm
from cbm_jax import devices
from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.analyses.plan.tpu import COMPILER_ENVIRONMENT, bytes_a_chip, has_compiler, tpu_mesh
from cbm_jax.methods import METHODS
from cbm_jax.methods.base import LoopSettings
from cbm_jax.solver.device_rounds import trace_round
from cbm_jax.training import Job
from cbm_jax.training.steps import resident_bytes, trace_training


class Size(NamedTuple):
    rows: int
    features: int
    concepts: int
    classes: int
    embedding_width: int
    patch_grid: int
    token_grid: int
    token_width: int


SIZES = {
    "small": Size(4000, 16, 40, 4, 8, 2, 2, 8),
    "imagenet": Size(1_281_167, 2048, 4500, 1000, 512, 3, 16, 480),
}
# So that no filter drops a made-up concept.
KEEP_EVERY_CONCEPT = {"activation_cutoff": -1, "fraction": 1}


def made_up_data(size: Size) -> cbm.ConceptData:
    rng, rows = np.random.default_rng(0), 10 * min(size.classes, 100) + size.classes
    labels = np.arange(rows) % size.classes
    owned = np.arange(size.concepts) % size.classes == np.arange(size.classes)[:, None]

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    return cbm.ConceptData(
        labels=labels,
        features=normal(rows, size.features),
        concept_labels=owned[labels],
        embeddings=normal(rows, size.embedding_width),
        patches=normal(rows, size.patch_grid**2, size.embedding_width),
        tokens=normal(rows, *[size.token_grid] * 2, size.token_width).astype(np.float16),
        concept_places=rng.random((rows, size.concepts, 2), np.float32),
        texts=normal(size.concepts, size.embedding_width),
        class_texts=normal(size.classes, size.embedding_width),
        class_attributes=owned,
    )


class _TrainingBegan(Exception):
    pass


def first_job(data: cbm.ConceptData, method: str) -> Job:
    known = METHODS[method].settings.model_fields
    settings = {key: value for key, value in KEEP_EVERY_CONCEPT.items() if key in known}
    with mock.patch("cbm_jax.training.loop.Trainer", side_effect=_TrainingBegan) as trainer:
        try:
            cbm.fit(data, method, val=data, **settings)
        except _TrainingBegan:
            return trainer.call_args.args[0][0]
    raise RuntimeError(f"{method} did not train.")


def programs(
    size: Size, machine: Machine, mesh: Mesh, only: list[str] | None = None
) -> Iterator[tuple[str, str, jax.stages.Traced]]:
    """Each program's name, whether its rows are resident or streamed, and the program."""
    data = made_up_data(size)
    for name in only or ["solver", *METHODS]:
        if name == "solver":
            yield name, "resident", trace_round(mesh, size.rows, size.concepts, size.classes)
        elif issubclass(METHODS[name].settings, LoopSettings):
            job = first_job(data, name)
            streamed = resident_bytes(job, size.rows, mesh.size) > machine.chip.usable_memory / 2
            kept = "streamed" if streamed else "resident"
            yield name, kept, trace_training(job, mesh, size.rows, streamed)


def require_portable(name: str, program: jax.stages.Traced) -> None:
    """Raise unless the program lowers for a TPU, and then calls neither the host nor a library."""
    text = program.lower(lowering_platforms=("tpu",)).as_text()
    if calls := set(re.findall(r"custom_call @([\w.]+)", text)):
        raise RuntimeError(f"{name} calls {sorted(calls)}, which a TPU may lack.")


def main() -> None:
    if not COMPILER_ENVIRONMENT.items() <= os.environ.items():  # JAX has read it already
        os.execve(sys.executable, sys.orig_argv, os.environ | COMPILER_ENVIRONMENT)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", choices=SIZES, default="imagenet")
    parser.add_argument("--device", default="v5e-8")
    parser.add_argument("--stand-in", action="store_true", help="use the CPU's compiler")
    args = parser.parse_args()
    if not (args.stand_in or has_compiler()):
        parser.error('libtpu is not installed. Run pip install ".[tpu]", or give --stand-in.')
    warnings.simplefilter("ignore", cbm.CbmWarning)
    machine = Machine.named(args.device)
    if args.stand_in:
        jax.config.update("jax_num_cpu_devices", machine.chips)
    mesh = devices.mesh() if args.stand_in else tpu_mesh(machine)
    compiler = f"the {'CPU' if args.stand_in else 'TPU'} compiler of JAX {jax.__version__}"
    print(f"{SIZES[args.size]} on {machine}, by {compiler}")
    print("| Program | Rows | GB on each chip |\n|---|---|---:|")
    for name, kept, program in programs(SIZES[args.size], machine, mesh):
        if args.stand_in:
            require_portable(name, program)
        print(f"| {name} | {kept} | {bytes_a_chip(program) / 1e9:.4g} |", flush=True)


if __name__ == "__main__":
    main()
