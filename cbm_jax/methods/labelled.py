"""Training a concept layer on concept labels, whether a detector or people gave them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Bool, Float, Int
from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)
from scipy.sparse import vstack

from cbm_jax import progress
from cbm_jax.data.concept_labels import ConceptLabels, Crops
from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import GroupPositions, exclusive_groups, group_positions
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.methods.base import LoopSettings, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.methods.label_sources import SoftLabels
from cbm_jax.metrics.concepts import ranking_columns
from cbm_jax.models.records import Linear
from cbm_jax.nn import Affine, concept_cross_entropy
from cbm_jax.nn.concept_layer import initial_layer
from cbm_jax.nn.groups import with_groups
from cbm_jax.nn.own_layer import OwnLayer
from cbm_jax.tasks import Task
from cbm_jax.training import Concatenated, Examples, Job, Rows, Trained, epochs_for, train

RARE = 2
"""A concept that no more training images show than this is marked as hardly learnt."""
_TASK_WEIGHT = 0.1


class LayerSettings(LoopSettings):
    """The settings of a concept layer that learns from concept labels.

    `scheme` is one of the three ways to train a CBM in Koh et al. (2020).
    """

    takes: ClassVar[tuple[str, ...]] = ("optimizer", "layer", "loss")

    scheme: Literal["sequential", "independent", "joint"] = "sequential"
    task_weight: PositiveFloat = _TASK_WEIGHT
    hidden_layers: NonNegativeInt = 0
    positive_weight: PositiveFloat = 1.0
    balance: bool = False
    rescale: bool = True
    learning_rate: PositiveFloat = 5e-4
    weight_decay: NonNegativeFloat = 1e-5
    batch_size: PositiveInt = 32
    epochs: PositiveInt | None = None

    @field_validator("task_weight")
    @classmethod
    def _only_if_joint(cls, weight: float, info: ValidationInfo) -> float:
        if weight != _TASK_WEIGHT and info.data.get("scheme", "joint") != "joint":
            raise ValueError('has an effect only with scheme = "joint"')
        return weight

    @property
    def ban_refusal(self) -> str | None:
        is_independent = self.scheme == "independent"
        return "Its heads were fitted on the labels, not on its scores" if is_independent else None


class LabelledBatch(NamedTuple):
    features: Float[ArrayLike, "examples features"]
    present: Bool[ArrayLike, "examples concepts"]
    missing: Bool[ArrayLike, "examples concepts"] | None = None
    y: Int[ArrayLike, "examples ..."] | None = None  # only joint training sees the classes


class _JointNetwork(nnx.Module):
    """A concept layer, with a dense classifier on its logits."""

    def __init__(self, layer: Any, classes: int, task: Task) -> None:
        self.layer, self.classifier = layer, Affine(layer.n_concepts, classes, rngs=None)
        self.task = task


class LossConstants(NamedTuple):
    positive_weight: ArrayLike  # for each concept
    task_weight: ArrayLike
    seed: ArrayLike  # for the dropout of a user's layer


@dataclass(frozen=True)
class ConceptLoss:
    """The mean loss of the concepts; in joint training, plus the weighted loss of the class.

    Attributes:
        elementwise: a user's loss of logits and labels, in place of the cross-entropy.
    """

    elementwise: Callable[[Array, Array], Array] | None = None

    def __call__(
        self,
        model: Any,
        batch: LabelledBatch,
        weights: Array,
        constants: LossConstants,
        step: Array | None,
    ) -> Array:
        layer = model if batch.y is None else model.layer
        if isinstance(layer, OwnLayer) and step is not None:
            logits = layer(batch.features, jax.random.fold_in(jax.random.key(constants.seed), step))
        else:
            logits = layer(batch.features)
        losses = self._of_concepts(logits, batch, layer.groups, constants) / layer.n_concepts
        if batch.y is not None:
            losses += constants.task_weight * model.task.loss(model.classifier(logits), batch.y)
        return (weights * losses).sum()

    def _of_concepts(
        self, logits: Array, batch: LabelledBatch, groups: GroupPositions, constants: LossConstants
    ) -> Array:
        """Each example's sum over the concepts. A missing label adds nothing."""
        weight = constants.positive_weight
        if self.elementwise is None:
            return concept_cross_entropy(logits, batch.present, groups, weight, batch.missing)
        labels = jnp.asarray(batch.present, jnp.float32)
        if jnp.shape(losses := self.elementwise(logits, labels)) != logits.shape:
            raise CbmError(
                f"loss must give a number for each image and concept, {logits.shape}, but gives "
                f"the shape {jnp.shape(losses)}."
            )
        losses *= labels * weight + 1 - labels
        return jnp.where(False if batch.missing is None else batch.missing, 0, losses).sum(axis=-1)


