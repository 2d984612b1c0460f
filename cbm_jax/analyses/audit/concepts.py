"""Judging each concept on held-out images: whether it is real, and what it leaks or decides."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from cbm_jax.analyses.audit.results import (
    ConceptFinding,
    DetectorQuality,
    LabelSource,
    Leakage,
    SoleConcept,
)
from cbm_jax.analyses.faithfulness import true_values
from cbm_jax.data.concept_labels import MISSING, Annotations, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.table import Table
from cbm_jax.methods.base import HeadSettings, Trial
from cbm_jax.methods.bottleneck import sparse_heads
from cbm_jax.methods.heads import without_nec_warnings
from cbm_jax.metrics.anec import DEFAULT_NEC
from cbm_jax.metrics.leakage import class_variance, leaks, verdict, within_class_auc
from cbm_jax.models.model import Model

_ELEMENTS_AT_ONCE = 2**26
_THRESHOLD_FACTORS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5)
_MOST_CONCEPTS, _MOST_IMAGES = 100, 20_000
_SOLE_SHARE, _LEAST_DECISIONS = 0.6, 5


def judge_concepts(
    model: Model,
    held_out: Sequence[ConceptData],
    labels: Sequence[MatchedLabels | None],
    weight: np.ndarray,
) -> list[ConceptFinding]:
    """A finding for each concept.

    `labels` has those of each part of `held_out`. Holds only a band of concepts at a time.
    """
    tables = [model.concept_evidence(data) for data in held_out]
    y = np.concatenate([data.class_indices for data in held_out])
    shares = (abs(weight).sum(axis=0) / (abs(weight).sum() or 1)).tolist()
    band, findings = max(1, _ELEMENTS_AT_ONCE // len(y)), []
    for start in range(0, len(model.concepts), band):
        at = slice(start, start + band)
        scores = np.vstack([rows[:, at].copy() for table in tables for _, rows in table.batches()])
        values = np.vstack(
            [
                matched._replace(columns=matched.columns[at]).values(data.rows)
                if matched
                else np.full((len(data), scores.shape[1]), MISSING)
                for data, matched in zip(held_out, labels, strict=True)
            ]
        )
        columns = zip(model.concepts[at], scores.T, values.T, shares[at], strict=True)
        findings += [_finding(*column, y) for column in columns]
    return findings


def _finding(
    name: str, score: np.ndarray, label: np.ndarray, weight_share: float, y: np.ndarray
) -> ConceptFinding:
    known, variance = label != MISSING, class_variance(score, y)
    within = within_class_auc(score[known], label[known] == 1, y[known])
    return ConceptFinding(
        concept=name,
        class_variance=None if np.isnan(variance) else variance,
        within_class_auc=within.auc if within.pairs else None,
        standard_error=within.error if within.pairs else None,
        labelled=int(known.sum()),
        pairs=within.pairs,
        verdict=verdict(variance, within),
        weight_share=weight_share,
    )


def label_source(
    judges: Sequence[Annotations | None],
    labels: Sequence[MatchedLabels | None],
    held_out: Sequence[ConceptData],
) -> LabelSource | None:
    if (judge := next(filter(None, judges), None)) is None:
        return None
    images = 0
    for data, matched in zip(held_out, labels, strict=True):
        if matched:
            rows = data.rows[data.rows < matched.labels.labelled_rows]
            missing, concepts = matched.labels.masks(rows)[1], len(matched.labels.names)
            images += len(rows) if missing is None else int((missing.sum(axis=1) < concepts).sum())
    return LabelSource(
        entry=judge.name,
        model=judge.detector["model"] if judge.detector else None,
        prompts=judge.prompts,
        images=images,
        held_out=sum(map(len, held_out)),
    )


def detector_quality(data: ConceptData) -> Iterator[DetectorQuality]:
    """Compare a detector's labels with the true ones, wherever both are known."""
    detected, truth = data.annotations, data.truth
    if detected is None or truth is None or detected is truth:
        return
    matched = MatchedLabels.of(truth.labels(), detected.names)
    known = np.flatnonzero(matched.columns >= 0)
    rows = np.arange(detected.labels().labelled_rows)
    present, missing = matched.labels.select(matched.columns[known]).masks(rows)
    for threshold in (detected.threshold * factor for factor in _THRESHOLD_FACTORS):
        if detected.floor <= threshold < 1 and present.nnz:
            found = detected.labels(threshold).present[:, known]
            hits = int((found * present).sum())
            judged = int(found.sum() - (0 if missing is None else (found * missing).sum()))
            yield DetectorQuality(
                threshold=threshold,
                precision=hits / judged if judged else None,
                recall=hits / int(present.sum()),
            )


def leakage(model: Model, trial: Trial, test: ConceptData) -> Leakage | None:
    """`None` unless the test images have true labels of the model's concepts."""
    test = test[:: -(-len(test) // _MOST_IMAGES)]
    if (labels := true_values(model, test)) is None:
        return None
    weight = abs(np.asarray(model.classifiers[model.classifier_key()].linear.weight)).sum(axis=0)
    known = np.flatnonzero((labels != MISSING).any(axis=0))
    used = known[np.argsort(-weight[known], kind="stable")[:_MOST_CONCEPTS]]
    logits, y = model.concept_evidence(test).to_array(), test.class_indices
    ctl, icl = leaks(logits[:, used], labels[:, used], y, trial.seed)
    result = Leakage(ctl=ctl, icl=icl)
    if not model.has_probabilities or (trained := true_values(model, trial.train)) is None:
        return result
    share = (trained == 1).sum(axis=0) / np.maximum((trained != MISSING).sum(axis=0), 1)
    true, tested = (Table.of(np.where(v == MISSING, share, v)) for v in (trained, labels))
    standardise, nec = true.moments.standardizer(), model.chosen_nec() or DEFAULT_NEC
    on_labels = replace(trial, head=HeadSettings(nec=[nec]), checkpoints=None)  # type: ignore[list-item]
    with without_nec_warnings():
        (head,) = sparse_heads(true.then(standardise), on_labels, model.names)[0].values()
    on_truth, on_model = (
        float((head.predict(table.then(standardise)) == y).mean())
        for table in (tested, Table.of(expit(logits)))
    )
    return replace(result, on_true_concepts=on_truth, on_predicted_concepts=on_model)


def sole_concepts(model: Model, held_out: Sequence[ConceptData]) -> Iterator[SoleConcept]:
    """Those that give a class most of its lead, in the images that it is predicted for."""
    key = model.classifier_key()
    weight = np.asarray(model.classifiers[key].linear.weight)
    sums, counts = np.zeros(weight.shape), np.zeros((len(weight), 1))
    for batch in (batch for data in held_out for batch in model.batches(data)):
        logits, scores = batch.decide(key)
        np.add.at(sums, logits.argmax(axis=1), scores)
        np.add.at(counts, logits.argmax(axis=1), 1)
    elsewhere = (sums.sum(axis=0) - sums) / np.maximum(counts.sum() - counts, 1)
    lead = (weight * (sums / np.maximum(counts, 1) - elsewhere)).clip(min=0)
    shares = lead / np.maximum(lead.sum(axis=1, keepdims=True), 1e-30)
    for label, at in np.argwhere((shares > _SOLE_SHARE) & (counts >= _LEAST_DECISIONS)):
        share = float(shares[label, at])
        yield SoleConcept(concept=model.concepts[at], label=model.classes[label], share=share)
