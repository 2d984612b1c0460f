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
from cbm_jax.data.table import Moments, Table
from cbm_jax.errors import warn
from cbm_jax.methods.allowed_weights import allowed_weights
from cbm_jax.methods.base import HeadSettings, Trial
from cbm_jax.methods.targets import reachable_heads
from cbm_jax.models.explanation import Linear, Names
from cbm_jax.models.multilabel import even_odds
from cbm_jax.models.sparse import ConceptModel
from cbm_jax.models.sparse_parts import InterventionValues, Parts, as_scores
from cbm_jax.solver.head import Head
from cbm_jax.solver.history import CoefficientPath, History
from cbm_jax.solver.nec import heads_at_nec
from cbm_jax.training.checkpoints import Checkpoints, fingerprint

_SAMPLE_ROWS = 5000
_ON_AND_OFF_PERCENTILES = (95, 5)


@dataclass(frozen=True, eq=False)
class Bottleneck:
    """A trained concept layer, to which `finish` adds the sparse heads.

    Attributes:
        layer: a `ConceptLayer`, from the inputs to the concept logits.
        concepts: the names of its outputs.
        training: what the model is to remember of how training went, as JSON.
        inputs: the array of the data that the layer reads: `"features"` or `"embeddings"`.
        labels: those that the layer learnt from, with a column for each of `concepts`.
        detector: the pretrained model that gave those labels.
        heads_on_labels: fit the heads on `labels`, rather than on the layer's outputs.
        heads: the method's own, on standardised scores. None are fitted then.
        dense: a dense head, on the layer's outputs as they are.
    """

    family: ClassVar[type[ConceptModel]] = ConceptModel
    centres_at_even_odds: ClassVar[bool] = False
    """Whether a score is zero at the probability one half, rather than at the training mean."""

    layer: Any
    concepts: list[str]
    training: Json = field(default_factory=dict)
    inputs: str = "features"
    labels: ConceptLabels | None = None
    detector: Json | None = None
    heads_on_labels: bool = False
    heads: dict[int, Head] | None = None
    dense: Linear | None = None

    def logits(self, data: ConceptData) -> Table:
        """The layer's outputs, computed a batch at a time."""
        return data.table(self.inputs).then(self.layer.as_step())

    def finish(self, trial: Trial) -> ConceptModel:
        """Standardise the training images' concept logits, and fit a head at each NEC."""
        if trial.checkpoints:  # a layer that is trained again may come out otherwise on a GPU
            trial = replace(trial, checkpoints=trial.checkpoints.about(fingerprint(self.layer)))
        train, logits = trial.train, self.logits(trial.train)
        is_positive = trial.head.positive_evidence
        moments = self._moments(logits, is_positive)
        floor = np.zeros_like(moments.std) if is_positive else None
        scores = as_scores(logits, moments, floor)
        values = self._intervention_values(scores, train.rows)
        report, names = head_reporter(trial, self.concepts), self._names(train)
        path = None
        if self.heads and not is_positive:
            heads = self.heads
            for head in heads.values():
                report(head)
        elif self.heads_on_labels:
            heads = self._heads_on_labels(trial, values)
        else:
            allowed = allowed_weights(train, names, trial.head)
            heads, path = sparse_heads(
                scores, train.encoded_labels, trial.head, report, allowed, trial.checkpoints
            )
        dense = self.dense and Linear(self.dense.weight * moments.std, self.dense(moments.mean))
        if dense and is_positive:
            warn("The dense head uses negative evidence too, so only the sparse heads are kept.")
        parts = Parts(self.layer, moments, values, heads, None if is_positive else dense, floor)
        provenance = trial.provenance(train.origins[self.inputs], self.training, self.detector)
        provenance = replace(provenance, path=path)
        if not train.multilabel:
            return self.family(parts, names, provenance)
        parts = parts._replace(thresholds=even_odds(heads, len(train.classes)))
        return self.family(parts, names, provenance).with_thresholds(trial.val)

    def _names(self, train: ConceptData) -> Names:
        """The labels' groups are the model's too, if the layer has a softmax over them."""
        has_softmax = bool(getattr(self.layer, "groups", ()))
        groups = self.labels.groups if self.labels and has_softmax else ()
        return Names(self.concepts, train.classes, exclusive_groups(groups))

    def _moments(self, logits: Table, is_positive: bool) -> Moments:
        """Where a concept's score is zero, and how many logits make one unit of it."""
        zero = logits.moments.mean
        if self.labels is not None and (is_positive or self.centres_at_even_odds):
            zero = np.zeros_like(zero)
        if not is_positive:
            return Moments(zero, logits.moments.std)
        excess = as_scores(logits, Moments(zero, np.ones_like(zero)), np.zeros_like(zero))
        return Moments(zero, excess.moments.std)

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

    def _heads_on_labels(self, trial: Trial, values: InterventionValues) -> dict[int, Head]:
        """Heads that never see the layer's outputs, rewritten to take them.

        A score is read as the label 0 at the concept's `off` value, and as 1 at its `on` value. So
        with every concept corrected, a head gets just what it was fitted on.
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
        heads, _ = sparse_heads(
            table.then(table.moments.standardizer()),
            trial.train.encoded_labels,
            trial.head,
            lambda head: report(on_scores(head)),
            allowed_weights(trial.train, self._names(trial.train), trial.head),
            trial.checkpoints,
        )
        return {nec: on_scores(head) for nec, head in heads.items()}


def head_reporter(trial: Trial, concepts: list[str]) -> Callable[[Head], object]:
    """Passes a head to the trial's callback, with the names that it will have in the model."""
    callback = trial.callback or (lambda head: None)
    names: dict[str, Any] = {"classes": np.array(trial.train.classes), "concepts": tuple(concepts)}
    return lambda head: callback(replace(head, **names))


def sparse_heads(
    scores: Table,
    y: np.ndarray,
    settings: HeadSettings,
    callback: Callable[[Head], object] = lambda head: None,
    allowed: np.ndarray | None = None,
    checkpoints: Checkpoints | None = None,
) -> tuple[dict[int, Head], CoefficientPath]:
    """A head at each NEC that can be reached; if none can, one at the largest NEC below them.

    The solutions that the search passed come with them. `y` is the data's `encoded_labels`, and
    `allowed` comes from `allowed_weights`.
    """
    progress.stage(f"Fitting sparse heads at NEC {', '.join(map(str, settings.nec))}")
    options = settings.model_dump(exclude={"nec", "positive_evidence", "own_concepts"})
    options["multilabel"] = y.ndim == 2
    options["penalty_factor"] = None if allowed is None else np.where(allowed, 1, np.inf)
    options["nonnegative"] |= settings.positive_evidence

    def marked(head: Head) -> Head:
        return replace(head, variant=_variant(head, settings))

    options["callback"] = lambda head: callback(marked(head))
    history = search_history(checkpoints, settings)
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
    chosen = {
        "own concepts": settings.own_concepts,
        "positive evidence": settings.positive_evidence,
    }
    of_solver = (name for name in head.variant if name != "penalty_factor")
    return (*of_solver, *(name for name, is_on in chosen.items() if is_on))
