"""Training jobs with a workload's widths and the methods' own losses, on rows that take no room."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from cbm_jax import nn
from cbm_jax.analyses.plan.workload import GATES, LAYER, LOCATED, Training, Workload
from cbm_jax.methods import gated, labelled, located_training
from cbm_jax.nn.discovery import HIGH, LOW
from cbm_jax.training import Examples, Job

_TRAINING_ROWS = 1000
_ONE = np.float32(1)


def stand_in(work: Workload, training: Training) -> Job:
    """Its arrays have as many rows for each training row as the real ones have."""
    rows = round(_TRAINING_ROWS * training.stored_rows / work.rows)
    build = {LAYER: _concept_layer, LOCATED: _located_layer, GATES: _gates}[training.name]
    model, loss, constants, arrays = build(work, rows)
    examples = Examples(arrays, np.arange(_TRAINING_ROWS))
    schedule = {"epochs": 1, "batch_size": training.batch_size, "learning_rate": 1}
    return Job(model, loss, constants, examples, examples, **schedule, precision=work.precision)  # type: ignore[arg-type]


def _concept_layer(work: Workload, rows: int) -> tuple[Any, ...]:
    layer = nn.ConceptLayer(work.features, work.concepts, work.hidden_layers, rngs=None)
    present = csr_array((rows, work.concepts), dtype=bool)
    batch = labelled.Batch(_zeros(work.itemsize, rows, work.features), present)
    return layer, labelled.concept_loss, np.ones(work.concepts, np.float32), batch


def _located_layer(work: Workload, rows: int) -> tuple[Any, ...]:
    parts = np.arange(work.concepts) % (work.parts or work.concepts)
    layer = nn.LocatedConceptLayer(work.token_width, work.concepts, parts, rngs=None)
    batch = located_training.LocatedBatch(
        tokens=_zeros(2, rows, work.token_grid, work.token_grid, work.token_width),
        labels=_zeros(4, rows, work.concepts),
        box_weights=_zeros(4, rows, work.concepts),
        boxes=_zeros(2, rows, work.concepts, 4),
    )
    return layer, located_training.located_loss, located_training.LossWeights(_ONE, _ONE), batch


def _gates(work: Workload, rows: int) -> tuple[Any, ...]:
    width = work.embedding_width
    high, low = (
        nn.DiscoveryBlock(width, size, work.classes, texts=np.zeros((size, width)), rngs=None)
        for size in (work.classes, work.concepts)
    )
    network = nn.DiscoveryNetwork(high, low, owners=np.zeros((work.classes, work.concepts)))
    constants = gated.Constants(np.uint32(0), _ONE, _ONE, {HIGH: _ONE, LOW: _ONE})
    embeddings = {
        HIGH: _zeros(work.itemsize, rows, 1, width),
        LOW: _zeros(work.itemsize, rows, work.patches, width),
    }
    loss = gated.NegativeElbo(straight_through=False)
    return network, loss, constants, (embeddings, np.zeros(rows, np.int32))


def _zeros(itemsize: int, *shape: int) -> np.ndarray:
    return np.broadcast_to(np.zeros((), f"f{itemsize}"), shape)
