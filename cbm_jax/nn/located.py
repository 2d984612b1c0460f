"""A concept layer that looks at one place for each concept, and can say where."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from cbm_jax.errors import CbmError
from cbm_jax.nn.affine import Affine, as_float32, project, without_directions
from cbm_jax.nn.groups import checked_positions, group_log_odds, layer_function

_PEAK_WIDTH = 0.09  # of the image's side: maps are smoothed this much to find their peak


class LocatedOutput(NamedTuple):
    logits: Float[Array, "... concepts"]
    log_maps: Float[Array, "... parts rows columns"]  # each map sums to 1


class LocatedConceptLayer(nnx.Module):
    """Predicts a logit for each concept from a grid of tokens, under an attention map.

    Each part ("wings") has one map, a softmax over the grid, which its concepts ("red wings",
    "black wings") share. A concept's logit is linear in the tokens' mean under that map. Train
    the logits with `weighted_bce`, and the maps with `box_cross_entropy` if you have boxes.

    Args:
        in_features: the number of features of a token.
        n_concepts: the number of concepts.
        parts: for each concept the number of its part, counted from 0. By default each concept
            has a map of its own.
        context: the weight of a second linear term, in the mean over all the parts. It lets the
            whole object inform each concept. With 0, a concept sees only its own place.
        groups: as for `ConceptLayer`.
        rngs: draws the concepts' weights. With `None` they start at zero. The maps always start
            uniform.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import cbm_jax as cbm
        >>> layer = cbm.nn.LocatedConceptLayer(384, 3, parts=[0, 0, 1], rngs=nnx.Rngs(0))
        >>> tokens = jnp.ones((8, 16, 16, 384))
        >>> layer(tokens).shape, layer.maps(tokens).shape
        ((8, 3), (8, 3, 16, 16))
    """

    def __init__(
        self,
        in_features: int,
        n_concepts: int,
        parts: Sequence[int] | np.ndarray | None = None,
        *,
        context: float = 0.0,
        groups: Sequence[Sequence[int]] = (),
        rngs: nnx.Rngs | None,
    ) -> None:
        part_of = np.arange(n_concepts) if parts is None else np.asarray(parts)
        if min(in_features, n_concepts) < 1:
            raise CbmError(
                f"in_features and n_concepts must be at least 1, but are {in_features} and "
                f"{n_concepts}."
            )
        if part_of.shape != (n_concepts,) or part_of.dtype.kind not in "iu" or part_of.min() < 0:
            raise CbmError(
                f"parts must be {n_concepts} whole numbers from 0, one for each concept."
            )
        self.parts: Any = nnx.Variable(part_of.astype(np.int32))
        self.queries: Any = nnx.Param(np.zeros((part_of.max() + 1, in_features), np.float32))
        self.local = Affine(in_features, n_concepts, rngs=rngs)
        self.whole: Any = nnx.Param(np.zeros((n_concepts, in_features), np.float32))
        self.context: Any = nnx.Variable(np.asarray(context, np.float32))
        # The tokens are standardised as (tokens - centre) * scale.
        self.centre: Any = nnx.Variable(np.zeros(in_features, np.float32))
        self.scale: Any = nnx.Variable(np.ones(in_features, np.float32))
        self.groups = checked_positions(groups, n_concepts)

    @classmethod
    def from_arrays(cls, local: Mapping[str, Any], queries: Any, whole: Any, **fixed: Any) -> Self:
        """The layer that `arrays` describes."""
        layer = cls(1, 1, rngs=None)
        layer.local = Affine.from_arrays(**local)
        layer.queries, layer.whole = nnx.Param(queries), nnx.Param(whole)
        for name in _FIXED:
            setattr(layer, name, nnx.Variable(fixed[name]))
        return layer

    def __call__(
        self, tokens: Float[ArrayLike, "... rows columns features"]
    ) -> Float[Array, "... concepts"]:
        """The concept logits. Their sigmoids are the concepts' probabilities."""
        return self.attend(tokens).logits

    def attend(self, tokens: Float[ArrayLike, "... rows columns features"]) -> LocatedOutput:
        """The logits, and the logarithms of the parts' maps."""
        x = as_float32(tokens, self.in_features, "tokens")
        if x.ndim < 3:
            raise CbmError(f"tokens must end in rows × columns × features, but are {x.shape}.")
        centre, scale = self.centre.get_value(), self.scale.get_value()
        *batch, rows, columns, width = x.shape
        x = x.reshape(*batch, rows * columns, width)
        # Standardising the queries and the pooled tokens is far cheaper than the tokens themselves.
        log_maps = jax.nn.log_softmax(project(x, self.queries.get_value() * scale).mT)
        pooled = (jnp.exp(log_maps) @ x - centre) * scale
        own_place = jnp.take(pooled, self.parts.get_value(), axis=-2)
        logits = (own_place * self.local.weight.get_value()).sum(-1) + self.local.bias.get_value()
        logits += self.context.get_value() * project(pooled.mean(-2), self.whole.get_value())
        logits = group_log_odds(logits, self.groups)
        return LocatedOutput(logits, log_maps.reshape(*batch, -1, rows, columns))

    def maps(
        self, tokens: Float[ArrayLike, "... rows columns features"]
    ) -> Float[Array, "... concepts rows columns"]:
        """Where the layer looks for each concept. Each map sums to 1."""
        return jnp.take(jnp.exp(self.attend(tokens).log_maps), self.parts.get_value(), axis=-3)

    @property
    def in_features(self) -> int:
        return self.queries.shape[-1]

    @property
    def n_concepts(self) -> int:
        return self.parts.shape[-1]

    @property
    def input_shape(self) -> tuple[None, None, int]:
        return None, None, self.in_features

    def select(self, kept: np.ndarray) -> "LocatedConceptLayer":
        """The layer with only these outputs, and without groups.

        Every part keeps its map, as the other concepts' context is a mean over all parts.
        """
        arrays = self.arrays()
        by_concept = {name: arrays[name] for name in ("local", "whole", "parts")}
        return self.from_arrays(**arrays | jax.tree.map(lambda a: a[kept], by_concept))

    def blind_to(self, directions: np.ndarray, centre: np.ndarray) -> "LocatedConceptLayer":
        """The layer, without groups, as if no token left its own centre along those directions."""
        arrays = self.arrays()
        for owner, name in ((arrays, "queries"), (arrays, "whole"), (arrays["local"], "weight")):
            owner[name] = without_directions(owner[name], arrays["scale"], directions)
        return self.from_arrays(**arrays)

    def arrays(self) -> dict[str, Any]:
        """The arguments of `from_arrays`, in NumPy. Runs save these rather than Flax's state."""
        tree = {name: getattr(self, name).get_value() for name in ("queries", "whole", *_FIXED)}
        return jax.tree.map(np.asarray, tree | {"local": self.local.arrays()})

    def as_step(self) -> Partial:
        """This layer as a function that is a pytree, which is what `Table.then` takes."""
        return Partial(layer_function(type(self), self.groups), self.arrays())


