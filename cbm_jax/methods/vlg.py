"""VLG-CBM (Srivastava, Yan and Weng 2024): a concept layer trained on a detector's labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from scipy.sparse import csr_array, vstack

from cbm_jax.data.annotations import ConceptLabels, Crops, read_crops, read_labels
from cbm_jax.data.dataset import Dataset, Split
from cbm_jax.data.entry import Record
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.methods.base import Bottleneck, Trial
from cbm_jax.methods.settings import Settings
from cbm_jax.metrics.ranking import rank_concepts
from cbm_jax.models.batches import Examples
from cbm_jax.models.concept_layer import ConceptLayer, initial_layer
from cbm_jax.models.training import Job, Trained, train

_DEFAULT_CROP_PROBABILITY = 0.2
_DEFAULT_STEPS = 3000
_DEFAULT_EPOCHS = (10, 200)


class VlgSettings(Settings):
    """`docs/vlg-cbm.md` describes each."""

    threshold: float | None = Field(default=None, ge=0, lt=1)
    crop_probability: float | None = Field(default=None, ge=0, le=1)
    hidden_layers: NonNegativeInt = 0
    positive_weight: PositiveFloat = 1.0
    balance: bool = False
    rescale: bool = True
    learning_rate: PositiveFloat = 5e-4
    weight_decay: NonNegativeFloat = 1e-5
    batch_size: PositiveInt = 32
    epochs: PositiveInt | None = None


class Batch(NamedTuple):
    features: Float[ArrayLike, "examples features"]
    present: Bool[ArrayLike, "examples concepts"]


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    """With a derivative that does not need the value, which training then never computes."""
    return jax.nn.softplus(x)


_softplus.defjvps(lambda tangent, _, x: tangent * jax.nn.sigmoid(x))


def weighted_bce(layer: ConceptLayer, batch: Batch, positive_weight: Array) -> Array:
    """Binary cross-entropy of each example, averaged over the concepts."""
    logits = layer(jnp.asarray(batch.features))
    sign, weight = 1 - 2.0 * batch.present, 1 + (positive_weight - 1) * batch.present
    return (weight * _softplus(sign * logits)).mean(axis=-1)


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    tasks = [Task.of(trial) for trial in trials]
    trained = train([task.job() for task in tasks], "Training the concept layer", vmap)
    return [task.bottleneck(result) for task, result in zip(tasks, trained, strict=True)]


@dataclass(frozen=True)
class Task:
    """One trial's examples. An example's index is a store row, or past those, a crop."""

    trial: Trial
    labels: ConceptLabels
    kept: np.ndarray  # the concepts that some training image shows
    present: csr_array  # examples × kept concepts
    crops: Crops | None
    crop_probability: float

    @classmethod
    def of(cls, trial: Trial) -> "Task":
        dataset, settings = trial.dataset, trial.settings
        if dataset.sources.labels is None:
            raise CbmError(
                f"{dataset.sources.store.path} has no concept labels. Run `cbm annotate`, or give "
                "them to `cbm import`."
            )
        labels = read_labels(dataset.sources.labels, settings.threshold)
        if dataset.val.rows.max() >= labels.present.shape[0]:
            raise CbmError("The validation rows have no concept labels. Import C_val too.")
        kept = _seen_concepts(labels, dataset.train)
        crops, probability = _crops(dataset, settings.crop_probability, labels.threshold)
        present = vstack([labels.present, *([crops.present] if crops else [])], format="csr")
        return cls(trial, labels, kept, present[:, kept], crops, probability)

    def job(self) -> Job:
        dataset, settings, seed = self.trial
        rows, features = dataset.train.rows, dataset.train.features
        positives = self.present[rows].sum(axis=0)
        odds = positives / np.maximum(len(rows) - positives, 1)
        weight = settings.positive_weight / (odds if settings.balance else np.ones(len(odds)))
        # One scale keeps the backbone's geometry. Centring is left out on purpose: along the mean,
        # the weights move a concept's threshold far faster than the bias could.
        size = np.sqrt(np.mean(np.hypot(*features.moments) ** 2)) if settings.rescale else 1
        scale = np.full(features.width, 1 / (size or 1))
        steps = -(-len(rows) // settings.batch_size)
        return Job(
            model=initial_layer(scale, np.log(weight * odds), settings.hidden_layers, seed),
            loss=weighted_bce,
            constants=weight.astype(np.float32),
            epoch=self._epoch,
            validation=Examples(dataset.val.rows, self._read),
            epochs=settings.epochs or int(np.clip(-(-_DEFAULT_STEPS // steps), *_DEFAULT_EPOCHS)),
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            weight_decay=settings.weight_decay,
        )

    def _epoch(self, epoch: int) -> Examples:
        """The training rows shuffled, each replaced by one of its crops with some probability."""
        rng = np.random.default_rng([self.trial.seed, epoch])
        order = rng.permutation(self.trial.dataset.train.rows)
        if self.crops:
            first, last = (np.searchsorted(self.crops.row, order, s) for s in ("left", "right"))
            cropped = (last > first) & (rng.random(len(order)) < self.crop_probability)
            order[cropped] = self._images + rng.integers(first[cropped], last[cropped])
        return Examples(order, self._read)

    @property
    def _images(self) -> int:
        return self.labels.present.shape[0]

    def _read(self, examples: np.ndarray) -> Batch:
        is_crop = examples >= self._images
        features = np.asarray(self.trial.dataset.train.features.source[examples * ~is_crop])
        if self.crops:
            features[is_crop] = self.crops.features[
                self.crops.usable[examples[is_crop] - self._images]
            ]
        return Batch(features, self.present[examples].toarray())

    def bottleneck(self, trained: Trained) -> Bottleneck:
        dataset, names = self.trial.dataset, self.labels.names
        splits = {"val": dataset.val}
        if dataset.test.rows.max() < self._images:
            splits["test"] = dataset.test
        columns = {"train_positives": self.present[dataset.train.rows].sum(axis=0).tolist()}
        for name, split in splits.items():
            logits = split.features.then(trained.model.as_step())
            ranking = rank_concepts(logits, self.present[split.rows])
            columns |= {f"{name}_{k}": _listed(v) for k, v in ranking._asdict().items()}
        training: Record = {
            "threshold": self.labels.threshold,
            "crop_probability": self.crop_probability,
            "dropped_concepts": np.delete(np.array(names, object), self.kept).tolist(),
            "best_epoch": trained.best_epoch,
            "validation_loss": _listed(np.array(trained.validation_loss)),
            "by_concept": columns,
        }
        return Bottleneck(trained.model, [names[i] for i in self.kept], training)


def _seen_concepts(labels: ConceptLabels, train: Split) -> np.ndarray:
    seen = labels.present[train.rows].sum(axis=0) > 0
    if not seen.any():
        raise CbmError(
            f"No training image has a concept that scores above {labels.threshold:g}. Lower the "
            "threshold: each detector has its own scale."
        )
    if dropped := [name for name, kept in zip(labels.names, seen, strict=True) if not kept]:
        warn(
            f"Dropped {len(dropped)} of {len(seen)} concepts, which score above "
            f"{labels.threshold:g} in no training image: {some(dropped, 3)}."
        )
    return np.flatnonzero(seen)


def _crops(
    dataset: Dataset, probability: float | None, threshold: float
) -> tuple[Crops | None, float]:
    _, _, detections, entry = dataset.sources
    if entry is None and probability:
        raise CbmError(
            f"crop_probability is {probability:g}, but the store has no crops of these features "
            "and detections. Run `cbm embed` again after `cbm annotate`, or set it to 0."
        )
    if entry is None and probability is None and detections and detections.origin["model"]:
        warn(
            "Training without crops, as the store has none of these features and detections. Run "
            "`cbm embed` after `cbm annotate` to make them, or set train.crop_probability=0."
        )
    if entry is None or detections is None or probability == 0:
        return None, 0.0
    return read_crops(entry, detections, threshold), probability or _DEFAULT_CROP_PROBABILITY


def _listed(values: np.ndarray) -> list[float | None]:
    """For JSON, which has no NaN."""
    return [value if np.isfinite(value) else None for value in values.tolist()]
