"""The Concept Discovery Model (Panousis, Ienco and Marcos 2023): one discovery block."""

from collections.abc import Sequence
from typing import Literal

from cbm_jax.methods.base import Method, Trial
from cbm_jax.methods.gated import GatedSettings, GateTask, Level, on_random_texts
from cbm_jax.methods.image_text import Texts
from cbm_jax.methods.sparsity import fit_gated
from cbm_jax.models.gated.model import GatedModel
from cbm_jax.nn.discovery import HIGH, LOW

_OF_GATES = ("prior", "kl_weight", "temperature", "straight_through", "gate_rate_factor")


class CdmSettings(GatedSettings):
    patches: bool = False
    gates: bool = True
    names: Literal["concepts", "classes", "dimensions"] = "concepts"

    @property
    def needs(self) -> tuple[str, ...]:
        return ("embeddings", "texts", "patches") if self.patches else ("embeddings", "texts")

    def ignores(self, key: str) -> bool:
        if key == "train.pool":
            return not self.patches
        return (key.removeprefix("train.") in _OF_GATES and not self.gates) or super().ignores(key)


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[GatedModel]:
    return fit_gated([task(trial) for trial in trials], vmap)


def task(trial: Trial) -> GateTask:
    settings = trial.settings
    read = {
        "concepts": Texts.of_concepts,
        "classes": Texts.of_classes,
        "dimensions": Texts.of_dimensions,
    }[settings.names]
    level = Level(read(trial.train), settings.kl_weight, settings.gates)
    return GateTask.of(trial, {LOW if settings.patches else HIGH: level})


METHOD = Method(settings=CdmSettings, fit=fit, controls={"random_texts": on_random_texts(fit)})
