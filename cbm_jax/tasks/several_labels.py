"""Any number of labels an image. `y` is examples × labels of 1, 0 or `MISSING`."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.sparse import csr_array, diags_array
from scipy.special import expit

from cbm_jax.errors import CbmError, counted, some, warn
from cbm_jax.reasons import Reason
from cbm_jax.strata import rarest_label
from cbm_jax.tasks.explanation import Explanation
from cbm_jax.tasks.measures import MISSING, Measures, Rank, Reliability, Tally, label_results, rank
from cbm_jax.tasks.task import Calibration, FlipGoal, Task, clear_margin


@dataclass(frozen=True, kw_only=True)
class LabelExplanation(Explanation):
    """Of one of an image's several labels. It is `present` if `probability > threshold`."""

    threshold: float
    present: bool

    @property
    def text(self) -> str:
        figures = f"{self.probability:.1%}, threshold {self.threshold:.1%}"
        return f"{'' if self.present else 'not '}{self.label} ({figures})"

    @property
    def subject(self) -> Any:
        return self.label

    @property
    def affirms(self) -> bool:
        return self.present

    def flipped_text(self, label: Any) -> str:
        return f"not {label}" if self.present else str(label)


@dataclass(frozen=True, kw_only=True)
class MultilabelExplanation(LabelExplanation):
    """`each` label's explanation, in the order of `classes`.

    Its own fields are those of the label whose logit lies highest above its threshold.
    """

    each: tuple[LabelExplanation, ...] = field(repr=False)

    @property
    def labels(self) -> list[Any]:
        """Those that are present."""
        return [why.label for why in self.each if why.present]

    def itemised(self, asked: Any = None) -> list[tuple[Explanation, bool]]:
        """Each label, or just the one `asked` for. Those that are present come first."""
        in_full = {*self.labels, self.label, asked}
        each = sorted(self.each, key=lambda why: why.label not in in_full)
        return [(why, why.label in in_full) for why in each if asked in (None, why.label)]

    def map_reasons(self, change: Callable[[Reason], Reason]) -> Self:
        each = tuple(why.map_reasons(change) for why in self.each)
        return replace(super().map_reasons(change), each=each)


