"""Every setting that decides a model, given its data."""

from collections.abc import Callable
from typing import Any

from pydantic import Field, NonNegativeInt, SerializeAsAny, ValidationInfo, field_validator

from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.data.origin import Json
from cbm_jax.errors import MissingDataError, some
from cbm_jax.methods import DEFAULT_METHOD, METHODS
from cbm_jax.methods.allowed_weights import no_own_concepts
from cbm_jax.methods.base import HeadSettings, TrainSettings, Trial
from cbm_jax.methods.settings import Settings, validated
from cbm_jax.models.base import Model
from cbm_jax.training.checkpoints import Checkpoints

# For what a method needs, the argument of `ConceptData` that gives it, and whether the data has it.
# Any other need is an array of that name, with a row for each example.
_NEEDS: dict[str, tuple[str, Callable[[ConceptData], bool]]] = {
    "labels": ("concept_labels", lambda data: data.annotations is not None),
    "truth": ("concept_labels", lambda data: data.true_labels is not None),
    "texts": ("texts", lambda data: data.texts is not None or data.class_texts is not None),
}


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

    def require_task(self, multilabel: bool) -> None:
        """Refuse what the method cannot do, whatever else the data holds."""
        method = METHODS[self.method]
        if multilabel and not method.multilabel:
            able = [name for name in METHODS if METHODS[name].multilabel]
            raise MissingDataError(
                f"{self.method} needs one class an image, and these have several labels each. The "
                f"methods that can learn those are {some(able, 20)}."
            )
        if self.head.own_concepts and not method.has_concepts:
            raise MissingDataError(
                f"The outputs of {self.method} are not concepts. Leave out head.own_concepts."
            )

    def require_needs(self, data: ConceptData, split: str = "train") -> None:
        """Refuse data that lacks something the method needs. Only `train` must have the texts."""
        self.require_task(data.multilabel)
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
        train, val = splits.for_training(self.seed, self.validation_share, fold)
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
