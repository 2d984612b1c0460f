"""Why a model chose a class."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from cbm_jax.errors import CbmError


class Linear(NamedTuple):
    weight: np.ndarray  # classes × concepts
    bias: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return scores @ self.weight.T + self.bias


class Names(NamedTuple):
    concepts: list[str]
    classes: list[Any]


@dataclass(frozen=True, kw_only=True)
class Reason:
    """One concept's part in a decision: `contribution = score × weight`.

    `score` is the concept's standardised logit, so it is negative where the image shows the
    concept less than the average training image does.
    """

    concept: str
    score: float
    weight: float
    contribution: float

    @property
    def text(self) -> str:
        return self.concept if self.score >= 0 else f"NOT {self.concept}"


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The contributions of `reasons`, the `remainder` and the `bias` add up to `logit`."""

    label: Any
    probability: float
    logit: float
    reasons: tuple[Reason, ...]
    remainder: float
    bias: float


@dataclass(frozen=True, kw_only=True)
class GatedExplanation(Explanation):
    """A reason's `score` is its similarity times its gate, pooled over patches and draws.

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
    scores: np.ndarray, logits: np.ndarray, head: Linear, names: Names, top: int
) -> Explanation:
    """The reasons are the `top` contributions by size, for the class or against it."""
    if top < 0:
        raise CbmError(f"top must be at least 0, but is {top}.")
    best = int(logits.argmax())
    weight = head.weight[best]
    used = np.flatnonzero(weight)
    contributions = weight.astype(float) * scores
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
            )
            for i in ranked[:top]
        ),
        remainder=float(contributions[ranked[top:]].sum()),
        bias=float(head.bias[best]),
    )
