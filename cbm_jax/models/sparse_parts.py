"""The arrays of a model with sparse heads, and what is computed from them alone."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from cbm_jax import devices
from cbm_jax.data.table import Moments, Table
from cbm_jax.errors import CbmError, warn
from cbm_jax.metrics.decisions import contributing_concepts, keep_largest, negated_reasons
from cbm_jax.models.base import Beliefs, Classifier
from cbm_jax.models.explanation import Linear
from cbm_jax.models.naming import positions
from cbm_jax.nn import ConceptLayer


class InterventionValues(NamedTuple):
    """The score that each concept is given when it is switched on, and when it is switched off."""

    on: np.ndarray
    off: np.ndarray

    def overrides(self, values: Mapping[str, Any], concepts: list[str]) -> Any:
        """For each concept the score that `values` gives it, or NaN if it keeps its own."""
        is_on, is_off = np.zeros((2, len(concepts)), bool)
        scores = np.full(len(concepts), np.nan, np.float32)
        for name, value in values.items():
            at = positions(name, concepts)
            if isinstance(value, bool | np.bool_):
                is_on[at], is_off[at], scores[at] = value, not value, 0
            elif isinstance(value, numbers.Real) and np.isfinite(float(value)):
                is_on[at], is_off[at], scores[at] = False, False, value
                if isinstance(value, numbers.Integral) and value in (0, 1):
                    warn(
                        f"{name!r} is set to the standardised score {value}, and not "
                        f"{'on' if value else 'off'}. For that, give {bool(value)}; to keep the "
                        f"score without this warning, {float(value)}."
                    )
            else:
                raise CbmError(f"{name!r} is set to {value!r}. Give True, False or a finite score.")
        return self.on * is_on + self.off * is_off + scores


class Parts(NamedTuple):
    """What a `ConceptModel` is made of."""

    layer: Any  # a Flax module that gives the concept logits, usually a `ConceptLayer`
    moments: Moments  # of the layer's outputs on the training images
    intervention_values: InterventionValues
    heads: Mapping[int, Any]  # by NEC, each with a `weight` and a `bias`
    dense: Linear | None = None
    floor: np.ndarray | None = None  # each concept's least score, for heads of positive evidence
    thresholds: Mapping[str, Any] | None = None  # with several labels: `Classifier`'s, by its key


def as_scores(logits: Table, moments: Moments, floor: np.ndarray | None) -> Table:
    """What the heads take: the concept logits standardised, and raised to `floor`."""
    scores = logits.then(moments.standardizer())
    return scores if floor is None else scores.then(Partial(jnp.maximum, floor))


def inverse(std: Any) -> jax.Array:
    """1 / `std`, but zero for a constant column."""
    return (std > 0) / jnp.where(std > 0, std, 1)


class DecisionFigures(NamedTuple):
    """Figures of the heads' decisions, which `HeadsEvaluation` describes."""

    accuracy: dict[str, float]  # by head
    top5_changed: float
    ncc: float
    not_reasons: float


def decision_figures(
    scores: Table, y: np.ndarray, heads: Mapping[str, Linear], default: Linear
) -> DecisionFigures:
    """From one pass over the scores, in which each host reads its own rows."""
    shortened = default._replace(weight=keep_largest(default.weight))
    sums = np.zeros(len(heads) + 4, np.int64)
    for at, batch in scores.batches(devices.host_share(len(y))):
        predicted = default(batch).argmax(axis=1)
        sums += [
            *((head(batch).argmax(axis=1) == y[at]).sum() for head in heads.values()),
            (shortened(batch).argmax(axis=1) != predicted).sum(),
            contributing_concepts(batch, default.weight[predicted]).sum(),
            *negated_reasons(batch, default.weight[predicted]),
        ]
    *right, changed, contributing, negated, reasons = devices.gather_hosts(sums).sum(0).tolist()
    accuracy = {key: count / len(y) for key, count in zip(heads, right, strict=True)}
    return DecisionFigures(
        accuracy, changed / len(y), contributing / len(y), negated / max(reasons, 1)
    )


def decide(logits: Any, thresholds: Any) -> Any:
    """Each image's class by position or, given thresholds, whether it has each label."""
    return logits.argmax(axis=-1) if thresholds is None else logits > thresholds


def head_beliefs(scores: np.ndarray, classifier: Classifier, values: InterventionValues) -> Beliefs:
    """What a head believes of each concept, and predicts once some are corrected.

    A concept's probability is where its score lies between off and on.

    It is not clipped to 0 and 1, so that two concepts never tie in the order of corrections.
    """
    head, (on, off) = classifier.linear, values
    probability = np.divide(scores - off, on - off, out=np.zeros_like(scores), where=on != off)
    clipped = probability.clip(0, 1)
    squared_move = clipped * (on - scores) ** 2 + (1 - clipped) * (off - scores) ** 2

    def predict(states: np.ndarray) -> np.ndarray:
        corrected = (np.choose(state + 1, (off, scores, on)) for state in states)
        return np.array([decide(head(each), classifier.thresholds) for each in corrected])

    return Beliefs(head(scores), probability, squared_move, predict, classifier.thresholds)


def keep_outputs(layer: ConceptLayer, kept: np.ndarray) -> ConceptLayer:
    """The layer with only these outputs. A probe has no matrix, and gets rows of the identity."""
    arrays, width = layer.arrays(), layer.in_features
    *hidden, last = arrays.get("layers") or [
        {"weight": np.eye(width, dtype=np.float32), "bias": np.zeros(width, np.float32)}
    ]
    last = {name: array[kept] for name, array in last.items()}
    return ConceptLayer.from_arrays(arrays.get("scale"), [*hidden, last])
