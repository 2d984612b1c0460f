"""Linear probes on the backbone's features: the accuracy without a bottleneck."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cbm_jax import progress
from cbm_jax.data.data import ConceptData
from cbm_jax.data.table import Table
from cbm_jax.errors import ConvergenceWarning, warn
from cbm_jax.methods.base import Method, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.models.records import Linear
from cbm_jax.nn import ConceptLayer
from cbm_jax.solver.head import Head
from cbm_jax.solver.path import ridge_path

_LAMBDAS = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)
_PATIENCE = 2


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    """A dense probe for each trial.

    The features stand for concepts, so the sparse heads pick among them.
    """
    return [_probe(trial) for trial in trials]


def _probe(trial: Trial) -> Bottleneck:
    features, columns = trial.train.table(), trial.train.origins["features"].columns
    features.require_roundable()
    head = best_probe(trial, features, trial.val.table())
    mean, std = (moment.astype(head.weight.dtype) for moment in features.moments)
    weight = np.divide(head.weight, std, out=np.zeros_like(head.weight), where=std > 0)
    return Bottleneck(
        ConceptLayer.from_arrays(scale=np.ones(features.width, np.float32)),
        columns or [f"feature {i}" for i in range(features.width)],
        {"dense": head.evidence()},
        dense=Linear(weight, head.bias - weight @ mean),
    )


def best_probe(trial: Trial, train: Table, val: Table) -> Head:
    """L2-penalised logistic regression on standardised columns, with λ chosen on validation.

    That goes by accuracy, or with several labels an image by the mean AUROC.
    `train` and `val` have a row for each of the trial's examples.
    """
    standardize, y = train.moments.standardizer(), trial.train.encoded_labels
    best_score, worse = -1.0, 0
    with progress.track("Fitting a dense head", len(_LAMBDAS)) as advance:
        for head in ridge_path(
            train.then(standardize), y, _LAMBDAS, multilabel=trial.train.task.multilabel
        ):
            advance(1)
            score = measures(head, val.then(standardize), trial.val)[trial.train.task.score]
            worse = worse + 1 if score < best_score else 0
            if score > best_score:
                best, best_score = head, score
            if worse == _PATIENCE:
                break
    if not best.converged:
        warn(f"The probe stopped at kkt {best.kkt:.2g}, so it may be too low.", ConvergenceWarning)
    return best


def measures(head: Head, table: Table, data: ConceptData, thresholds: Any = 0) -> dict[str, float]:
    """The task's main measures of a head, on a table with a row for each example of `data`."""
    margins = np.asarray(head.logits(table)) - thresholds
    return data.task.main_measures(data.task.summarise(margins), data.encoded_labels)


METHOD = Method(fit=fit, has_concepts=False, multilabel=True)
