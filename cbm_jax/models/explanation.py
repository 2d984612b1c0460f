"""Why a model chose a class."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import softmax

from cbm_jax.data.groups import ConceptGroup
from cbm_jax.errors import CbmError


class Linear(NamedTuple):
    weight: np.ndarray  # classes × concepts
    bias: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return scores @ self.weight.T + self.bias


class Names(NamedTuple):
    concepts: list[str]
    classes: list[Any]
    groups: Sequence[ConceptGroup] = ()  # of concepts of which one holds at a time


@dataclass(frozen=True, kw_only=True)
class Reason:
    """One concept's part in a decision: `contribution = score × weight`.

    A group of concepts is one reason. The `concept`, `score`, `weight` and `probability` are then
    those of its likeliest value, and the `contribution` is that of all its values together.

    Attributes:
        score: the concept's standardised logit. For most methods it is negative where the image
            shows the concept less than the average training image does, which is not absence.
        probability: that the image shows the concept, if the model learnt from concept labels.
            It is 1 or 0 for a concept that was switched on or off.
        group: the name of the concept's group, if it is in one.
        value: which value of that group the concept is.
    """

    concept: str
    score: float
    weight: float
    contribution: float
    probability: float | None = None
    group: str | None = None
    value: str | None = None

    @property
    def text(self) -> str:
        """The concept, or "NOT" the concept, unless the model believes otherwise.

        It is then "unlikely" (above the average, but probably absent) or "weak" (the reverse).
        """
        if self.group is not None:
            return f"{self.group}: {self.value} ({self.probability:.0%})"
        if self.probability is None:
            return self.concept if self.score >= 0 else f"NOT {self.concept}"
        is_certain = self.probability in (0, 1)
        if self.probability >= 0.5:
            return self.concept if self.score >= 0 or is_certain else f"weak: {self.concept}"
        return (
            f"NOT {self.concept}" if self.score <= 0 or is_certain else f"unlikely: {self.concept}"
        )


@dataclass(frozen=True, kw_only=True)
class LocatedReason(Reason):
    """A reason with its place in the photo.

    Attributes:
        point: `(x, y)` as fractions of the upright photo, or `None` if it cannot be placed.
        unplaced: why it cannot be placed, if so.
        heat_map: the model's attention over the whole photo, row by row. It sums to 1.
    """

    point: tuple[float, float] | None
    unplaced: str | None
    heat_map: tuple[tuple[float, ...], ...] = field(repr=False)


@dataclass(frozen=True, kw_only=True)
class Correction:
    """A concept that was set through `values`.

    Attributes:
        value: `True`, `False` or a score.
        weight: the predicted class's weight on the concept, less the mean on any rival values.
        has_weight: whether any class has one. If none does, overwriting it changes nothing.
        shift: if it was taken as evidence, what it added to the predicted class's logit.
    """

    concept: str
    value: bool | float
    weight: float
    has_weight: bool
    shift: float | None = None

    @property
    def text(self) -> str:
        states = {True: "present", False: "absent"}
        value = states[self.value] if isinstance(self.value, bool) else f"{self.value:+.2f}"
        said = f"“{self.concept}” was set to {value}"
        if self.shift is not None:
            return f"{said}, which as evidence adds {self.shift:+.2f}"
        if not self.has_weight:
            return f"{said}, but no class has a weight on it, so it changes nothing"
        return said if self.weight else f"{said}, but only other classes have a weight on it"


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """Why a model chose a class for one image.

    The contributions of `reasons`, the `remainder` and the `bias` add up to `logit`.

    `corrections` lists the concepts that were set. If they were taken as evidence, their shifts
    are part of that sum.
    """

    label: Any
    probability: float
    logit: float
    reasons: tuple[Reason, ...]
    remainder: float
    bias: float
    corrections: tuple[Correction, ...] = ()

    @property
    def text(self) -> str:
        """The decision, with its probability."""
        return f"{self.label} ({self.probability:.1%})"

    def map_reasons(self, change: Callable[[Reason], Reason]) -> Self:
        """The same explanation, with `change` applied to each of its reasons."""
        return replace(self, reasons=tuple(map(change, self.reasons)))


@dataclass(frozen=True, kw_only=True)
class LabelExplanation(Explanation):
    """Of one of an image's several labels. It is `present` if `probability > threshold`."""

    threshold: float
    present: bool

    @property
    def text(self) -> str:
        figures = f"{self.probability:.1%}, threshold {self.threshold:.1%}"
        return f"{'' if self.present else 'not '}{self.label} ({figures})"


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

    def map_reasons(self, change: Callable[[Reason], Reason]) -> Self:
        each = tuple(why.map_reasons(change) for why in self.each)
        return replace(super().map_reasons(change), each=each)


@dataclass(frozen=True, kw_only=True)
class GatedExplanation(Explanation):
    """Why a gated model chose a class for one image.

    A reason's `score` is its similarity times its gate, pooled over patches and draws.

    Attributes:
        level: the one that decided, `"high"` (the whole image) or `"low"` (its patches).
        uncertainty: the share of the draws that chose another class; `None` without draws.
        active: the whole-image concepts whose gates are open, the most similar first. Those less
            similar than in the average training image begin with "NOT".
        patches: likewise the attributes of each patch, row by row.
    """

    level: str
    uncertainty: float | None
    active: tuple[str, ...]
    patches: tuple[tuple[str, ...], ...]


def explain_scores(
    scores: np.ndarray,
    logits: np.ndarray,
    head: Linear,
    names: Names,
    top: int,
    probabilities: np.ndarray | None = None,
    label: int | None = None,
) -> Explanation:
    """Explain one image's decision from its concept scores.

    The reasons are the `top` contributions by size, for the class or against it.

    The class is the one at the position `label`, or by default the likeliest.
    """
    if top < 0:
        raise CbmError(f"top must be at least 0, but is {top}.")
    best = int(logits.argmax()) if label is None else label
    weight = head.weight[best]
    is_used, contributions = weight != 0, weight.astype(float) * scores
    of_group: dict[int, dict[str, Any]] = {}
    for group in names.groups:  # its likeliest value stands for it
        assert probabilities is not None
        members = group.positions(names.concepts)
        value = int(probabilities[members].argmax())
        has_weight, total = is_used[members].any(), contributions[members].sum()
        is_used[members] = False
        is_used[members[value]], contributions[members[value]] = has_weight, total
        of_group[members[value]] = {"group": group.name, "value": group.values[value]}
    used = np.flatnonzero(is_used)
    ranked = used[np.argsort(-abs(contributions[used]), kind="stable")]
    return Explanation(
        label=names.classes[best],
        probability=float(softmax(logits)[best]),
        logit=float(logits[best]),
        reasons=tuple(
            Reason(
                concept=names.concepts[i],
                score=float(scores[i]),
                weight=float(weight[i]),
                contribution=float(contributions[i]),
                probability=None if probabilities is None else float(probabilities[i]),
                **of_group.get(i, {}),
            )
            for i in ranked[:top]
        ),
        remainder=float(contributions[ranked[top:]].sum()),
        bias=float(head.bias[best]),
    )
