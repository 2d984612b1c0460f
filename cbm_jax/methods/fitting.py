"""`fit`: from data to a model, by any method."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cbm_jax import progress
from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.errors import CbmError
from cbm_jax.methods import DEFAULT_METHOD, METHODS
from cbm_jax.methods.base import Callback, Draft, LoopSettings, Trial
from cbm_jax.methods.experiment import Experiment
from cbm_jax.methods.settings import validated
from cbm_jax.models.base import Model
from cbm_jax.training.checkpoints import Checkpoints


@progress.keep_talking()
def fit(
    train: ConceptData | Splits,
    method: str = DEFAULT_METHOD,
    *,
    val: ConceptData | None = None,
    nec: int | Iterable[int] | None = None,
    seed: int = 0,
    callback: Callback | None = None,
    validation_share: float = 0.1,
    head: Mapping[str, Any] | None = None,
    **settings: Any,
) -> Model:
    """Train a concept bottleneck model. No file is written.

    Args:
        train: the examples, with the arrays that the method needs.
        method: `"vlg-cbm"`, `"cf-cbm"`, or another that `docs/library.md` lists.
        val: the examples on which the best epoch is chosen. By default `validation_share` of each
            class of `train` is held out.
        nec: the numbers of effective concepts to fit sparse heads at; by default 5, 10, …, 30.
            Gated methods have no heads.
        seed: decides the validation split and the training.
        callback: is called with an `EpochReport` after each epoch, which has `epoch`, `train_loss`
            and `validation_loss`, and with each `Head` as it is solved.
        head: the `head.*` keys of a config, as in `{"refit": True}`.
        **settings: the method's `train.*` keys, as in `epochs=40`. `optimizer` may also be any
            optax optimiser, which then brings its own learning rate and weight decay.

    Returns:
        A `GatedModel` for `cf-cbm` and `cdm`, and a `ConceptModel` for the other methods.

    Examples:
        >>> data = cbm.ConceptData(labels=y, features=X, concept_labels=C, concepts=concepts)
        >>> cbm.fit(data, "vlg-cbm", nec=(1, 2), epochs=20, learning_rate=0.05)
        ConceptModel(4 concepts, 3 classes, NEC [1, 2])
    """
    splits = train if isinstance(train, Splits) else Splits(train=train)
    splits = splits if val is None else replace(splits, val=val)
    optimizer = None
    if hasattr(settings.get("optimizer"), "update"):
        optimizer = settings.pop("optimizer")
        if ignored := sorted(settings.keys() & {"learning_rate", "weight_decay", "momentum"}):
            raise CbmError(f"An optax optimizer has its own {ignored[0]}. Leave that keyword out.")
    if callback is not None and not callable(callback):
        raise CbmError(f"callback must be a function of one argument, but is {callback!r}.")
    heads = dict(head or {}) | ({} if nec is None else {"nec": nec})
    values = {"method": method, "seed": seed, "validation_share": validation_share}
    experiment = validated(Experiment, values | {"train": settings, "head": heads}, "fit")
    if optimizer and not isinstance(experiment.train, LoopSettings):
        raise CbmError(f"{method} does not train by gradient descent. Leave out optimizer.")
    trial = replace(experiment.trial(splits), callback=callback, optimizer=optimizer)
    (draft,) = fit_drafts([experiment], [trial])
    return draft.finish(trial)


def fit_experiment(
    experiment: Experiment, splits: Splits, checkpoints: Checkpoints | None = None
) -> Model:
    """`fit`, with settings that are validated already."""
    (draft,) = fit_drafts([experiment], [trial := experiment.trial(splits, None, checkpoints)])
    return draft.finish(trial)


def fit_drafts(
    experiments: Sequence[Experiment], trials: Sequence[Trial], vmap: bool | None = None
) -> Sequence[Draft]:
    """Train several trials of one method, once their data is known to suit it."""
    for experiment, trial in zip(experiments, trials, strict=True):
        experiment.require_needs(trial.train)
        experiment.require_needs(trial.val, "val")
    return METHODS[experiments[0].method].fit(trials, vmap)
