"""What a model's accuracy is to be read against."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from cbm_jax import progress
from cbm_jax.data.dataset import Dataset
from cbm_jax.data.entry import Record
from cbm_jax.methods import random_layer
from cbm_jax.methods.base import HeadSettings, Trial, add_heads
from cbm_jax.methods.probe import dense_probe
from cbm_jax.metrics.anec import anec_record
from cbm_jax.models.fitted import model_accuracies


def baselines(dataset: Dataset, width: int, head: HeadSettings) -> Record:
    """A random concept layer of `width` with the same heads, and a dense probe."""
    progress.say("Fitting the baselines: a random concept layer and a dense probe")
    trial = Trial(dataset, random_layer.RandomSettings(width=width), dataset.seed)
    with prefixed_warnings("Random baseline"):
        model = add_heads(random_layer.fit([trial])[0], dataset, head)
    accuracy = model_accuracies(model, dataset.test.features, dataset.test.y)
    return {"random": anec_record(accuracy, model.heads, head.nec), "probe": dense_probe(dataset)}


@contextmanager
def prefixed_warnings(subject: str) -> Iterator[None]:
    """Say which of several models a warning is about."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    for warning in caught:
        warnings.warn(f"{subject}: {warning.message}", warning.category, stacklevel=3)
