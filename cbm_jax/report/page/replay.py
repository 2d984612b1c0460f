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
from cbm_jax.models.explanation import Explanation, GatedExplanation, MultilabelExplanation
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
    """Decisions made here, which `decide` in `scripts/model.js` gives in place of its own."""
    model, arguments, head = survey.model, survey.arguments(key, rows), survey.classifiers[key]
    names = survey.concepts[head.first : head.first + head.linear.weight.shape[1]]
    index = {name: head.first + at for at, name in enumerate(names)}
    margins = model.logits(**arguments) - (0 if head.thresholds is None else head.thresholds)
    probabilities = model.predict_proba(**arguments).astype(float)
    truths, decisions = survey.test.with_(rows=rows).encoded_labels, []
    for at, why in enumerate(model.explain(**arguments)):
        order = np.argsort(-margins[at], kind="stable").tolist()
        explained: dict[int, Explanation] = {order[0]: why}
        if isinstance(why, MultilabelExplanation):
            labels = _labels_to_explain(order, margins[at] > 0, truths[at])
            explained = {label: why.each[label] for label in labels}
        shown = {*order[:_SHOWN_CLASSES], *explained}
        decision: Json = {
            "ranking": [
                {"label": c, "probability": probabilities[at, c]} for c in order if c in shown
            ],
            "explanations": [_terms(label, each, index) for label, each in explained.items()],
        }
        if isinstance(why, GatedExplanation):
            decision["gates"] = {
                "uncertainty": why.uncertainty,
                "image": _first_names(why.active),
                "patches": [_first_names(patch) for patch in why.patches],
            }
        decisions.append(decision)
    return decisions


def _labels_to_explain(order: list[int], predicted: np.ndarray, truth: np.ndarray) -> list[int]:
    """A few of an image's labels: the missed ones, the false alarms, and then the likeliest."""
    mistakes = (~predicted & (truth == 1), predicted & (truth == 0))
    wrong = [label for mask in mistakes for label in np.flatnonzero(mask).tolist()]
    return list(dict.fromkeys([*wrong, *order]))[:_SHOWN_CLASSES]


def _terms(label: int, why: Explanation, index: dict[str, int]) -> Json:
    terms = [
        {name: getattr(reason, name) for name in _OF_A_REASON} | {"concept": index[reason.concept]}
        for reason in why.reasons
    ]
    totals = {"unlisted": why.remainder, "bias": why.bias, "logit": why.logit}
    return {"label": label, "terms": terms, **totals}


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
