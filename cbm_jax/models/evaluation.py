"""How well a model does on some data. `to_json` gives what a run's `metrics.json` holds."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from cbm_jax.data.origin import Json
from cbm_jax.tasks import Task
from cbm_jax.tasks.measures import Measures

ConceptColumns = dict[str, list[float | None]]
"""Figures by name, each with a value for every concept, or `None` where it is undefined."""


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """The test accuracy of a dense linear probe on the model's inputs, and its penalty λ.

    The other figures are for several labels an image, as in `Evaluation`.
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
    random: "Evaluation | None" = None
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
        true_support: of all positive contributions to that class, those of absent concepts
            included, the share that rests on a concept which the model believes and which is true.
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
    true_support: float | None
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
        return {"accuracy": self.accuracy, "macro_f1": self.macro_f1} | asdict(self)


@dataclass(frozen=True, kw_only=True)
class ConfusedPair:
    """Two `classes` that no concept's score tells apart, and how many `images` were mixed up."""

    classes: tuple[Any, Any]
    images: int


@dataclass(frozen=True, kw_only=True)
class GroupAccuracy:
    """The `accuracy` on the `images` of one `group`, such as a patient or a hospital."""

    group: Any
    images: int
    accuracy: float


@dataclass(frozen=True, kw_only=True)
class Evaluation(Measures):
    """The result of `evaluate`. Accuracies and shares are fractions.

    With several labels an image, an accuracy is the share of the known labels that are decided
    rightly, which is high for any rare label. Sweeps and comparisons then go by `auroc`.

    Attributes:
        method: the one that trained the model.
        classifier: the key of the one that the figures are about, unless they say otherwise: the
            default head, or a gated model's first level.
        accuracy: the share of the decisions that are right.
        balanced_accuracy: the mean over the classes of their recall.
        macro_f1: likewise of their F1.
        top5_accuracy: how often the class is among the five likeliest, if there are more classes.
        auroc: the mean over the classes of the area under the ROC curve, each against the rest.
        reliability: how often the decisions of each confidence came true.
        labels: the figures of each class or label.
        confusion: true classes × predicted classes, the number of images. Only for one class an
            image.
        confused_pairs: classes that are taken for each other in a tenth of their images, and
            between which no concept's mean score differs by 1.2 deviations. They need another.
        worst_group: the one with the lowest accuracy, if the data has `groups`.
        titles: what each classifier is shown as, by its key.
        by_classifier: the main measures of every classifier, by its key.
        val_by_classifier: the same on the validation data, if there was any.
        ncc: the mean number of concepts that make up 95% of a decision.
        not_reasons: the share of the top 5 reasons that are the absence of a concept.
        top5_changed: the share of decisions that change if a class keeps its 5 largest weights.
            Only for a sparse head.
        residual_share: how much of a decision bypasses the concepts, if any can: the size of the
            residual, over that plus the sizes of the concepts' contributions.
        variant: what sets the model's heads apart from those of the VLG-CBM paper, such as
            `"refit"`. With any, the accuracy at a NEC is not the paper's ANEC.
        converged: whether every sparse head met its tolerance.
        attributes: each concept's or group's accuracy and macro F1, if the data has true labels.
        images: how many each split has.
        baselines: if they were asked for.
        faithfulness: if the data has true labels of the model's concepts.
        label_source: what the concept layer learnt from, and so what `val_auc` is against.
        by_concept: figures such as `val_auc`, each with a value for every concept.
    """

    method: str
    task: Task = field(repr=False)
    classifier: str
    confused_pairs: list[ConfusedPair] = field(repr=False)
    worst_group: GroupAccuracy | None
    titles: dict[str, str] = field(repr=False)
    by_classifier: dict[str, dict[str, float]] = field(repr=False)
    val_by_classifier: dict[str, dict[str, float]] = field(default_factory=dict, repr=False)
    ncc: float
    not_reasons: float
    top5_changed: float | None
    residual_share: float | None
    variant: list[str]
    converged: bool = field(repr=False)
    attributes: AttributeScores | None = None
    images: dict[str, int]
    baselines: Baselines | None = None
    faithfulness: Faithfulness | None = None
    label_source: str | None = None
    by_concept: ConceptColumns = field(default_factory=dict, repr=False)

    @property
    def calibration_error(self) -> float:
        """The mean gap between the confidence of decisions and their accuracy (ECE)."""
        return self.reliability.error

    def by_nec(self, measure: str, *, val: bool = False) -> dict[int, float]:
        """A measure, such as `"accuracy"`, of each classifier that has a NEC."""
        held = self.val_by_classifier if val else self.by_classifier
        return {int(key): found[measure] for key, found in held.items() if key.isdecimal()}

    def figures(self) -> dict[str, float]:
        """The numbers that tables compare. A classifier's score goes by its key, as in `"5"`."""
        scores = {key: found[self.task.score] for key, found in self.by_classifier.items()}
        return scores | self._known("top5_changed", "ncc", "not_reasons", "residual_share")

    def with_validation(self, validation: Self) -> Self:
        """This result, together with the same model's on the validation data."""
        return replace(self, val_by_classifier=validation.by_classifier)

    def to_json(self) -> Json:
        """The content of `metrics.json`."""
        parts = {name: getattr(self, name) for name in ("attributes", "faithfulness", "baselines")}
        return (
            {"method": self.method, **self.test_json(), "images": self.images}
            | {name: part.to_json() for name, part in parts.items() if part}
            | self._known("label_source")
            | self._training_json()
        )

    def test_json(self) -> Json:
        """Just the part of `to_json` that was measured on the test data."""
        measures = self._known(
            *("balanced_accuracy", "macro_f1", "top5_accuracy", "auroc", "calibration_error"),
            *("top5_changed", "ncc", "not_reasons", "residual_share"),
        )
        details: Json = {
            "reliability": asdict(self.reliability),
            "labels": [*map(asdict, self.labels)],
            "confused_pairs": [*map(asdict, self.confused_pairs)],
        }
        if self.confusion is not None:  # most pairs of many classes are never confused
            cells = np.argwhere(self.confusion).tolist()
            details["confusion"] = [[*cell, int(self.confusion[*cell])] for cell in cells]
        if self.worst_group:
            details["worst_group"] = asdict(self.worst_group)
        return self.accuracy_json() | measures | details

    def accuracy_json(self) -> Json:
        """The part of `to_json` that a baseline has too."""
        names = ("accuracy", "classifier", "titles", "by_classifier", "variant")
        return self._known(*names) | {"multilabel": self.task.multilabel}

    def _training_json(self) -> Json:
        return {"val_by_classifier": self.val_by_classifier}

    def _known(self, *names: str) -> Json:
        return {name: value for name in names if (value := getattr(self, name)) is not None}
