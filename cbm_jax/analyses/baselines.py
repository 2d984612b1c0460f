"""What a model's accuracy is to be read against."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from cbm_jax import progress
from cbm_jax.data.data import ConceptData
from cbm_jax.methods import random_layer
from cbm_jax.methods.base import Trial
from cbm_jax.methods.probe import best_probe
from cbm_jax.metrics.anec import accuracies
from cbm_jax.metrics.multilabel import LabelScores, best_thresholds
from cbm_jax.models.base import Model
from cbm_jax.models.results import Baselines, ProbeResult
from cbm_jax.models.sparse import ConceptModel


def fit_baselines(model: Model, trial: Trial, test: ConceptData) -> Baselines:
    """A dense probe and, if the model has sparse heads, a random concept layer."""
    progress.stage("Fitting the baselines: a random concept layer and a dense probe")
    random = random_like(model, trial) if model.heads else None
    return Baselines(
        probe=dense_probe(trial, test, _vectors(model)),
        random=random.measure(test) if random else None,
        random_correct=correct_decisions(random, test) if random and not test.multilabel else {},
    )


def correct_decisions(model: Model, test: ConceptData) -> dict[str, np.ndarray]:
    """By classifier, whether each test image is classified correctly.

    A dense head is left out: it has no NEC to compare at.
    """
    y = test.class_indices
    correct = {key: np.zeros(len(y), np.int8) for key in model.classifiers if key != "dense"}
    for batch in model.scan(test):
        for key, is_right in correct.items():
            is_right[batch.at] = batch.logits[key].argmax(axis=1) == y[batch.at]
    return correct


def dense_probe(trial: Trial, test: ConceptData, inputs: str = "features") -> ProbeResult:
    train = trial.train.table(inputs)
    head = best_probe(trial, train, trial.val.table(inputs))
    standardized = test.table(inputs).then(train.moments.standardizer())
    if not test.multilabel:
        accuracy = accuracies({0: head}, standardized, test.class_indices)[0]
        return ProbeResult(accuracy=accuracy, lam=float(head.lam))
    val = trial.val.table(inputs).then(train.moments.standardizer())
    thresholds = best_thresholds(np.asarray(head.logits(val)), trial.val.encoded_labels)
    found = LabelScores.of(np.asarray(head.logits(standardized)), test.encoded_labels, thresholds)
    return ProbeResult(**found.means(), lam=float(head.lam))


def random_like(model: Model, trial: Trial) -> ConceptModel:
    """A random concept layer of the same width, on the same inputs and with the same heads."""
    asked = trial.head.nec
    with prefixed_warnings("Random baseline"):
        draft = random_layer.draw(trial, len(model.concepts), _vectors(model))
        random = draft.finish(_with_like_heads(replace(trial, callback=None), model))
    # Its mean is still over the NECs that were asked for.
    settings = random.provenance.settings
    return random.with_provenance(settings=settings | {"head": settings["head"] | {"nec": asked}})


def _with_like_heads(trial: Trial, model: Model) -> Trial:
    """With the NECs that the model got in place of those that were out of its reach, too.

    Noise is no class's own concept, so every class may use all of it.
    """
    changes = {"nec": sorted({*trial.head.nec, *model.heads}), "own_concepts": False}
    return replace(trial, head=trial.head.model_copy(update=changes))


def _vectors(model: Model) -> str:
    """The array with one vector an image that is nearest to what the model reads."""
    return "embeddings" if model.provenance.origin.field == "embeddings" else "features"


@contextmanager
def prefixed_warnings(subject: str) -> Iterator[None]:
    """Say which of several models a warning is about."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    finally:  # they may explain the error that ended the block
        for warning in caught:
            warnings.warn(f"{subject}: {warning.message}", warning.category, stacklevel=3)
