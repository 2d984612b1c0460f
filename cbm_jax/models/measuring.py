"""The pass of a model over some data that gives its `Evaluation`."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import jax
import numpy as np

from cbm_jax.data.data import ConceptData
from cbm_jax.metrics.decisions import contributing_concepts, keep_largest, negated_reasons
from cbm_jax.models.evaluation import ConfusedPair, Evaluation, GroupAccuracy
from cbm_jax.tasks.measures import MISSING

if TYPE_CHECKING:
    from cbm_jax.models.model import Model

_CONFUSED_SHARE, _LEAST_CONFUSED = 0.1, 3
_TELLING_GAP = 1.2  # between two classes' mean scores, in deviations: an AUC of 0.8


def measure(model: "Model", data: ConceptData, key: str, others: Iterable[str] = ()) -> Evaluation:
    """From one pass over the data: every figure of the classifier `key`, and some of `others`."""
    task, y, classifier = model.task, data.encoded_labels, model.classifiers[key]
    calibrations = {each: jax.device_get(model.calibration(each)) for each in (*others, key)}
    weight, bias = jax.device_get(classifier.linear)
    pruned, members = weight - keep_largest(weight), data.class_members()
    explained = task.explained(np.zeros((1, len(bias)))).shape[1]
    logits, summaries, sums = [], list[dict[str, np.ndarray]](), np.zeros(6)
    moments = np.zeros((2, *weight.shape))  # each class's sums of the scores and of their squares
    for batch in model.batches(data, copies=2 * explained):
        found = batch.logits() if len(calibrations) > 1 else {key: batch.decide(key).logits}
        margins = {each: found[each] - calibrations[each].thresholds for each in calibrations}
        logits.append(found[key])
        summaries.append({each: task.summarise(margins[each]) for each in margins})
        decisions, classes = task.decide(margins[key]), task.explained(margins[key])
        scores, weights = batch.terms(key, classes)
        moments += [members[batch.where].T @ scores[:, 0] ** power for power in (1, 2)]
        changed = task.decide(margins[key] - scores[:, 0] @ pruned.T) != decisions
        is_decided = task.members(decisions, len(bias)).toarray() > 0
        chosen = np.take_along_axis(is_decided, classes, axis=1)
        rest = np.take_along_axis(found[key] - bias, classes, axis=1)[chosen]
        sums += [changed.sum(), chosen.sum(), *_of_terms(scores[chosen], weights[chosen], rest)]
    changed, decided, contributing, negated, reasons, bypassed = sums.tolist()
    heads, joined = model.heads.values(), np.concatenate(logits)
    measures = task.measure(joined, y, calibrations[key], model.classes)
    pairs = () if measures.confusion is None else _confused(measures.confusion, moments)
    return Evaluation(
        **vars(measures),
        method=model.provenance.method,
        task=task,
        classifier=key,
        confused_pairs=[
            ConfusedPair(classes=(model.classes[a], model.classes[b]), images=images)
            for images, a, b in sorted(pairs, reverse=True)
        ],
        worst_group=_worst_group(data, task.decide(joined - calibrations[key].thresholds)),
        titles={each: model.classifiers[each].title for each in calibrations},
        by_classifier={
            each: task.main_measures(np.concatenate([part[each] for part in summaries]), y)
            for each in calibrations
        },
        ncc=contributing / max(decided, 1),
        not_reasons=negated / max(reasons, 1),
        top5_changed=None if classifier.nec is None else changed / y.size,
        residual_share=bypassed / max(decided, 1) if classifier.has_residual else None,
        variant=sorted({name for head in heads for name in head.variant}),
        converged=all(head.converged for head in heads),
        images={"test": len(data)},
    )


def _of_terms(scores: np.ndarray, weights: np.ndarray, total: np.ndarray) -> list[float]:
    """Sums over some decisions: of their NCC, NOT reasons, reasons and residual shares."""
    widest = max(1, np.count_nonzero(weights, axis=1).max(initial=0))
    used = np.argsort(weights == 0, axis=1, kind="stable")[:, :widest]  # few, so quick to sort
    scores, weights = (np.take_along_axis(each, used, axis=1) for each in (scores, weights))
    residual = abs(total - (scores * weights).sum(axis=1))
    shares = residual / (residual + abs(scores * weights).sum(axis=1) + 1e-30)
    concepts = contributing_concepts(scores, weights).sum()
    return [concepts, *negated_reasons(scores, weights), shares.sum()]


def _confused(confusion: np.ndarray, moments: np.ndarray) -> Iterator[tuple[int, int, int]]:
    """The count of mix-ups and the two classes, of each pair that no concept tells apart."""
    sizes, mixed = confusion.sum(axis=1), np.triu(confusion + confusion.T, 1)
    mean, square = moments / np.maximum(sizes, 1)[:, None]
    least = np.maximum(_CONFUSED_SHARE * (sizes + sizes[:, None]), _LEAST_CONFUSED)
    for a, b in np.argwhere((mixed >= least) & np.outer(sizes > 1, sizes > 1)).tolist():
        variance = (square[[a, b]] - mean[[a, b]] ** 2).mean(axis=0).clip(min=1e-12)
        if (abs(mean[a] - mean[b]) / np.sqrt(variance)).max() < _TELLING_GAP:
            yield int(mixed[a, b]), a, b


def _worst_group(data: ConceptData, decisions: np.ndarray) -> GroupAccuracy | None:
    """Of several with the lowest accuracy, the largest."""
    if data.groups is None:
        return None
    y = data.encoded_labels.reshape(len(data), -1)
    names, group, sizes = np.unique(data.groups, return_inverse=True, return_counts=True)
    right = np.bincount(group, (decisions.reshape(y.shape) == y).sum(axis=1))
    known = np.bincount(group, (y != MISSING).sum(axis=1))
    accuracy = np.divide(right, known, out=np.ones(len(names)), where=known > 0)
    at = np.lexsort((-sizes, accuracy))[0]
    return GroupAccuracy(
        group=names.tolist()[at], images=int(sizes[at]), accuracy=float(accuracy[at])
    )
