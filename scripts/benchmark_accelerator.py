"""Time the solver and training on whatever device JAX finds, from made-up data.

    python scripts/benchmark_accelerator.py [--only full imagenet training] [--scale 0.1]

It needs no files and no PyTorch model. glm-saga and the PyTorch training loops run beside it where
they are installed. A shape that does not fit the device is left out, with a note.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import benchmark_training
import jax
import jax.numpy as jnp
import numpy as np
import peers
import psutil
from benchmarking import hardware, judge, timed
from jax.sharding import NamedSharding

import cbm_jax as cbm
from cbm_jax import devices

SAGA_SECONDS = 20
BYTES_PER_ENTRY = 8  # X in float32 and in bfloat16, and the logits


class Shape(NamedTuple):
    rows: int
    features: int
    concepts: int
    classes: int
    signal: float  # the distance between classes, set so that about two thirds are told apart


SHAPES = {
    "full": Shape(50_000, 512, 824, 100, 0.11),
    "imagenet": Shape(1_280_000, 1024, 4500, 1000, 0.095),
}


def concept_logits(shape: Shape) -> tuple[jax.Array, np.ndarray]:
    """Standardised linear functions of features, made on the device. Classes come in families."""
    rng = np.random.default_rng(0)
    _, features, concepts, classes, signal = shape
    families = rng.normal(size=(classes // 10, features)).repeat(10, axis=0)
    means = signal * (families + rng.normal(size=(classes, features)))
    owners = rng.random((classes, concepts)) < 1 / classes
    owners[np.arange(concepts) % classes, np.arange(concepts)] = True
    layer = means.T @ owners + 0.5 * signal * rng.normal(size=(features, concepts))
    means -= means.mean(axis=0)
    layer /= np.sqrt(np.square(means @ layer).mean(axis=0) + np.square(layer).sum(axis=0))
    y = np.arange(shape.rows) % classes
    by_rows = NamedSharding(devices.mesh(), devices.BY_ROWS)

    @partial(jax.jit, out_shardings=by_rows)
    def draw(means: jax.Array, layer: jax.Array, y: jax.Array) -> jax.Array:
        noise = jax.random.normal(jax.random.key(0), (len(y), features))
        return (means[y] + noise) @ layer

    return draw(jnp.asarray(means, jnp.float32), jnp.asarray(layer, jnp.float32), y), y


def device_memory() -> float:
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.devices()]
    return sum(limits) if all(limits) else psutil.virtual_memory().available


def time_heads(name: str, shape: Shape) -> None:
    """The six heads of ANEC, from an array that is already on the device."""
    if (needed := BYTES_PER_ENTRY * shape.rows * shape.concepts) > device_memory():
        print(f"{name} is left out: it needs {needed / 1e9:.0f} GB. Try a smaller --scale.")
        return
    X, y = concept_logits(shape)
    X.block_until_ready()
    heads, cold = timed(lambda: cbm.fit_at_nec(X, y))
    warm = timed(lambda: cbm.fit_at_nec(X, y))[1]
    print(
        f"{name}, {shape.rows:,} × {shape.concepts:,} with {shape.classes:,} classes: "
        f"{len(heads)} heads in {cold:.1f} s cold and {warm:.2f} s warm, "
        f"worst kkt {max(head.kkt for head in heads.values()):.4f}",
        flush=True,
    )
    if name == "full":
        beside_glm_saga(np.asarray(X), y, [head.lam for head in heads.values()])


def beside_glm_saga(X: np.ndarray, y: np.ndarray, lambdas: list[float]) -> None:
    """Both at the λ of those heads, with one judge in float64."""
    problem = peers.Problem(X, y, np.array(lambdas), Path())
    answers = {"cbm-jax": peers.ours(problem, 0.01)}
    if find_spec("glm_saga"):
        answers["glm-saga"] = peers.glm_saga(problem, SAGA_SECONDS)
    for solver, answer in answers.items():
        path = zip(answer.coefficients, lambdas, strict=True)
        kkt = max(judge(X, y, c[:, 1:], c[:, 0], lam).kkt for c, lam in path)
        print(f"  {solver} at those λ: {answer.cold:.1f} s, worst kkt in float64 {kkt:.2g}")


def main() -> None:
    parts = [*SHAPES, "training"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the rows")
    args = parser.parse_args()
    print(hardware())
    for name, shape in SHAPES.items():
        if name in args.only:
            rows = int(shape.rows * args.scale) // jax.device_count() * jax.device_count()
            time_heads(name, shape._replace(rows=rows))
    if "training" in args.only:
        cases = [c for c in benchmark_training.CASES if c != "imagenet" or "imagenet" in args.only]
        print(benchmark_training.table(list(benchmark_training.benchmark(cases, args.scale))))


if __name__ == "__main__":
    main()
