"""The evaluation of a model with sparse heads, by NEC."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cbm_jax.data.origin import Json
from cbm_jax.metrics.anec import average
from cbm_jax.models.evaluation import Evaluation
from cbm_jax.models.model import Model
from cbm_jax.tasks import SEVERAL_LABELS


@dataclass(frozen=True, kw_only=True)
class HeadsEvaluation(Evaluation):
    """The evaluation of a model with sparse heads.

    Attributes:
        targets: the NECs that were asked for.
        heads: for each NEC, how its head was solved.
        concept_count: how many concepts the model has.
    """

    targets: list[int]
    heads: dict[int, Json] = field(repr=False)
    concept_count: int

    @classmethod
    def of(cls, model: Model, found: Evaluation) -> "HeadsEvaluation":
        return _WITH_MORE_NAMES.get(found.task, cls)(
            **vars(found),
            targets=model.provenance.settings.get("head", {}).get("nec", model.necs),
            heads={nec: head.evidence() for nec, head in model.heads.items()},
            concept_count=len(model.concepts),
        )

    @property
    def nec(self) -> int:
        """That of the default head, which `accuracy` and the figures on decisions are about."""
        return int(self.classifier)

    @property
    def anec(self) -> dict[int, float]:
        """The accuracy at each NEC."""
        return self.by_nec("accuracy")

    @property
    def val_anec(self) -> dict[int, float]:
        """The validation accuracy at each NEC, if there was validation data."""
        return self.by_nec("accuracy", val=True)

    @property
    def anec_avg(self) -> float | None:
        """The mean over the NECs that were asked for, or `None` if one was not reached."""
        return average(self.anec, self.targets)

    @property
    def unreached(self) -> list[int]:
        """The NECs that were asked for and that have no head."""
        return [nec for nec in self.targets if nec not in self.heads]

    @property
    def accuracy_dense(self) -> float | None:
        """That of the method's own dense head, if it has one."""
        return self.by_classifier.get("dense", {}).get("accuracy")

    @property
    def concepts(self) -> dict[str, float | None]:
        """The `count` of concepts, and the mean over them of each figure in `by_concept`."""
        means: dict[str, float | None] = {"count": self.concept_count}
        for name, values in self.by_concept.items():
            if "positives" not in name and not name.startswith("true_"):
                known = [value for value in values if value is not None]
                means[name] = float(np.mean(known)) if known else None
        return means

    def accuracy_json(self) -> Json:
        names = ("accuracy", "nec", "anec", "anec_avg", "unreached", "variant", "heads")
        return super().accuracy_json() | self._as_json(*names) | self._known("accuracy_dense")

    def _training_json(self) -> Json:
        return self._as_json("val_anec", "concepts")

    def _as_json(self, *names: str) -> Json:
        return {name: _with_text_keys(getattr(self, name)) for name in names}


@dataclass(frozen=True, kw_only=True)
class MultilabelEvaluation(HeadsEvaluation):
    """Of a model that gives an image several labels. Each measure is a mean over the labels."""

    @property
    def average_precision(self) -> float:
        """Of the default head."""
        return self.by_classifier[self.classifier]["average_precision"]

    @property
    def auroc_by_nec(self) -> dict[int, float]:
        return self.by_nec("auroc")

    @property
    def val_auroc_by_nec(self) -> dict[int, float]:
        return self.by_nec("auroc", val=True)

    @property
    def average_precision_by_nec(self) -> dict[int, float]:
        return self.by_nec("average_precision")

    @property
    def macro_f1_by_nec(self) -> dict[int, float]:
        return self.by_nec("macro_f1")

    @property
    def auroc_dense(self) -> float | None:
        """That of the method's own dense head, if it has one."""
        return self.by_classifier.get("dense", {}).get("auroc")

    def figures(self) -> dict[str, float]:
        precision = self.average_precision_by_nec
        return super().figures() | {f"average_precision_{nec}": precision[nec] for nec in precision}

    def accuracy_json(self) -> Json:
        means = ("auroc", "average_precision", "macro_f1")
        figures = self._as_json(*means, *(f"{name}_by_nec" for name in means))
        return super().accuracy_json() | figures | self._known("auroc_dense")

    def _training_json(self) -> Json:
        return super()._training_json() | self._as_json("val_auroc_by_nec")


_WITH_MORE_NAMES: dict[Any, type[HeadsEvaluation]] = {SEVERAL_LABELS: MultilabelEvaluation}


def _with_text_keys(value: Any) -> Any:
    return {str(key): each for key, each in value.items()} if isinstance(value, Mapping) else value
