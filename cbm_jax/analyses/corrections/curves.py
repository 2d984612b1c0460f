"""Test accuracy by the number of corrections."""

from typing import NotRequired, TypedDict

import numpy as np

from cbm_jax import progress
from cbm_jax.analyses.corrections.orders import (
    ORDERS,
    Beliefs,
    Units,
    among_all,
    correction_states,
    true_labels,
)
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.data import ConceptData
from cbm_jax.errors import CbmError, argument
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.interventions import SOMEWHERE
from cbm_jax.models.model import Model, Nec

_COUNTS = (0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500, 1000, 2000, 5000)


class Corrections(TypedDict):
    """The result of `correct`, which is what a run's `corrections.json` holds."""

    method: str
    nec: Nec
    seed: int
    images: int
    labelled_images: int  # those with a true label of a concept that the model uses
    counted: str  # "concepts"; or "groups", if a group of concepts counts as one correction
    corrected: list[int]  # how many of those were corrected in each image
    accuracy: dict[str, list[float]]  # for each of `ORDERS`, the accuracy after that many
    overwriting: dict[str, list[float]]  # the same, if corrections replace the model's scores
    as_evidence: NotRequired[dict[str, list[float]]]  # or if they are evidence: then the default
    trust: NotRequired[float]  # of that evidence


def correction_curves(
    model: Model,
    test: ConceptData,
    nec: Nec,
    seed: int,
    evidence: Evidence | None = None,
    by_group: bool = False,
) -> Corrections:
    """Test accuracy by the number of corrected concepts, for each order of correcting them.

    Only concepts that have a weight, and a label in that image, are corrected and counted.

    With several labels an image, the accuracy is over the known pairs of an image and a label.
    """
    if seed < 0:
        raise CbmError(f"seed must be at least 0, but is {seed}.")
    truth, key = true_labels(model, test, "test"), model.classifier_key(nec)
    weight, y = model.classifiers[key].linear.weight, test.encoded_labels
    units = Units.of(model, truth, by_group)
    if by_group and not units.has_groups:
        raise CbmError(
            "The true labels have no groups of the model's concepts, such as CUB's "
            f"`attribute::value` names give. Leave out {argument('by_group', True)}."
        )
    usable = units.pooled(np.maximum, weight.any(axis=0)) & (truth.columns >= 0)
    total = len(np.unique(units.of_concept[usable]))
    counts = np.array([*(count for count in _COUNTS if count < total), total])
    right, labelled = np.zeros((2, len(ORDERS), len(counts)), np.int64), 0
    thresholds = model.calibration(key).thresholds
    rng = np.random.default_rng(seed)
    with progress.track("Correcting concepts", len(test)) as advance:
        for batch in model.batches(test, copies=len(counts)):
            at, beliefs = batch.where, Beliefs.of(batch, key)
            values = truth.values(test.rows[at])
            by_order = correction_states(beliefs, weight, values, counts, rng, units)
            for i, states in enumerate(by_order):
                said = among_all(model, key, np.where(states > 0, SOMEWHERE, states))
                corrected = batch.logits_under(key, said.swapaxes(0, 1)).swapaxes(0, 1)
                is_right = model.task.decide(corrected - thresholds) == y[at]
                right[0, i] += is_right.reshape(len(counts), -1).sum(axis=1)
                if evidence:
                    shift = evidence.trust * evidence.log_likelihoods(units.said(states))
                    logits = beliefs.logits + shift
                    right[1, i] += (logits.argmax(axis=-1) == y[at]).sum(axis=1)
            labelled += int((usable & (values != MISSING)).any(axis=1).sum())
            advance(len(values))
    if not labelled:
        raise CbmError(
            "No test image has a true label of a concept that the model uses. Give "
            f"{argument('truth')} labels of the test images and the model's concepts."
        )
    overwritten, as_evidence = (
        dict(zip(ORDERS, each, strict=True)) for each in (right / (y != MISSING).sum()).tolist()
    )
    result = Corrections(
        method=model.provenance.method,
        nec=model.chosen_nec(nec),
        seed=seed,
        images=len(test),
        labelled_images=labelled,
        counted="groups" if units.has_groups else "concepts",
        corrected=counts.tolist(),
        accuracy=as_evidence if evidence else overwritten,
        overwriting=overwritten,
    )
    if evidence:
        result["as_evidence"], result["trust"] = as_evidence, evidence.trust
    return result
