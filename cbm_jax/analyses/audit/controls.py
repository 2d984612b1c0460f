"""A model's accuracy beside that of models whose concepts mean nothing."""

from collections.abc import Mapping

import numpy as np

from cbm_jax.analyses.audit.results import ComparedAccuracy
from cbm_jax.analyses.baselines import correct_decisions, prefixed_warnings, random_like
from cbm_jax.data.data import ConceptData
from cbm_jax.methods import METHODS
from cbm_jax.methods.base import Trial
from cbm_jax.metrics.leakage import bootstrap_intervals
from cbm_jax.models.model import Model

Correct = Mapping[str, np.ndarray]
"""By classifier, whether it is right about each test image."""


def beside_controls(
    model: Model, trial: Trial, test: ConceptData, random: Correct | None = None
) -> dict[str, dict[str, ComparedAccuracy]]:
    """By classifier and model: the test accuracy, and how far `model` is above it.

    The controls are those that the method declares and, for a model with heads, a random concept
    layer. That is not fitted again if its results are given as `random`.
    """
    correct: dict[str, Correct] = {"model": correct_decisions(model, test)}
    if not random and (random_model := random_like(model, trial)):
        random = correct_decisions(random_model, test)
    if random:
        correct["random"] = random
    for name, fit in METHODS[trial.method].controls.items():
        with prefixed_warnings("Control"):
            if draft := fit(trial):
                correct[name] = correct_decisions(trial.finish(draft), test)
    return compare_accuracies(correct, model.classifier_key(), trial.seed)


def compare_accuracies(
    correct: Mapping[str, Correct], main: str, seed: int
) -> dict[str, dict[str, ComparedAccuracy]]:
    """By classifier and model: the accuracy, and its gap to the first model's, with intervals.

    A control that falls short of the `main` NEC is compared there at its own largest.
    """
    first, table = next(iter(correct)), {}
    for key, first_correct in correct[first].items():
        used = {
            name: _nearest(key, by_key) if key == main else key for name, by_key in correct.items()
        }
        compared = {name: correct[name][at] for name, at in used.items() if at in correct[name]}
        differences = [first_correct - each for each in compared.values()]
        columns = np.column_stack([*compared.values(), *differences])
        figures = np.vstack([columns.mean(axis=0), bootstrap_intervals(columns, seed)]).T
        accuracies, gaps = figures.reshape(2, -1, 3).tolist()
        table[key] = {
            name: ComparedAccuracy(
                nec=int(used[name]) if used[name].isdecimal() else used[name],
                accuracy=accuracy[0],
                interval=accuracy[1:],
                gap=None if name == first else gap[0],
                gap_interval=None if name == first else gap[1:],
            )
            for name, accuracy, gap in zip(compared, accuracies, gaps, strict=True)
        }
    return table


def _nearest(key: str, correct: Correct) -> str:
    return str(min(int(key), max(map(int, correct)))) if key.isdecimal() else key