_FIXED = ("parts", "context", "centre", "scale")


def box_cross_entropy(
    log_maps: Float[Array, "... rows columns"], boxes: Float[ArrayLike, "... 4"]
) -> Float[Array, "..."]:
    """The cross-entropy of each map against a uniform distribution over a box.

    Args:
        log_maps: the logarithms of maps that sum to 1, as `LocatedConceptLayer.attend` gives them.
        boxes: `x0, y0, x1, y1` for each map, as fractions of the image's width and height. A box
            with no area is a point, and stands for the cell that holds it.

    Examples:
        >>> import jax.numpy as jnp
        >>> import cbm_jax as cbm
        >>> uniform = jnp.log(jnp.full((4, 4), 1 / 16))
        >>> round(float(cbm.nn.box_cross_entropy(uniform, jnp.array([0, 0, 0.5, 0.5]))), 3)
        2.773
    """
    x0, y0, x1, y1 = jnp.moveaxis(jnp.asarray(boxes, jnp.float32), -1, 0)
    down, across = _shares(y0, y1, log_maps.shape[-2]), _shares(x0, x1, log_maps.shape[-1])
    return -(down[..., :, None] * across[..., None, :] * log_maps).sum(axis=(-2, -1))


def _shares(low: Array, high: Array, cells: int) -> Array:
    """How much of the interval from `low` to `high` lies in each of `cells` equal cells."""
    edges, least = jnp.linspace(0, 1, cells + 1), 1e-4
    low = jnp.minimum(low, 1 - least)[..., None]
    return jnp.diff(jnp.clip((edges - low) / jnp.maximum(high[..., None] - low, least), 0, 1))


def peaks(
    maps: Float[ArrayLike, "... rows columns"],
) -> tuple[Float[Array, "... 2"], Float[Array, "..."]]:
    """The `(x, y)` of each map's main peak, as fractions of the image, and how sharp that is.

    The point is finer than a cell, and never falls between two peaks as the map's mean would: it
    starts at the highest cell of the smoothed map, and takes two steps of mean shift. The
    sharpness is the mass around the point over what a uniform map would have there.
    """
    maps = jnp.asarray(maps)
    ys, xs = ((jnp.arange(cells) + 0.5) / cells for cells in maps.shape[-2:])

    def kernel(centres: Array, at: Array, widening: float = 1.0) -> Array:
        width = widening * max(_PEAK_WIDTH, 0.6 / len(centres))
        return jnp.exp(-0.5 * ((centres - at[..., None]) / width) ** 2)

    smoothed = kernel(ys, ys, 0.7) @ maps @ kernel(xs, xs, 0.7)
    row, column = jnp.divmod(smoothed.reshape(*maps.shape[:-2], -1).argmax(-1), len(xs))
    x, y = xs[column], ys[row]
    for _ in range(2):
        window = kernel(ys, y)[..., :, None] * kernel(xs, x)[..., None, :]
        near = window * maps
        mass = near.sum(axis=(-2, -1))
        x, y = (near.sum(-2) * xs).sum(-1) / mass, (near.sum(-1) * ys).sum(-1) / mass
    return jnp.stack([x, y], axis=-1), mass / window.mean(axis=(-2, -1))
