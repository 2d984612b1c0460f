"""The concepts that decided a class, and the words for them. This needs no JAX."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

QUALIFIERS = {
    "hint of ": "probably absent, though it scores higher than in the average training image",
    "fainter than usual: ": "probably present, though it scores lower than in that image",
}


class Place(NamedTuple):
    """Where a model looked for a concept. `LocatedReason` describes the two."""

    point: tuple[float, float] | None
    heat_map: tuple[tuple[float, ...], ...]


@dataclass(frozen=True, kw_only=True)
class Reason:
    """One concept's part in a decision: `contribution = score × weight`.

    A group of concepts is one reason. The `concept`, `score`, `weight` and `probability` are then
    those of its likeliest value, and the `contribution` is that of all its values together.

    Attributes:
        score: what the model's classifier reads of the concept. Where that is a standardised logit,
            it is negative if the image shows the concept less than the average training image
            does, which is not absence.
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

        A concept that is probably absent and still counts is a "hint of" it. One that is probably
        present and has a negative score is "fainter than usual".
        """
        if self.group is not None:
            return f"{self.group}: {self.value} ({self.probability:.0%})"
        if self.probability is None:
            return self.concept if self.score >= 0 else f"NOT {self.concept}"
        is_set = self.probability in (0, 1)
        if self.probability >= 0.5:
            is_faint = self.score < 0 and not is_set
            return f"fainter than usual: {self.concept}" if is_faint else self.concept
        return f"hint of {self.concept}" if self.score > 0 and not is_set else f"NOT {self.concept}"

    @property
    def place(self) -> Place | None:
        """Where the model looked, if it can say."""
        return None

    def cells(self) -> dict[str, str]:
        """Its row of a table, by column.

        A group's name has its probability, and its contribution is of several scores and weights.
        """
        cells = {} if self.probability is None else {"probability": f"{self.probability:.0%}"}
        cells |= {"score": f"{self.score:+.2f}", "weight": f"{self.weight:+.2f}"}
        return dict.fromkeys(cells, "") if self.group else cells

    def notes(self) -> Iterator[str]:
        """What a reader must know to read it rightly."""
        for words, meaning in QUALIFIERS.items():
            if self.text == words + self.concept:
                yield f"{words.rstrip(': ')}: {meaning}"


def ranked_reasons(
    concepts: list[str],
    groups: Iterable[tuple[str, list[int], list[str]]],
    scores: np.ndarray,
    weights: np.ndarray,
    contributions: np.ndarray,
    beliefs: np.ndarray,
    top: int,
) -> tuple[tuple[Reason, ...], float]:
    """The `top` contributions by size, for the class or against it, and the sum of the rest.

    Each array has a number for each concept. `beliefs` are their probabilities, or NaN. A group is
    its name, the positions of its concepts, and their values.
    """
    is_used, contributions = weights != 0, contributions.copy()
    of_group: dict[int, dict[str, Any]] = {}
    for name, members, values in groups:  # its likeliest value stands for it
        value = int(beliefs[members].argmax())
        has_weight, together = is_used[members].any(), contributions[members].sum()
        is_used[members] = False
        is_used[members[value]], contributions[members[value]] = has_weight, together
        of_group[members[value]] = {"group": name, "value": values[value]}
    used = np.flatnonzero(is_used)
    ranked = used[np.argsort(-abs(contributions[used]), kind="stable")]
    reasons = tuple(
        Reason(
            concept=concepts[at],
            score=float(scores[at]),
            weight=float(weights[at]),
            contribution=float(contributions[at]),
            probability=None if np.isnan(beliefs[at]) else float(beliefs[at]),
            **of_group.get(at, {}),
        )
        for at in ranked[:top]
    )
    return reasons, float(contributions[ranked[top:]].sum())
