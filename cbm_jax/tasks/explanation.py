"""Why a model chose a class."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from cbm_jax.reasons import Reason

UNFAMILIAR = "This image is unlike those that the model was trained on. Do not trust the decision."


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
