"""A model's accuracy beside that of models whose concepts mean nothing."""

import numpy as np

from cbm_jax.data.annotations import ConceptLabels
from cbm_jax.data.dataset import Dataset
from cbm_jax.data.entry import Record
from cbm_jax.methods.base import HeadSettings, Trial
from cbm_jax.methods.labelled import Task, fit_tasks
from cbm_jax.metrics.leakage import bootstrap_intervals
from cbm_jax.models.fitted import ConceptModel, parts_of
from cbm_jax.studies.baselines import prefixed_warnings


def shuffled_within_classes(labels: ConceptLabels, dataset: Dataset) -> ConceptLabels:
    """Each image gets the labels of another of its class and split.

    Every class keeps its concepts and how often it shows them. No label is about its image.
    """
    rng, source = np.random.default_rng(dataset.seed), np.arange(labels.present.shape[0])
    for rows, _, y in (dataset.train, dataset.val):
        source[rows[np.argsort(y, kind="stable")]] = rows[np.lexsort((rng.random(len(y)), y))]
    missing = None if labels.missing is None else labels.missing[source]
    return labels._replace(present=labels.present[source], missing=missing)


def label_control(trial: Trial, labels: ConceptLabels, head: HeadSettings) -> ConceptModel:
    """Trained as the model was, on shuffled labels. It has no crops, whose labels are real."""
    with prefixed_warnings("Control"):
        task = Task.of(trial, shuffled_within_classes(labels, trial.dataset))
        return fit_tasks([task], False)[0].finish(trial.dataset, head)


def beside_controls(models: dict[str, ConceptModel], dataset: Dataset) -> Record:
    """By NEC and model: the test accuracy, and how far the first model is above it.

    Each comes as a mean with its bootstrap interval. The gaps are paired by image.
    """
    right = {name: _right(model, dataset) for name, model in models.items()}
    first = next(iter(right.values()))
    table: Record = {}
    for nec, own in first.items():
        others = {name: each[nec] for name, each in right.items() if nec in each}
        columns = np.column_stack([*others.values(), *(own - each for each in others.values())])
        figures = np.vstack([columns.mean(axis=0), bootstrap_intervals(columns, dataset.seed)]).T
        accuracies, gaps = figures.reshape(2, -1, 3).tolist()
        table[str(nec)] = {
            name: {"accuracy": accuracy[0], "interval": accuracy[1:]}
            | ({} if each is own else {"gap": gap[0], "gap_interval": gap[1:]})
            for (name, each), accuracy, gap in zip(others.items(), accuracies, gaps, strict=True)
        }
    return table


def _right(model: ConceptModel, dataset: Dataset) -> dict[int, np.ndarray]:
    parts, test = parts_of(model), dataset.test
    right = {nec: np.zeros(len(test.y), np.int8) for nec in model.heads}
    for at, scores in parts.scores(test.features).batches():
        for nec, own in right.items():
            own[at] = parts.head(nec)(scores).argmax(axis=1) == test.y[at]
    return right
