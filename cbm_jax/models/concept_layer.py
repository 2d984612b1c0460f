"""The concept bottleneck layer: from backbone features to concept logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, Float


class ConceptLayer(nnx.Module):
    """Affine maps with ReLU between them, on features that are first scaled."""

    def __init__(self, scale: Any, layers: list[dict[str, Any]]) -> None:
        """Each of `layers` has a `kernel` (inputs × outputs) and a `bias`."""
        self.scale = nnx.Variable(scale)
        self.kernels = nnx.List([nnx.Param(layer["kernel"]) for layer in layers])
        self.biases = nnx.List([nnx.Param(layer["bias"]) for layer in layers])

    def __call__(self, features: Float[Array, "*rows features"]) -> Float[Array, "*rows concepts"]:
        x = features.astype(jnp.float32) * self.scale.get_value()
        for depth, (kernel, bias) in enumerate(zip(self.kernels, self.biases, strict=True)):
            x = (jax.nn.relu(x) if depth else x) @ kernel.get_value() + bias.get_value()
        return x

    @property
    def features(self) -> int:
        return self.kernels[0].shape[0]

    def arrays(self) -> dict[str, Any]:
        """The constructor's arguments. They are what is saved, so no Flax release can change it."""
        layers = [
            {"kernel": kernel.get_value(), "bias": bias.get_value()}
            for kernel, bias in zip(self.kernels, self.biases, strict=True)
        ]
        tree = {"scale": self.scale.get_value(), "layers": layers}
        return jax.tree.map(np.asarray, tree)

    def as_step(self) -> Partial:
        """This layer as a step of a `Table`."""
        return Partial(_apply, self.arrays())


def _apply(arrays: dict[str, Any], features: Array) -> Array:
    return ConceptLayer(**arrays)(features)


def initial_layer(
    scale: np.ndarray, log_odds: np.ndarray, hidden_layers: int, seed: int
) -> ConceptLayer:
    """A layer that answers `log_odds` for every image.

    Its last kernel is zero: on a small data set, random weights would survive in the directions
    that no image constrains, as noise.
    """
    rng, concepts = np.random.default_rng(seed), len(log_odds)
    inputs = [len(scale), *[concepts] * hidden_layers]
    layers = [
        {"kernel": rng.normal(0, size**-0.5, (size, concepts)), "bias": np.zeros(concepts)}
        for size in inputs[:-1]
    ]
    layers.append({"kernel": np.zeros((inputs[-1], concepts)), "bias": log_odds})
    tree = {"scale": scale, "layers": layers}
    return ConceptLayer(**jax.tree.map(lambda array: array.astype(np.float32), tree))
