"""What a model's accuracy is to be read against."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from cbm_jax import progress
from cbm_jax.data.data import ConceptData
from cbm_jax.errors import CbmWarning
from cbm_jax.methods import random_layer
from cbm_jax.methods.base import Trial
from cbm_jax.methods.probe import best_probe, measures
from cbm_jax.models.evaluation import Baselines, ProbeResult
from cbm_jax.models.model import Model
from cbm_jax.tasks.measures import MISSING


def fit_baselines(model: Model, trial: Trial, test: ConceptData) -> Baselines:
    """A dense probe and, if the model has sparse heads, a random concept layer."""
    progress.stage("Fitting the baselines: a random concept layer and a dense probe")
    random = random_like(model, trial)
    return Baselines(
        probe=dense_probe(trial, test, _vectors(model)),
        random=random.measure(test) if random else None,
        random_correct=correct_decisions(random, test) if random else {},
    )


def correct_decisions(model: Model, test: ConceptData) -> dict[str, np.ndarray]:
    """By classifier, whether all of its decision on each test image is right.

    A dense head is left out: it has no NEC to compare at.
    """
    y = test.encoded_labels
    correct = {key: np.zeros(len(y), np.int8) for key in model.classifiers if key != "dense"}
    for batch in model.batches(test):
        logits, truth = batch.logits(), y[batch.where]
        for key, is_right in correct.items():
            agrees = model.task.decide(logits[key] - model.calibration(key).thresholds) == truth
            is_right[batch.where] = (
                (agrees | (truth == MISSING)).reshape(len(truth), -1).all(axis=1)
            )
    return correct


def dense_probe(trial: Trial, test: ConceptData, inputs: str = "features") -> ProbeResult:
    train = trial.train.table(inputs)
    head = best_probe(trial, train, trial.val.table(inputs))
    val, tested = (
        data.table(inputs).then(train.moments.standardizer()) for data in (trial.val, test)
    )
    found = test.task.calibrate(
        np.asarray(head.logits(val)), trial.val.encoded_labels, test.classes
    )
    return ProbeResult(**measures(head, tested, test, found.thresholds), lam=float(head.lam))


def random_like(model: Model, trial: Trial) -> Model | None:
    """A random concept layer of the same width, with a head at each of the model's NECs."""
    if not model.necs:
        return None
    asked = trial.head.nec
    with prefixed_warnings("Random baseline"):
        draft = random_layer.draw(trial, len(model.concepts), _vectors(model))
        random = _with_like_heads(replace(trial, callback=None, given={}), model).finish(draft)
    # Its mean is still over the NECs that were asked for.
    settings = random.provenance.settings
    return random.with_provenance(settings=settings | {"head": settings["head"] | {"nec": asked}})


def _with_like_heads(trial: Trial, model: Model) -> Trial:
    """With the NECs that the model got in place of those that were out of its reach, too.

    Noise is no class's own concept, so every class may use all of it.
    """
    changes = {"nec": sorted({*trial.head.nec, *model.necs}), "own_concepts": False}
    return replace(trial, head=trial.head.model_copy(update=changes))


def _vectors(model: Model) -> str:
    """The array with one vector an image that is nearest to what the model reads."""
    return "embeddings" if model.provenance.origin.field == "embeddings" else "features"


def with_warnings(model: Model, warnings: list[str]) -> Model:
    """The model, which remembers these as the warnings of its training."""
    if not warnings:
        return model
    return model.with_provenance(training=model.provenance.training | {"warnings": warnings})


@contextmanager
def prefixed_warnings(subject: str = "") -> Iterator[list[str]]:
    """Say which of several models a warning is about. After the block, the list holds ours."""
    texts: list[str] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield texts
    finally:  # they may explain the error that ended the block
        texts += [str(each.message) for each in caught if issubclass(each.category, CbmWarning)]
        for warning in caught:
            text = f"{subject}: {warning.message}" if subject else str(warning.message)
            warnings.warn(text, warning.category, stacklevel=3)
