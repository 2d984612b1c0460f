"""The size of a job, and what each of its training stages holds and computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cbm_jax.errors import CbmError
from cbm_jax.training import Precision, epochs_for

LAYER, LOCATED, GATES, HEADS = "concept layer", "located layer", "gates", "sparse heads"
_BYTES_OF_A_LOCATED_LABEL = 4 + 4 + 4 * 2  # the label, its box's weight, and the box's corners


@dataclass(frozen=True, kw_only=True)
class Workload:
    """What is to be trained. The defaults are those of the methods.

    Attributes:
        rows: the number of training images.
        features: the width of the backbone's features; 0 for no concept layer.
        token_grid: the tokens along each side of an image; 0 for no located layer.
        parts: the number of attention maps. By default each concept has its own.
        patches: how many each image has; 0 for no gated model.
        embedding_width: of the image–text model that embedded the patches.
        other_rows: held-out images, which lie in the same arrays as the training images.
        crops: further rows that only the concept layer has.
        itemsize: the bytes of one stored feature.
    """

    rows: int
    concepts: int
    classes: int
    features: int = 0
    token_grid: int = 0
    token_width: int = 480
    parts: int | None = None
    patches: int = 0
    embedding_width: int = 512
    other_rows: int = 0
    crops: int = 0
    itemsize: int = 4
    hidden_layers: int = 0
    epochs: int | None = None
    batch_size: int | None = None
    precision: Precision = "default"
    nec: int = 30

    def __post_init__(self) -> None:
        if min(self.rows, self.concepts) < 1 or self.classes < 2:
            raise CbmError(
                "A job needs at least one row, one concept and two classes, but this one has "
                f"{self.rows}, {self.concepts} and {self.classes}."
            )

    def trainings(self) -> Iterator["Training"]:
        if self.features:
            yield _concept_layer(self)
        if self.token_grid:
            yield _located_layer(self)
        if self.patches:
            yield _gates(self)


class Training(NamedTuple):
    """A stage that trains by gradient descent.

    Attributes:
        multiplications: for one example, forwards and backwards.
        activations: the numbers that a step holds for one example.
        stored_rows: the rows of its arrays, trained on or not.
        row_bytes: of one such row.
    """

    name: str
    parameters: int
    multiplications: int
    activations: int
    stored_rows: int
    row_bytes: float
    batch_size: int
    epochs: int


def _concept_layer(work: Workload) -> Training:
    first, later = work.features * work.concepts, work.hidden_layers * work.concepts**2
    batch_size = work.batch_size or 32
    return Training(
        LAYER,
        parameters=first + later + (work.hidden_layers + 1) * work.concepts,
        # A weight takes part in the forward product and its own gradient, and a later layer's in
        # the gradient of its input too.
        multiplications=2 * first + 3 * later,
        activations=work.features + 3 * (work.hidden_layers + 1) * work.concepts,
        stored_rows=work.rows + work.other_rows + work.crops,
        row_bytes=work.features * work.itemsize + work.concepts / 8,
        batch_size=batch_size,
        epochs=work.epochs or epochs_for(3000, work.rows, batch_size, 10, 200),
    )


def _located_layer(work: Workload) -> Training:
    tokens, width, parts = work.token_grid**2, work.token_width, work.parts or work.concepts
    batch_size = work.batch_size or 32
    return Training(
        LOCATED,
        parameters=(parts + 2 * work.concepts) * width + work.concepts,
        # The maps and the means under them, and the gradient of each.
        multiplications=4 * parts * tokens * width + 5 * work.concepts * width,
        activations=tokens * width + 2 * (parts + work.concepts) * (tokens + width),
        stored_rows=work.rows + work.other_rows,
        row_bytes=2 * tokens * width + _BYTES_OF_A_LOCATED_LABEL * work.concepts,
        batch_size=batch_size,
        epochs=work.epochs or epochs_for(450, work.rows, batch_size, 5, 150),
    )


def _gates(work: Workload) -> Training:
    width, gates = work.embedding_width, work.classes + work.patches * work.concepts
    batch_size = work.batch_size or 128
    return Training(
        GATES,
        parameters=(work.classes + work.concepts) * (width + 1 + work.classes) + 2 * work.classes,
        # The scores' product; the gates' and its gradient; the classifier's and its two gradients.
        multiplications=gates * (3 * width + 3 * work.classes),
        activations=8 * gates,
        stored_rows=work.rows + work.other_rows,
        row_bytes=(1 + work.patches) * width * work.itemsize,
        batch_size=batch_size,
        epochs=work.epochs or epochs_for(3000, work.rows, batch_size, 10, 200),
    )
