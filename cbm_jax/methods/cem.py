"""The concept embedding model (Espinosa Zarlenga et al. 2022).

Each concept has two embeddings that depend on the image: one for if it is present, and one for if
it is absent. The classifier reads their mixture by the concept's probability. The embeddings can
carry more than the concept, and explanations show as the residual what is left with all concepts
off.

This file uses only the public interface, as a family of your own would.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

import cbm_jax as cbm

_IMAGES_FOR_MEAN_WEIGHTS = 2000


class CemSettings(cbm.LoopSettings):
    embedding_size: PositiveInt = 16
    concept_weight: PositiveFloat = 5.0
    intervention_probability: float = Field(default=0.25, ge=0, lt=1)
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 4e-5
    batch_size: PositiveInt = 128
    epochs: PositiveInt | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return ("features", "truth")

    @property
    def ban_refusal(self) -> str:
        return "Its classifier was trained together with every concept's embeddings"

    def ignores(self, key: str) -> bool:
        return key.startswith("head.") or super().ignores(key)


class Embedded(NamedTuple):
    """Each concept's two embeddings (images × concepts × size), and its logit."""

    present: Any
    absent: Any
    logits: Any


class CemNetwork(nnx.Module):
    """Embeds and scores the concepts of some features, and classifies a mixture of embeddings."""

    def __init__(self, features: int, concepts: int, size: int, classes: int, seed: int) -> None:
        rngs = nnx.Rngs(seed)
        self.scale: Any = nnx.Variable(np.ones(features, np.float32))
        self.embedder = cbm.nn.Affine(features, concepts * 2 * size, rngs=rngs)
        self.scorer = cbm.nn.Affine(2 * size, 1, rngs=rngs)  # shared by all concepts
        self.classifier = cbm.nn.Affine(concepts * size, classes, rngs=rngs)

    def embed(self, features: Any) -> Embedded:
        pairs = jax.nn.leaky_relu(self.embedder(features * self.scale[...]))
        pairs = pairs.reshape(len(features), -1, self.scorer.weight.shape[1])
        present, absent = jnp.split(pairs, 2, axis=-1)
        return Embedded(present, absent, self.scorer(pairs)[..., 0])

    def classify(self, embedded: Embedded, probabilities: Any) -> Any:
        mixed = embedded.absent + probabilities[..., None] * (embedded.present - embedded.absent)
        return self.classifier(mixed.reshape(len(mixed), -1))

    def weights_by_concept(self) -> Any:
        """Classes × concepts × size."""
        weight = jnp.asarray(self.classifier.weight[...])
        return weight.reshape(len(weight), -1, self.scorer.weight.shape[1] // 2)


@cbm.register_family
class EmbeddingModel(cbm.Model):
    """A concept's score is its probability. Its weight for a class depends on the image."""

    kind = "embedding"
    arrays: tuple[CemNetwork, Any]  # the network, and its mean weights on the training images

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"features": self.arrays[0].scale.shape}

    @property
    def classifiers(self) -> dict[str, cbm.Classifier]:
        network, mean_weights = self.arrays
        linear = cbm.Linear(mean_weights, network.classifier.bias[...])
        return {"embeddings": cbm.Classifier(linear, "concept embeddings", has_residual=True)}

    def read(self, inputs: dict[str, Any]) -> Embedded:
        return self.arrays[0].embed(inputs["features"])

    def concept_logits(self, reading: Embedded, key: str) -> Any:
        return reading.logits

    def decide(self, reading: Embedded, key: str, interventions: cbm.Interventions) -> cbm.Decision:
        probabilities = interventions.applied(jax.nn.sigmoid(reading.logits), on=1.0, off=0.0)
        return cbm.Decision(self.arrays[0].classify(reading, probabilities), probabilities)

    def terms(
        self, reading: Embedded, key: str, interventions: cbm.Interventions, classes: Any
    ) -> cbm.Terms:
        weights = self.arrays[0].weights_by_concept()[classes] * (reading.present - reading.absent)
        return cbm.Terms(self.decide(reading, key, interventions).scores, weights.sum(axis=-1))

    @property
    def elements_an_image(self) -> int:
        return self.arrays[0].embedder.bias.size

    def saved(self) -> tuple[dict[str, Any], dict[str, Any]]:
        network, mean_weights = jax.device_get(self.arrays)
        return {}, {"network": nnx.to_pure_dict(nnx.state(network)), "mean_weights": mean_weights}

    @classmethod
    def from_saved(cls, description: Any, arrays: Any, names: Any, provenance: Any) -> Any:
        network = CemNetwork(1, 1, 1, 1, seed=0)
        nnx.update(network, arrays["network"])
        return cls((network, arrays["mean_weights"]), names, provenance)


@dataclass(frozen=True)
class _Loss:
    """The task's loss plus the concepts'. In training, random concepts are set to their labels."""

    task: cbm.Task

    def __call__(
        self, network: CemNetwork, batch: Any, weights: Any, constants: Any, step: Any
    ) -> Any:
        (features, labels, y), (seed, concept_weight, chance) = batch, constants
        embedded, is_known = network.embed(features), ~jnp.isnan(labels)
        probabilities = jax.nn.sigmoid(embedded.logits)
        if step is not None:
            key = jax.random.fold_in(jax.random.key(seed), step)
            is_set = is_known & jax.random.bernoulli(key, chance, labels.shape)
            probabilities = jnp.where(is_set, jnp.nan_to_num(labels), probabilities)
        of_concepts = cbm.nn.weighted_bce(embedded.logits, labels).mean(axis=1)
        of_task = self.task.loss(network.classify(embedded, probabilities), y)
        return weights @ (of_task + concept_weight * of_concepts)


def fit(trials: Sequence[cbm.Trial], vmap: bool | None = None) -> list[EmbeddingModel]:
    trained = cbm.training.train([*map(_job, trials)], "Training the concept embeddings", vmap)
    return [*map(_model, trials, trained)]


def _job(trial: cbm.Trial) -> cbm.training.Job:
    settings, data = trial.settings, trial.train
    features, sizes = data.table(), (len(data.concepts), settings.embedding_size, len(data.classes))
    network = CemNetwork(features.width, *sizes, trial.seed)
    network.scale[...] /= np.sqrt(np.mean(np.hypot(*features.moments) ** 2)) or 1
    train, val = (
        cbm.training.Examples((each.table(), each.concept_labels, each.encoded_labels))
        for each in (data, trial.val)
    )
    numbers = np.float32(settings.concept_weight), np.float32(settings.intervention_probability)
    default_epochs = cbm.training.epochs_for(2000, len(data), settings.batch_size, 10, 300)
    return cbm.training.Job(
        model=network,
        loss=_Loss(data.task),
        constants=(np.uint32(trial.seed), *numbers),
        train=train,
        validation=val,
        epochs=settings.epochs or default_epochs,
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        **trial.loop_options(),
    )


def _model(trial: cbm.Trial, trained: cbm.training.Trained) -> EmbeddingModel:
    data, network = trial.train, trained.model
    sample = data[:: -(-len(data) // _IMAGES_FOR_MEAN_WEIGHTS)]
    present, absent, _ = network.embed(sample.table().to_array())
    mean_weights = (network.weights_by_concept() * (present - absent).mean(axis=0)).sum(axis=-1)
    training = {"threshold": 0.5, **trained.record()}
    provenance = trial.provenance(data.origins["features"], training)
    return EmbeddingModel(
        (network, np.asarray(mean_weights)), trial.names(data.concepts), provenance
    )


METHOD = cbm.Method(
    settings=CemSettings, fit=fit, multilabel=True, annotations=lambda data: data.true_labels
)
