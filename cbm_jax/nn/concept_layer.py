"""The concept bottleneck layer: from a backbone's features to concept logits."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from cbm_jax.data.groups import GroupPositions
from cbm_jax.errors import CbmError
from cbm_jax.nn.affine import Affine, as_float32, without_directions
from cbm_jax.nn.groups import checked_positions, group_log_odds, layer_function, with_groups


def unit_length(vectors: Float[ArrayLike, "... width"]) -> Float[Array, "... width"]:
    """Each vector divided by its Euclidean length. A zero vector stays zero."""
    wide = jnp.asarray(vectors, jnp.float32)
    return wide * jax.lax.rsqrt(jnp.square(wide).sum(axis=-1, keepdims=True) + 1e-30)


class ConceptLayer(nnx.Module):
    """Predicts a logit for each concept from a backbone's features.

    This is the concept bottleneck layer of VLG-CBM: one affine map, or several with ReLU between
    them. Train it on concept labels with `weighted_bce`.

    Args:
        in_features: the number of the backbone's features.
        n_concepts: the number of concepts, which is also the width of each hidden layer.
        hidden_layers: how many hidden layers come before the last affine map.
        scale: a fixed factor on the features, or one for each feature. With `None`, each example
            is scaled to unit length instead.
        groups: for each group of concepts of which one holds at a time, their positions. A group's
            probabilities are a softmax, and `concept_cross_entropy` is then the loss.
        rngs: draws the weights. With `None` they start at zero.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import cbm_jax as cbm
        >>> layer = cbm.nn.ConceptLayer(512, 40, rngs=nnx.Rngs(0))
        >>> layer(jnp.ones((8, 512))).shape
        (8, 40)

    Reference:
        Srivastava, Yan and Weng (2024), "VLG-CBM: Training Concept Bottleneck Models with
        Vision-Language Guidance".
    """

    def __init__(
        self,
        in_features: int,
        n_concepts: int,
        hidden_layers: int = 0,
        *,
        scale: ArrayLike | None = 1.0,
        groups: Sequence[Sequence[int]] = (),
        rngs: nnx.Rngs | None,
    ) -> None:
        if min(in_features, n_concepts) < 1 or hidden_layers < 0:
            raise CbmError(
                "in_features and n_concepts must be at least 1 and hidden_layers at least 0, but "
                f"they are {in_features}, {n_concepts} and {hidden_layers}."
            )
        inputs = [in_features, *[n_concepts] * hidden_layers]
        self.layers = nnx.List([Affine(size, n_concepts, rngs=rngs) for size in inputs])
        ones = np.ones(in_features, np.float32)
        self.scale: Any = None if scale is None else nnx.Variable(ones * scale)
        self.groups = checked_positions(groups, n_concepts)

    @classmethod
    def from_arrays(cls, scale: Any = None, layers: Sequence[Mapping[str, Any]] = ()) -> Self:
        """The layer that `arrays` describes, without any `groups`.

        Args:
            scale: a factor for each feature, or `None` to scale each example to unit length.
            layers: a `weight` (outputs × inputs) and a `bias` for each affine map. Without any,
                the scaled features are the concepts.
        """
        layer = cls(1, 1, scale=None if scale is None else 1.0, rngs=None)
        layer.layers = nnx.List([Affine.from_arrays(**arrays) for arrays in layers])
        if scale is not None:
            layer.scale = nnx.Variable(scale)
        return layer

    @classmethod
    def linear(cls, weight: ArrayLike, scale: float | None = 1.0) -> Self:
        """One linear map with this `weight` (concepts × features) and no bias."""
        matrix = np.ascontiguousarray(weight, np.float32)
        factors = None if scale is None else np.full(matrix.shape[1], scale, np.float32)
        bias = np.zeros(len(matrix), np.float32)
        return cls.from_arrays(factors, [{"weight": matrix, "bias": bias}])

    def __call__(self, features: Float[ArrayLike, "... features"]) -> Float[Array, "... concepts"]:
        """The concept logits. Their sigmoids are the concepts' probabilities."""
        x = as_float32(features, self.in_features, "features")
        x = unit_length(x) if self.scale is None else x * self.scale.get_value()
        # With the examples as columns, a CPU repacks the small batch for each product, and not the
        # large weight.
        columns = _keep_layout_on_cpu(x.reshape(-1, self.in_features).T)
        for depth, layer in enumerate(self.layers):
            inputs = jax.nn.relu(columns) if depth else columns
            columns = layer.weight.get_value() @ inputs + layer.bias.get_value()[:, None]
        logits = _keep_layout_on_cpu(columns).T.reshape(*x.shape[:-1], self.n_concepts)
        return group_log_odds(logits, self.groups)

    @property
    def in_features(self) -> int:
        return self.layers[0].weight.shape[-1] if self.scale is None else self.scale.shape[-1]

    @property
    def n_concepts(self) -> int:
        return self.layers[-1].bias.shape[-1] if len(self.layers) else self.in_features

    @property
    def input_shape(self) -> tuple[int]:
        return (self.in_features,)

    def select(self, kept: np.ndarray) -> "ConceptLayer":
        """The layer with only these outputs, and without groups."""
        arrays, width = self.arrays(), self.in_features
        *hidden, last = arrays.get("layers") or [  # a probe has no matrix
            {"weight": np.eye(width, dtype=np.float32), "bias": np.zeros(width, np.float32)}
        ]
        last = {name: array[kept] for name, array in last.items()}
        return ConceptLayer.from_arrays(arrays.get("scale"), [*hidden, last])

    def blind_to(self, directions: np.ndarray, centre: np.ndarray) -> "ConceptLayer":
        """The layer, without groups, as if the features lay at `centre` along those directions."""
        arrays = self.select(np.arange(self.n_concepts)).arrays()
        first, scale = arrays["layers"][0], arrays.get("scale", 1 / np.linalg.norm(centre))
        weight = without_directions(first["weight"], scale, directions)
        first |= {
            "weight": weight,
            "bias": first["bias"] + (first["weight"] - weight) @ (scale * centre),
        }
        return ConceptLayer.from_arrays(**jax.tree.map(np.float32, arrays))

    def arrays(self) -> dict[str, Any]:
        """The arguments of `from_arrays`, in NumPy. Runs save these rather than Flax's state."""
        tree: dict[str, Any] = {}
        if len(self.layers):
            tree["layers"] = [layer.arrays() for layer in self.layers]
        if self.scale is not None:
            tree["scale"] = self.scale.get_value()
        return jax.tree.map(np.asarray, tree)

    def as_step(self) -> Partial:
        """This layer as a function that is a pytree, which is what `Table.then` takes."""
        return Partial(layer_function(type(self), self.groups), self.arrays())


def _keep_layout_on_cpu(x: Array) -> Array:
    """Stop XLA from folding a transpose of `x` into the product beside it."""
    return jax.lax.platform_dependent(x, cpu=jax.lax.optimization_barrier, default=lambda x: x)


def initial_layer(
    scale: np.ndarray,
    logits: np.ndarray,
    hidden_layers: int,
    seed: int,
    groups: GroupPositions = (),
) -> ConceptLayer:
    """The layer that the methods start from, whose last affine map gives `logits` for every image.

    Its last weight is zero. On a small data set, random weights would survive training as noise,
    in the directions that no image constrains.
    """
    rng, concepts = np.random.default_rng(seed), len(logits)
    inputs = [len(scale), *[concepts] * hidden_layers]
    layers = [
        {"weight": rng.normal(0, size**-0.5, (concepts, size)), "bias": np.zeros(concepts)}
        for size in inputs[:-1]
    ]
    layers.append({"weight": np.zeros((concepts, inputs[-1])), "bias": logits})
    tree = {"scale": scale, "layers": layers}
    arrays = jax.tree.map(lambda array: array.astype(np.float32), tree)
    return with_groups(ConceptLayer.from_arrays(**arrays), groups)
