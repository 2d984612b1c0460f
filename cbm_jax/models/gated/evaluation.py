"""The evaluation of a gated model, level by level."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from cbm_jax.data.concept_labels import MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.metrics.concepts import agreement
from cbm_jax.models.evaluation import Evaluation
from cbm_jax.models.gated.inference import LevelOutput


@dataclass(frozen=True, kw_only=True)
class LevelEvaluation:
    """The figures of one level of a gated model. One is `None` where the data cannot give it.

    Attributes:
        accuracy: of this level's classifier.
        active: the share of the gates that are open.
        uncertainty: the share of the draws that choose another class than their mean does.
        matching_class: the share of concepts that are active just if the image's class has them.
        jaccard_class: the Jaccard index of the active concepts and the class's.
        matching_example: like `matching_class`, against each image's true concept labels.
        jaccard_example: like `jaccard_class`, against those labels.
    """

    accuracy: float
    active: float
    uncertainty: float | None = None
    matching_class: float | None = None
    jaccard_class: float | None = None
    matching_example: float | None = None
    jaccard_example: float | None = None


@dataclass(frozen=True, kw_only=True)
class GatedEvaluation(Evaluation):
    """The evaluation of a gated model.

    `result.accuracy_low` is short for `result.levels["low"].accuracy`.

    Attributes:
        levels: the figures of the `"high"` level (whole images), the `"low"` (patches), or both.
        val: the same on the validation data, if there was any.
        kl_weights: the weight of each level's KL term in training.
        search: the weights that were tried, if training aimed for a share of active concepts.
    """

    levels: dict[str, LevelEvaluation]
    val: "GatedEvaluation | None" = field(default=None, repr=False)
    kl_weights: dict[str, float] | None = None
    search: Json | None = field(default=None, repr=False)

    def __getattr__(self, name: str) -> float | None:
        figure, _, level = name.rpartition("_")
        if figure not in LevelEvaluation.__dataclass_fields__ or level not in self.levels:
            raise AttributeError(f"The evaluation has no figure {name!r}.")
        return getattr(self.levels[level], figure)

    def accuracy_json(self) -> Json:
        named = {f"accuracy_{k}" if k in self.levels else k: v for k, v in self.figures().items()}
        by_level = {
            level: {name: value for name, value in vars(result).items() if value is not None}
            for level, result in self.levels.items()
        }
        return super().accuracy_json() | {"by_classifier": by_level, "levels": [*by_level], **named}

    def figures(self) -> dict[str, float]:
        return {
            level if name == "accuracy" else f"{name}_{level}": value
            for level, result in self.levels.items()
            for name, value in vars(result).items()
            if value is not None
        }

    def with_validation(self, validation: Self) -> Self:
        return replace(super().with_validation(validation), val=validation)

    def _training_json(self) -> Json:
        val = self.val.accuracy_json() if self.val else None
        held = {"val": val, "kl_weights": self.kl_weights, "search": self.search}
        return {name: value for name, value in held.items() if value is not None}


def evaluate_levels(
    batches: Iterable[tuple[slice, dict[str, LevelOutput]]],
    levels: Mapping[str, list[str]],
    data: ConceptData,
    has_draws: bool,
) -> dict[str, LevelEvaluation]:
    """The figures of every level. Each is a mean over the images for which it is defined."""
    by_class = {level: _concepts_of_classes(names, data) for level, names in levels.items()}
    by_example = {
        level: MatchedLabels.of(data.true_labels.labels(), names)
        for level, names in levels.items()
        if data.true_labels and not _are_class_names(names, data)
    }
    y = data.class_indices
    parts: dict[str, dict[str, list[np.ndarray]]] = {level: defaultdict(list) for level in levels}
    for at, batch in batches:
        for level, output in batch.items():
            figures = parts[level]
            figures["accuracy"].append(output.logits.argmax(axis=1) == y[at])
            figures["active"].append(output.active.mean(axis=(1, 2)))
            if has_draws:
                figures["uncertainty"].append(output.uncertainty)
            truths = {} if (matrix := by_class[level]) is None else {"class": matrix[y[at]]}
            if level in by_example:
                truths["example"] = by_example[level].values(data.rows[at])
            for kind, truth in truths.items():
                for name, values in agreement(output.shown > 0.5, truth)._asdict().items():
                    figures[f"{name}_{kind}"].append(values)
    return {level: LevelEvaluation(**_means(figures)) for level, figures in parts.items()}


def _means(figures: Mapping[str, list[np.ndarray]]) -> dict[str, float]:
    joined = {name: np.concatenate(parts) for name, parts in figures.items()}
    return {name: float(values.mean(dtype=float)) for name, values in joined.items() if len(values)}


def _are_class_names(names: list[str], data: ConceptData) -> bool:
    return set(names) <= {str(name) for name in data.classes}


def _concepts_of_classes(names: list[str], data: ConceptData) -> np.ndarray | None:
    """Classes × these concepts: whether the class has the concept, if the data says."""
    if _are_class_names(names, data):
        return np.array([str(name) for name in data.classes])[:, None] == np.array(names)
    matrix, column = data.class_attributes, {name: i for i, name in enumerate(data.text_names)}
    if matrix is None or names == data.text_names:
        return matrix
    return matrix[:, [column[name] for name in names]] if set(names) <= set(column) else None
