"""`Task`: everything that depends on the kind of target."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from cbm_jax.errors import CbmError
from cbm_jax.tasks.explanation import Explanation
from cbm_jax.tasks.measures import Measures


class Calibration(NamedTuple):
    """How one classifier's logits become decisions and probabilities.

    Decisions go by the *margins*, `logits - thresholds`, and probabilities by
    `scale * logits + shift`. The scale is positive, so it changes no decision.
    """

    thresholds: Any  # for each class
    scale: Any  # the inverse of a temperature
    shift: Any  # for each class

    @classmethod
    def none(cls, classes: int) -> "Calibration":
        """The logits as they are."""
        return cls(np.zeros(classes, np.float32), np.float32(1), np.zeros(classes, np.float32))

    def __call__(self, logits: Any) -> Any:
        return self.scale * logits + self.shift


class FlipGoal(NamedTuple):
    """What a change of the logits must do to change a decision: `rows @ change >= deficits`."""

    rows: csr_array  # conditions × classes
    deficits: np.ndarray
    needs_all: bool  # whether every condition must hold, rather than any one


@dataclass(frozen=True)
class Task(ABC):
    """A kind of target: its loss, its probabilities, its decisions and their measures.

    Nothing else in the library asks which kind it has. `y` below is the *encoded labels*: an
    array with a row for each example, in the form that the task's loss takes.
    """

    multilabel: ClassVar[bool]
    """Names the task in saved files, and to the solver."""

    description: ClassVar[str]
    noun: ClassVar[str]
    """What one of the outputs is called: a class, or a label."""

    plural: ClassVar[str]
    score: ClassVar[str]
    """The measure by which models are compared and settings are chosen."""

    score_name: ClassVar[str]
    score_by_nec: ClassVar[str]
    """What a comparison's columns of that measure begin with, as in `anec_5`."""
    compared: ClassVar[tuple[str, ...]]
    """The measures that a table gives of every classifier."""
    curve_title: ClassVar[str]
    """That of a table or a plot of the score against NEC."""
    compares_classes: ClassVar[bool]
    """Whether an image's class stands against the others, as the audit and evidence need."""
    needs_a_bias: ClassVar[bool]
    """Whether a number that is added to all of an image's logits changes its probabilities."""

    def require(self, other: "Task", owner: str) -> None:
        """Refuse data of this task, if `owner` has another."""
        if other != self:
            raise CbmError(
                f"The data has {self.description}, and {owner} has {other.description}. Give both "
                "their labels in the same form."
            )

    def require_one_class(self, subject: str) -> None:
        """Refuse on behalf of something that compares an image's class with the other classes."""
        if not self.compares_classes:
            raise CbmError(
                f"{subject} needs one class an image, and these have {self.description}."
            )

    # Labels.

    @abstractmethod
    def decoded(self, y: Any, classes: list[Any]) -> Any:
        """Encoded labels or decisions, in the form that users see."""

    @abstractmethod
    def members(self, y: np.ndarray, classes: int) -> csr_array:
        """Examples × classes: 1 where the example has the class, and else 0."""

    @abstractmethod
    def strata(self, y: np.ndarray) -> np.ndarray:
        """For each example, the class that splits keep in proportion."""

    @abstractmethod
    def reindexed(self, y: np.ndarray, positions: np.ndarray, classes: int) -> np.ndarray:
        """`y` for other classes, given where each of its own is among them, or -1 if nowhere."""

    @abstractmethod
    def require_learnable(self, y: np.ndarray, val: np.ndarray, classes: list[Any]) -> None:
        """Refuse training and validation labels from which no classifier can be made."""

    # Training.

    @abstractmethod
    def loss(self, logits: Any, y: Any) -> Any:
        """Each example's loss, as a JAX function."""

    @abstractmethod
    def calibrate(self, logits: np.ndarray, y: np.ndarray, classes: list[Any]) -> Calibration:
        """Choose a classifier's thresholds and temperature on validation examples."""

    # Deciding.

    @abstractmethod
    def probabilities(self, logits: Any) -> Any:
        """Of calibrated logits, in NumPy or in JAX as they are given."""

    def threshold_probabilities(self, calibration: Calibration) -> np.ndarray:
        """For each class, the probability above which it is predicted."""
        raise CbmError(f"The model decides on {self.description}, so it has no thresholds.")

    @abstractmethod
    def decide(self, margins: Any) -> Any:
        """The decisions, in the form of `y`."""

    @abstractmethod
    def explain(
        self, logits: np.ndarray, calibration: Calibration, of_class: Callable[[int], Explanation]
    ) -> Explanation:
        """The explanation of one image's decision, given a way to explain any class's logit."""

    @abstractmethod
    def explained(self, margins: np.ndarray) -> np.ndarray:
        """Images × some number: the classes that `explain` will ask about."""

    @abstractmethod
    def flip_goal(self, margins: np.ndarray, target: int | None) -> FlipGoal:
        """What it takes to change one image's decision, about the class `target` or about any."""

    @abstractmethod
    def influence(self, margins: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Images × concepts: how much the decision depends on a squared unit of each score."""

    # Measuring.

    @abstractmethod
    def measure(
        self, logits: np.ndarray, y: np.ndarray, calibration: Calibration, classes: list[Any]
    ) -> Measures:
        """Every measure of one classifier."""

    @abstractmethod
    def summarise(self, margins: np.ndarray) -> np.ndarray:
        """As little of some images' margins as `main_measures` needs."""

    @abstractmethod
    def main_measures(self, summaries: np.ndarray, y: np.ndarray) -> dict[str, float]:
        """The accuracy, `score`, and whatever else is reported of every classifier."""

    # In words.

    @abstractmethod
    def aim(self, classes: int) -> str:
        """What a model does, as in "chooses among 10 classes"."""

    @abstractmethod
    def outcome(self, score: float, images: int, using: str) -> str:
        """What a score on so many test images means, for a newcomer."""

    @abstractmethod
    def score_text(self, score: float) -> str:
        """A value of the `score`, as a sentence gives it."""

    @abstractmethod
    def gap_text(self, gap: float) -> str:
        """Likewise a difference of two."""

    def interval(self, score: float, images: int) -> tuple[float, float] | None:
        """Where the score on other such images would lie, 95 times in 100, if that is known."""
        return None

    def subjects(self, classes: list[Any]) -> list[Any]:
        """The `subject` of each of the decisions that are made about one image."""
        return [None]


def clear_margin(margins: np.ndarray) -> float:
    """By how much a flipped decision must win: more than float32 rounds away."""
    return 1e-5 * max(1.0, float(abs(margins).max()))
