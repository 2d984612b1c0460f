"""Why a model chose a class."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

QUALIFIERS = {
    "hint of ": "probably absent, though it scores higher than in the average training image",
    "fainter than usual: ": "probably present, though it scores lower than in that image",
}
UNFAMILIAR = "This image is unlike those that the model was trained on. Do not trust the decision."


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

    The contributions of `reasons`, `remainder`, `bias` and `residual` add up to `logit`.

    Attributes:
        label: the class.
        probability: of that class, calibrated on validation data.
        logit: the class's logit; or with `versus`, how far that is above the other class's.
        reasons: the concepts with the largest contributions, for the class or against it.
        remainder: the contribution of all other concepts.
        bias: the class's constant term.
        residual: what reaches the logit without passing through a concept's score. Most models
            have none.
        corrections: the concepts that were set. If they were taken as evidence, their shifts are
            part of the sum.
        versus: the class that this one is set against, if that was asked for.
        unfamiliar: whether the image is unlike those that the model was trained on, so that the
            decision should not be trusted. It is true of about 5% of the model's own held-out
            images, and `None` for a model that was saved without that test.
    """

    label: Any
    probability: float
    logit: float
    reasons: tuple[Reason, ...]
    remainder: float
    bias: float
    residual: float = 0.0
    corrections: tuple[Correction, ...] = ()
    versus: Any = None
    unfamiliar: bool | None = None

    @property
    def text(self) -> str:
        """The decision, with its probability."""
        rival = "" if self.versus is None else f" rather than {self.versus}"
        return f"{self.label} ({self.probability:.1%}){rival}"

    @property
    def subject(self) -> Any:
        """Which of an image's several decisions this is, or `None` if it has only one."""
        return None

    @property
    def affirms(self) -> bool:
        """Whether the decision is that the image has the `label`, rather than that it lacks it."""
        return True

    @property
    def regions(self) -> tuple[tuple[str, ...], ...]:
        """The concepts that count in each cell of a square grid, if the model reads one."""
        return ()

    def other_terms(self) -> dict[str, float]:
        """What makes up the logit besides the reasons, by name."""
        shifts = [each.shift for each in self.corrections if each.shift is not None]
        terms = {"corrections": sum(shifts)} if shifts else {}
        terms |= {"residual": self.residual} if self.residual else {}
        return terms | {"remainder": self.remainder, "bias": self.bias}

    def notes(self) -> Iterator[str]:
        """Whatever else there is to say, in sentences."""
        if self.unfamiliar:
            yield UNFAMILIAR
        yield from (correction.text for correction in self.corrections)
        yield from dict.fromkeys(note for reason in self.reasons for note in reason.notes())
        if self.residual:
            yield "residual: what the model adds without any concept's score"

    def for_page(self, most_names: int) -> dict[str, Any]:
        """What more a report's scripts show of it, where they cannot decide for themselves."""
        return {}

    def itemised(self, asked: Any = None) -> list[tuple["Explanation", bool]]:
        """The image's decisions, each with whether it is worth showing in full."""
        return [(self, True)]

    def flipped_text(self, label: Any) -> str:
        """What the decision becomes, if a flip leads to `label`."""
        return "another class" if label is None else str(label)

    def map_reasons(self, change: Callable[[Reason], Reason]) -> Self:
        """The same explanation, with `change` applied to each of its reasons."""
        return replace(self, reasons=tuple(map(change, self.reasons)))


def first_few(names: tuple[str, ...], most: int = 6) -> str:
    more = len(names) - most
    return (", ".join(names[:most]) or "none") + f" and {more} more" * (more > 0)
