"""How well a model does on some data. `to_json` gives what a run's `metrics.json` holds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from cbm_jax.data.origin import Json

ConceptColumns = dict[str, list[float | None]]
"""Figures by name, each with a value for every concept, or `None` where it is undefined."""


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The test accuracy of a dense linear probe on the model's inputs, and its penalty λ.

    The other figures are for several labels an image, as in `MultilabelEvaluation`.
    """

    accuracy: float
    lam: float
    auroc: float | None = None
    average_precision: float | None = None
    macro_f1: float | None = None


@dataclass(frozen=True, kw_only=True)
class Baselines:
    """What a model's accuracy is to be read against.

    Attributes:
        probe: the accuracy without a bottleneck.
        random: that of a concept layer of noise under the same heads, where NEC applies.
        random_correct: for each head of that layer, 1 for a test image that it gets right, else 0.
    """

    probe: ProbeResult
    random: "HeadsEvaluation | None" = None
    random_correct: dict[str, np.ndarray] = field(default_factory=dict, repr=False, compare=False)

    def to_json(self) -> Json:
        random = {"random": self.random.accuracy_json()} if self.random else {}
        return random | {"probe": {k: v for k, v in vars(self.probe).items() if v is not None}}


@dataclass(frozen=True, kw_only=True)
class Faithfulness:
    """A model's concepts against true labels. A figure is `None` where it is undefined.

    Attributes:
        images: how many have a true label.
        concepts: how many of the model's have one.
        auc: how often an image with a concept outscores one without; the mean over concepts.
        within_class_auc: the same among images of one class.
        true_evidence: of the positive contributions to the predicted class by concepts with a
            positive score, the share that rests on a true concept.
        true_believed_evidence: the same of just the concepts with a probability above one half.
        pointing: the share of the true concepts that the model places rightly.
        pointing_centre: what always pointing at the centre would get.
        by_concept: the two AUCs of each concept.
    """

    images: int
    concepts: int
    auc: float | None
    within_class_auc: float | None
    true_evidence: float | None
    true_believed_evidence: float | None
    pointing: float | None
    pointing_centre: float | None
    by_concept: ConceptColumns = field(repr=False)

    def to_json(self) -> Json:
        return {name: value for name, value in vars(self).items() if name != "by_concept"}


@dataclass(frozen=True, kw_only=True)
class AttributeScore:
    """Of a group of concepts, or of a lone concept, whose two values are present and absent.

    Attributes:
        name: of the group or the concept.
        values: how many it has.
        labelled: how many images have a true label of it.
        accuracy: the share of those whose value is predicted rightly.
        macro_f1: the mean F1 of the values that occur or are predicted.
    """

    name: str
    values: int
    labelled: int
    accuracy: float
    macro_f1: float


@dataclass(frozen=True, kw_only=True)
class AttributeScores:
    """`each` concept or group against its true labels, and the means over them."""

    each: list[AttributeScore] = field(repr=False)

    @property
    def accuracy(self) -> float:
        return float(np.mean([score.accuracy for score in self.each]))

    @property
    def macro_f1(self) -> float:
        return float(np.mean([score.macro_f1 for score in self.each]))

    def to_json(self) -> Json:
        each = [dict(vars(score)) for score in self.each]
        return {"accuracy": self.accuracy, "macro_f1": self.macro_f1, "each": each}


@dataclass(frozen=True, kw_only=True)
class Evaluation(ABC):
    """The result of `evaluate`. Accuracies and shares are fractions.

    Attributes:
        method: the one that trained the model.
        accuracy: of the default head, or of a gated model's first level.
        balanced_accuracy: of the same classifier, the mean over the classes of their recall.
        macro_f1: likewise of their F1.
        top5_accuracy: how often the class is among the five likeliest, if there are more classes.
        auroc: the mean over the classes of the area under the ROC curve, each against the rest.
        attributes: each concept's or group's accuracy and macro F1, if the data has true labels.
        images: how many each split has.
        baselines: if they were asked for.
        faithfulness: if the data has true labels of the model's concepts.
        label_source: what the concept layer learnt from, and so what `val_auc` is against.
        by_concept: figures such as `val_auc`, each with a value for every concept.
    """

    method: str
    accuracy: float
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    top5_accuracy: float | None = None
    auroc: float | None = None
    attributes: AttributeScores | None = None
    images: dict[str, int]
    baselines: Baselines | None = None
    faithfulness: Faithfulness | None = None
    label_source: str | None = None
    by_concept: ConceptColumns = field(default_factory=dict, repr=False)

    def to_json(self) -> Json:
        """The content of `metrics.json`."""
        content = {"method": self.method, **self.test_json(), **self.task_json()}
        content["images"] = self.images
        if self.attributes:
            content["attributes"] = self.attributes.to_json()
        baselines = {"baselines": self.baselines.to_json()} if self.baselines else {}
        if self.faithfulness:
            content["faithfulness"] = self.faithfulness.to_json()
        if self.label_source:
            content["label_source"] = self.label_source
        return content | self._training_json() | baselines

    def task_json(self) -> Json:
        """The figures that go with `accuracy`, where they apply."""
        names = ("balanced_accuracy", "macro_f1", "top5_accuracy", "auroc")
        return {name: value for name in names if (value := getattr(self, name)) is not None}

    @abstractmethod
    def test_json(self) -> Json:
        """Just the part of `to_json` that was measured on the test data."""

    @abstractmethod
    def figures(self) -> dict[str, float]:
        """Every number by name. An accuracy goes by its classifier, as in `"5"` or `"low"`."""

    @abstractmethod
    def with_validation(self, validation: Self) -> Self:
        """This result, together with the same model's on the validation data."""

    @abstractmethod
    def _training_json(self) -> Json: ...


