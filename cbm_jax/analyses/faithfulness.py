"""Are a model's concepts true of the images? Measured against labels that people gave."""

import numpy as np

from cbm_jax.data.boxes import Boxes
from cbm_jax.data.concept_labels import MISSING, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.grid import patch_corners
from cbm_jax.data.names import concept_key
from cbm_jax.data.parts import concept_parts
from cbm_jax.errors import some, warn
from cbm_jax.methods import METHODS
from cbm_jax.metrics.faithfulness import Share, concept_aucs, pointing, true_evidence
from cbm_jax.metrics.ranking import listed
from cbm_jax.models.base import Model
from cbm_jax.models.results import ConceptColumns, Faithfulness

_IMAGES_AT_ONCE = 256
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
    evidence, believed = _evidence(model, data, labels)
    ours, centre = _pointing(model, data, labels)
    return Faithfulness(
        images=len(data),
        concepts=int((labels != MISSING).any(axis=0).sum()),
        auc=_mean(auc),
        within_class_auc=_mean(within),
        true_evidence=evidence.value,
        true_believed_evidence=believed.value,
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
    groupings = None, data.label_sets
    return np.hstack([[concept_aucs(scores[b], labels[b], g) for g in groupings] for b in bands])


def _evidence(model: Model, data: ConceptData, labels: np.ndarray) -> tuple[Share, Share]:
    """How much of the evidence is true: of concepts with raised scores, and of likely ones.

    It reads the explanations themselves, to judge just what a person would be shown.
    """
    column = {name: at for at, name in enumerate(model.concepts)}
    key, raised, believed = model.classifier_key(), Share(), Share()
    for start in range(0, len(data), _IMAGES_AT_ONCE):
        at = slice(start, start + _IMAGES_AT_ONCE)
        explanations = model.explain(**model.arguments(data[at], key), top=len(column))
        found = [
            (
                reason.score > 0,
                (reason.probability or 0) > 0.5,
                reason.contribution,
                truth[column[reason.concept]],
            )
            for explanation, truth in zip(explanations, labels[at], strict=True)
            for reason in explanation.reasons
        ]
        is_raised, is_likely, contributions, truths = np.array(found).reshape(-1, 4).T
        raised = raised.plus(true_evidence(is_raised > 0, contributions, truths))
        believed = believed.plus(true_evidence(is_raised * is_likely > 0, contributions, truths))
    return raised, believed


def _pointing(model: Model, data: ConceptData, labels: np.ndarray) -> tuple[Share, Share]:
    """The pointing score of the model, and that of always pointing at the centre."""
    if data.places is None or (points := concept_points(model, data)) is None:
        return Share(), Share()
    parts = concept_parts(model.concepts, data.concept_parts)
    places = _within(data.places.of_concepts(model.concepts, parts), data.rows)
    if not len(places.row):
        warn(
            f"The true places, of {some(data.places.names, 3)}, are of no concept or part of the "
            f"model ({some(parts.names, 3)}) in these images, so pointing is not measured."
        )
    return pointing(points, labels, places), pointing(np.full_like(points, 0.5), labels, places)


def concept_points(model: Model, data: ConceptData) -> np.ndarray | None:
    """Images × concepts × (x, y): where the model places each concept, if it can.

    A model of patches places a concept at the centre of the patch that scores it highest.
    """
    if model.can_locate:
        starts = range(0, len(data), _IMAGES_AT_ONCE)
        return np.concatenate(
            [model.locate(data[at : at + _IMAGES_AT_ONCE]).points for at in starts]
        )
    origin = model.provenance.origin
    if not origin.patches or origin.backbone.get("frame") != "whole":
        return None
    centres = patch_corners((1, 1), origin.patches["grid"], "whole").reshape(-1, 2, 2).mean(axis=1)
    best = np.concatenate([scan.patch[:, -len(model.concepts) :] for scan in model.scan(data)])
    return centres[best] if (best >= 0).all() else None


def _within(places: Boxes, rows: np.ndarray) -> Boxes:
    """The places in these rows, numbered by their position among them."""
    places, order = places.take(np.isin(places.row, rows)), np.argsort(rows)
    return places._replace(row=order[np.searchsorted(rows, places.row, sorter=order)])
