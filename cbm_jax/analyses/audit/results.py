"""What an audit finds. `Audit.to_json` gives what a run's `audit.json` holds."""

from dataclasses import asdict, dataclass, field
from typing import Any

from cbm_jax.analyses.audit.hiding import HidingTest
from cbm_jax.data.origin import Json
from cbm_jax.metrics.leakage import Verdict


@dataclass(frozen=True, kw_only=True)
class ComparedAccuracy:
    """A test accuracy with its 95% bootstrap interval.

    Attributes:
        nec: of the head that was tested, or the level of a gated model.
        gap: for a control, how far the audited model is above it, paired by image.
    """

    nec: int | str
    accuracy: float
    interval: list[float]
    gap: float | None = None
    gap_interval: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class ConceptFinding:
    """Whether one concept's score says anything that the class does not.

    Attributes:
        class_variance: the share of the score's variance that the class alone explains.
        within_class_auc: how often an image with the concept outscores one of its class without.
        standard_error: of that AUC.
        labelled: how many held-out images have a label of the concept.
        pairs: how many pairs of images the AUC is over.
        weight_share: the concept's share of the classifier's absolute weights.
    """

    concept: str
    class_variance: float | None
    within_class_auc: float | None
    standard_error: float | None
    labelled: int
    pairs: int
    verdict: Verdict
    weight_share: float


@dataclass(frozen=True, kw_only=True)
class LabelSource:
    """The labels that the concepts were judged by.

    Attributes:
        entry: their name in a store.
        model: the detector that gave them, or `None` if people did.
        prompts: whether the detector was asked about the `"class"`'s concepts, or `"all"`.
        images: how many of the `held_out` images have any label.
    """

    entry: str | None
    model: str | None
    prompts: str | None
    images: int
    held_out: int


@dataclass(frozen=True, kw_only=True)
class DetectorQuality:
    """The detector's labels at one threshold, against the true ones."""

    threshold: float
    precision: float | None
    recall: float


@dataclass(frozen=True, kw_only=True)
class Leakage:
    """What the scores say beyond their concepts, by the test images' true labels.

    Attributes:
        ctl: the information that a score has about the class, beyond what its true label has.
        icl: likewise about another concept. Both are means over the 100 most used concepts.
        on_true_concepts: the accuracy of a head that is fitted on true labels, and is given them.
        on_predicted_concepts: that of the same head, given the model's probabilities instead. This
            is the true-concept test. It needs true labels of the training images.
    """

    ctl: float
    icl: float
    on_true_concepts: float | None = None
    on_predicted_concepts: float | None = None


@dataclass(frozen=True, kw_only=True)
class SoleConcept:
    """A `concept` that gives the class `label` this `share` of its lead over its usual logit."""

    concept: str
    label: Any
    share: float


@dataclass(frozen=True, kw_only=True)
class Audit:
    """The result of `audit`.

    Attributes:
        verdict: the findings in plain sentences.
        nec: of the head that was audited, or `None` for a gated model.
        classifier: that NEC as text, or the level of a gated model.
        title: what that classifier is shown as.
        ncc: the mean number of concepts that make up 95% of a head's decision.
        anec: by classifier, the accuracy of the `"model"` and of each control.
        concepts: a finding for each concept.
        weights_by_class: each class with its number of non-zero weights.
        classes_without_concept: those that are chosen by their bias alone.
        has_concepts: whether the model's outputs are named concepts, unlike a baseline's.
        can_locate: whether the model has maps of where its concepts are.
        label_source: what the concept layer learnt from: a value of `train.labels`, or `"given"`.
        hiding: whether hiding a concept's place lowers its score most, if that was tested.
        leakage: what the scores say beyond their concepts, if there are true labels to tell.
        sole_concepts: those that decide a class almost alone, as a shortcut would.
    """

    verdict: list[str] = field(default_factory=list)
    method: str
    nec: int | None
    classifier: str
    title: str = ""
    ncc: float | None
    anec: dict[str, dict[str, ComparedAccuracy]] = field(repr=False)
    labels: LabelSource | None
    concepts: list[ConceptFinding] = field(repr=False)
    weights_by_class: list[tuple[Any, int]] = field(repr=False)
    classes_without_concept: list[Any]
    detector: list[DetectorQuality] = field(repr=False)
    has_concepts: bool = True
    can_locate: bool = False
    label_source: str | None = None
    hiding: HidingTest | None = None
    leakage: Leakage | None = None
    sole_concepts: list[SoleConcept] = field(default_factory=list)

    def to_json(self) -> Json:
        content = asdict(self)
        for row in content["anec"].values():
            del row["model"]["gap"], row["model"]["gap_interval"]
        return content
