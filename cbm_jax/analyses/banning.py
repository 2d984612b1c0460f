"""A model without some of its concepts, and without the information that they stood for.

Taking a concept out is not enough, as the other concepts' scores carry it too. So its direction in
the features is projected out of the layer. That direction is the regression of the features on the
concept's label within classes. Across classes, it would take a class's own signal along.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from scipy.linalg import orth
from scipy.sparse import csr_array
from scipy.sparse.linalg import lsqr

from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.data import ConceptData
from cbm_jax.data.splits import Splits
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError
from cbm_jax.methods.bottleneck import sparse_heads
from cbm_jax.methods.fitting import Experiment, trial_of
from cbm_jax.metrics.leakage import within_class_auc
from cbm_jax.models.model import Model
from cbm_jax.models.names import Names
from cbm_jax.solver.head import Head
from cbm_jax.training.checkpoints import Checkpoints

_FOLDS, _DAMPING, _MOST_JUDGED = 5, 1.0, 20_000


def check_ban(model: Model, concepts: list[str]) -> None:
    """Raise if the ban cannot be done, before any work."""
    experiment = Experiment.of(model)
    if reason := experiment.train.ban_refusal:
        raise CbmError(
            f"This {experiment.method} model cannot have concepts banned. {reason}. Remove the "
            "concept from the data, and train again."
        )
    model.names.without(concepts)


def ban_concepts(
    model: Model,
    concepts: Iterable[str],
    splits: Splits | None,
    checkpoints: Checkpoints | None = None,
) -> Model:
    """The model without these concepts.

    Sparse heads are fitted again on `splits`, at the same NECs. Nothing else is trained.
    """
    names, path = list(concepts), None
    check_ban(model, names)
    left = {model.names.concepts[at] for at in model.names.without(names)}
    banned = [name for name in model.names.concepts if name not in left]
    trial = trial_of(model, splits, checkpoints) if splits else None
    blind = _blinded(model, banned, trial.train) if trial else None

    def refit(
        scores: Callable[[ConceptData], Table], left: Names, rectified: bool
    ) -> dict[int, Head]:
        if trial is None:
            raise CbmError("The heads must be fitted again. Give the training examples as `data`.")
        nonlocal path
        heads, path = sparse_heads(scores(trial.train), trial, left, rectified=rectified)
        return heads

    narrower = (blind or model).without(names, refit)
    training = narrower.provenance.training
    if trial and splits:
        narrower = narrower.with_thresholds(trial.val)
        held_out = [trial.val, *filter(None, [splits.with_classes(model.classes).test])]
        found = {
            name: {
                "projected_out": blind is not None,
                "before": _recovered(model, name, left, held_out),
                "after": _recovered(narrower, name, left, held_out),
            }
            for name in banned
        }
        training = training | {"bans": training.get("bans", {}) | found}
    all_banned = (*model.provenance.banned, *banned)
    return narrower.with_provenance(banned=all_banned, path=path, training=training)


def what_is_left(model: Model) -> Iterator[str]:
    """For each banned concept, how well the others' scores still give it away."""
    for name, ban in model.provenance.training.get("bans", {}).items():
        done = "was projected out of the features" if ban["projected_out"] else "is only left out"
        if ban["after"] is None:
            yield f"“{name}” {done}. No held-out labels show how much of it is left."
        else:
            yield (
                f"“{name}” {done}. Within a class, the other concepts' scores tell it with an AUC "
                f"of {ban['after']:.2f}, where they had {ban['before']:.2f}. Chance is 0.5."
            )


def _labels(data: ConceptData, names: list[str]) -> np.ndarray:
    """Images × names: people's labels or else a detector's, as 1, 0 or NaN."""
    labels = np.full((len(data), len(names)), np.nan)
    for source in filter(None, (data.annotations, data.truth)):
        for at, name in enumerate(names):
            if named := source.labels().named([name]):
                rows = np.flatnonzero(data.rows < named.labelled_rows)
                values = named.values(data.rows[rows])[:, 0]
                labels[rows[values != MISSING], at] = values[values != MISSING]
    return labels


def _within_classes(values: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each value less the mean of its class. NaN becomes 0."""
    members = csr_array((np.ones(len(y)), (y, np.arange(len(y)))))
    means = members @ np.nan_to_num(values) / np.maximum(members @ np.isfinite(values), 1)
    return np.nan_to_num(values - means[y])


def _blinded(model: Model, banned: list[str], train: ConceptData) -> Model | None:
    """`None` if no label of those concepts varies within a class, or the family cannot do it."""
    labels = _within_classes(_labels(train, banned), train.strata)
    if not abs(labels).max() > 1e-9:
        return None
    weights = np.column_stack([np.full(len(train), 1 / len(train)), labels])
    field = next(iter(model.input_shapes))
    sums: Any = sum(weights[at].T @ rows for at, rows in train.vectors(field))
    return model.blind_to(orth(sums[1:].T, rcond=1e-6).T, sums[0])


def _recovered(model: Model, name: str, by: set[str], held_out: list[ConceptData]) -> float | None:
    """The within-class AUC of a concept's label, by a cross-fitted regression on other scores."""
    label = np.concatenate([_labels(data, [name])[:, 0] for data in held_out])
    known = np.flatnonzero(~np.isnan(label))[:_MOST_JUDGED]
    if not len(known):
        return None
    y, label = np.concatenate([data.strata for data in held_out])[known], label[known]
    scores = np.vstack([model.concept_scores(data) for data in held_out])[known]
    X = _within_classes(scores[:, [concept in by for concept in model.concepts]], y)
    target, guess = _within_classes(label[:, None], y)[:, 0], np.zeros(len(y))
    for fold in (np.arange(len(y)) % _FOLDS == each for each in range(_FOLDS)):
        guess[fold] = X[fold] @ lsqr(X[~fold], target[~fold], damp=_DAMPING)[0]
    found = within_class_auc(guess, label == 1, y)
    return found.auc if found.pairs else None
