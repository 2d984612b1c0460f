"""A model without some of its concepts."""

from collections.abc import Callable, Iterable

from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError
from cbm_jax.methods.allowed_weights import allowed_weights
from cbm_jax.methods.bottleneck import sparse_heads
from cbm_jax.methods.experiment import Experiment
from cbm_jax.models.base import Model
from cbm_jax.models.explanation import Names
from cbm_jax.models.groups import with_whole_groups
from cbm_jax.models.naming import remaining
from cbm_jax.solver.head import Head
from cbm_jax.training.checkpoints import Checkpoints


def check_ban(model: Model, concepts: list[str]) -> None:
    """Raise if the ban cannot be done, before any work."""
    experiment = Experiment.of(model)
    if reason := experiment.train.ban_refusal:
        raise CbmError(
            f"This {experiment.method} model cannot have concepts banned. {reason}. Remove the "
            "concept from the data, and train again."
        )
    remaining(model.all_concepts, with_whole_groups(concepts, model.names))


def ban_concepts(
    model: Model,
    concepts: Iterable[str],
    splits: Splits | None,
    checkpoints: Checkpoints | None = None,
) -> Model:
    """The model without these concepts.

    Sparse heads are fitted again on `splits`, at the same NECs. Nothing else is trained.
    """
    names, experiment = list(concepts), Experiment.of(model)
    check_ban(model, names)
    path = None

    def refit(scores: Callable[[ConceptData], Table], left: Names) -> dict[int, Head]:
        if splits is None:
            raise CbmError("The heads must be fitted again. Give the training examples as `data`.")
        train = experiment.trial(splits.with_classes(model.classes)).train
        nonlocal path
        heads, path = sparse_heads(
            scores(train),
            train.encoded_labels,
            experiment.head,
            allowed=allowed_weights(train, left, experiment.head),
            checkpoints=checkpoints,
        )
        return heads

    narrower = model.without(names, refit)
    if narrower.multilabel and splits:
        narrower = narrower.with_thresholds(
            experiment.trial(splits.with_classes(model.classes)).val
        )
    kept = set(narrower.all_concepts)
    banned = [name for name in model.all_concepts if name not in kept]
    return narrower.with_provenance(banned=(*model.provenance.banned, *banned), path=path)
