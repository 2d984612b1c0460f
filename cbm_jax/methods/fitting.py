"""`fit`: from data to a model by any method, and the settings that decide that model."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, NonNegativeInt, SerializeAsAny, ValidationInfo, field_validator

from cbm_jax import progress
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.splits import Splits
from cbm_jax.errors import CbmError, MissingDataError, some
from cbm_jax.methods import DEFAULT_METHOD, METHODS
from cbm_jax.methods.base import Callback, Draft, HeadSettings, TrainSettings, Trial
from cbm_jax.methods.heads import no_own_concepts
from cbm_jax.methods.settings import Settings, validated
from cbm_jax.models.model import Model
from cbm_jax.tasks import Task
from cbm_jax.training.checkpoints import Checkpoints

# For what a method needs, the argument of `ConceptData` that gives it, and whether the data has it.
# Any other need is an array of that name, with a row for each example.
_NEEDS: dict[str, tuple[str, Callable[[ConceptData], bool]]] = {
    "labels": ("concept_labels", lambda data: bool(data.annotations or data.truth)),
    "truth": ("concept_labels", lambda data: data.true_labels is not None),
    "texts": ("texts", lambda data: data.texts is not None or data.class_texts is not None),
}
_CODE = ("optimizer", "layer", "loss")


class Experiment(Settings):
    """A method with its settings, its heads' settings and a seed."""

    method: str = DEFAULT_METHOD
    seed: NonNegativeInt = 0
    validation_share: float = Field(default=0.1, gt=0, lt=1)
    train: SerializeAsAny[TrainSettings] = Field(default={}, validate_default=True)
    head: HeadSettings = HeadSettings()

    @field_validator("method")
    @classmethod
    def _known(cls, method: str) -> str:
        if method not in METHODS:
            raise ValueError(f"must be one of {some(METHODS, 20)}")
        return method

    @field_validator("train", mode="before")
    @classmethod
    def _settings_of_method(cls, train: Any, info: ValidationInfo) -> TrainSettings:
        if "method" not in info.data:  # that has its own error
            return TrainSettings()
        return METHODS[info.data["method"]].settings.model_validate(train)

    @staticmethod
    def of(model: Model) -> "Experiment":
        """The one that trained `model`."""
        return validated(Experiment, model.provenance.settings, "The model's settings")

    def experiment(self) -> Json:
        """Just these settings as JSON, without those that a subclass adds."""
        return self.model_dump(mode="json", include=set(Experiment.model_fields))

    def require_task(self, task: Task) -> None:
        """Refuse what the method cannot do, whatever else the data holds."""
        method = METHODS[self.method]
        if not method.can_learn(task):
            able = [name for name in METHODS if METHODS[name].can_learn(task)]
            raise MissingDataError(
                f"{self.method} needs one class an image, and these have {task.description}. The "
                f"methods that can learn those are {some(able, 20)}."
            )
        if self.head.own_concepts and not method.has_concepts:
            raise MissingDataError(
                f"The outputs of {self.method} are not concepts. Leave out head.own_concepts."
            )

    def require_needs(self, data: ConceptData, split: str = "train") -> None:
        """Refuse data that lacks something the method needs. Only `train` must have the texts."""
        self.require_task(data.task)
        has_lists = data.class_concepts or (data.annotations and data.annotations.class_concepts)
        if self.head.own_concepts and split == "train" and not (has_lists or data.true_labels):
            raise no_own_concepts()
        for need in self.train.required:
            name, has = _NEEDS.get(need, (need, None))
            if not (has(data) if has else need in data.sources) and (split, need) != (
                "val",
                "texts",
            ):
                raise MissingDataError(
                    f"{self.method} needs {name}, and {split} has none. Give ConceptData({name}=…)."
                )

    def trial(
        self,
        splits: Splits,
        fold: tuple[int, int] | None = None,
        checkpoints: Checkpoints | None = None,
    ) -> Trial:
        """These settings on the data. `fold` (which one, of how many) replaces its `val`.

        `checkpoints` must be about this data.
        """
        before_the_heads = self.experiment() | {"head": None}
        train, val = map(
            self._labelled, splits.for_training(self.seed, self.validation_share, fold)
        )
        return Trial(
            method=self.method,
            train=train,
            val=val,
            settings=self.train,
            seed=self.seed,
            validation_share=self.validation_share,
            head=self.head,
            checkpoints=checkpoints and checkpoints.about(before_the_heads, fold),
        )

    def _labelled(self, data: ConceptData) -> ConceptData:
        """The data, with the concept labels that the method asks for as its `concept_labels`."""
        wanted = {*self.train.needs, *self.train.uses}
        is_unlabelled = "labels" in self.train.required and data.annotations is None
        wants_truth = is_unlabelled or ("truth" in self.train.needs and "labels" not in wanted)
        if wants_truth and (truth := data.true_labels):
            return data.with_(annotations=truth, concepts=truth.names)
        return data


