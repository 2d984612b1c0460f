"""The model in the page: its float32 numbers unrounded, so that the scripts decide as it does.

A classifier too large for the page keeps its largest weights, for show, and Python's decisions.
"""

import base64
import math
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cbm_jax.data.origin import Json
from cbm_jax.metrics.decisions import keep_largest
from cbm_jax.models.explanation import GatedExplanation
from cbm_jax.report.survey import Survey

SHOWN_WEIGHTS = 30
_SHOWN_CLASSES = 5
_SHOWN_NAMES = 8
_OF_A_REASON = ("score", "weight", "contribution", "probability")
_NUMBERS_IN_A_NAME = 8  # by the room that they take


def replayable(survey: Survey, budget: int) -> list[str]:
    """The classifiers that fit in `budget` numbers: first the main one, after any that it needs."""
    first = filter(None, (survey.classifiers[survey.main].depends_on, survey.main))
    kept = []
    for key in dict.fromkeys([*first, *survey.classifiers]):
        (weight, _), _, gate_draws, *_ = survey.classifiers[key]
        budget -= min(weight.size, 2 * int(np.count_nonzero(weight)))
        budget -= math.prod(gate_draws or [0]) * weight.shape[1]  # the gates' thresholds
        if budget >= 0:
            kept.append(key)
    return kept


def numbers_per_image(survey: Survey, replayed: list[str]) -> int:
    """How many numbers the page must hold for each image.

    Heads share one set of scores. A level that is not replayed has its open gates' names.
    """
    shared, of_levels = 0, 0
    for key, ((weight, _), _, gate_draws, *_) in survey.classifiers.items():
        if gate_draws:
            a_patch = 2 * weight.shape[1] if key in replayed else _SHOWN_NAMES * _NUMBERS_IN_A_NAME
            of_levels += gate_draws[1] * a_patch
        elif key in replayed:
            shared = weight.shape[1]
    return shared + of_levels


def classifier(survey: Survey, key: str, rows: np.ndarray, is_replayed: bool) -> Json:
    chosen = survey.classifiers[key]
    weight, bias = chosen.linear
    return {
        "first": chosen.first,
        "thresholds": None if chosen.thresholds is None else packed(chosen.thresholds),
        "weights": _matrix(weight if is_replayed else keep_largest(weight, SHOWN_WEIGHTS)),
        "bias": packed(bias),
        "recorded": None if is_replayed else _recorded(survey, key, rows),
    }


def model_inputs(survey: Survey, rows: np.ndarray, replayed: list[str]) -> Json:
    """All that lies before the classifiers, for these rows."""

    def encoded(leaf: Any) -> Any:
        if isinstance(leaf, dict):
            return {key: encoded(value) for key, value in leaf.items()}
        if isinstance(leaf, csr_array):
            return _matrix(leaf.toarray())
        return packed(leaf) if isinstance(leaf, np.ndarray) else leaf

    return encoded(survey.model.replay(survey.test.with_(rows=rows), replayed)) if replayed else {}


def _recorded(survey: Survey, key: str, rows: np.ndarray) -> list[Json]:
    """Decisions made here, in the shape that `decide` gives in `scripts/model.js`."""
    arguments, (linear, first, *_) = survey.arguments(key, rows), survey.classifiers[key]
    names = survey.concepts[first : first + linear.weight.shape[1]]
    index = {name: first + at for at, name in enumerate(names)}
    model, thresholds = survey.model, survey.classifiers[key].thresholds
    margins = model.logits(**arguments) - (0 if thresholds is None else thresholds)
    orders = np.argsort(-margins, axis=1, kind="stable")[:, :_SHOWN_CLASSES].tolist()
    probabilities, decisions = model.predict_proba(**arguments).astype(float), []
    for order, of_image, why in zip(orders, probabilities, model.explain(**arguments), strict=True):
        decision: Json = {
            "ranking": [{"label": label, "probability": of_image[label]} for label in order],
            "label": order[0],
            "terms": [
                {name: getattr(reason, name) for name in _OF_A_REASON}
                | {"concept": index[reason.concept]}
                for reason in why.reasons
            ],
            "unlisted": why.remainder,
            "bias": why.bias,
            "logit": why.logit,
        }
        if isinstance(why, GatedExplanation):
            decision["gates"] = {
                "uncertainty": why.uncertainty,
                "image": _first_names(why.active),
                "patches": [_first_names(patch) for patch in why.patches],
            }
        decisions.append(decision)
    return decisions


def _first_names(names: tuple[str, ...]) -> Json:
    return {"names": names[:_SHOWN_NAMES], "count": len(names)}


def _matrix(matrix: np.ndarray) -> Json:
    """Dense, or in compressed rows where that is smaller."""
    shape = dict(zip(("height", "width"), matrix.shape, strict=True))
    if 2 * np.count_nonzero(matrix) >= matrix.size:
        return shape | {"values": packed(matrix)}
    sparse = csr_array(matrix)
    return shape | {
        "values": packed(sparse.data),
        "columns": packed(sparse.indices, "<i4"),
        "starts": packed(sparse.indptr, "<i4"),
    }


def packed(array: Any, dtype: str = "<f4") -> str:
    return base64.b64encode(np.asarray(array, dtype).tobytes()).decode()
