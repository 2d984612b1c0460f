"""Heads that give an image several labels: their thresholds, explanations and figures."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import expit

from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.data.targets import has_both_values
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.metrics.decisions import contributing_concepts, keep_largest, negated_reasons
from cbm_jax.metrics.multilabel import LabelScores, best_thresholds
from cbm_jax.metrics.ranking import listed
from cbm_jax.models.base import Classifier
from cbm_jax.models.explanation import Explanation, LabelExplanation, MultilabelExplanation
from cbm_jax.models.results import HeadsEvaluation
from cbm_jax.models.sparse_parts import DecisionFigures

_BY_NEC = ("auroc", "average_precision", "macro_f1")


@dataclass(frozen=True, kw_only=True)
class LabelResult:
    """One label's figures, on the images where it is known. One that is undefined is `None`.

    Attributes:
        label: its name.
        known: how many images have it or are known to lack it.
        positives: how many have it.
        auroc: the area under its ROC curve.
        average_precision: the area under its curve of precision against recall.
        threshold: the probability above which it is predicted, which was chosen on validation.
        precision: at that threshold, as are `recall` and `f1`.
    """

    label: Any
    known: int
    positives: int
    auroc: float | None
    average_precision: float | None
    threshold: float
    precision: float | None
    recall: float | None
    f1: float | None


@dataclass(frozen=True, kw_only=True)
class MultilabelEvaluation(HeadsEvaluation):
    """Of a model that gives an image several labels.

    Here an accuracy is the share of the known labels that are decided rightly, which is high for
    any rare label. Sweeps and comparisons go by `auroc`, the mean over the labels, instead.

    Attributes:
        average_precision: of the default head, the mean over the labels.
        auroc_by_nec: with `average_precision_by_nec` and `macro_f1_by_nec`, those of every head.
        auroc_dense: that of the method's own dense head, if it has one.
        val_auroc_by_nec: on the validation data, if there was any.
        labels: the default head's figures for each label.
    """

    average_precision: float
    auroc_by_nec: dict[int, float]
    average_precision_by_nec: dict[int, float]
    macro_f1_by_nec: dict[int, float]
    auroc_dense: float | None
    val_auroc_by_nec: dict[int, float] = field(default_factory=dict)
    labels: list[LabelResult] = field(repr=False)

    def accuracy_json(self) -> Json:
        content = super().accuracy_json() | {"multilabel": True}
        for name in _BY_NEC:
            by_nec = {str(nec): value for nec, value in getattr(self, f"{name}_by_nec").items()}
            content |= {name: getattr(self, name), f"{name}_by_nec": by_nec}
        return content

    def test_json(self) -> Json:
        dense = {} if self.auroc_dense is None else {"auroc_dense": self.auroc_dense}
        return super().test_json() | dense | {"labels": [dict(vars(r)) for r in self.labels]}

    def figures(self) -> dict[str, float]:
        """A classifier's own figure is its mean AUROC."""
        auroc = {str(nec): value for nec, value in self.auroc_by_nec.items()}
        dense = {} if self.auroc_dense is None else {"dense": self.auroc_dense}
        precision = {f"average_precision_{n}": v for n, v in self.average_precision_by_nec.items()}
        return super().figures() | auroc | dense | precision

    def with_validation(self, validation: Self) -> Self:
        return replace(
            super().with_validation(validation), val_auroc_by_nec=validation.auroc_by_nec
        )

    def _training_json(self) -> Json:
        val = {str(nec): value for nec, value in self.val_auroc_by_nec.items()}
        return super()._training_json() | {"val_auroc_by_nec": val}


def even_odds(keys: Iterable[int | str], labels: int) -> dict[str, np.ndarray]:
    """Thresholds of one half for these heads, which stand until better ones are chosen."""
    return {str(key): np.zeros(labels, np.float32) for key in keys}


