"""The loss and the starting point of a located concept layer."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import logit

from cbm_jax.data.groups import GroupPositions
from cbm_jax.methods.combined_labels import BestBoxes
from cbm_jax.nn.located import LocatedConceptLayer, box_cross_entropy
from cbm_jax.nn.losses import concept_cross_entropy
from cbm_jax.training import Tuning

_SAMPLED_TOKENS = 50_000  # for their mean and deviation
_MAP_RATE = 6.0  # maps must become sharp early, as the concepts are learnt under them


class LocatedBatch(NamedTuple):
    tokens: Any  # images × rows × columns × features
    labels: Any  # images × concepts, from 0 to 1, or NaN
    box_weights: Any = None  # images × concepts
    boxes: Any = None  # images × concepts × 4


class LossWeights(NamedTuple):
    boxes: np.float32
    ridge: np.float32  # on the concepts' weights


def located_loss(
    layer: LocatedConceptLayer,
    batch: LocatedBatch,
    weights: Array,
    factors: LossWeights,
    step: Array | None,
) -> Array:
    """Each concept's cross-entropy, plus its map's cross-entropy against its best box."""
    logits, log_maps = layer.attend(batch.tokens)
    losses = concept_cross_entropy(logits, jnp.asarray(batch.labels, jnp.float32), layer.groups)
    if batch.boxes is not None:
        own_maps = jnp.take(log_maps, layer.parts.get_value(), axis=-3)
        of_boxes = batch.box_weights * box_cross_entropy(own_maps, batch.boxes)
        losses += factors.boxes * of_boxes.sum(axis=-1)
    loss = (weights * losses).sum()
    if step is None:  # validation
        return loss
    squares = sum(jnp.square(w.get_value()).sum() for w in (layer.local.weight, layer.whole))
    return loss + factors.ridge / 2 * squares


def tuning(parameter: str) -> Tuning:
    return Tuning(rate=_MAP_RATE if parameter.startswith("queries") else 1.0)


def box_weights(boxes: BestBoxes, labels: np.ndarray, typical_score: float) -> np.ndarray:
    """Each box's weight in the loss.

    A box counts by its score, and by how likely its concept is to be there at all.

    Small boxes count for more, as they say more of where to look.
    """
    area = np.prod(boxes.corners[..., 2:] - boxes.corners[..., :2], axis=-1, dtype=np.float32)
    return boxes.scores / typical_score * np.nan_to_num(labels, nan=0.5) / np.sqrt(area + 0.01)


def initial_layer(
    tokens: Any,
    rows: np.ndarray,
    labels: np.ndarray,
    parts: np.ndarray,
    context: float,
    groups: GroupPositions = (),
) -> LocatedConceptLayer:
    """A layer with uniform maps, which predicts each concept's frequency for every image."""
    images = max(2, _SAMPLED_TOKENS // (tokens.shape[1] * tokens.shape[2]))
    sampled = np.unique(rows[np.linspace(0, len(rows) - 1, images).astype(int)])
    sample = np.asarray(tokens[sampled], np.float32).reshape(-1, tokens.shape[-1])
    centre, deviation = sample.mean(axis=0, dtype=float), sample.std(axis=0, dtype=float)
    scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
    known = ~np.isnan(labels)
    frequency = (np.nansum(labels, axis=0) + 0.5) / (known.sum(axis=0) + 1)

    layer = LocatedConceptLayer(
        len(centre), len(parts), parts, context=context, groups=groups, rngs=None
    )
    layer.centre.set_value(centre.astype(np.float32))
    layer.scale.set_value(scale.astype(np.float32))
    is_grouped = np.isin(np.arange(len(parts)), [at for group in groups for at in group])
    bias = np.where(is_grouped, np.log(frequency), logit(frequency))
    layer.local.bias.set_value(bias.astype(np.float32))
    return layer
