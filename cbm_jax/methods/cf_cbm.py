"""Coarse-to-Fine CBM (Panousis, Ienco and Marcos 2024): class names gate patches' attributes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import PositiveFloat

from cbm_jax.methods.base import Method, Trial
from cbm_jax.methods.gated import GatedSettings, GateTask, Level, on_random_texts
from cbm_jax.methods.image_text import Texts, class_concepts
from cbm_jax.methods.sparsity import fit_gated
from cbm_jax.models.gated.model import GatedModel
from cbm_jax.nn.discovery import HIGH, LOW
from cbm_jax.nn.gates import Link


class CfCbmSettings(GatedSettings):
    link: Link | Literal["none"] = "active"
    low_kl_weight: PositiveFloat | None = None
    low_rate_factor: PositiveFloat = 1.0

    @property
    def needs(self) -> tuple[str, ...]:
        return ("embeddings", "texts", "patches")


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[GatedModel]:
    return fit_gated([task(trial) for trial in trials], vmap)


def task(trial: Trial) -> GateTask:
    data, settings = trial.train, trial.settings
    attributes = Texts.of_concepts(data)
    levels = {
        HIGH: Level(Texts.of_classes(data), settings.kl_weight),
        LOW: Level(attributes, settings.low_kl_weight, rate_factor=settings.low_rate_factor),
    }
    if settings.link == "none":
        return GateTask.of(trial, levels)
    class_concepts(data, trial.method)  # raises if they are not known
    owners = np.asarray(data.class_attributes, np.float32)
    return GateTask.of(trial, levels, link=settings.link, owners=owners)


METHOD = Method(settings=CfCbmSettings, fit=fit, controls={"random_texts": on_random_texts(fit)})
