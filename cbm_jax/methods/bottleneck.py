"""From a concept layer to a model: what follows every method that has sparse heads."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from cbm_jax import progress
from cbm_jax.data.concept_labels import MISSING, ConceptLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import exclusive_groups
from cbm_jax.data.limits import require_memory
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.methods.base import HeadSettings, Trial
from cbm_jax.methods.heads import allowed_weights, reachable_heads
from cbm_jax.models.names import Names
from cbm_jax.models.records import Linear
from cbm_jax.models.sparse.model import ConceptModel, Parts, layer_outputs
from cbm_jax.models.sparse.scores import InterventionValues, Scoring
from cbm_jax.nn.own_layer import OwnLayer
from cbm_jax.solver.head import Head
from cbm_jax.solver.history import CoefficientPath, History
from cbm_jax.solver.nec import heads_at_nec
from cbm_jax.training.checkpoints import Checkpoints, fingerprint

_SOFTNESS = 1.25  # in logits. Less gives truer reasons, and more a higher accuracy.
_SAMPLE_ROWS = 5000
_ON_AND_OFF_PERCENTILES = (95, 5)


@dataclass(frozen=True, eq=False)
class Bottleneck:
    """A trained concept layer, to which `finish` adds the sparse heads.

    Attributes:
        layer: a `ConceptLayer` or any other Flax module, from the inputs to the concept logits.
        concepts: the names of its outputs.
        training: what the model is to remember of how training went, as JSON.
        inputs: the array of the data that the layer reads, such as `"features"`.
        labels: those that the layer learnt from, with a column for each of `concepts`.
        detector: the pretrained model that gave those labels.
        heads_on_labels: fit the heads on `labels`, rather than on the layer's outputs.
        heads: the method's own, on standardised scores. None are fitted then.
        dense: a dense head, on the layer's outputs as they are.
        rectified: score a concept by the softplus of its logit, so that an absent one counts for
            about nothing. Otherwise the score is the logit, standardised.
    """

    family: ClassVar[type[ConceptModel]] = ConceptModel

    layer: Any
    concepts: list[str]
    training: Json = field(default_factory=dict)
    inputs: str = "features"
    labels: ConceptLabels | None = None
    detector: Json | None = None
    heads_on_labels: bool = False
    heads: dict[int, Head] | None = None
    dense: Linear | None = None
    rectified: bool = False

    def logits(self, data: ConceptData) -> Table:
        """The layer's outputs, computed a batch at a time."""
        return layer_outputs(self._layer_for(data), data, self.inputs)

    def finish(self, trial: Trial) -> ConceptModel:
        """Score the training images' concepts, and fit a head at each NEC."""
        train, layer = trial.train, self._layer_for(trial.train)
        if trial.checkpoints:  # a layer that is trained again may come out otherwise on a GPU
            trial = replace(trial, checkpoints=trial.checkpoints.about(fingerprint(layer)))
        logits = self.logits(train)
        scoring = self._scoring(logits)
        scores = logits.then(scoring.as_step())
        values = self._intervention_values(scores, train.rows)
        values = values if self.labels is None else values.counting_as_present(scoring)
        # The labels' groups are the model's too, if the layer has a softmax over them.
        groups = exclusive_groups(self.labels.groups) if self.labels and layer.groups else ()
        report, names = head_reporter(trial, self.concepts), trial.names(self.concepts, groups)
        path = None
        if self.heads:
            heads = self.heads
            for head in heads.values():
                report(head)
        elif self.heads_on_labels:
            heads = self._heads_on_labels(trial, names, values)
        else:
            heads, path = sparse_heads(scores, trial, names, report, self.rectified)
        dense = self.dense and Linear(self.dense.weight * scoring.std, self.dense(scoring.mean))
        parts = Parts(layer, scoring, values, heads, dense)
        provenance = trial.provenance(train.origins[self.inputs], self.training, self.detector)
        return self.family(parts, names, replace(provenance, path=path))

    def _layer_for(self, data: ConceptData) -> Any:
        if isinstance(self.layer, self.family.layer_class | OwnLayer):
            return self.layer
        return OwnLayer.of(self.layer, data.source(self.inputs).shape[1:], len(self.concepts))

    def _scoring(self, logits: Table) -> Scoring:
        """Where a concept's score is zero, and how many logits make one unit of it."""
        if not self.rectified:
            return Scoring(*logits.moments)
        ones = np.ones(logits.width, np.float32)
        unscaled = Scoring(0 * ones, ones, _SOFTNESS * ones)
        # One scale for all. Its own deviation would make much of a faint hint of a rare concept.
        return unscaled._replace(std=ones * logits.then(unscaled.as_step()).moments.std.mean())

    def _intervention_values(self, scores: Table, rows: np.ndarray) -> InterventionValues:
        """A concept's mean score with and without its label; lacking labels, two percentiles."""
        sample = np.linspace(0, len(scores) - 1, min(len(scores), _SAMPLE_ROWS)).astype(int)
        guess = np.percentile(scores.take(sample).to_array(), _ON_AND_OFF_PERCENTILES, axis=0)
        if self.labels is None:
            return InterventionValues(*guess.astype(np.float32))
        sums, counts = np.zeros((2, 2, scores.width))
        for at, batch in scores.batches():
            labels = self.labels.values(rows[at])
            masks = labels == 1, labels == 0
            sums += [np.einsum("nk,nk->k", batch, mask) for mask in masks]
            counts += [mask.sum(axis=0) for mask in masks]
        means = np.divide(sums, counts, out=guess.astype(float), where=counts > 0)
        return InterventionValues(*means.astype(np.float32))

    def _heads_on_labels(
        self, trial: Trial, names: Names, values: InterventionValues
    ) -> dict[int, Head]:
        """Heads that never see the layer's outputs, rewritten to take them.

        A score is read as the label 0 at the concept's `off` value, and as 1 at its `on` value.
        """
        assert self.labels is not None
        size = 5 * len(trial.train) * len(self.concepts)
        require_memory(size, "Fitting heads on the labels", "Train sequentially.")
        given = self.labels.values(trial.train.rows)
        share = (given == 1).sum(axis=0) / np.maximum((given != MISSING).sum(axis=0), 1)
        table = Table.of(np.where(given == MISSING, share.astype(np.float32), given))
        mean, std = table.moments
        span = std * (values.on - values.off)
        slope = np.divide(1, span, out=np.zeros_like(span), where=span != 0)
        at_mean = values.off + mean * (values.on - values.off)

        def on_scores(head: Head) -> Head:
            weight = head.weight * slope
            variant = (*head.variant, "independent")
            return replace(head, weight=weight, bias=head.bias - weight @ at_mean, variant=variant)

        report = head_reporter(trial, self.concepts)
        labels = table.then(table.moments.standardizer())
        heads, _ = sparse_heads(labels, trial, names, lambda head: report(on_scores(head)))
        return {nec: on_scores(head) for nec, head in heads.items()}


