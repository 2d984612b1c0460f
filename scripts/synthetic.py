"""Concept logits of any size, made on the device, for benchmarks that need no files."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from cbm_jax import devices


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
    """Standardised linear functions of features. Classes look alike in families of ten."""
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