def trial_of(model: Model, splits: Splits, checkpoints: Checkpoints | None = None) -> Trial:
    """The trial that trained `model`, if `splits` is what it was trained on."""
    trial = Experiment.of(model).trial(splits.with_classes(model.classes), None, checkpoints)
    return replace(trial, given=model.provenance.given)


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
            `supervised` and `vlg-cbm` also take any Flax module as their concept `layer`, and a
            `loss` of its logits and the concept labels, such as `optax.sigmoid_focal_loss`.

    Returns:
        A `Model`. For the methods with sparse heads, it is a `ConceptModel`.

    Examples:
        >>> data = cbm.ConceptData(labels=y, features=X, concept_labels=C, concepts=concepts)
        >>> cbm.fit(data, "vlg-cbm", nec=(1, 2), epochs=20, learning_rate=0.05)
        ConceptModel(4 concepts, 3 classes, NEC [1, 2])
    """
    splits = train if isinstance(train, Splits) else Splits(train=train)
    splits = splits if val is None else replace(splits, val=val)
    given = {key: settings.pop(key) for key in _CODE if not isinstance(settings.get(key, ""), str)}
    ignored = sorted(settings.keys() & {"learning_rate", "weight_decay", "momentum"})
    if "optimizer" in given and ignored:
        raise CbmError(f"An optax optimizer has its own {ignored[0]}. Leave that keyword out.")
    if callback is not None and not callable(callback):
        raise CbmError(f"callback must be a function of one argument, but is {callback!r}.")
    heads = dict(head or {}) | ({} if nec is None else {"nec": nec})
    values = {"method": method, "seed": seed, "validation_share": validation_share}
    experiment = validated(Experiment, values | {"train": settings, "head": heads}, "fit")
    for key in given.keys() - set(experiment.train.takes):
        able = [name for name in METHODS if key in METHODS[name].settings.takes]
        raise CbmError(
            f"{method} takes no {key} of your own. The methods that do are {some(able, 20)}."
        )
    trial = replace(experiment.trial(splits), callback=callback, given=given)
    (draft,) = fit_drafts([experiment], [trial])
    return trial.finish(draft)


def fit_experiment(
    experiment: Experiment, splits: Splits, checkpoints: Checkpoints | None = None
) -> Model:
    """`fit`, with settings that are validated already."""
    (draft,) = fit_drafts([experiment], [trial := experiment.trial(splits, None, checkpoints)])
    return trial.finish(draft)


def fit_drafts(
    experiments: Sequence[Experiment], trials: Sequence[Trial], vmap: bool | None = None
) -> Sequence[Draft]:
    """Train several trials of one method, once their data is known to suit it."""
    for experiment, trial in zip(experiments, trials, strict=True):
        experiment.require_needs(trial.train)
        experiment.require_needs(trial.val, "val")
    first, data = experiments[0], trials[0].train
    if "labels" in first.train.required and data.truth and data.annotations is not data.truth:
        progress.say(
            f"{first.method} learns from the detector's labels, and the true ones only judge it. A "
            'method that needs "truth", such as supervised, learns from those.'
        )
    return METHODS[first.method].fit(trials, vmap)