def fit_layers(tasks: Sequence["LayerTask"], vmap: bool | None) -> list[Bottleneck]:
    trained = train([task.job() for task in tasks], "Training the concept layer", vmap)
    return [task.bottleneck(result) for task, result in zip(tasks, trained, strict=True)]


def unit_scale(features: Table) -> float:
    """The one factor that gives the features a root mean square of 1."""
    return 1 / (float(np.sqrt(np.mean(np.hypot(*features.moments) ** 2))) or 1)


@dataclass(frozen=True)
class LayerTask:
    """One trial's labels, ready for training.

    An example's index is a row of the training arrays or, past the labelled rows, a crop.
    """

    trial: Trial
    labels: ConceptLabels  # of the concepts that some training image shows
    val_labels: ConceptLabels
    dropped: list[str]  # the other concepts
    crops: Crops | None = None
    crop_probability: float = 0.0
    detector: Json | None = None
    soft: tuple[np.ndarray, np.ndarray] | None = None  # learnt in place of the two sets of labels
    doubted: Sequence[tuple[Any, str]] = ()  # as in `SoftLabels`

    @classmethod
    def of_soft_labels(
        cls, trial: Trial, labels: Sequence[SoftLabels], detector: Json | None
    ) -> "LayerTask":
        """`labels` are those of the training examples, and those of the validation examples."""
        (train, val), soft = labels, (labels[0].by_row(trial.train), labels[1].by_row(trial.val))
        trial.val.table().require_finite()
        rounded = train.rounded(trial.train), val.rounded(trial.val)
        return cls(trial, *rounded, dropped=[], detector=detector, soft=soft, doubted=train.doubted)

    @classmethod
    def of(
        cls,
        trial: Trial,
        labels: ConceptLabels,
        val_labels: ConceptLabels,
        crops: Crops | None = None,
        crop_probability: float = 0.0,
        detector: Json | None = None,
    ) -> "LayerTask":
        """`labels` are of the arrays under `trial.train`, and `val_labels` of those under `val`."""
        if trial.val.rows.max() >= val_labels.labelled_rows:
            raise CbmError("The validation rows have no concept labels. Import C_val too.")
        trial.val.table().require_finite()
        is_seen = seen_concepts(labels, trial.train.rows)
        kept = np.flatnonzero(is_seen)
        return cls(
            trial,
            labels.select(kept),
            _in_order_of(labels, val_labels).select(kept),
            [name for name, seen in zip(labels.names, is_seen, strict=True) if not seen],
            crops and crops._replace(present=crops.present[:, kept]),
            crop_probability,
            detector,
        )

    def job(self) -> Job:
        trial, settings = self.trial, self.trial.settings
        rows, features = trial.train.rows, trial.train.table()
        groups = group_positions(exclusive_groups(self.labels.groups), self.labels.names)
        weight, start = self._weights_and_start(groups)
        # One scale keeps the backbone's geometry. Centring is left out on purpose: along the mean,
        # the weights move a concept's threshold far faster than the bias could.
        scale = np.full(features.width, unit_scale(features) if settings.rescale else 1)
        layer: Any = initial_layer(scale, start, settings.hidden_layers, trial.seed, groups)
        if "layer" in trial.given:
            layer = self._own_layer(groups)
        train = self._arrays(trial.train, self.labels, self.crops)
        validation = self._arrays(trial.val, self.val_labels)
        if self.soft:
            train = train._replace(present=self.soft[0])
            validation = validation._replace(present=self.soft[1])
        # On the validation split of WBCAtt, a softmax went on improving for 10,000 steps.
        steps, most_epochs = (10_000, 300) if groups else (3000, 200)
        job = Job(
            model=layer,
            loss=ConceptLoss(trial.given.get("loss")),
            constants=LossConstants(
                weight.astype(np.float32), np.float32(settings.task_weight), np.uint32(trial.seed)
            ),
            train=Examples(train, rows),
            order=self._rows_of_epoch,
            validation=Examples(validation, trial.val.rows),
            epochs=settings.epochs
            or epochs_for(steps, len(rows), settings.batch_size, 10, most_epochs),
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            weight_decay=settings.weight_decay,
            **trial.loop_options(),
        )
        if settings.scheme != "joint":
            return job
        return replace(job, model=_JointNetwork(layer, len(trial.train.classes), trial.train.task))

    def bottleneck(self, trained: Trained) -> Bottleneck:
        trial, layer, dense = self.trial, trained.model, None
        if trial.settings.scheme == "joint":
            layer, dense = trained.model.layer, Linear(**trained.model.classifier.arrays())
        val_logits = trial.val.table().then(layer.as_step())
        training = {
            "threshold": self.labels.threshold,
            "crop_probability": self.crop_probability,
            **({"labels": trial.settings.labels} if self.soft else {}),
            "dropped_concepts": self.dropped,
            **({"doubted_entries": [*map(list, self.doubted)]} if self.doubted else {}),
            **trained.record(),
            "by_concept": {
                "train_positives": self.labels.present[trial.train.rows].sum(axis=0).tolist(),
                **ranking_columns("val", val_logits, *self.val_labels.masks(trial.val.rows)),
            },
        }
        return Bottleneck(
            layer,
            self.labels.names,
            training,
            labels=self.labels,
            detector=self.detector,
            heads_on_labels=trial.settings.scheme == "independent",
            dense=dense,
        )

    def shuffled_within_classes(self) -> "LayerTask":
        """The audit's control: each image gets the labels of another of its class and split.

        Every class keeps its concepts and how often it shows them, and no label is about its own
        picture. Crops are shuffled likewise.
        """
        trial, rng = self.trial, np.random.default_rng(self.trial.seed)

        def donors(count: int, rows: np.ndarray, y: np.ndarray) -> np.ndarray:
            donor = np.arange(count)
            donor[rows[np.argsort(y, kind="stable")]] = rows[np.lexsort((rng.random(len(y)), y))]
            return donor

        def shuffled(labels: ConceptLabels, data: ConceptData) -> ConceptLabels:
            order = donors(labels.labelled_rows, data.rows, data.class_indices)
            present, missing = labels.masks(order)
            return labels._replace(present=present, missing=missing)

        labels, val_labels = (
            shuffled(self.labels, trial.train),
            shuffled(self.val_labels, trial.val),
        )
        if crops := self.crops:
            y = trial.train.source_labels[crops.row]
            crops = crops._replace(present=crops.present[donors(len(y), np.arange(len(y)), y)])
        return replace(self, labels=labels, val_labels=val_labels, crops=crops)

    def _own_layer(self, groups: GroupPositions) -> OwnLayer:
        """The user's module. It has an output for the dropped concepts too, which is not used."""
        settings, names = self.trial.settings, self.trial.train.annotations.names  # type: ignore[union-attr]
        if settings.hidden_layers or not settings.rescale:
            raise CbmError(
                "hidden_layers and rescale are of our layer. With yours, leave them out."
            )
        shape = self.trial.train.source("features").shape[1:]
        layer = OwnLayer.of(self.trial.given["layer"], shape, len(names))
        return with_groups(layer.select(np.flatnonzero(~np.isin(names, self.dropped))), groups)

    def _weights_and_start(self, groups: GroupPositions) -> tuple[np.ndarray, np.ndarray]:
        """Each concept's weight where it is present, and the constant logits that fit best."""
        settings, rows = self.trial.settings, self.trial.train.rows
        present, missing = self.labels.masks(rows)
        positives, unknown = present.sum(axis=0), 0 if missing is None else missing.sum(axis=0)
        if self.soft:
            positives = self.soft[0][rows].sum(axis=0) + 0.5  # a label may be 0 throughout
        odds = positives / np.maximum(len(rows) - unknown - positives, 1)
        weight = settings.positive_weight / (odds if settings.balance else np.ones(len(odds)))
        for group in map(list, groups):  # a softmax has no negatives: values are weighed as classes
            odds[group] = positives[group] / positives[group].mean()
            weight[group] = 1 / odds[group] if settings.balance else 1
        return weight, np.log(weight * odds)

    def _rows_of_epoch(self, epoch: int) -> np.ndarray:
        """The training rows shuffled, each replaced by one of its crops with some probability."""
        rng = np.random.default_rng([self.trial.seed, epoch])
        order = rng.permutation(self.trial.train.rows)
        if self.crops:
            first, last = (np.searchsorted(self.crops.row, order, s) for s in ("left", "right"))
            cropped = (last > first) & (rng.random(len(order)) < self.crop_probability)
            order[cropped] = self.labels.labelled_rows + rng.integers(first[cropped], last[cropped])
        return order

    def _arrays(
        self, data: ConceptData, labels: ConceptLabels, crops: Crops | None = None
    ) -> LabelledBatch:
        features: Any = data.source("features")
        present, y = labels.present, data.source_labels
        if crops:
            images = slice(labels.labelled_rows)
            features = Concatenated(features[images], Rows(crops.features, crops.usable))
            present = vstack([present, crops.present], format="csr")
            y = np.concatenate([y[images], y[crops.row]])
        is_joint = self.trial.settings.scheme == "joint"
        return LabelledBatch(features, present, labels.missing, y if is_joint else None)


