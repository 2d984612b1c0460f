"""What a model says of itself, and the records that its methods return."""

from typing import Any, NamedTuple

import numpy as np

UNPLACED = (None, "no concept of its part is seen", "its map is spread over the picture")
"""Why a concept has no place in an image. The first stands for one that has a place."""


class Linear(NamedTuple):
    """`scores @ weight.T + bias`, where `weight` is classes × concepts."""

    weight: Any
    bias: Any

    def __call__(self, scores: Any) -> Any:
        return scores @ self.weight.T + self.bias


class Classifier(NamedTuple):
    """One of a model's ways from concepts to classes, such as a sparse head.

    Attributes:
        linear: what a unit of each concept's score adds to each logit, and each class's bias. If
            the weights depend on the image, these are their means.
        title: what people are shown it as, such as "NEC 5".
        nec: the number of effective concepts that it was fitted at, if any.
        first: the position among all the model's concepts of the one in its first column.
        inputs: the arrays that it needs, if not all of the model's.
        has_residual: whether something reaches its logits without passing through the scores.
    """

    linear: Linear
    title: str
    nec: int | None = None
    first: int = 0
    inputs: tuple[str, ...] = ()
    has_residual: bool = False

    @property
    def columns(self) -> slice:
        """Where its concepts are among all the model's."""
        return slice(self.first, self.first + self.linear.weight.shape[1])

    @property
    def phrase(self) -> str:
        """The words that say which classifier a figure is of, as in "accuracy at NEC 5"."""
        return f"at {self.title}" if self.nec else f"from the {self.title}"


class Wording(NamedTuple):
    """How a report describes a model to a newcomer.

    Attributes:
        score: what a concept's score means.
        classifiers: how its classifiers use the concepts, and how they differ.
        measures: what the table of those classifiers shows.
        switch: the title of the control that chooses among them.
    """

    score: str = "A score is higher the more the model sees the concept."
    classifiers: str = ""
    measures: str = ""
    switch: str = "Decide from"


class Decision(NamedTuple):
    """A classifier's `logits` (images × classes), and the `scores` (images × concepts) it read."""

    logits: Any
    scores: Any


class Terms(NamedTuple):
    """Images × concepts, for one class of each image: a concept adds `scores * weights` to it."""

    scores: Any
    weights: Any


class Scan(NamedTuple):
    """What a model computes for one batch of the data."""

    at: slice  # where the batch lies in the data
    logits: dict[str, np.ndarray]  # by classifier: images × classes
    scores: np.ndarray  # images × all concepts; the highest over an image's patches
    patch: np.ndarray  # likewise: the patch that scored so, or -1 for the whole image


class Locations(NamedTuple):
    """Where a model looks for each concept. Coordinates are fractions of the upright photo.

    Attributes:
        points: images × concepts × (x, y), the main peak of each map.
        maps: images × concepts × rows × columns. Each sums to 1, and covers the whole photo.
        placed: images × concepts. False where the point means little, because the map has no
            clear peak, or because the model sees none of the concepts of that part.
    """

    points: Any
    maps: Any
    placed: Any
