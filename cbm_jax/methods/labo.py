"""LaBo (Yang et al. 2023): choose concepts that tell classes apart and cover their candidates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.special import softmax, xlogy

from cbm_jax.data.data import ConceptData
from cbm_jax.methods.base import LoopSettings, Method, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.methods.image_text import (
    Labelled,
    Texts,
    class_concepts,
    labelled_embeddings,
)
from cbm_jax.models.records import Linear
from cbm_jax.nn.concept_layer import ConceptLayer
from cbm_jax.tasks import Task
from cbm_jax.training import Job, Trained, epochs_for, train

_LOGIT_SPREAD = 30.0  # of a concept score between classes; a mean of many keeps a small part


class LaboSettings(LoopSettings):
    per_class: PositiveInt = 50
    fraction: float = Field(default=1.0, gt=0, le=1)
    discriminability: NonNegativeFloat | None = None
    coverage: NonNegativeFloat = 1.0
    logit_scale: PositiveFloat | None = None
    learning_rate: PositiveFloat = 0.02
    batch_size: PositiveInt = 512
    epochs: PositiveInt | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return ("embeddings", "texts")


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    tasks = [_Task.of(trial) for trial in trials]
    trained = train([task.job() for task in tasks], "Training the associations", vmap)
    return [task.bottleneck(result) for task, result in zip(tasks, trained, strict=True)]


def discriminability(affinity: np.ndarray) -> np.ndarray:
    """How unevenly each concept (a row) is similar to the classes: 0 if to all alike.

    The similarities are read as shares, so if some are negative, all are first raised.
    """
    raised = affinity - min(affinity.min(), 0)
    share = raised / np.maximum(raised.shape[1] * raised.sum(axis=0), 1e-30)
    return xlogy(share, share / np.maximum(share.mean(axis=1, keepdims=True), 1e-30)).sum(axis=1)


def select(merit: np.ndarray, similarity: np.ndarray, count: int) -> list[int]:
    """Greedily maximise the chosen ones' merit plus each candidate's similarity to its nearest.

    The objective is submodular, so this is within 1 − 1/e of the best.
    """
    covered, chosen = np.full(len(merit), similarity.min(initial=0)), list[int]()
    for _ in range(count):
        gain = merit + np.maximum(similarity - covered, 0).sum(axis=1)
        gain[chosen] = -np.inf
        chosen.append(int(gain.argmax()))
        covered = np.maximum(covered, similarity[chosen[-1]])
    return chosen


class _Associations(nnx.Module):
    """Each class's logit is a mean of concept scores, weighted by a softmax."""

    def __init__(self, listed: np.ndarray, task: Task) -> None:
        self.strength, self.task = nnx.Param(listed.astype(np.float32)), task
        self.bias = nnx.Param(np.zeros(len(listed), np.float32)) if task.needs_a_bias else None


def _loss(
    model: _Associations, batch: Labelled, weights: Array, constants: Any, _: Array | None
) -> Array:
    texts, centre = constants
    prototypes = jax.nn.softmax(model.strength.get_value()) @ texts
    logits = jnp.asarray(batch.embeddings) @ prototypes.T
    if model.bias is not None:
        logits += model.bias.get_value() - prototypes @ centre
    return weights @ model.task.loss(logits, batch.y)


@dataclass(frozen=True)
class _Task:
    trial: Trial
    texts: Texts
    listed: np.ndarray  # classes × chosen concepts: whether the class's list has the concept
    logit_scale: float

    @classmethod
    def of(cls, trial: Trial) -> "_Task":
        data, settings = trial.train, trial.settings
        texts, lists = Texts.of_concepts(data), class_concepts(data, trial.method)
        affinity = texts.vectors @ _class_means(data).T
        merit, directions = discriminability(affinity), texts.directions
        automatic = settings.discriminability is None
        merit *= 1 / max(merit.max(), 1e-30) if automatic else settings.discriminability
        taken: set[int] = set()
        chosen = []
        for candidates in lists:
            free = np.array([c for c in candidates if c not in taken], int)  # first come
            taken.update(candidates)
            count = min(settings.per_class, math.ceil(settings.fraction * len(free)))
            cosines = directions[free] @ directions[free].T
            chosen.append(free[select(merit[free], settings.coverage * cosines, count)])
        picked = np.concatenate(chosen)
        scale = settings.logit_scale or _LOGIT_SPREAD / max(
            float(affinity.std(axis=1).mean()), 1e-30
        )
        listed = np.array([np.isin(picked, candidates) for candidates in lists])
        return cls(trial, texts.take(picked), listed, scale)

    @cached_property
    def _centre(self) -> np.ndarray | None:
        """If the logits have a bias, the mean embedding, at which each logit is its bias."""
        train = self.trial.train
        return train.table("embeddings").moments.mean if train.task.needs_a_bias else None

    def job(self) -> Job:
        trial, settings = self.trial, self.trial.settings
        default_epochs = epochs_for(3000, len(trial.train), settings.batch_size, 10, 500)
        return Job(
            model=_Associations(self.listed, trial.train.task),
            loss=_loss,
            constants=((self.logit_scale * self.texts.vectors).astype(np.float32), self._centre),
            train=labelled_embeddings(trial.train),
            validation=labelled_embeddings(trial.val),
            epochs=settings.epochs or default_epochs,
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            **trial.loop_options(),
        )

    def bottleneck(self, trained: Trained) -> Bottleneck:
        weight = self.logit_scale * softmax(trained.model.strength.get_value(), axis=1)
        bias = np.zeros(len(weight), np.float32)
        if self._centre is not None:
            bias = trained.model.bias.get_value() - weight @ self.texts.vectors @ self._centre
        return Bottleneck(
            ConceptLayer.linear(self.texts.vectors),
            self.texts.names,
            {"logit_scale": self.logit_scale, **trained.record()},
            inputs="embeddings",
            dense=Linear(weight, bias),
        )


def _class_means(data: ConceptData) -> np.ndarray:
    members, embeddings = data.class_members(), data.table("embeddings")
    sums = sum(members[at].T @ rows.astype(float) for at, rows in embeddings.batches())
    return sums / members.sum(axis=0)[:, None]


METHOD = Method(settings=LaboSettings, fit=fit, multilabel=True)
