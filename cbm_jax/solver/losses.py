"""The losses that the solver can minimise. A new kind of target is one new subclass of `Loss`.

Logits are classes × rows. In targets and weights too the rows are the last axis, along which the
weights add up to one. The methods that take logits take NumPy and JAX arrays alike.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from cbm_jax.data.checks import column_names, encode_labels
from cbm_jax.errors import CbmError, some
from cbm_jax.solver.arrays import AnyArray, namespace
from cbm_jax.solver.inputs import ClassWeight, class_factors, label_matrix
from cbm_jax.strata import rarest_label


class Targets(NamedTuple):
    """The user's labels, as a loss has read them."""

    classes: np.ndarray  # what each row of a head's weights stands for
    values: np.ndarray
    weights: np.ndarray  # shaped like the values, and of any total


class Loss(ABC):
    """A kind of target: a convex function of each row's logits, and all that follows from it.

    The methods that are not abstract suit targets and weights that are classes × rows.
    """

    kernel: ClassVar[str | None]
    """The loss's name in the native kernels. Without one, XLA runs its passes on a CPU too."""

    def __init_subclass__(cls, kernel: str | None = None) -> None:
        cls.kernel = kernel  # never inherited, as a subclass is another function
        jax.tree_util.register_static(cls)

    def __eq__(self, other: object) -> bool:
        """Equal losses share their compiled code."""
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(type(self))

    @abstractmethod
    def read(self, y: Any, row_weights: np.ndarray, class_weight: ClassWeight) -> Targets:
        """Check the user's `y`, and put it into the form that the other methods take."""

    @abstractmethod
    def value_and_residual(
        self, logits: AnyArray, targets: AnyArray, weights: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        """The weighted loss, and its derivative in each logit."""

    @abstractmethod
    def variances(self, logits: AnyArray, weights: AnyArray) -> AnyArray:
        """The weighted loss's second derivative in each logit, or a bound on it."""

    @abstractmethod
    def null_bias(self, frequencies: AnyArray) -> AnyArray:
        """The best bias when every weight is zero."""

    @abstractmethod
    def probabilities(self, logits: AnyArray) -> AnyArray:
        """What the logits expect of each class's target."""

    @abstractmethod
    def decide(self, logits: AnyArray) -> AnyArray:
        """The answers, in the form of the targets."""

    def as_labels(self, decisions: AnyArray, classes: np.ndarray) -> AnyArray:
        """Decisions with their rows first, in the form of the user's `y`."""
        return decisions

    def errors(self, logits: AnyArray, targets: AnyArray) -> AnyArray:
        """How wrong each decision is."""
        return abs(self.decide(logits) - targets)

    def frequencies(self, targets: AnyArray, weights: AnyArray, classes: int) -> AnyArray:
        """The weighted mean of each class's target: the share of the rows that have it."""
        return (targets * weights).sum(axis=1)

    def bias_hessian(self, logits: AnyArray, weights: AnyArray) -> AnyArray:
        """The second derivatives in the biases, made invertible where they cannot be."""
        return namespace(logits).diag(self.variances(logits, weights).sum(axis=1))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """For each row, the class that folds and samples keep in proportion."""
        return np.zeros(targets.shape[-1], int)

    def indispensable(
        self, targets: np.ndarray, weights: np.ndarray, kept: np.ndarray
    ) -> np.ndarray:
        """Marks the rows that must join those `kept`, or else the loss would have no minimum."""
        return np.zeros_like(kept)


class Softmax(Loss, kernel="softmax"):
    """The cross-entropy of one class a row. Targets are class indices, with one weight a row."""

    def read(self, y: Any, row_weights: np.ndarray, class_weight: ClassWeight) -> Targets:
        classes, labels = encode_labels(y, len(row_weights))
        if len(classes) < 2:
            raise CbmError(f"y holds only one class, {classes.tolist()[0]!r}. Two are needed.")
        totals = np.bincount(labels, row_weights)
        factors = class_factors(class_weight, classes, 1 / np.where(totals > 0, totals, 1))
        if empty := classes[totals * factors == 0].tolist():
            raise CbmError(f"Every row of class {some(empty)} has zero weight. Drop those rows.")
        return Targets(classes, labels, row_weights * factors[labels])

    def value_and_residual(
        self, logits: AnyArray, targets: AnyArray, weights: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        # Both are built from the wrong classes' mass and not from 1 − p, which float32 rounds to
        # zero on the well-separated rows that decide the end of a path.
        xp = namespace(logits)
        is_label = xp.arange(len(logits))[:, None] == targets
        below_top = logits - logits.max(axis=0)
        margin = xp.where(is_label, below_top, 0).sum(axis=0)
        wrong = xp.where(is_label, 0, xp.exp(below_top))
        wrong_mass = wrong.sum(axis=0)
        excess = xp.expm1(margin) + wrong_mass  # the softmax's denominator, less one
        value = (weights * (xp.log1p(excess) - margin)).sum()
        return value, xp.where(is_label, -wrong_mass, wrong) * (weights / (1 + excess))

    def variances(self, logits: AnyArray, weights: AnyArray) -> AnyArray:
        p = self.probabilities(logits)
        return weights * p * (1 - p)

    def null_bias(self, frequencies: AnyArray) -> AnyArray:
        log_odds = namespace(frequencies).log(frequencies)
        return log_odds - log_odds.mean()

    def probabilities(self, logits: AnyArray) -> AnyArray:
        odds = namespace(logits).exp(logits - logits.max(axis=0))
        return odds / odds.sum(axis=0)

    def decide(self, logits: AnyArray) -> AnyArray:
        return logits.argmax(axis=0)

    def as_labels(self, decisions: AnyArray, classes: np.ndarray) -> AnyArray:
        if classes.dtype.kind in "biu" and -(2**31) <= classes.min() <= classes.max() < 2**31:
            return namespace(decisions).asarray(classes)[decisions]
        if isinstance(decisions, jax.core.Tracer):
            raise CbmError(
                "JAX cannot hold these labels. Inside jit or vmap, take logits(X).argmax(-1), "
                "which indexes `classes`."
            )
        return classes[np.asarray(decisions)]

    def errors(self, logits: AnyArray, targets: AnyArray) -> AnyArray:
        return self.decide(logits) != targets

    def frequencies(self, targets: AnyArray, weights: AnyArray, classes: int) -> AnyArray:
        xp = namespace(targets, weights)
        return xp.bincount(targets, weights, **{"minlength" if xp is np else "length": classes})

    def bias_hessian(self, logits: AnyArray, weights: AnyArray) -> AnyArray:
        # Adding one number to every bias changes nothing. The last term gives that direction, in
        # which the gradient is always zero, a curvature of its own.
        p = self.probabilities(logits)
        mass = (weights * p).sum(axis=1)
        return namespace(p).diag(mass) - (weights * p) @ p.T + weights.sum() / len(p) ** 2

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def indispensable(
        self, targets: np.ndarray, weights: np.ndarray, kept: np.ndarray
    ) -> np.ndarray:
        return (np.bincount(targets, weights * kept) == 0)[targets]


class Sigmoids(Loss, kernel="sigmoid"):
    """A binary cross-entropy for each label, added up.

    Targets are labels × rows, from 0 to 1. So are the weights, which are zero where a label is
    unknown.
    """

    def read(self, y: Any, row_weights: np.ndarray, class_weight: ClassWeight) -> Targets:
        labels = label_matrix(y, len(row_weights)).T
        classes = np.array(column_names(y) or range(len(labels)))
        targets, weights = np.nan_to_num(labels), row_weights * ~np.isnan(labels)
        present, absent = (targets * weights).sum(axis=1), ((1 - targets) * weights).sum(axis=1)
        for total, never in ((present, "present"), (absent, "absent")):
            if useless := classes[total == 0].tolist():
                raise CbmError(
                    f"The label {some(useless)} is never {never} in y, so nothing can be learnt "
                    "about it. Drop that column."
                )
        factors = class_factors(class_weight, classes, absent / present)
        if not factors.all():
            raise CbmError("With multilabel=True, every factor of class_weight must be above 0.")
        # A factor weighs a label's positive part, and a soft label is partly positive.
        positive = factors[:, None] * targets
        whole = positive + 1 - targets
        return Targets(classes, positive / whole, weights * whole)

    def value_and_residual(
        self, logits: AnyArray, targets: AnyArray, weights: AnyArray
    ) -> tuple[AnyArray, AnyArray]:
        # As in the softmax, the small probability is computed and the large one never is.
        xp = namespace(logits)
        odds = xp.exp(-abs(logits))
        against = xp.where(logits > 0, 1 - targets, targets)  # the less likely answer's share
        value = (weights * (against * abs(logits) + xp.log1p(odds))).sum()
        slope = weights * (against - odds / (1 + odds))
        return value, xp.where(logits > 0, slope, -slope)

    def variances(self, logits: AnyArray, weights: AnyArray) -> AnyArray:
        p = self.probabilities(logits)
        return weights * p * (1 - p)

    def null_bias(self, frequencies: AnyArray) -> AnyArray:
        return namespace(frequencies).log(frequencies / (1 - frequencies))

    def probabilities(self, logits: AnyArray) -> AnyArray:
        xp = namespace(logits)
        return xp.exp(-xp.logaddexp(0, -logits))

    def decide(self, logits: AnyArray) -> AnyArray:
        return logits > 0

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return rarest_label(targets.T >= 0.5)

    def indispensable(
        self, targets: np.ndarray, weights: np.ndarray, kept: np.ndarray
    ) -> np.ndarray:
        answers = np.vstack([targets * weights, (1 - targets) * weights]) > 0  # each yes, each no
        return answers[~(answers & kept).any(axis=1)].any(axis=0)


def choose_loss(multilabel: bool, own_loss: Loss | None) -> Loss:
    """The loss that these two options stand for, of a solve or of the head that it gave."""
    if multilabel and own_loss:
        raise CbmError("own_loss reads y in its own way. Leave out multilabel.")
    return own_loss or (Sigmoids() if multilabel else Softmax())
