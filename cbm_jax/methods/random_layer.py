"""A concept layer of Gaussian noise: the accuracy that needs no concepts at all."""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveInt

from cbm_jax.methods.base import Bottleneck, Trial
from cbm_jax.methods.settings import Settings
from cbm_jax.models.concept_layer import ConceptLayer


class RandomSettings(Settings):
    width: PositiveInt | None = None  # by default the store's number of concepts, or of features


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    return [_draw(trial) for trial in trials]


def _draw(trial: Trial) -> Bottleneck:
    features, labels = trial.dataset.train.features.width, trial.dataset.sources.labels
    width = trial.settings.width or (len(labels.recipe["concepts"]) if labels else features)
    draws = np.random.default_rng(trial.seed).standard_normal((features, width), np.float32)
    layer = ConceptLayer(
        scale=np.ones(features, np.float32),
        layers=[{"weight": np.ascontiguousarray(draws.T), "bias": np.zeros(width, np.float32)}],
    )
    return Bottleneck(layer, [f"random {i}" for i in range(width)], {})
