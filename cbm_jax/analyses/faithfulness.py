"""Are a model's concepts true of the images? Measured against labels that people gave."""

from typing import Any

import numpy as np

from cbm_jax.data.concept_labels import MISSING, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.names import concept_key
from cbm_jax.data.places import Boxes, concept_parts
from cbm_jax.errors import some, warn
from cbm_jax.methods import METHODS
from cbm_jax.metrics.concepts import Share, concept_aucs, listed, pointing, true_evidence
from cbm_jax.models.evaluation import ConceptColumns, Faithfulness
from cbm_jax.models.explaining import Explainer
from cbm_jax.models.model import Model

_SHARES = ("true_evidence", "true_believed_evidence", "true_support")
_ELEMENTS_AT_ONCE = 2**24


def faithfulness_if_known(model: Model, data: ConceptData) -> Faithfulness | None:
    """The model's concepts measured against the data's true concept labels.

    Concepts are matched to the labels by name. `None` if no example has a label of any.
    """
    if (labels := true_values(model, data)) is None:
        return None
    is_labelled = (labels != MISSING).any(axis=1)
    data, labels = data[is_labelled], labels[is_labelled]
    auc, within = _aucs(model, data, labels)
    ours, centre = _pointing(model, data, labels)
    return Faithfulness(
        images=len(data),
        concepts=int((labels != MISSING).any(axis=0).sum()),
        auc=_mean(auc),
        within_class_auc=_mean(within),
        **true_shares(model, data, model.classifier_key()),
        pointing=ours.value,
        pointing_centre=centre.value,
        by_concept=_columns(auc, within),
    )


def true_values(model: Model, data: ConceptData) -> np.ndarray | None:
    """Images × the model's concepts: 1, 0 or `MISSING`. It is `None` if all would be missing."""
    method, truth = METHODS.get(model.provenance.method), data.true_labels
    if truth is None or (method and not method.has_concepts):
        return None
    # Labels of some of the concepts are as usual as labels of all, so this gives no warning.
    position = {concept_key(name): at for at, name in enumerate(truth.names)}
    columns = np.array([position.get(concept_key(name), -1) for name in model.concepts])
    labels = MatchedLabels(truth.labels(), columns).values(data.rows)
    return labels if (labels != MISSING).any() else None


def true_columns(model: Model, data: ConceptData) -> ConceptColumns:
    """Just the `by_concept` of `faithfulness_if_known`, which is the cheap part of it."""
    labels = true_values(model, data)
    return {} if labels is None else _columns(*_aucs(model, data, labels))


def _columns(auc: np.ndarray, within: np.ndarray) -> ConceptColumns:
    return {"true_auc": listed(auc), "true_within_class_auc": listed(within)}


def _mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))


def _aucs(model: Model, data: ConceptData, labels: np.ndarray) -> np.ndarray:
    """Each concept's AUC over all images, and its AUC within classes."""
    scores, band = model.concept_evidence(data).to_array(), max(1, _ELEMENTS_AT_ONCE // len(data))
    bands = [np.s_[:, start : start + band] for start in range(0, labels.shape[1], band)]
    groupings = None, np.unique(data.encoded_labels.clip(min=0), axis=0, return_inverse=True)[1]
    return np.hstack([[concept_aucs(scores[b], labels[b], g) for g in groupings] for b in bands])


def true_shares(model: Model, data: ConceptData, key: str) -> dict[str, Any]:
    """The figures of `Faithfulness` that depend on the classifier: how true its reasons are.

    It reads the explanations themselves, to judge just what a person would be shown.
    """
    labels, classifier = true_values(model, data), model.classifiers[key]
    if labels is None or model.names.concepts[classifier.columns] != model.concepts:
        return dict.fromkeys(_SHARES)
    column, totals = {name: at for at, name in enumerate(model.concepts)}, np.zeros((3, 2))
    explainer = Explainer.of(model, key, len(column), None, None, None)
    for batch in model.batches(data, copies=2 * explainer.classes_an_image):
        found = [
            (each.score, each.probability or 0, each.contribution, truth[column[each.concept]])
            for why, truth in zip(explainer.explain(batch), labels[batch.where], strict=True)
            for each in why.reasons
        ]
        score, probability, contributions, truths = np.array(found).reshape(-1, 4).T
        believed = true_evidence((score > 0) & (probability > 0.5), contributions, truths)
        support = believed.part, contributions[truths != MISSING].clip(min=0).sum()
        totals += [true_evidence(score > 0, contributions, truths), believed, support]
    shares = dict(zip(_SHARES, (Share(*each).value for each in totals.tolist()), strict=True))
    return shares if model.has_probabilities else shares | {"true_support": None}


def _pointing(model: Model, data: ConceptData, labels: np.ndarray) -> tuple[Share, Share]:
    """The pointing score of the model, and that of always pointing at the centre."""
    if data.places is None or (guesses := model.places(data)) is None:
        return Share(), Share()
    points = guesses[0]
    parts = concept_parts(model.concepts, data.concept_parts)
    places = _within(data.places.of_concepts(model.concepts, parts), data.rows)
    if not len(places.row):
        warn(
            f"The true places, of {some(data.places.names, 3)}, are of no concept or part of the "
            f"model ({some(parts.names, 3)}) in these images, so pointing is not measured."
        )
    return pointing(points, labels, places), pointing(np.full_like(points, 0.5), labels, places)


def _within(places: Boxes, rows: np.ndarray) -> Boxes:
    """The places in these rows, numbered by their position among them."""
    places, order = places.take(np.isin(places.row, rows)), np.argsort(rows)
    return places._replace(row=order[np.searchsorted(rows, places.row, sorter=order)])
