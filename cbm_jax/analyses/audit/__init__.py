"""The audit: does a model's accuracy come from its concepts, or from the class leaking in?"""

from dataclasses import replace

import numpy as np

from cbm_jax import progress
from cbm_jax.analyses.audit.concepts import (
    detector_quality,
    judge_concepts,
    label_source,
    leakage,
    sole_concepts,
)
from cbm_jax.analyses.audit.controls import Correct, beside_controls
from cbm_jax.analyses.audit.hiding import hiding_test
from cbm_jax.analyses.audit.results import Audit
from cbm_jax.analyses.audit.verdict import verdict
from cbm_jax.data.concept_labels import Annotations, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.names import concept_key
from cbm_jax.data.splits import Splits
from cbm_jax.methods import METHODS
from cbm_jax.methods.fitting import Experiment, trial_of
from cbm_jax.models.model import Model


def audit_model(
    model: Model,
    splits: Splits,
    judged: Splits | None = None,
    by_detector: bool = False,
    hide_in_photos: bool = False,
    random: Correct | None = None,
) -> Audit:
    """Train the controls on `splits`, and judge the concepts on its held-out images.

    Args:
        judged: the same examples with other concept labels to judge by.
        by_detector: judge by the data's `annotations`, even if it has true labels.
        hide_in_photos: hide concepts' places in the photos, rather than in a model's tokens.
        random: the random baseline's results on the test images, if it has been fitted already.
    """
    splits.train.task.require_one_class("The audit")
    experiment, splits = Experiment.of(model), splits.with_classes(model.classes)
    judged = (judged or splits).with_classes(model.classes)
    trial, test = trial_of(model, splits), splits.require_test()
    experiment.require_needs(trial.train)
    held_out = [experiment.trial(judged).val, judged.require_test()]
    # A detector has often skipped the test images, and only its boxes place a pooled concept.
    with_places = held_out[1 if model.can_locate else 0]
    hiding = hiding_test(model, with_places, "photos" if hide_in_photos else "tokens", trial.seed)
    progress.stage("Fitting the controls")
    accuracies = beside_controls(model, trial, test, random)

    has_concepts = METHODS[experiment.method].has_concepts
    can_judge = has_concepts or by_detector
    judges = [_judge(model, data, by_detector) if can_judge else None for data in held_out]
    labels = [
        MatchedLabels.of(judge.labels(_threshold(model, judge, splits)), model.concepts)
        if judge
        else None
        for judge in judges
    ]
    key = model.classifier_key()
    weight = model.classifiers[key].linear.weight
    counts = list(zip(model.classes, np.count_nonzero(weight, axis=1).tolist(), strict=True))
    result = Audit(
        method=experiment.method,
        nec=model.classifiers[key].nec,
        classifier=key,
        title=model.classifiers[key].title,
        ncc=model.measure(test.with_(truth=None)).figures().get("ncc"),
        anec=accuracies,
        labels=label_source(judges, labels, held_out),
        concepts=judge_concepts(model, held_out, labels, weight),
        weights_by_class=counts,
        classes_without_concept=[name for name, count in counts if not count],
        detector=list(detector_quality(judged.train)) if can_judge else [],
        has_concepts=has_concepts,
        can_locate=model.can_locate,
        label_source=model.provenance.label_source,
        hiding=hiding,
        leakage=None if by_detector else leakage(model, trial_of(model, judged), held_out[1]),
        sole_concepts=list(sole_concepts(model, held_out)) if has_concepts else [],
    )
    return replace(result, verdict=verdict(result))


def _judge(model: Model, data: ConceptData, by_detector: bool) -> Annotations | None:
    """The concept labels to judge the model by.

    The true labels, unless they are all of other concepts and a detector's are at hand.
    """
    if by_detector or data.truth is None or data.annotations is None:
        return data.annotations or data.truth
    shared = {*map(concept_key, data.truth.names)} & {*map(concept_key, model.concepts)}
    return data.truth if shared else data.annotations


def _threshold(model: Model, judge: Annotations, splits: Splits) -> float | None:
    """The threshold of training, if `judge` is what the model learnt from; else `None`."""
    pick = METHODS[model.provenance.method].annotations
    learnt_from = pick(splits.train) if pick else None
    return (
        model.provenance.label_threshold if learnt_from and learnt_from.name == judge.name else None
    )
