"""VLG-CBM (Srivastava, Yan and Weng 2024): a concept layer trained on a detector's labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from cbm_jax.data.concept_labels import Annotations, Crops
from cbm_jax.errors import CbmError, argument, warn
from cbm_jax.methods.base import Method, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.methods.label_sources import (
    NEEDS,
    PROMPTS,
    has_class_lists,
    shuffled_within_classes,
    soft_labels,
)
from cbm_jax.methods.labelled import LayerSettings, LayerTask, fit_layers

_DEFAULT_CROP_PROBABILITY = 0.2


class VlgSettings(LayerSettings):
    """The settings of `vlg-cbm`.

    The paper's labels are the `"detector"`'s. The others are those of `located-cbm`.
    """

    uses = ("crops", "parts")

    labels: Literal["detector", "combined", "class-blind", "lists"] = "detector"
    threshold: float | None = Field(default=None, ge=0, lt=1)
    crop_probability: float | None = Field(default=None, ge=0, le=1)

    @property
    def needs(self) -> tuple[str, ...]:
        return ("features", *NEEDS[self.labels])

    @property
    def required(self) -> tuple[str, ...]:
        return self.needs if self.labels == "detector" else ("features",)

    @property
    def prompts(self) -> Literal["all", "all if cheap"] | None:
        return PROMPTS.get(self.labels)

    @model_validator(mode="after")
    def _only_detections_label_crops(self) -> Self:
        if self.crop_probability and self.labels != "detector":
            raise ValueError(
                f"{self.labels} labels are of whole images, so set no crop_probability"
            )
        return self


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    return fit_layers([task(trial) for trial in trials], vmap)


def task(trial: Trial, shuffled: bool = False) -> LayerTask:
    """The labels and crops that a trial trains on.

    With `shuffled`, each image gets the labels of another of its class.
    """
    if (source := trial.settings.labels) == "detector":
        return (
            _on_detections(trial).shuffled_within_classes() if shuffled else _on_detections(trial)
        )
    labels, annotations = soft_labels(trial, source), trial.train.annotations
    detector = annotations.detector if annotations and source != "lists" else None
    return LayerTask.of_soft_labels(
        trial, shuffled_within_classes(trial, labels) if shuffled else labels, detector
    )


def _on_detections(trial: Trial) -> LayerTask:
    annotations, val_annotations = trial.train.annotations, trial.val.annotations
    assert annotations
    assert val_annotations
    labels = annotations.labels(trial.settings.threshold)
    crops = _crops(annotations, trial.settings.crop_probability, labels.threshold)
    val_labels = val_annotations.labels(labels.threshold)
    return LayerTask.of(trial, labels, val_labels, *crops, annotations.detector)


def _on_shuffled_labels(trial: Trial) -> Bottleneck:
    return fit_layers([task(trial, shuffled=True)], False)[0]


def _on_class_lists(trial: Trial) -> Bottleneck | None:
    if not has_class_lists(trial.train):
        return None
    settings = trial.settings.model_copy(update={"labels": "lists"})
    return fit([replace(trial, settings=settings)], False)[0]


def _crops(
    annotations: Annotations, probability: float | None, threshold: float
) -> tuple[Crops | None, float]:
    """The crops to train on, if any, and how often one replaces its image."""
    if probability == 0:
        return None, 0.0
    if crops := annotations.crops(threshold):
        return crops, probability or _DEFAULT_CROP_PROBABILITY
    fix = "Run `cbm embed` after `cbm annotate` to make them, or give "
    fix += argument("train.crop_probability", 0)
    if probability:
        raise CbmError(
            f"crop_probability is {probability:g}, but the data has no crops of these features and "
            f"detections. {fix}."
        )
    if annotations.detector and annotations.detector["model"]:
        warn(f"Training without crops, as there are none of these features and detections. {fix}.")
    return None, 0.0


METHOD = Method(
    settings=VlgSettings,
    fit=fit,
    multilabel=True,
    annotations=lambda data: data.annotations,
    controls={"control": _on_shuffled_labels, "class_lists": _on_class_lists},
)
