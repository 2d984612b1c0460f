"""LM4CV (Yan et al. 2023): learn a small dictionary, and swap each atom for its nearest concept."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from cbm_jax.errors import CbmError, NecWarning, argument, some, warn
from cbm_jax.methods.base import LoopSettings, Method, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.methods.heads import are_default
from cbm_jax.methods.image_text import (
    UNIT_LENGTH,
    Labelled,
    Texts,
    labelled_embeddings,
)
from cbm_jax.methods.probe import best_probe
from cbm_jax.nn.concept_layer import ConceptLayer, unit_length
from cbm_jax.solver.head import Head
from cbm_jax.tasks import Task
from cbm_jax.training import Job, Tuning, epochs_for, train


class Lm4cvSettings(LoopSettings):
    mahalanobis: NonNegativeFloat = 1.0
    learning_rate: PositiveFloat = 0.01
    batch_size: PositiveInt = 4096
    epochs: PositiveInt | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return ("embeddings", "texts")

    @property
    def ban_refusal(self) -> str:
        return "Its heads are the dictionaries that it learnt"

    def ignores(self, key: str) -> bool:
        is_of_the_solver = key.startswith("head.") and key not in ("head.nec",)
        return is_of_the_solver or super().ignores(key)


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    """A dictionary for each NEC. The layer holds the concepts of all, and a head uses its own."""
    return [_fit(trial, vmap) for trial in trials]


def pool_covariance(pool: np.ndarray) -> np.ndarray:
    """The sample covariance; if that is singular, shrunk by the OAS rule (Chen et al. 2010)."""
    count, width = pool.shape
    covariance = np.cov(pool.T, bias=True)
    if np.linalg.matrix_rank(covariance, hermitian=True) == width:
        return covariance
    level, power = np.trace(covariance) / width, np.mean(covariance**2)
    shrinkage = min((power + level**2) / ((count + 1) * (power - level**2 / width)), 1)
    return (1 - shrinkage) * covariance + shrinkage * level * np.eye(width)


def nearest_unused(atoms: np.ndarray, pool: np.ndarray) -> list[int]:
    """For each atom in turn, the closest of the unit vectors in `pool` that no earlier one took."""
    chosen: list[int] = []
    for closeness in atoms @ pool.T:
        closeness[chosen] = -np.inf
        chosen.append(int(closeness.argmax()))
    return chosen


class _Dictionary(nnx.Module):
    def __init__(self, atoms: np.ndarray, classes: int, task: Task) -> None:
        self.atoms, self.task = nnx.Param(atoms.astype(np.float32)), task
        self.weight = nnx.Param(np.zeros((classes, len(atoms)), np.float32))
        self.bias = nnx.Param(np.zeros(classes, np.float32))


class _Constants(NamedTuple):
    image_mean: ArrayLike
    image_covariance: ArrayLike
    pool_mean: ArrayLike
    pool_precision: ArrayLike  # divided by the pool's own mean squared distance
    mahalanobis: ArrayLike
    used: ArrayLike  # every size is padded to the largest, so that all share a compilation


def _loss(
    model: _Dictionary, batch: Labelled, weights: Array, constants: _Constants, _: Array | None
) -> Array:
    atoms = unit_length(model.atoms.get_value())
    # Batch normalisation, with the exact moments of the training images for a batch's.
    spread = jnp.sqrt(((atoms @ constants.image_covariance) * atoms).sum(axis=1) + 1e-12)
    scores = (
        (unit_length(batch.embeddings) - constants.image_mean) @ atoms.T / spread * constants.used
    )
    logits = scores @ model.weight.get_value().T + model.bias.get_value()
    offsets = atoms - constants.pool_mean
    distance = jnp.average(
        ((offsets @ constants.pool_precision) * offsets).sum(1), weights=constants.used
    )
    penalty = constants.mahalanobis * abs(distance - 1)
    return weights @ model.task.loss(logits, batch.y) + penalty * weights.sum()


def _fit(trial: Trial, vmap: bool | None) -> Bottleneck:
    texts = Texts.of_concepts(trial.train)
    sizes, pool = [size for size in trial.head.nec if size <= len(texts.names)], texts.directions
    if not sizes or len(pool) < 3:
        raise CbmError(
            f"lm4cv has only {len(pool)} concepts to pick from. Add some, or lower "
            f"{argument('nec')}."
        )
    beyond = [size for size in trial.head.nec if size not in sizes]
    if beyond and not are_default(trial.head.nec):
        warn(
            f"NEC {some(beyond, 10)} cannot be reached with {len(pool)} concepts. Add some, or ask "
            f"for {argument('nec', sizes[-1])}.",
            NecWarning,
        )
    trained = train(_jobs(trial, pool, sizes), "Learning the dictionaries", vmap)
    chosen = {
        size: nearest_unused(result.model.atoms.get_value()[:size], pool)
        for size, result in zip(sizes, trained, strict=True)
    }
    used = np.unique(np.concatenate(list(chosen.values())))
    heads = {size: _head(trial, pool, picks, used) for size, picks in chosen.items()}
    training = {
        "dictionaries": {
            str(size): {"concepts": texts.take(chosen[size]).names, "best_epoch": result.best_epoch}
            for size, result in zip(sizes, trained, strict=True)
        }
    }
    layer = ConceptLayer.linear(pool[used], scale=None)
    return Bottleneck(layer, texts.take(used).names, training, inputs="embeddings", heads=heads)


def _jobs(trial: Trial, pool: np.ndarray, sizes: list[int]) -> list[Job]:
    settings, seed = trial.settings, trial.seed
    images = trial.train.table("embeddings").then(UNIT_LENGTH)
    mean, offsets = images.moments.mean, pool - pool.mean(axis=0)
    covariance = sum((rows - mean).T @ (rows - mean) for _, rows in images.batches()) / len(images)
    precision = np.linalg.inv(pool_covariance(pool.astype(float)))
    precision /= ((offsets @ precision) * offsets).sum(axis=1).mean()
    # Random points of the pool's own Gaussian, so that the penalty starts near zero.
    mixtures = np.random.default_rng(seed).normal(0, len(pool) ** -0.5, (max(sizes), len(pool)))
    atoms = pool.mean(axis=0) + mixtures @ offsets
    shared = (mean, covariance, pool.mean(axis=0), precision, settings.mahalanobis)
    default_epochs = epochs_for(2000, len(trial.train), settings.batch_size, 10, 200)
    return [
        Job(
            model=_Dictionary(atoms, len(trial.train.classes), trial.train.task),
            loss=_loss,
            constants=_Constants(*map(np.float32, (*shared, np.arange(len(atoms)) < size))),
            train=labelled_embeddings(trial.train),
            validation=labelled_embeddings(trial.val),
            epochs=settings.epochs or default_epochs,
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            # An atom's entries are about 1/√width, and Adam moves each by the whole rate.
            tuning=lambda path: Tuning(pool.shape[1] ** -0.5 if "atoms" in path else 1),
            **trial.loop_options(),
        )
        for size in sizes
    ]


def _head(trial: Trial, pool: np.ndarray, chosen: list[int], used: np.ndarray) -> Head:
    """A head that is dense on the `chosen` concepts, and zero on the rest of those `used`."""
    cosines = ConceptLayer.linear(pool[chosen], scale=None).as_step()
    train, val = (data.table("embeddings").then(cosines) for data in (trial.train, trial.val))
    head = best_probe(trial, train, val)
    weight = np.zeros((len(head.weight), len(used)), head.weight.dtype)
    weight[:, np.searchsorted(used, chosen)] = head.weight
    return replace(head, weight=weight)


METHOD = Method(settings=Lm4cvSettings, fit=fit, multilabel=True)
