"""Finding the KL weight that leaves a wanted share of the gates open."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from cbm_jax.errors import CbmError, argument, warn
from cbm_jax.methods.gated import GateTask
from cbm_jax.models.gated.model import GatedModel
from cbm_jax.training import train

_TOLERANCE = 0.1  # of the wanted share
_MOST_FITS = 10
_STRIDE = 10.0


class _Attempt(NamedTuple):
    """A KL weight, and the share of open gates and the accuracy that it gave on validation."""

    kl_weight: float
    active: float
    accuracy: float


def fit_gated(tasks: Sequence[GateTask], vmap: bool | None) -> list[GatedModel]:
    """Train each task once; or several times, if its settings ask for an `active_share`."""
    plain = [task for task in tasks if task.trial.settings.active_share is None]
    trained = iter(train([t.job() for t in plain], "Training the gates", vmap) if plain else [])
    return [
        _search(task) if task.trial.settings.active_share else task.model(next(trained))
        for task in tasks
    ]


def _search(task: GateTask) -> GatedModel:
    """Bracket the finest level's share on validation, then interpolate its logarithm."""
    wanted, level = task.trial.settings.active_share, list(task.levels)[-1]
    if level not in task.kl_weights:
        raise CbmError("Without gates every concept is active. Leave out train.active_share.")
    weight, tried, models = task.kl_weights[level], list[_Attempt](), []
    for _ in range(_MOST_FITS):
        weighted = replace(task, kl_weights=task.kl_weights | {level: weight})
        (trained,) = train([weighted.job()], f"Training the gates at KL weight {weight:.2g}")
        models.append(weighted.model(trained))
        found = models[-1].measure(task.trial.val.with_(truth=None)).levels[level]
        tried.append(_Attempt(weight, found.active, found.accuracy))
        errors = [abs(attempt.active / wanted - 1) for attempt in tried]
        if errors[-1] <= _TOLERANCE:
            break
        weight = _next_weight(tried, wanted)
    else:
        warn(
            f"No KL weight left {wanted:.1%} of the gates open. The nearest, "
            f"{tried[np.argmin(errors)].active:.1%}, is kept. For more, raise the prior, as in "
            f"{argument('train.prior', 0.01)}. For fewer, train longer, as in "
            f"{argument('train.epochs', 500)}."
        )
    best = models[np.argmin(errors)]
    search = {"level": level, "wanted": wanted, "tried": [attempt._asdict() for attempt in tried]}
    return best.with_provenance(training=best.provenance.training | {"search": search})


def _next_weight(tried: list[_Attempt], wanted: float) -> float:
    points = np.log([[attempt.kl_weight, max(attempt.active, 1e-9)] for attempt in tried])
    dense, sparse = points[points[:, 1] > np.log(wanted)], points[points[:, 1] <= np.log(wanted)]
    if not (len(dense) and len(sparse)):
        return tried[-1].kl_weight * (_STRIDE if len(dense) else 1 / _STRIDE)
    (light, above), (heavy, below) = dense[-1], sparse[-1]
    part = np.clip((above - np.log(wanted)) / (above - below), 0.2, 0.8)
    return float(np.exp(light + part * (heavy - light)))
