"""The model in the page: its float32 numbers unrounded, so that the scripts decide as it does.

A classifier too large for the page keeps its largest weights, for show, and Python's decisions.
"""

import base64
from typing import Any

import jax
import numpy as np
from scipy.sparse import csr_array

from cbm_jax.data.origin import Json
from cbm_jax.metrics.decisions import keep_largest
from cbm_jax.models.model import Model
from cbm_jax.report.survey import Survey
from cbm_jax.tasks.explanation import Explanation

SHOWN_WEIGHTS = 30
_SHOWN_CLASSES = 5
_SHOWN_NAMES = 8
_OF_A_REASON = ("score", "weight", "contribution", "probability")
_NUMBERS_IN_A_NAME = 8  # by the room that they take


def replayable(survey: Survey, budget: int) -> list[str]:
    """The classifiers that fit in `budget` numbers: first the main one, after any that it needs."""
    classifiers, kept = survey.classifiers, list[str]()
    needed = set(classifiers[survey.main].inputs)
    first = [key for key, each in classifiers.items() if set(each.inputs) < needed]
    for key in dict.fromkeys([*first, survey.main, *classifiers]):
        weight = classifiers[key].linear.weight
        budget -= min(weight.size, 2 * int(np.count_nonzero(weight)))
        of_one, of_two = (_size(survey, [*kept, key], images) for images in (1, 2))
        if not of_one or 2 * of_one - of_two > budget:  # that is what no image has a part in
            break
        kept.append(key)
    return kept


def numbers_per_image(survey: Survey, replayed: list[str]) -> int:
    """How many numbers the page holds for each image. A recorded decision has names instead."""
    recorded = len(survey.classifiers) > len(replayed)
    names = recorded * (survey.grid or 0) ** 2 * _SHOWN_NAMES * _NUMBERS_IN_A_NAME
    return names + (_size(survey, replayed, 2) - _size(survey, replayed, 1) if replayed else 0)


def classifier(model: Model, key: str, is_whole: bool) -> Json:
    chosen = model.classifiers[key]
    weight, bias = jax.device_get(chosen.linear)
    return {
        "key": key,
        "title": key if key.isdecimal() else chosen.title.capitalize(),
        "phrase": chosen.phrase,
        "first": chosen.first,
        "calibration": {k: packed(v) for k, v in model.calibration(key)._asdict().items()},
        "weights": _matrix(weight if is_whole else keep_largest(weight, SHOWN_WEIGHTS)),
        "bias": packed(bias),
    }


def model_inputs(survey: Survey, rows: np.ndarray, replayed: list[str]) -> Json:
    """All that lies before the classifiers, for these rows."""
    return encoded(survey.model.replay(survey.test.with_(rows=rows), replayed)) if replayed else {}


def encoded(leaf: Any) -> Any:
    """What `Model.replay` gives, with its arrays as text."""
    if isinstance(leaf, dict):
        return {key: encoded(value) for key, value in leaf.items()}
    if isinstance(leaf, csr_array):
        return _matrix(leaf.toarray())
    return packed(leaf) if isinstance(leaf, np.ndarray) else leaf


def _size(survey: Survey, keys: list[str], images: int) -> int:
    """How many numbers it takes to replay so many images."""
    held = survey.model.replay(survey.test[[0] * images], keys)
    return sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(held))


def recorded(survey: Survey, key: str, rows: np.ndarray) -> list[Json]:
    """Decisions made here, which `decide` in `scripts/model.js` gives in place of its own."""
    model, head, data = survey.model, survey.classifiers[key], survey.test.with_(rows=rows)
    inputs, decisions = model.inputs(data, key), []
    index = {name: head.first + at for at, name in enumerate(survey.concepts[head.columns])}
    position = {label: at for at, label in enumerate(model.classes)}
    margins = model.logits(inputs) - np.asarray(model.calibration(key).thresholds)
    probabilities = model.predict_proba(inputs).astype(float)
    predicted = model.task.members(model.task.decide(margins), len(position))
    is_wrong = (predicted != data.class_members()).toarray()
    for at, why in enumerate(model.explain(inputs)):
        order = np.argsort(-margins[at], kind="stable").tolist()
        each = {position[one.label]: one for one, _ in why.itemised()}
        wanted = sorted((c for c in order if c in each), key=lambda c: not is_wrong[at, c])
        shown = {*order[:_SHOWN_CLASSES], *wanted[:_SHOWN_CLASSES]}
        decision: Json = {
            "ranking": [
                {"label": c, "probability": probabilities[at, c]} for c in order if c in shown
            ],
            "explanations": [_terms(c, each[c], index) for c in wanted[:_SHOWN_CLASSES]],
        }
        decisions.append(decision | why.for_page(_SHOWN_NAMES))
    return decisions


def _terms(label: int, why: Explanation, index: dict[str, int]) -> Json:
    terms = [
        {name: getattr(reason, name) for name in _OF_A_REASON} | {"concept": index[reason.concept]}
        for reason in why.reasons
    ]
    totals = {"unlisted": why.remainder, "residual": why.residual, "bias": why.bias}
    return {"label": label, "terms": terms, "logit": why.logit, **totals}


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
