"""The post-hoc CBM (Yuksekgonul, Wang and Zou 2023): sparse heads on concept activation vectors.

A concept's vector is that of a linear support vector machine, and its score is an image's distance
from the machine's boundary. With `residual`, a linear map of the features then learns what each
head leaves unexplained. That is the paper's hybrid, PCBM-h.

This file uses only the public interface, as a family of your own would.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

import cbm_jax as cbm

_AUTHORS_EXAMPLES = 100  # they fit each machine on 50 images with the concept, and 50 without


class PcbmSettings(cbm.LoopSettings):
    svm_c: PositiveFloat = 0.1
    residual: bool = False
    residual_penalty: NonNegativeFloat = 1e-3
    learning_rate: PositiveFloat = 1e-3
    batch_size: PositiveInt = 64
    epochs: PositiveInt | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return ("features", "truth")

    @property
    def ban_refusal(self) -> str | None:
        return "Its residual reads the features themselves" if self.residual else None

    def ignores(self, key: str) -> bool:
        return (key == "train.residual_penalty" and not self.residual) or super().ignores(key)


@cbm.register_family
class ResidualModel(cbm.Model):
    """A `ConceptModel`, and for each of its heads a linear map that is added to the logits."""

    kind = "residual"
    takes_scores = flips_are_minimal = True
    arrays: tuple[cbm.ConceptModel, dict[str, cbm.Linear]]

    @property
    def concept_model(self) -> cbm.ConceptModel:
        """The model without its residual."""
        return self.arrays[0]

    @property
    def input_shapes(self) -> Any:
        return self.concept_model.input_shapes

    @property
    def classifiers(self) -> dict[str, cbm.Classifier]:
        own = self.concept_model.classifiers
        return {key: classifier._replace(has_residual=True) for key, classifier in own.items()}

    def read(self, inputs: dict[str, Any]) -> Any:
        residuals = {key: linear(inputs["features"]) for key, linear in self.arrays[1].items()}
        return self.concept_model.read(inputs), residuals

    def concept_logits(self, reading: Any, key: str) -> Any:
        return self.concept_model.concept_logits(reading[0], key)

    def decide(self, reading: Any, key: str, interventions: cbm.Interventions) -> cbm.Decision:
        logits, scores = self.concept_model.decide(reading[0], key, interventions)
        return cbm.Decision(logits + reading[1][key], scores)

    @property
    def heads(self) -> dict[int, cbm.Head]:
        own = self.concept_model.heads
        return {nec: replace(h, variant=(*h.variant, "residual")) for nec, h in own.items()}

    @property
    def wording(self) -> Any:
        return self.concept_model.wording

    def flips(self, batch: Any, key: str, start: cbm.Interventions, target: int | None) -> Any:
        calibrated = self.concept_model.with_fitted({key: self.calibration(key)}, None)
        return calibrated.flips(batch, key, start, target)

    def measure(self, data: cbm.ConceptData) -> cbm.HeadsEvaluation:
        return cbm.HeadsEvaluation.of(self, super().measure(data))

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        description, arrays = self.concept_model.saved()
        residuals = {key: linear._asdict() for key, linear in self.arrays[1].items()}
        return description, arrays | {"residuals": jax.device_get(residuals)}

    @classmethod
    def from_saved(cls, description: Any, arrays: Any, names: Any, provenance: Any) -> Any:
        concept_model = cbm.ConceptModel.from_saved(description, arrays, names, provenance)
        residuals = {key: cbm.Linear(**each) for key, each in arrays["residuals"].items()}
        return cls((concept_model, residuals), names, provenance)


class _Draft(NamedTuple):
    bottleneck: cbm.Bottleneck

    def finish(self, trial: cbm.Trial) -> cbm.Model:
        model = self.bottleneck.finish(trial)
        if not trial.settings.residual:
            return model
        jobs = [_residual_job(trial, model, nec) for nec in model.heads]
        trained = cbm.training.train(jobs, "Training the residuals", vmap=False)
        residuals = {}
        for nec, result in zip(model.heads, trained, strict=True):
            weight, bias = result.model.layers[0].arrays().values()
            residuals[str(nec)] = cbm.Linear(weight * result.model.scale[...], bias)
        return ResidualModel((model, residuals), model.names, model.provenance)


def fit(trials: Sequence[cbm.Trial], vmap: bool | None = None) -> list[_Draft]:
    trained = cbm.training.train([*map(_svm_job, trials)], "Training the concept vectors", vmap)
    return [
        _Draft(cbm.Bottleneck(result.model, trial.train.concepts, result.record()))
        for trial, result in zip(trials, trained, strict=True)
    ]


def _hinge_loss(layer: Any, batch: Any, weights: Any, constants: Any, step: Any) -> Any:
    """Of each concept's machine, for which its present and its absent images weigh alike."""
    (features, labels), (share, penalty) = batch, constants
    hinges = jax.nn.relu(1 - jnp.where(labels == 1, 1, -1) * layer(features))
    balance = jnp.select([labels == 1, labels == 0], [0.5 / share[0], 0.5 / share[1]])
    ridge = penalty / 2 * jnp.square(layer.layers[0].weight[...] * layer.scale[...]).sum()
    return (weights @ (balance * hinges).sum(axis=1) + weights.sum() * ridge) / labels.shape[1]


def _svm_job(trial: cbm.Trial) -> cbm.training.Job:
    labels = [np.asarray(data.concept_labels) for data in (trial.train, trial.val)]
    share = np.array([(labels[0] == value).mean(axis=0) for value in (1, 0)], np.float32)
    penalty = np.float32(1 / (trial.settings.svm_c * _AUTHORS_EXAMPLES))
    constants = share.clip(min=1 / len(trial.train)), penalty
    return _job(trial, len(trial.train.concepts), _hinge_loss, constants, labels)


@dataclass(frozen=True)
class _ResidualLoss:
    task: cbm.Task

    def __call__(self, layer: Any, batch: Any, weights: Any, penalty: Any, step: Any) -> Any:
        features, (logits, y) = batch
        ridge = 0 if step is None else penalty * jnp.square(layer.layers[0].weight[...]).mean()
        return weights @ (self.task.loss(logits + layer(features), y) + ridge)


def _residual_job(trial: cbm.Trial, model: cbm.Model, nec: int) -> cbm.training.Job:
    targets = [(model.logits(data, nec), data.encoded_labels) for data in (trial.train, trial.val)]
    penalty = np.float32(trial.settings.residual_penalty)
    return _job(trial, len(model.classes), _ResidualLoss(model.task), penalty, targets)


def _job(trial: cbm.Trial, outputs: int, loss: Any, constants: Any, targets: Any) -> Any:
    """Trains a linear map of the features. `targets` are those of `train`, and those of `val`."""
    settings, features = trial.settings, trial.train.table()
    scale = 1 / (np.sqrt(np.mean(np.hypot(*features.moments) ** 2)) or 1)
    default_epochs = cbm.training.epochs_for(2000, len(features), settings.batch_size, 10, 200)
    return cbm.training.Job(
        model=cbm.nn.ConceptLayer(features.width, outputs, scale=np.float32(scale), rngs=None),
        loss=loss,
        constants=constants,
        train=cbm.training.Examples((features, targets[0])),
        validation=cbm.training.Examples((trial.val.table(), targets[1])),
        epochs=settings.epochs or default_epochs,
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        **trial.loop_options(),
    )


METHOD = cbm.Method(
    settings=PcbmSettings, fit=fit, multilabel=True, annotations=lambda data: data.true_labels
)
