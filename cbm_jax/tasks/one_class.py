"""The usual task: each image has exactly one class. `y` holds its position among the classes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # loads its slow `stats` on first use
from scipy.optimize import minimize_scalar
from scipy.sparse import csr_array, eye_array
from scipy.special import log_softmax, softmax

from cbm_jax.errors import CbmError, counted
from cbm_jax.tasks.explanation import Explanation
from cbm_jax.tasks.measures import Measures, Reliability, Tally, label_results, rank
from cbm_jax.tasks.task import Calibration, FlipGoal, Task, clear_margin

TOP = 5
_LOG_SCALES = (-5.0, 5.0)


class OneClass(Task):
    multilabel = False
    description = "one class an image"
    noun, plural = "class", "classes"
    score = score_name = "accuracy"
    score_by_nec, compared = "anec", ("accuracy",)
    curve_title = "Test accuracy by NEC (ANEC)"
    compares_classes, needs_a_bias = True, False

    def decoded(self, y: Any, classes: list[Any]) -> Any:
        labels = np.array(classes)
        if not isinstance(y, jax.core.Tracer):
            return labels[np.asarray(y)]
        if labels.dtype.kind == "U":
            raise CbmError(
                "The classes are text, which JAX cannot hold. Under jit or vmap, take "
                "model.logits(…).argmax(-1) and look the result up in model.classes."
            )
        return jnp.asarray(labels)[y]

    def members(self, y: np.ndarray, classes: int) -> csr_array:
        return csr_array((np.ones(len(y), int), (np.arange(len(y)), y)), (len(y), classes))

    def strata(self, y: np.ndarray) -> np.ndarray:
        return y

    def reindexed(self, y: np.ndarray, positions: np.ndarray, classes: int) -> np.ndarray:
        return positions[y]

    def require_learnable(self, y: np.ndarray, val: np.ndarray, classes: list[Any]) -> None:
        if len(classes) < 2:
            raise CbmError(f"The labels hold only one class, {classes[0]!r}. Two are needed.")

    def loss(self, logits: Any, y: Any) -> Any:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], axis=-1)[..., 0]

    def calibrate(self, logits: np.ndarray, y: np.ndarray, classes: list[Any]) -> Calibration:
        """One temperature (Guo et al. 2017).

        As in Platt's method, each label is doubted by one part in the number of examples plus two.
        Else a small validation split without an error would make every probability 1.
        """
        logits, doubt = logits.astype(float), 1 / (len(y) + 2)
        rivals = logits.copy()
        rivals[np.arange(len(y)), y] = -np.inf
        expected = (1 - doubt) * logits[np.arange(len(y)), y] + doubt * rivals.max(axis=1)

        def loss(log_scale: float) -> float:
            scale = np.exp(log_scale)
            return float((np.logaddexp.reduce(scale * logits, axis=1) - scale * expected).mean())

        best = minimize_scalar(loss, bounds=_LOG_SCALES, options={"xatol": 1e-3})
        return Calibration.none(len(classes))._replace(scale=np.float32(np.exp(best.x)))

    def probabilities(self, logits: Any) -> Any:
        return jax.nn.softmax(logits) if isinstance(logits, jax.Array) else softmax(logits, axis=-1)

    def decide(self, margins: Any) -> Any:
        return margins.argmax(axis=-1)

    def explain(
        self, logits: np.ndarray, calibration: Calibration, of_class: Callable[[int], Explanation]
    ) -> Explanation:
        return of_class(int(logits.argmax()))

    def explained(self, margins: np.ndarray) -> np.ndarray:
        return margins.argmax(axis=1, keepdims=True)

    def flip_goal(self, margins: np.ndarray, target: int | None) -> FlipGoal:
        """Any rival must pass the predicted class, or else `target` must pass every rival."""
        pivot = int(margins.argmax()) if target is None else target
        identity = eye_array(len(margins), format="csr")
        others = np.delete(np.arange(len(margins)), pivot)
        rows = identity[others] - identity[np.full(len(others), pivot)]
        rows = rows if target is None else -rows
        is_met = target == margins.argmax()  # however narrowly
        deficits = -(rows @ margins) + (0 if is_met else clear_margin(margins))
        return FlipGoal(rows, deficits, needs_all=target is not None)

    def influence(self, margins: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """The variance of a concept's weights over the likely classes."""
        probabilities = softmax(margins, axis=1)
        return probabilities @ weight**2 - (probabilities @ weight) ** 2

    def measure(
        self, logits: np.ndarray, y: np.ndarray, calibration: Calibration, classes: list[Any]
    ) -> Measures:
        predicted, count = logits.argmax(axis=1), len(classes)
        log_p = log_softmax(calibration(logits).astype(float), axis=1)
        tally = Tally.of(y, predicted, count)
        ranks = [rank(log_p[:, at], y == at) for at in range(count)]
        aucs = [each.auc for each in ranks if not np.isnan(each.auc)]
        return Measures(
            accuracy=tally.accuracy,
            balanced_accuracy=float(np.nanmean(tally.recall)),
            macro_f1=tally.macro_f1,
            top5_accuracy=top_accuracy(logits, y) if count > TOP else None,
            auroc=float(np.mean(aucs)) if aucs else None,
            reliability=Reliability.of(np.exp(log_p.max(axis=1)), predicted == y),
            labels=label_results(classes, ranks, tally, known=np.full(count, len(y))),
            confusion=np.bincount(y * count + predicted, minlength=count**2).reshape(count, count),
        )

    def summarise(self, margins: np.ndarray) -> np.ndarray:
        return self.decide(margins)

    def main_measures(self, summaries: np.ndarray, y: np.ndarray) -> dict[str, float]:
        return {"accuracy": float((summaries == y).mean())}

    def aim(self, classes: int) -> str:
        return f"chooses among {classes:,} classes"

    def outcome(self, score: float, images: int, using: str) -> str:
        right = f"{round(score * images):,} of {counted(images, 'test image')}"
        return f"It is right about {right} ({score:.1%}) {using}."

    def score_text(self, score: float) -> str:
        return f"{score:.1%}"

    def gap_text(self, gap: float) -> str:
        return f"{100 * gap:.1f} points"

    def interval(self, score: float, images: int) -> tuple[float, float]:
        """Wilson's."""
        test = scipy.stats.binomtest(round(score * images), images)
        low, high = test.proportion_ci(method="wilson")
        return float(low), float(high)


def top_accuracy(logits: np.ndarray, y: np.ndarray, top: int = TOP) -> float:
    """The share of rows whose class is among their `top` likeliest. Ties go to the earlier."""
    of_truth = logits[np.arange(len(y)), y][:, None]
    is_earlier = np.arange(logits.shape[1]) < y[:, None]
    ahead = (logits > of_truth) | ((logits == of_truth) & is_earlier)
    return float((ahead.sum(axis=1) < top).mean())
