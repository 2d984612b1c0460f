"""Why a model chose a class."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from cbm_jax.solver.head import Head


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


def explain_scores(
    scores: np.ndarray, head: Head, concepts: Sequence[str], top: int
) -> Explanation:
    """The reasons are the `top` contributions by size, for the class or against it."""
    logits = head.weight @ scores + head.bias
    best = int(logits.argmax())
    weight = head.weight[best]
    used = np.flatnonzero(weight)
    contributions = weight.astype(float) * scores
    ranked = used[np.argsort(-abs(contributions[used]), kind="stable")]
    return Explanation(
        label=head.classes[best].item(),
        probability=float(softmax(logits)[best]),
        logit=float(logits[best]),
        reasons=tuple(
            Reason(
                concept=concepts[i],
                score=float(scores[i]),
                weight=float(weight[i]),
                contribution=float(contributions[i]),
            )
            for i in ranked[:top]
        ),
        remainder=float(contributions[ranked[top:]].sum()),
        bias=float(head.bias[best]),
    )