@dataclass(frozen=True, kw_only=True)
class HeadsEvaluation(Evaluation):
    """The evaluation of a model with sparse heads.

    Attributes:
        nec: that of the default head, which `accuracy` and the figures on decisions are about.
        anec: the accuracy at each NEC.
        anec_avg: the mean over the NECs that were asked for, or `None` if one was not reached.
        unreached: those NECs.
        variant: the options that set the heads apart from the paper's, such as `"refit"`.
        heads: for each NEC, how its head was solved.
        accuracy_dense: that of the method's own dense head, if it has one.
        top5_changed: the share of decisions that change if a class keeps its 5 largest weights.
        not_reasons: the share of the top 5 reasons that are the absence of a concept.
        ncc: the mean number of concepts that make up 95% of a decision.
        val_anec: the validation accuracy at each NEC, if there was validation data.
        concept_count: how many concepts the model has.
    """

    nec: int
    anec: dict[int, float]
    anec_avg: float | None
    unreached: list[int]
    variant: list[str]
    heads: dict[int, Json] = field(repr=False)
    accuracy_dense: float | None
    top5_changed: float
    not_reasons: float
    ncc: float
    val_anec: dict[int, float] = field(default_factory=dict)
    concept_count: int

    @property
    def concepts(self) -> dict[str, float | None]:
        """The `count` of concepts, and the mean over them of each figure in `by_concept`."""
        means: dict[str, float | None] = {"count": self.concept_count}
        for name, values in self.by_concept.items():
            if "positives" not in name and not name.startswith("true_"):
                known = [value for value in values if value is not None]
                means[name] = float(np.mean(known)) if known else None
        return means

    def accuracy_json(self) -> Json:
        """The part of `to_json` that any set of heads has."""
        return {
            "accuracy": self.accuracy,
            "nec": self.nec,
            "anec": _text_keys(self.anec),
            "anec_avg": self.anec_avg,
            "unreached": self.unreached,
            "variant": self.variant,
            "heads": _text_keys(self.heads),
        }

    def test_json(self) -> Json:
        dense = {} if self.accuracy_dense is None else {"accuracy_dense": self.accuracy_dense}
        return self.accuracy_json() | dense | self._decision_figures()

    def figures(self) -> dict[str, float]:
        dense = {} if self.accuracy_dense is None else {"dense": self.accuracy_dense}
        return _text_keys(self.anec) | dense | self._decision_figures()

    def with_validation(self, validation: Self) -> Self:
        return replace(self, val_anec=validation.anec)

    def _training_json(self) -> Json:
        return {"val_anec": _text_keys(self.val_anec), "concepts": self.concepts}

    def _decision_figures(self) -> dict[str, float]:
        return {"top5_changed": self.top5_changed, "ncc": self.ncc, "not_reasons": self.not_reasons}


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

    def test_json(self) -> Json:
        named = {f"accuracy_{k}" if k in self.levels else k: v for k, v in self.figures().items()}
        return {"accuracy": self.accuracy, "levels": list(self.levels), **named}

    def figures(self) -> dict[str, float]:
        return {
            level if name == "accuracy" else f"{name}_{level}": value
            for level, result in self.levels.items()
            for name, value in vars(result).items()
            if value is not None
        }

    def with_validation(self, validation: Self) -> Self:
        return replace(self, val=validation)

    def _training_json(self) -> Json:
        val = self.val.test_json() if self.val else None
        held = {"val": val, "kl_weights": self.kl_weights, "search": self.search}
        return {name: value for name, value in held.items() if value is not None}


def _text_keys(by_nec: Mapping[int, Any]) -> Json:
    return {str(nec): value for nec, value in by_nec.items()}
