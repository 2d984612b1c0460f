"""From a concept layer's logits to the scores that heads read, and to those of set concepts."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float

from cbm_jax.data.groups import GroupPositions
from cbm_jax.nn import Affine, group_log_odds

PRESENT_LOG_ODDS = 1.0
"""A concept that is switched on has at least this logit, and one that is off at most minus this."""

_IMPOSSIBLE = -1e4  # a log-probability that is finite, so that gradients are


class Scoring(NamedTuple):
    """Turns each concept's logit into its score, which is `(logit - mean) / std` by default.

    Attributes:
        mean: the logit at which that is zero.
        std: how many logits make one unit of score. It is 0 for a concept that never varies.
        softness: if given, the score is rectified, so that an absent concept scores about zero. It
            is a softplus that bends over this many logits, or a ReLU where this is 0.
    """

    mean: Any
    std: Any
    softness: Any = None

    def __call__(self, logits: Any) -> Array:
        excess = logits - self.mean
        if self.softness is not None:
            bend = jnp.maximum(self.softness, 1e-12)
            excess = jax.nn.relu(excess) + self.softness * jax.nn.softplus(-abs(excess) / bend)
        return excess * self.inverse_std

    @property
    def inverse_std(self) -> Array:
        return (self.std > 0) / jnp.where(self.std > 0, self.std, 1)

    def as_step(self) -> Partial:
        """For `Table.then`."""
        return Partial(Scoring.__call__, self)


class InterventionValues(NamedTuple):
    """A concept that is switched on scores at least `on`, and one that is off at most `off`."""

    on: Any
    off: Any

    def counting_as_present(self, scoring: Scoring) -> "InterventionValues":
        """Moved apart, if need be, until the layer would believe on and disbelieve off."""
        present, absent = (np.asarray(scoring(sign * PRESENT_LOG_ODDS)) for sign in (1, -1))
        return InterventionValues(np.maximum(self.on, present), np.minimum(self.off, absent))


def without_ruled_out(logits: Array, is_off: Array, groups: GroupPositions) -> Array:
    """The concept logits, once the probability of a group's values that are off is shared out."""
    if not groups:
        return logits
    members = np.concatenate(groups)
    log_p = jnp.where(is_off, _IMPOSSIBLE, jax.nn.log_sigmoid(logits))
    shared = group_log_odds(logits.at[..., members].set(log_p[..., members]), groups)
    group_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
    has_one_off = is_off[..., members] @ (group_of[:, None] == group_of)
    return logits.at[..., members].set(
        jnp.where(has_one_off, shared[..., members], logits[..., members])
    )


class ConceptClassifier(nnx.Module):
    """From features to class logits, for fine-tuning. `ConceptModel.module` makes one.

    The parameters are those of `layer` and `head`. The scoring between them stays fixed.
    Gradient descent fills in the head's zeros, unless `elastic_net_prox` follows each step.

    Attributes:
        layer: gives the concept logits.
        head: gives the class logits from `concept_scores`.
        key: which of the model's heads this began as.
    """

    def __init__(self, layer: Any, scoring: Scoring, head: Affine, key: str) -> None:
        self.layer, self.scoring, self.head, self.key = layer, nnx.Variable(scoring), head, key

    def concept_scores(self, features: ArrayLike) -> Float[Array, "... concepts"]:
        """The concept logits, scored as they were on the training images."""
        return self.scoring.get_value()(self.layer(features))

    def __call__(self, features: ArrayLike) -> Float[Array, "... classes"]:
        return self.head(self.concept_scores(features))