def seen_concepts(labels: ConceptLabels, rows: np.ndarray) -> np.ndarray:
    """Whether any of these rows shows each concept."""
    positives = labels.present[rows].sum(axis=0)
    is_seen = positives > 0
    if not is_seen.any():
        raise CbmError(
            f"No training image has a concept that scores above {labels.threshold:g}. Lower the "
            "threshold: each detector has its own scale."
        )
    if dropped := [name for name, seen in zip(labels.names, is_seen, strict=True) if not seen]:
        warn(
            f"Dropped {len(dropped)} of {len(is_seen)} concepts, which score above "
            f"{labels.threshold:g} in no training image: {some(dropped, 3)}. Reword them in the "
            "list of concepts, or take them out of it."
        )
    if rare := [name for name, n in zip(labels.names, positives, strict=True) if 0 < n <= RARE]:
        progress.say(
            f"{len(rare)} of the concepts can hardly be learnt, as only one or two training images "
            f"show them: {some(rare, 3)}. The report marks them."
        )
    return is_seen


def _in_order_of(labels: ConceptLabels, val_labels: ConceptLabels) -> ConceptLabels:
    """The validation labels by name; or by position, if they share no name and are as many."""
    if (by_name := val_labels.named(labels.names)) is not None:
        return by_name
    if len(val_labels.names) == len(labels.names) and not {*val_labels.names} & {*labels.names}:
        return val_labels
    absent = [name for name in labels.names if name not in val_labels.names]
    raise CbmError(f"val has no concept labels of {some(absent)}. Give it the columns of train.")
