"""A concept layer of Gaussian noise: the accuracy that needs no concepts at all."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import PositiveInt

from cbm_jax.data.data import ConceptData
from cbm_jax.data.limits import require_memory
from cbm_jax.methods.base import Method, TrainSettings, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.nn import ConceptLayer


class RandomSettings(TrainSettings):
    width: PositiveInt | None = None

    def resolved(self, data: ConceptData) -> Self:
        """By default as wide as the data's list of concepts, or else as its features."""
        width = self.width or len(data.concepts) or data.table().width
        return self.model_copy(update={"width": width})


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    return [draw(trial, trial.settings.resolved(trial.train).width) for trial in trials]


def draw(trial: Trial, width: int, inputs: str = "features") -> Bottleneck:
    """`width` random directions in the data's array `inputs`."""
    features = trial.train.table(inputs).width
    require_memory(8 * width * features, f"A layer of {width:,} concepts", "Lower train.width.")
    weight = np.random.default_rng(trial.seed).standard_normal((features, width), np.float32).T
    names = [f"random {i}" for i in range(width)]
    return Bottleneck(ConceptLayer.linear(weight), names, inputs=inputs)


METHOD = Method(settings=RandomSettings, fit=fit, has_concepts=False, multilabel=True)
