"""The family of models whose concept layer reads a grid of tokens, and can say where it looked."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cbm_jax.data.checks import as_numbers
from cbm_jax.data.data import ConceptData
from cbm_jax.data.limits import require_memory
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError
from cbm_jax.models.base import Locations, Nec, Values
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.explanation import Explanation, LocatedReason, Reason
from cbm_jax.models.sparse import ConceptModel
from cbm_jax.nn.located import LocatedConceptLayer, peaks

_ELEMENTS_AT_ONCE = 2**22
_LEAST_SHARPNESS = 2.0  # a peak must hold twice the attention that a uniform map has there

UNPLACED = (None, "no concept of its part is seen", "its map is spread over the picture")
"""Why a concept has no place in an image. The first stands for one that has a place."""


class _View(NamedTuple):
    """What the layer makes of some images, for each part."""

    maps: Any
    points: Any
    unplaced: Any  # a position in `UNPLACED`


class LocatedModel(ConceptModel):
    """A `ConceptModel` that takes grids of tokens, and can `locate` its concepts.

    Its methods take an array of images × rows × columns × features, as `embed` returns it. A
    concept's score is its logit over that logit's deviation, with no mean taken off. So a score is
    positive exactly when the model thinks that the concept is more likely there than not.
    """

    kind = "located"
    can_locate = True

    @property
    def parts(self) -> np.ndarray:
        """For each concept the number of its part. The concepts of a part share a map."""
        return np.asarray(self._arrays.layer.parts.get_value())

    def locate(self, features: Any) -> Locations:
        """A point and a heat map for every concept in every image.

        For example, with `found = model.locate(model.embed(["photo.jpg"]))`, the red wings are at
        `found.points[0, model.concepts.index("red wings")]`.
        """
        layer = self._arrays.layer
        if self._is_for_jax(features):
            return _by_concept(_view(layer, features), layer.parts.get_value(), jnp)
        tokens, rows = self._tokens(features)
        size = 8 * len(rows) * len(self.concepts) * math.prod(tokens.shape[1:3])
        require_memory(size, f"The maps of {len(rows):,} images", "Locate fewer at a time.")
        found = [_by_concept(view, self.parts, np) for view in _batches(_view, layer, tokens, rows)]
        return Locations(*map(np.concatenate, zip(*found, strict=True)))

    def places(self, features: Any) -> tuple[np.ndarray, np.ndarray]:
        """The points of `locate`, and for each why it is not placed, as a position in `UNPLACED`.

        No map is kept, so it takes any number of images.
        """
        views = _batches(_view, self._arrays.layer, *self._tokens(features))
        points, unplaced = zip(*((view.points, view.unplaced) for view in views), strict=True)
        return np.concatenate(points)[:, self.parts], np.concatenate(unplaced)[:, self.parts]

    def explain(
        self,
        features: Any,
        nec: Nec = None,
        top: int = 5,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
    ) -> list[Explanation]:
        """Each reason is a `LocatedReason`, with its `point` and its `heat_map`."""
        explanations = super().explain(features, nec, top, values=values, evidence=evidence)
        layer, part_of = self._arrays.layer, dict(zip(self.concepts, self.parts, strict=True))
        batches = _batches(_view, layer, *self._tokens(features))
        views = (_View(*one) for batch in batches for one in zip(*batch, strict=True))
        return [
            explanation.map_reasons(partial(_placed, view=view, part_of=part_of))
            for explanation, view in zip(explanations, views, strict=True)
        ]

    def _tokens(self, features: Any) -> tuple[np.ndarray, np.ndarray]:
        """The array of tokens, and the rows of it that are meant."""
        is_data, width = isinstance(features, ConceptData), self._arrays.layer.in_features
        tokens = features.source("tokens") if is_data else as_numbers(features, "tokens")
        if tokens.ndim != 4 or tokens.shape[-1] != width or not tokens.size:
            raise CbmError(
                f"The model takes tokens of shape images × rows × columns × {width}, and these "
                f"have shape {tokens.shape}. model.embed gives them for photos."
            )
        return tokens, features.rows if is_data else np.arange(len(tokens))

    def _logit_table(self, features: Any) -> Table:
        return token_logits(self._arrays.layer, *self._tokens(features))

    def _keep_outputs(self, kept: np.ndarray) -> LocatedConceptLayer:
        """Every part keeps its map, as the other concepts' context is a mean over all parts."""
        arrays = self._arrays.layer.arrays()
        by_concept = {name: arrays[name] for name in ("local", "whole", "parts")}
        return LocatedConceptLayer.from_arrays(
            **arrays | jax.tree.map(lambda a: a[kept], by_concept)
        )

    @classmethod
    def _layer_from_saved(cls, description: Json, arrays: dict[str, Any]) -> LocatedConceptLayer:
        return LocatedConceptLayer.from_arrays(**arrays)