def head_reporter(trial: Trial, concepts: list[str]) -> Callable[[Head], object]:
    """Passes a head to the trial's callback, with the names that it will have in the model."""
    callback = trial.callback or (lambda head: None)
    names: dict[str, Any] = {"classes": np.array(trial.train.classes), "concepts": tuple(concepts)}
    return lambda head: callback(replace(head, **names))


def sparse_heads(
    scores: Table,
    trial: Trial,
    names: Names,
    callback: Callable[[Head], object] = lambda head: None,
    rectified: bool = False,
) -> tuple[dict[int, Head], CoefficientPath]:
    """A head at each NEC that can be reached; if none can, one at the largest NEC below them.

    `scores` are those of the trial's training examples. The solutions that the search passed come
    with the heads.
    """
    settings, y = trial.head, trial.train.encoded_labels
    allowed = allowed_weights(trial.train, names, settings, are_signed=not rectified)
    progress.stage(f"Fitting sparse heads at NEC {', '.join(map(str, settings.nec))}")
    options = settings.model_dump(exclude={"nec", "own_concepts"})
    options["multilabel"] = names.task.multilabel
    options["penalty_factor"] = None if allowed is None else np.where(allowed, 1, np.inf)

    def marked(head: Head) -> Head:
        # A typical class then starts from zero, where all would have started far below it.
        common = np.median(head.bias) if rectified and not names.task.needs_a_bias else 0
        return replace(head, bias=head.bias - common, variant=_variant(head, settings))

    options["callback"] = lambda head: callback(marked(head))
    history = search_history(trial.checkpoints, settings)
    heads = reachable_heads(
        lambda nec: heads_at_nec(scores, y, nec, history=history, **options), settings
    )
    return {nec: marked(head) for nec, head in heads.items()}, history.path()


def search_history(checkpoints: Checkpoints | None, settings: HeadSettings) -> History:
    """Begins with what an earlier attempt solved, and offers each new solution as a checkpoint.

    The subject of `checkpoints` must determine the scores and the labels.
    """
    if checkpoints is None:
        return History()
    name = f"heads-{checkpoints.about(settings.model_dump(mode='json')).subject}"
    history = History(checkpoints.restore(name), lambda h: checkpoints.offer(name, h.to_arrays))
    if len(history):
        progress.say(f"Resuming after {len(history):,} solutions")
    return history


def _variant(head: Head, settings: HeadSettings) -> tuple[str, ...]:
    """By the names of the settings. Leaving out a group's redundant value makes no variant."""
    of_solver = (name for name in head.variant if name != "penalty_factor")
    return (*of_solver, *["own concepts"] * settings.own_concepts)