def chosen_thresholds(
    scores: Table, targets: np.ndarray, heads: Mapping[str, Classifier], labels: list[Any]
) -> dict[str, np.ndarray]:
    """For each head and label, the logit that gives the best F1 on these validation images."""
    if unseen := [labels[at] for at in np.flatnonzero(~has_both_values(targets))]:
        warn(
            f"The validation images do not have both values of {some(unseen)}, so the threshold "
            "is left at one half. Give more validation images."
        )
    return {key: best_thresholds(z, targets) for key, z in _logits(scores, heads).items()}


def explain_labels(by_label: list[Explanation], thresholds: np.ndarray) -> MultilabelExplanation:
    """From one image's explanation of each label's logit."""
    each = tuple(
        LabelExplanation(
            **vars(replace(why, probability=float(expit(why.logit)))),
            threshold=float(expit(float(threshold))),
            present=bool(why.logit > threshold),
        )
        for why, threshold in zip(by_label, thresholds, strict=True)
    )
    clearest = np.argmax([why.logit for why in each] - thresholds)
    return MultilabelExplanation(**vars(each[clearest]), each=each)


def label_figures(
    scores: Table, targets: np.ndarray, heads: Mapping[str, Classifier], key: str, labels: list[Any]
) -> tuple[DecisionFigures, Json]:
    """The figures that all heads have, and the fields that `MultilabelEvaluation` adds."""
    if not has_both_values(targets).any():
        raise CbmError(
            f"No label is present in one of these {len(targets):,} images and absent in another, "
            "so nothing can be measured. Give more images."
        )
    found = {
        name: LabelScores.of(logits, targets, heads[name].thresholds)
        for name, logits in _logits(scores, heads).items()
    }
    means = {name: each.means() for name, each in found.items()}
    fields: Json = {name: means[key][name] for name in _BY_NEC}
    for name in _BY_NEC:
        fields[f"{name}_by_nec"] = {int(k): row[name] for k, row in means.items() if k.isdecimal()}
    fields["auroc_dense"] = means["dense"]["auroc"] if "dense" in means else None
    fields["labels"] = _label_results(found[key], heads[key].thresholds, labels)
    accuracy = {name: row["accuracy"] for name, row in means.items()}
    return DecisionFigures(accuracy, *_decision_figures(scores, heads[key])), fields


def _logits(scores: Table, heads: Mapping[str, Classifier]) -> dict[str, np.ndarray]:
    batches = [[head.linear(batch) for head in heads.values()] for _, batch in scores.batches()]
    return dict(zip(heads, map(np.concatenate, zip(*batches, strict=True)), strict=True))


def _label_results(found: LabelScores, thresholds: Any, labels: list[Any]) -> list[LabelResult]:
    arrays = vars(found) | {"threshold": expit(thresholds.astype(float))}
    columns: Json = {name: listed(array) for name, array in arrays.items() if name != "right"}
    return [
        LabelResult(label=label, **{name: column[at] for name, column in columns.items()})
        for at, label in enumerate(labels)
    ]


def _decision_figures(scores: Table, head: Classifier) -> tuple[float, float, float]:
    """`top5_changed` is over all pairs of an image and a label; the others over those predicted."""
    weight = head.linear.weight
    shortened = head.linear._replace(weight=keep_largest(weight))
    sums = np.zeros(5, np.int64)
    for _, batch in scores.batches():
        present = head.linear(batch) > head.thresholds
        sums[:2] += ((shortened(batch) > head.thresholds) != present).sum(), present.sum()
        for label in np.flatnonzero(present.any(axis=0)):
            pair = batch[present[:, label]], weight[label]
            sums[2:] += contributing_concepts(*pair).sum(), *negated_reasons(*pair)
    changed, predicted, contributing, negated, reasons = sums.tolist()
    pairs = len(scores) * len(weight)
    return changed / pairs, contributing / max(predicted, 1), negated / max(reasons, 1)