def token_logits(layer: LocatedConceptLayer, tokens: np.ndarray, rows: np.ndarray) -> Table:
    """The concept logits of some rows. They are kept, being far smaller than the tokens."""
    size = 8 * len(rows) * layer.n_concepts
    require_memory(size, f"The concept logits of {len(rows):,} images", "Use fewer concepts.")
    return Table.of(np.concatenate(list(_batches(_logits, layer, tokens, rows))), "concept logits")


def _batches(
    function: Callable[..., Any],
    layer: LocatedConceptLayer,
    tokens: np.ndarray,
    rows: np.ndarray,
) -> Iterator[Any]:
    """`function` of the layer and each batch of tokens. Batches are padded, to compile once."""
    size = min(32, max(1, _ELEMENTS_AT_ONCE // math.prod(tokens.shape[1:])))
    layer = jax.device_put(layer)
    for start in range(0, len(rows), size):
        at = np.minimum(np.arange(start, start + size), len(rows) - 1)
        is_finite, result = jax.device_get(_checked(function, layer, tokens[rows[at]]))
        if not is_finite.all():
            raise CbmError(
                f"tokens[{rows[at][~is_finite][0]}] is not finite. Mend or drop that row."
            )
        yield jax.tree.map(itemgetter(slice(len(rows) - start)), result)


@jax.jit(static_argnums=0)
def _checked(function: Callable[..., Any], layer: Any, tokens: Any) -> Any:
    return jnp.isfinite(tokens).all(axis=(1, 2, 3)), function(layer, tokens)


def _logits(layer: LocatedConceptLayer, tokens: Any) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        return layer(tokens)


def _view(layer: LocatedConceptLayer, tokens: Any) -> _View:
    with jax.default_matmul_precision("highest"):
        logits, log_maps = layer.attend(tokens)
        points, sharpness = peaks(maps := jnp.exp(log_maps))
    is_seen = jnp.zeros(sharpness.shape, bool).at[..., layer.parts.get_value()].max(logits > 0)
    unplaced = jnp.select([~is_seen, sharpness < _LEAST_SHARPNESS], [1, 2])
    return _View(maps, points, unplaced)


def _by_concept(view: _View, parts: Any, xp: Any) -> Locations:
    points, maps = xp.take(view.points, parts, axis=-2), xp.take(view.maps, parts, axis=-3)
    return Locations(points, maps, xp.take(view.unplaced == 0, parts, axis=-1))


def _placed(reason: Reason, view: _View, part_of: dict[str, int]) -> LocatedReason:
    part = part_of[reason.concept]
    (x, y), unplaced = view.points[part].tolist(), UNPLACED[view.unplaced[part]]
    return LocatedReason(
        **vars(reason),
        point=None if unplaced else (x, y),
        unplaced=unplaced,
        heat_map=tuple(map(tuple, view.maps[part].astype(float).round(5).tolist())),
    )
