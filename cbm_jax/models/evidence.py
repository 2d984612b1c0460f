"""Corrections as evidence: what a person says of a concept moves the classes' logits directly.

Overwriting a concept's score trusts the person completely, and hands the head a value that it was
not fitted on. Where concept labels are noisy, that does harm. Here each correction instead adds
`trust × log P(what was said | class)` to the logits, as one more witness in Bayes' rule.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError
from cbm_jax.models.names import positions


@dataclass(frozen=True, eq=False)
class Evidence:
    """How far to move each class when a concept is said to be present or absent.

    Get one from `cbm_jax.fit_evidence`, and pass it beside `values`:

        evidence = cbm.fit_evidence(model, data)
        model.predict(features, values={"red wings": True}, evidence=evidence)

    Attributes:
        concepts: the model's.
        classes: the model's.
        rates: classes × concepts, how often people see the concept in an image of the class.
        trust: the factor on the log-likelihoods. At 0 corrections change nothing, and at 1 each
            counts as independent of the others and of what the model saw.
    """

    concepts: list[str]
    classes: list[Any]
    rates: np.ndarray
    trust: float

    def log_likelihoods(self, states: np.ndarray) -> np.ndarray:
        """… × classes, for states of … × concepts: 1 (present), -1 (absent) or 0 (not said).

        They are centred over the classes, which changes no probability.
        """
        present, absent = np.log(self.rates), np.log1p(-self.rates)
        total = (states > 0) @ present.T + (states < 0) @ absent.T
        return total - total.mean(axis=-1, keepdims=True)

    def require_model(self, concepts: list[str], classes: list[Any]) -> None:
        if (concepts, classes) != (self.concepts, self.classes):
            raise CbmError(
                "The evidence was fitted for a model with other concepts or classes. Fit it again."
            )

    def shift(self, values: Mapping[str, Any] | None) -> np.ndarray:
        """What `values` add to each class's logit. It can be added to those of any model."""
        return sum(self.shifts(values).values(), np.zeros(len(self.classes), np.float32))

    def shifts(self, values: Mapping[str, Any] | None) -> dict[str, np.ndarray]:
        """For each concept in `values`, what it adds to each class's logit."""
        shifts = {}
        for name, value in (values or {}).items():
            if not isinstance(value, bool | np.bool_):
                raise CbmError(f"{name!r} is set to {value!r}. As evidence, give True or False.")
            states = np.zeros(len(self.concepts), int)
            states[positions(name, self.concepts)[0]] = 1 if value else -1
            shifts[name] = (self.trust * self.log_likelihoods(states)).astype(np.float32)
        return shifts

    def to_json(self) -> Json:
        return vars(self) | {"rates": self.rates.tolist()}

    @classmethod
    def from_json(cls, content: Json) -> Self:
        return cls(
            content["concepts"], content["classes"], np.array(content["rates"]), content["trust"]
        )
