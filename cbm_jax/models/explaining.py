"""From a batch of images to their explanations, for a model of any family."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from scipy.special import expit, log_expit, softmax

from cbm_jax.errors import CbmError
from cbm_jax.models.batch import Batch
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.interventions import OFF, Interventions, Values, by_concept
from cbm_jax.models.names import class_position, positions
from cbm_jax.reasons import Reason, ranked_reasons
from cbm_jax.tasks.explanation import Correction, Explanation

if TYPE_CHECKING:
    from cbm_jax.models.model import Model
    from cbm_jax.models.records import Classifier

RUNNER_UP = "runner-up"


@dataclass(frozen=True, eq=False)
class _Sum:
    """One logit of one image, or the gap between two, as the sum that it is."""

    logit: float
    scores: np.ndarray  # for each concept, as are the next two
    weights: np.ndarray
    contributions: np.ndarray
    bias: float
    shifts: dict[str, float]  # of the corrections that were taken as evidence

    def __sub__(self, other: "_Sum") -> "_Sum":
        return _Sum(
            self.logit - other.logit,
            self.scores,
            self.weights - other.weights,
            self.contributions - other.contributions,
            self.bias - other.bias,
            {name: shift - other.shifts[name] for name, shift in self.shifts.items()},
        )

    @property
    def residual(self) -> float:
        return self.logit - self.contributions.sum() - self.bias - sum(self.shifts.values())


@dataclass(frozen=True, eq=False)
class Explainer:
    """One call of `Model.explain`: what was asked, and how each batch is answered."""

    model: "Model"
    key: str
    classifier: "Classifier"
    top: int
    values: dict[str, Any]
    interventions: Interventions
    shifts: dict[str, np.ndarray]  # if the values are evidence, what each adds to the logits
    versus: int | str | None  # a class by its position, or `RUNNER_UP`

    @classmethod
    def of(
        cls,
        model: "Model",
        key: str,
        top: int,
        values: Values,
        evidence: Evidence | None,
        versus: Any,
    ) -> "Explainer":
        if top < 0:
            raise CbmError(f"top must be at least 0, but is {top}.")
        if versus is not None:
            model.task.require_one_class("Setting one class against another")
            is_class = versus != RUNNER_UP or RUNNER_UP in model.classes
            versus = class_position(versus, model.classes) if is_class else RUNNER_UP
        classifier = model.classifiers[key]
        classifier = classifier._replace(linear=jax.device_get(classifier.linear))
        asked = by_concept(values, model.names), *model.corrections(values, evidence)
        return cls(model, key, classifier, top, *asked, versus)

    @property
    def classes_an_image(self) -> int:
        return self.model.task.explained(np.zeros((1, len(self.model.classes)))).shape[1]

    def explain(self, batch: Batch) -> list[Explanation]:
        model, calibration = self.model, jax.device_get(self.model.calibration(self.key))
        logits = sum(self.shifts.values(), batch.decide(self.key, self.interventions).logits)
        classes = model.task.explained(logits - calibration.thresholds)
        if self.versus is not None:
            classes = np.column_stack([classes, self._rivals(logits)])
        scores, weights = batch.terms(self.key, classes, self.interventions)
        probabilities = model.task.probabilities(calibration(logits.astype(float)))
        beliefs, unfamiliar = self._beliefs(batch), self._unfamiliar(batch)

        def as_sum(row: int, label: int) -> _Sum:
            at = row, int((classes[row] == label).argmax())
            return _Sum(
                float(logits[row, label]),
                scores[at],
                weights[at],
                scores[at].astype(float) * weights[at],
                float(self.classifier.linear.bias[label]),
                {name: float(shift[label]) for name, shift in self.shifts.items()},
            )

        def of_class(row: int, label: int) -> Explanation:
            rival = None if self.versus is None else int(classes[row, 1])
            total = as_sum(row, label) if rival is None else as_sum(row, label) - as_sum(row, rival)
            reasons, remainder = self._reasons(total, beliefs[row])
            return Explanation(
                label=model.classes[label],
                probability=float(probabilities[row, label]),
                logit=total.logit,
                reasons=reasons,
                remainder=remainder,
                bias=total.bias,
                residual=float(total.residual) if self.classifier.has_residual else 0.0,
                corrections=tuple(self._correction(name, total) for name in self.values),
                versus=None if rival is None else model.classes[rival],
                unfamiliar=unfamiliar[row],
            )

        return [
            model.task.explain(logits[row], calibration, partial(of_class, row))
            for row in range(len(batch))
        ]

    def _rivals(self, logits: np.ndarray) -> np.ndarray:
        best, runner_up = np.argsort(-logits, axis=1, kind="stable")[:, :2].T
        if isinstance(self.versus, int):
            return np.where(best == self.versus, runner_up, self.versus)
        return runner_up

    def _unfamiliar(self, batch: Batch) -> list[Any]:
        if (familiarity := jax.device_get(self.model.familiarity)) is None:
            return [None] * len(batch)
        return familiarity.is_unfamiliar(next(iter(batch.inputs.values()))).tolist()

    def _beliefs(self, batch: Batch) -> np.ndarray:
        """Each concept's probability once the values are set, or NaN where it has none."""
        states, scores = (each[self.classifier.columns] for each in self.interventions)
        if not self.model.has_probabilities:
            return np.full((len(batch), len(states)), np.nan)
        logits = batch.concept_logits(self.key).astype(float)
        beliefs = np.where(np.isnan(scores), expit(logits), np.nan)
        for group in self.model.names.groups:  # what is ruled out leaves its share to the rest
            at = group.positions(self.model.concepts)
            log_p = np.where(states[at] == OFF, -np.inf, log_expit(logits[:, at]))
            beliefs[:, at] = softmax(log_p, axis=1)
        return np.where(states == 0, beliefs, states > 0)

    def _reasons(self, total: _Sum, beliefs: np.ndarray) -> tuple[tuple[Reason, ...], float]:
        names = self.model.names.concepts[self.classifier.columns]
        groups = ((g.name, g.positions(names), g.values) for g in self.model.names.groups)
        terms = total.scores, total.weights, total.contributions
        return ranked_reasons(names, groups, *terms, beliefs, self.top)

    def _correction(self, name: str, total: _Sum) -> Correction:
        """A concept of another classifier has no weight here, but may act on this one's."""
        names, value, columns = self.model.names, self.values[name], self.classifier.columns
        weights, is_weighed = np.zeros(len(names.concepts)), np.ones(len(names.concepts), bool)
        weights[columns] = total.weights
        is_weighed[columns] = self.classifier.linear.weight.any(axis=0)
        at = positions(name, names.concepts)
        groups = (group.positions(names.concepts) for group in names.groups)
        rivals = [k for members in groups if at[0] in members for k in members if k != at[0]]
        return Correction(
            concept=name,
            value=bool(value) if isinstance(value, bool | np.bool_) else float(value),
            weight=float(weights[at].sum() - (weights[rivals].mean() if rivals else 0)),
            has_weight=bool(is_weighed[at + rivals].any()),
            shift=total.shifts.get(name),
        )
