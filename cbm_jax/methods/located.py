"""Located CBM: each concept is scored under an attention map that learns from a detector's boxes.

`docs/located-cbm.md` describes the method. It has the heads of VLG-CBM, and differs in its layer,
which reads a grid of tokens, and in its labels, which combine several sources.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.special import logit

from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import GroupPositions, exclusive_groups, group_positions, groups_among
from cbm_jax.data.places import concept_parts
from cbm_jax.errors import MissingDataError, argument
from cbm_jax.methods.base import LoopSettings, Method, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.methods.combined_labels import BestBoxes
from cbm_jax.methods.label_sources import (
    NEEDS,
    PROMPTS,
    LabelSource,
    SoftLabels,
    best_boxes,
    has_class_lists,
    shuffled_within_classes,
    soft_labels,
)
from cbm_jax.methods.labelled import seen_concepts
from cbm_jax.metrics.concepts import ranking_columns
from cbm_jax.models.located import LocatedModel
from cbm_jax.models.sparse.model import ConceptModel, layer_outputs
from cbm_jax.nn.located import LocatedConceptLayer, box_cross_entropy
from cbm_jax.nn.losses import concept_cross_entropy
from cbm_jax.training import Examples, Job, Rows, Trained, Tuning, epochs_for, train

BoxSource = Literal["detector", "places", "none"]
_SAMPLED_TOKENS = 50_000  # for their mean and deviation
_MAP_RATE = 6.0  # maps must become sharp early, as the concepts are learnt under them
# Without weight decay, maps learn their boxes by heart. It caps each weight, so narrower tokens get
# less of it, or their maps could not become sharp.
_MAP_DECAY, _USUAL_WIDTH = 5.0, 480


class LocatedSettings(LoopSettings):
    """The settings of `located-cbm`.

    `labels` and `boxes` are by default the best that the data has: see `LocatedTask.of`.
    """

    uses = ("labels", "boxes", "parts", "places")

    labels: LabelSource | None = None
    boxes: BoxSource | None = None
    threshold: float | None = Field(default=None, ge=0, lt=1)
    context: NonNegativeFloat = 1.0
    box_weight: NonNegativeFloat = 1.0
    ridge: NonNegativeFloat = 100.0
    learning_rate: PositiveFloat = 5e-4
    batch_size: PositiveInt = 32
    epochs: PositiveInt | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        boxes = {"detector": ("labels",), "places": ("places",)}.get(self.boxes or "", ())
        # The pooled features are for the baselines.
        return ("tokens", "features", *dict.fromkeys(NEEDS[self.labels or "combined"] + boxes))

    @property
    def required(self) -> tuple[str, ...]:
        return ("tokens",)

    @property
    def needs_few_boxes(self) -> bool:
        return self.labels in (None, "combined", "class-blind")

    @property
    def prompts(self) -> Literal["all", "all if cheap"] | None:
        return PROMPTS.get(
            self.labels or "combined", None if self.labels == "detector" else "all if cheap"
        )


@dataclass(frozen=True, eq=False)
class LocatedBottleneck(Bottleneck):
    family: ClassVar[type[ConceptModel]] = LocatedModel


@dataclass(frozen=True)
class LocatedTask:
    """One trial's labels, of the training and the validation examples, and the former's boxes.

    Validation has no boxes, as the few that there may be would choose the epoch by chance.
    """

    trial: Trial
    source: LabelSource
    labels: tuple[SoftLabels, ...]
    dropped: list[str]  # concepts that no training image shows
    box_source: BoxSource
    boxes: BestBoxes | None

    @classmethod
    def of(cls, trial: Trial) -> "LocatedTask":
        """The task of a trial.

        Labels that a user brought are taken as true. A detector's are combined with the rest.
        """
        train, settings = trial.train, trial.settings
        is_users = train.annotations is not None and train.annotations.prompts is None
        source: LabelSource = settings.labels or ("truth" if is_users else "combined")
        labels = soft_labels(trial, source)
        all_names = labels[0].names
        is_seen = np.ones(len(all_names), bool)
        if source in ("truth", "detector"):
            is_seen = seen_concepts(labels[0].rounded(train), train.rows)
        names = [name for name, seen in zip(all_names, is_seen, strict=True) if seen]
        dropped = [name for name, seen in zip(all_names, is_seen, strict=True) if not seen]
        groups = groups_among(labels[0].groups, names)
        kept = tuple(
            SoftLabels(names, split.values[:, is_seen], groups, split.doubted) for split in labels
        )
        return cls(trial, source, kept, dropped, *_boxes(trial, source, names))

    def job(self) -> Job:
        trial, settings, (labels, val_labels) = self.trial, self.trial.settings, self.labels
        parts = concept_parts(labels.names, trial.train.concept_parts).of_concept
        tokens, rows = trial.train.source("tokens"), trial.train.rows
        groups = group_positions(exclusive_groups(labels.groups), labels.names)
        decay = _MAP_DECAY * min(tokens.shape[-1] / _USUAL_WIDTH, 1)
        of_maps = Tuning(_MAP_RATE, decay)
        return Job(
            model=initial_layer(tokens, rows, labels.values, parts, settings.context, groups),
            loss=located_loss,
            constants=LossWeights(
                np.float32(settings.box_weight), np.float32(settings.ridge / len(rows))
            ),
            train=_examples(trial.train, labels, self.boxes),
            validation=_examples(trial.val, val_labels),
            epochs=settings.epochs or epochs_for(450, len(rows), settings.batch_size, 5, 150),
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            tuning=lambda name: of_maps if name.startswith("queries") else Tuning(),
            **trial.loop_options(),
        )

    def bottleneck(self, trained: Trained) -> LocatedBottleneck:
        trial, layer = self.trial, trained.model
        labels, val_labels = map(SoftLabels.rounded, self.labels, (trial.train, trial.val))
        val_logits = layer_outputs(layer, trial.val, "tokens")
        annotations = trial.train.detections
        uses_detector = self.source not in ("truth", "lists") or self.box_source == "detector"
        threshold = annotations.threshold if annotations and self.source != "truth" else 0.5
        training = {
            "labels": self.source,
            "boxes": self.box_source,
            "threshold": threshold
            if trial.settings.threshold is None
            else trial.settings.threshold,
            "dropped_concepts": self.dropped,
            "doubted_entries": [*map(list, self.labels[0].doubted)],
            **trained.record(),
            "by_concept": {
                "train_positives": labels.present[trial.train.rows].sum(axis=0).tolist(),
                **ranking_columns("val", val_logits, *val_labels.masks(trial.val.rows)),
            },
        }
        detector = annotations.detector if annotations and uses_detector else None
        return LocatedBottleneck(
            layer, labels.names, training, "tokens", labels, detector, rectified=True
        )


def _examples(data: ConceptData, labels: SoftLabels, boxes: BestBoxes | None = None) -> Examples:
    batch = LocatedBatch(Rows(data.source("tokens"), data.rows), labels.values)
    if boxes is None:
        return Examples(batch)
    weights = box_weights(boxes, labels.values)
    return Examples(batch._replace(box_weights=weights, boxes=boxes.corners))


def _boxes(
    trial: Trial, labels: LabelSource, names: list[str]
) -> tuple[BoxSource, BestBoxes | None]:
    """The boxes that the maps learn from, and the name of their source.

    The detector's; failing those, for true labels, the true places; failing those, none.
    """

    def places(data: ConceptData, names: list[str]) -> BestBoxes | None:
        parts = concept_parts(names, trial.train.concept_parts)
        found = data.places and data.places.of_concepts(names, parts)
        return found and BestBoxes.of(found, data.rows, len(names))

    asked = trial.settings.boxes
    choices: list[BoxSource] = ["detector", "places"] if labels == "truth" else ["detector"]
    for source in [] if asked == "none" else [asked] if asked else choices:
        read = best_boxes if source == "detector" else places
        if (boxes := read(trial.train, names)) and boxes.scores.any():
            return source, boxes
    if asked not in (None, "none"):
        raise MissingDataError(
            f"The training images have no boxes of these concepts from the {asked}. Give them, or "
            f"{argument('train.boxes', 'none')}."
        )
    return "none", None


def _fit_tasks(tasks: Sequence[LocatedTask], vmap: bool | None) -> list[LocatedBottleneck]:
    trained = train([task.job() for task in tasks], "Training the located concept layer", vmap)
    return [task.bottleneck(result) for task, result in zip(tasks, trained, strict=True)]


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[LocatedBottleneck]:
    return _fit_tasks([LocatedTask.of(trial) for trial in trials], vmap)


def _on_shuffled_labels(trial: Trial) -> LocatedBottleneck:
    """The audit's control.

    Each image gets the labels of another of its class. The boxes stay with their images.
    """
    task = LocatedTask.of(trial)
    labels = tuple(shuffled_within_classes(trial, task.labels))
    return _fit_tasks([replace(task, labels=labels)], False)[0]


def _on_class_lists(trial: Trial) -> LocatedBottleneck | None:
    if not has_class_lists(trial.train):
        return None
    settings = trial.settings.model_copy(update={"labels": "lists", "boxes": "none"})
    return fit([replace(trial, settings=settings)], False)[0]


METHOD = Method(
    settings=LocatedSettings,
    fit=fit,
    multilabel=True,
    controls={"control": _on_shuffled_labels, "class_lists": _on_class_lists},
)


class LocatedBatch(NamedTuple):
    tokens: Any  # images × rows × columns × features
    labels: Any  # images × concepts, from 0 to 1, or NaN
    box_weights: Any = None  # images × concepts
    boxes: Any = None  # images × concepts × 4


class LossWeights(NamedTuple):
    boxes: np.float32
    ridge: np.float32  # on the concepts' weights


def located_loss(
    layer: LocatedConceptLayer,
    batch: LocatedBatch,
    weights: Array,
    factors: LossWeights,
    step: Array | None,
) -> Array:
    """Each concept's cross-entropy, plus its map's cross-entropy against its best box."""
    logits, log_maps = layer.attend(batch.tokens)
    losses = concept_cross_entropy(logits, jnp.asarray(batch.labels, jnp.float32), layer.groups)
    if batch.boxes is not None:
        own_maps = jnp.take(log_maps, layer.parts.get_value(), axis=-3)
        of_boxes = batch.box_weights * box_cross_entropy(own_maps, batch.boxes)
        losses += factors.boxes * of_boxes.sum(axis=-1)
    loss = (weights * losses).sum()
    if step is None:  # validation
        return loss
    squares = sum(jnp.square(w.get_value()).sum() for w in (layer.local.weight, layer.whole))
    return loss + factors.ridge / 2 * squares


def box_weights(boxes: BestBoxes, labels: np.ndarray) -> np.ndarray:
    """Each box's weight in the loss.

    A box counts by its score, and by how likely its concept is to be there at all. Small boxes
    count for more, as they say more of where to look. The images with boxes stand for all.
    """
    area = np.prod(boxes.corners[..., 2:] - boxes.corners[..., :2], axis=-1, dtype=np.float32)
    scores = boxes.scores / boxes.scores[boxes.scores > 0].mean()
    weights = scores * np.nan_to_num(labels, nan=0.5) / np.sqrt(area + 0.01)
    weights /= boxes.scores.any(axis=1).mean()
    return weights


def initial_layer(
    tokens: Any,
    rows: np.ndarray,
    labels: np.ndarray,
    parts: np.ndarray,
    context: float,
    groups: GroupPositions = (),
) -> LocatedConceptLayer:
    """A layer with uniform maps, which predicts each concept's frequency for every image."""
    images = max(2, _SAMPLED_TOKENS // (tokens.shape[1] * tokens.shape[2]))
    sampled = np.unique(rows[np.linspace(0, len(rows) - 1, images).astype(int)])
    sample = np.asarray(tokens[sampled], np.float32).reshape(-1, tokens.shape[-1])
    centre, deviation = sample.mean(axis=0, dtype=float), sample.std(axis=0, dtype=float)
    scale = np.divide(1, deviation, out=np.zeros_like(deviation), where=deviation > 0)
    known = ~np.isnan(labels)
    frequency = (np.nansum(labels, axis=0) + 0.5) / (known.sum(axis=0) + 1)

    layer = LocatedConceptLayer(
        len(centre), len(parts), parts, context=context, groups=groups, rngs=None
    )
    layer.centre.set_value(centre.astype(np.float32))
    layer.scale.set_value(scale.astype(np.float32))
    is_grouped = np.isin(np.arange(len(parts)), [at for group in groups for at in group])
    bias = np.where(is_grouped, np.log(frequency), logit(frequency))
    layer.local.bias.set_value(bias.astype(np.float32))
    return layer