class SeveralLabels(Task):
    multilabel = True
    description = "several labels an image"
    noun, plural = "label", "labels"
    score = score_by_nec = "auroc"
    score_name, compared = "AUROC", ("auroc", "average_precision", "macro_f1")
    curve_title = "Test AUROC by NEC, mean over the labels"
    compares_classes, needs_a_bias = False, True

    def decoded(self, y: Any, classes: list[Any]) -> Any:
        """Decisions are true or false. Labels are 1, 0, or NaN if unknown."""
        return y if y.dtype == bool else np.where(y == MISSING, np.nan, y).astype(np.float32)

    def members(self, y: np.ndarray, classes: int) -> csr_array:
        return csr_array(y == 1).astype(int)

    def strata(self, y: np.ndarray) -> np.ndarray:
        return rarest_label(y == 1)

    def reindexed(self, y: np.ndarray, positions: np.ndarray, classes: int) -> np.ndarray:
        targets = np.full((len(y), classes), MISSING, np.int8)
        targets[:, positions[positions >= 0]] = y[:, positions >= 0]
        return targets

    def require_learnable(self, y: np.ndarray, val: np.ndarray, classes: list[Any]) -> None:
        if always := np.flatnonzero(~has_both_values(y)).tolist():
            raise CbmError(
                f"No training example is known to lack {some(classes[i] for i in always)}. Mark "
                "some with 0, or leave the label out."
            )
        if not has_both_values(val).any():
            raise CbmError(
                "No label is present in one validation image and absent in another, so no "
                "threshold can be chosen. Give more validation images."
            )

    def loss(self, logits: Any, y: Any) -> Any:
        """The mean over the labels of a sigmoid's cross-entropy. A missing label adds nothing."""
        losses = jax.nn.softplus(jnp.where(y == 1, -logits, logits))
        return jnp.where(y == MISSING, 0, losses).mean(axis=-1)

    def calibrate(self, logits: np.ndarray, y: np.ndarray, classes: list[Any]) -> Calibration:
        """Each label's threshold goes by its F1, and the probabilities by Platt's method."""
        if unseen := [classes[at] for at in np.flatnonzero(~has_both_values(y))]:
            warn(
                f"The validation images do not have both values of {some(unseen)}, so the "
                "threshold is left at one half. Give more validation images."
            )
        return Calibration(best_thresholds(logits, y), *_platt(logits.astype(float), y))

    def probabilities(self, logits: Any) -> Any:
        return jax.nn.sigmoid(logits) if isinstance(logits, jax.Array) else expit(logits)

    def threshold_probabilities(self, calibration: Calibration) -> np.ndarray:
        return expit(calibration(np.asarray(calibration.thresholds)).astype(float))

    def decide(self, margins: Any) -> Any:
        return margins > 0

    def explain(
        self, logits: np.ndarray, calibration: Calibration, of_class: Callable[[int], Explanation]
    ) -> Explanation:
        margins = logits - calibration.thresholds
        thresholds = self.threshold_probabilities(calibration).tolist()
        each = tuple(
            LabelExplanation(
                **vars(of_class(at)), threshold=threshold, present=bool(margins[at] > 0)
            )
            for at, threshold in enumerate(thresholds)
        )
        return MultilabelExplanation(**vars(each[margins.argmax()]), each=each)

    def explained(self, margins: np.ndarray) -> np.ndarray:
        return np.broadcast_to(np.arange(margins.shape[1]), margins.shape)

    def flip_goal(self, margins: np.ndarray, target: int | None) -> FlipGoal:
        """`target`, or any label, must cross its threshold, whether it is present or absent now."""
        chosen = np.arange(len(margins)) if target is None else [target]
        rows = diags_array(np.where(margins > 0, -1.0, 1.0), format="csr")[chosen]
        return FlipGoal(rows, abs(margins[chosen]) + clear_margin(margins), needs_all=False)

    def influence(self, margins: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """A concept's squared weights for the labels that are near their thresholds."""
        return (expit(margins) * expit(-margins)) @ weight**2

    def measure(
        self, logits: np.ndarray, y: np.ndarray, calibration: Calibration, classes: list[Any]
    ) -> Measures:
        margins, known = logits - calibration.thresholds, y != MISSING
        main, probability = self.main_measures(margins, y), expit(calibration(logits.astype(float)))
        threshold = self.threshold_probabilities(calibration)
        return Measures(
            accuracy=main["accuracy"],
            macro_f1=main["macro_f1"],
            auroc=main["auroc"],
            reliability=Reliability.of(probability[known], y[known] == 1),
            labels=label_results(
                classes, *_by_label(margins, y), known=known.sum(axis=0), threshold=threshold
            ),
        )

    def summarise(self, margins: np.ndarray) -> np.ndarray:
        return margins

    def main_measures(self, summaries: np.ndarray, y: np.ndarray) -> dict[str, float]:
        """Means over the labels; but the accuracy is over all known pairs of image and label."""
        if not has_both_values(y).any():
            raise CbmError(
                f"No label is present in one of these {len(y):,} images and absent in another, so "
                "nothing can be measured. Give more images."
            )
        ranks, tally = _by_label(summaries, y)
        _, auroc, average_precision = np.nanmean(ranks, axis=0).tolist()
        return {
            "accuracy": float(((summaries > 0) == y)[y != MISSING].mean()),
            "auroc": auroc,
            "average_precision": average_precision,
            "macro_f1": tally.macro_f1,
        }

    def aim(self, classes: int) -> str:
        return f"decides for each of {counted(classes, 'label')} whether the image has it"

    def outcome(self, score: float, images: int, using: str) -> str:
        return (
            f"On {counted(images, 'test image')} its AUROC is {score:.3f} {using}. That is how "
            "often it ranks an image with a label above one without, averaged over the labels: 1 "
            "is perfect, and 0.5 is chance."
        )

    def score_text(self, score: float) -> str:
        return f"{score:.3f}"

    def gap_text(self, gap: float) -> str:
        return self.score_text(gap)

    def subjects(self, classes: list[Any]) -> list[Any]:
        return classes


def has_both_values(targets: np.ndarray) -> np.ndarray:
    """For each label, whether some example has it and some example is known to lack it."""
    return (targets == 1).any(axis=0) & (targets == 0).any(axis=0)


def best_thresholds(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each label, the logit above which it is best called present, by F1.

    A label that lacks positive or negative images gets 0.
    """
    thresholds = np.zeros(targets.shape[1], np.float32)
    for label in np.flatnonzero(has_both_values(targets)):
        known = targets[:, label] != MISSING
        thresholds[label] = _best_threshold(logits[known, label], targets[known, label] == 1)
    return thresholds


def _best_threshold(logits: np.ndarray, present: np.ndarray) -> float:
    """Halfway between two neighbouring logits, or 1 below the lowest if all are best present."""
    levels, level_of = np.unique(logits, return_inverse=True)
    claimed = np.bincount(level_of)[::-1].cumsum()[::-1]
    hits = np.bincount(level_of, present)[::-1].cumsum()[::-1]
    best = int((hits / (claimed + present.sum())).argmax())
    if not best:
        return float(levels[0]) - 1
    below, above = levels[best - 1], levels[best]
    middle = (below + above) / 2
    return float(middle if middle < above else below)  # neighbouring floats have no middle


def _platt(logits: np.ndarray, y: np.ndarray) -> tuple[np.float32, np.ndarray]:
    """One scale, and a shift for each label that has both values, on Platt's softened labels."""
    positives, negatives = (y == 1).sum(axis=0), (y == 0).sum(axis=0)
    soft = np.where(y == 1, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    counts = (y != MISSING) & has_both_values(y)

    def loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        z = parameters[0] * logits + parameters[1:]
        residual = (expit(z) - soft) * counts
        gradient = np.append((residual * logits).sum(), residual.sum(axis=0))
        return float(((np.logaddexp(0, z) - soft * z) * counts).sum()), gradient

    start, bounds = np.eye(y.shape[1] + 1)[0], [(1e-2, 1e2), *[(None, None)] * y.shape[1]]
    scale, *shift = minimize(loss, start, jac=True, bounds=bounds).x
    return np.float32(scale), np.array(shift, np.float32)


def _by_label(margins: np.ndarray, y: np.ndarray) -> tuple[list[Rank], Tally]:
    """Each label's ranking and decisions, on the images where it is known."""
    known, present = y != MISSING, y == 1
    found = known & (margins > 0)
    ranks = [rank(z[k], p[k]) for z, p, k in zip(margins.T, present.T, known.T, strict=True)]
    return ranks, Tally(*(each.sum(axis=0) for each in (present, found, found & present)))
