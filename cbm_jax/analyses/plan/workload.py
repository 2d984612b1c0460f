"""The size of a job, and an estimate of its memory and time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from cbm_jax.analyses.plan.hardware import Machine
from cbm_jax.data.places import concept_parts
from cbm_jax.errors import CbmError
from cbm_jax.io.store.store import Store
from cbm_jax.methods.fitting import Experiment
from cbm_jax.solver.device_rounds import round_size
from cbm_jax.solver.device_rows import MOST_OF_MEMORY
from cbm_jax.training import Precision, epochs_for
from cbm_jax.training.feed import SEGMENT_BYTES
from cbm_jax.training.steps import PARAMETER_COPIES

LAYER, LOCATED, GATES, HEADS = "concept layer", "located layer", "gates", "sparse heads"
_BYTES_OF_A_LOCATED_LABEL = 4 + 4 + 4 * 2  # the label, its box's weight, and the box's corners
EXACT_PASSES, BFLOAT16_PASSES = 30, 200  # about what six heads take on CIFAR-100

# An Adam step reads each parameter and its two moments, and writes them back.
_BYTES_A_PARAMETER_A_STEP = 6 * 4
_HOST_LINK = 64e9  # bytes a second to one chip, over PCIe 5
_STREAMED_CHUNK = 2**30  # a generous bound on what a streamed pass holds of the rows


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


@dataclass(frozen=True)
class Stage:
    """One stage of a job on one machine.

    Attributes:
        bytes_a_chip: the most that it holds at once.
        data: whether its rows stay on the chips, or are read from the host on every pass.
        least_seconds: if every product ran at the chip's peak rate, and nothing else took time.
        counted_by: where `bytes_a_chip` is from.
    """

    name: str
    bytes_a_chip: float
    data: Literal["resident", "streamed"]
    least_seconds: float
    counted_by: Literal["estimate", "compiler"] = "estimate"


def estimate(work: Workload, machine: Machine) -> list[Stage]:
    trainings = [_training(training, work, machine) for training in work.trainings()]
    return [*trainings, _heads(work, machine)]


def _training(training: Training, work: Workload, machine: Machine) -> Stage:
    chip, batch_size = machine.chip, min(training.batch_size, work.rows)
    examples_a_chip = math.ceil(batch_size / machine.chips)
    steps = training.epochs * math.ceil(work.rows / batch_size)
    step_seconds = max(
        2 * training.multiplications * examples_a_chip / chip.flops[work.precision],
        # Every chip updates all the parameters.
        _BYTES_A_PARAMETER_A_STEP * training.parameters / chip.bandwidth,
    )
    working = 4 * (PARAMETER_COPIES * training.parameters + examples_a_chip * training.activations)
    data = training.stored_rows * training.row_bytes / machine.chips
    if data <= chip.usable_memory / 2:
        return Stage(training.name, data + working, "resident", steps * step_seconds)
    step_seconds = max(step_seconds, examples_a_chip * training.row_bytes / _HOST_LINK)
    segment = max(SEGMENT_BYTES / machine.chips, examples_a_chip * training.row_bytes)
    return Stage(training.name, 2 * segment + working, "streamed", steps * step_seconds)


def _heads(work: Workload, machine: Machine) -> Stage:
    chip, rows = machine.chip, math.ceil(work.rows / machine.chips)
    numbers, flops = rows * work.concepts, 4 * rows * work.concepts * work.classes
    slots = round_size(2 * work.nec, work.concepts).capacity
    # The blocks of the curvature, and copies of the weights and their gradient.
    working = 4 * work.classes * (3 * slots**2 + 8 * work.concepts)
    exact = max(flops / chip.flops["float32"], 4 * numbers / chip.bandwidth)
    rough = max(flops / chip.flops["bfloat16"], 2 * numbers / chip.bandwidth)
    data = (4 + 2) * numbers + 2 * 4 * rows * work.classes  # the scores twice, and two of logits
    if 4 * numbers <= chip.usable_memory / 2 and data <= MOST_OF_MEMORY * chip.usable_memory:
        seconds = EXACT_PASSES * exact + BFLOAT16_PASSES * rough
        return Stage(HEADS, data + working, "resident", seconds)
    sent = rows * (work.features or work.concepts) * work.itemsize
    seconds = (EXACT_PASSES + BFLOAT16_PASSES) * max(exact, sent / _HOST_LINK)
    return Stage(HEADS, _STREAMED_CHUNK + working, "streamed", seconds)


def sizes_in(store: Store) -> dict[str, Any]:
    """Arguments of a `Workload`. Where the store has several entries of a kind, the largest."""

    def largest(name: str, kind: str) -> np.ndarray | None:
        arrays = [entry.unchecked_array(name) for entry in store.entries(kind)]
        return max(arrays, key=lambda array: array.nbytes, default=None)

    features = largest("features", "features")
    features = largest("features", "embeddings") if features is None else features
    if features is None:
        raise CbmError(f"{store.path} has no features yet. Plan from its shape instead.")
    recipes = store.recipes("detections", "labels", "texts", "truth")
    concepts: list[str] = max((recipe["concepts"] for recipe in recipes), key=len, default=[])
    held_out = 0 if store.sizes["val"] else Experiment().validation_share
    rows = round(store.sizes["train"] * (1 - held_out))
    sizes = {
        "rows": rows,
        "other_rows": len(store) - rows,
        "classes": len(store.classes),
        # Without concepts, the heads are fitted on the features themselves.
        "concepts": len(concepts) or features.shape[1],
        "features": features.shape[1] if concepts else 0,
        "itemsize": features.dtype.itemsize,
    }
    if (crops := largest("features", "crops")) is not None:
        sizes["crops"] = len(crops)
    if (patches := largest("patches", "patches")) is not None:
        sizes |= {"patches": patches.shape[1], "embedding_width": patches.shape[2]}
    if concepts and (tokens := largest("tokens", "tokens")) is not None:
        sizes |= {"token_grid": tokens.shape[1], "token_width": tokens.shape[3]}
        sizes["parts"] = len(concept_parts(concepts).names)
    return sizes
