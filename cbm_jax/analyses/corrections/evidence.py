"""Learning how much a correction says of the class."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from cbm_jax.analyses.corrections.orders import Beliefs, Units, correction_states, true_labels
from cbm_jax.data.concept_labels import MISSING, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.splits import Splits
from cbm_jax.errors import CbmError, MissingDataError, argument, warn
from cbm_jax.methods.fitting import trial_of
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.model import Model, Nec

_PRIOR_IMAGES = 2.0  # each class's rates start from this many images at the overall rate
_TRUST_COUNTS = np.array([1, 3, 10, 30])  # of corrections in an image, for choosing the trust
_MOST_LOGITS = 2**22  # of the corrected validation images
_ROWS_AT_ONCE = 4096


def fit_evidence(model: Model, data: ConceptData | Splits, nec: Nec = None) -> Evidence:
    """Learn to take corrections as evidence, which does less harm than overwriting if they err.

    The training examples give how often each class shows each concept. The validation examples,
    which are those of the model's own training, give the trust.

    Args:
        model: from `fit`, `run` or `load`.
        data: what the model was trained on, with true concept labels.
        nec: the head that the trust is chosen for.

    Examples:
        >>> evidence = cbm.fit_evidence(model, train)
        >>> (why,) = model.explain(X[:1], values={"red wings": True}, evidence=evidence)
        >>> why.corrections[0].concept
        'red wings'
    """
    if not isinstance(model, Model) or not isinstance(data, ConceptData | Splits):
        raise CbmError("Give a model, and the ConceptData or Splits that it was trained on.")
    splits = data if isinstance(data, Splits) else Splits(train=data)
    splits.train.task.require_one_class("Taking corrections as evidence")
    trial = trial_of(model, splits)
    rates = _rates(true_labels(model, trial.train, "training"), trial.train)
    evidence = Evidence(model.concepts, model.classes, rates, trust=1.0)
    return replace(evidence, trust=_trust(model, evidence, trial.val, model.classifier_key(nec)))


def evidence_if_known(model: Model, splits: Splits, nec: Nec) -> Evidence | None:
    """The evidence of corrections, or `None` if the training images have no true labels."""
    if splits.train.true_labels is None or not model.task.compares_classes:
        return None
    try:
        return fit_evidence(model, splits, nec)
    except MissingDataError as error:
        warn(f"Only overwriting is measured. {error}")
        return None


def _rates(truth: MatchedLabels, train: ConceptData) -> np.ndarray:
    """Classes × concepts. A class with few labels of a concept stays near the overall rate."""
    present, known = np.zeros((2, len(train.classes), len(truth.columns)))
    for start in range(0, len(train), _ROWS_AT_ONCE):
        batch = train[start : start + _ROWS_AT_ONCE]
        labels = truth.values(batch.rows)
        np.add.at(present, batch.class_indices, labels == 1)
        np.add.at(known, batch.class_indices, labels != MISSING)
    if not known.any():
        raise _unlabelled("training")
    overall = (present.sum(axis=0) + 0.5) / (known.sum(axis=0) + 1)
    return (present + _PRIOR_IMAGES * overall) / (known + _PRIOR_IMAGES)


def _trust(model: Model, evidence: Evidence, val: ConceptData, key: str) -> float:
    """The trust under which corrected validation images give their own class most probability.

    A temperature is fitted with it and then dropped. Sparse heads are timid, and the trust would
    otherwise rise just to sharpen them.
    """
    rng, truth = np.random.default_rng(0), true_labels(model, val, "validation")
    most = max(1, _MOST_LOGITS // (len(_TRUST_COUNTS) * len(model.classes)))
    val, weight = (
        val[np.sort(rng.permutation(len(val))[:most])],
        model.classifiers[key].linear.weight,
    )
    uncorrected, said, units = [], [], Units.of(model, truth)
    for batch in model.batches(val, copies=len(_TRUST_COUNTS)):
        beliefs, labels = Beliefs.of(batch, key), truth.values(val.rows[batch.where])
        by_order = map(
            units.said, correction_states(beliefs, weight, labels, _TRUST_COUNTS, rng, units)
        )
        uncorrected.append(beliefs.logits.astype(float))
        said.append(np.vstack([evidence.log_likelihoods(states) for states in by_order]))
    logits, likelihoods = np.vstack(uncorrected), np.hstack(said)
    if not likelihoods.any():
        raise _unlabelled("validation")
    examples, y = np.arange(len(val)), val.class_indices

    def loss(parameters: np.ndarray) -> float:
        sharpness, trust = parameters
        corrected = log_softmax(sharpness * (logits + trust * likelihoods), axis=-1)
        return -float(corrected[:, examples, y].mean())

    return float(minimize(loss, [1.0, 0.2], bounds=[(0.1, 10), (0, 1)]).x[1])


def _unlabelled(split: str) -> MissingDataError:
    return MissingDataError(
        f"Corrections as evidence need true labels of the model's concepts in the {split} images. "
        f"Give them as {argument('truth')}."
    )
