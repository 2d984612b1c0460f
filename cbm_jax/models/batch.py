"""A batch of images as a model has read it, and the compiled questions that can be put to it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from cbm_jax.models.interventions import Interventions

if TYPE_CHECKING:
    from cbm_jax.models.model import Model
    from cbm_jax.models.records import Decision, Terms


@dataclass(frozen=True, eq=False)
class Batch:
    """Some images, read once. `Model.batches` gives them.

    Attributes:
        model: the one that read them.
        at: where they lie among all the images. It is `None` under a JAX transformation, where
            there is one batch and results stay JAX arrays.
        inputs: the images' arrays by name, filled up to a size that has been compiled for.
        reading: what `Model.read` made of those.
    """

    model: "Model"
    at: slice | None
    inputs: dict[str, Any]
    reading: Any

    @classmethod
    def of(cls, model: "Model", at: slice | None, inputs: dict[str, Any]) -> "Batch":
        return cls(model, at, inputs, _call(model, _read, (), inputs))

    def __len__(self) -> int:
        return self.where.stop - self.where.start

    @property
    def where(self) -> slice:
        return self.at or slice(0, self._size)

    def call(self, function: Callable[..., Any], *arrays: Any, static: Hashable = ()) -> Any:
        """`function(model, reading, *static, *arrays)`, compiled. It gives a row for each image."""
        result = _call(self.model, function, static, self.reading, *arrays)
        if self.at is None:
            return result
        return jax.tree.map(lambda rows: rows[: len(self)], jax.device_get(result))

    def one(self, row: int) -> "Batch":
        """Just one of the images."""
        inputs, reading = jax.tree.map(lambda a: a[row : row + 1], (self.inputs, self.reading))
        return replace(self, at=slice(0, 1), inputs=inputs, reading=reading)

    def concept_logits(self, key: str) -> Any:
        return self.call(_concept_logits, static=(key,))

    def decide(self, key: str, interventions: Interventions | None = None) -> "Decision":
        return self.call(_decide, self._or_none(interventions), static=(key,))

    def logits(self) -> dict[str, np.ndarray]:
        """Those of every classifier, by its key."""
        return self.call(_all_logits, self._or_none(None))

    def terms(
        self, key: str, classes: np.ndarray, interventions: Interventions | None = None
    ) -> "Terms":
        """For images × some classes of each. The results have those two axes first."""
        return self.call(_terms, self._or_none(interventions), self._filled(classes), static=(key,))

    def logits_under(self, key: str, states: np.ndarray) -> np.ndarray:
        """Images × trials × classes, for the states of images × trials × concepts."""
        return self.call(_logits_under, self._filled(states), static=(key,))

    @property
    def _size(self) -> int:
        return len(next(iter(self.inputs.values())))

    def _filled(self, rows: np.ndarray) -> np.ndarray:
        return rows.take(range(self._size), axis=0, mode="clip")

    def _or_none(self, interventions: Interventions | None) -> Interventions:
        return interventions or Interventions.of(None, self.model.names)


def _call(model: "Model", function: Callable[..., Any], static: Any, *arrays: Any) -> Any:
    return _compiled(function, type(model), model.structure, static, model.arrays, *arrays)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _compiled(
    function: Any, family: Any, structure: Any, static: Any, arrays: Any, first: Any, *rest: Any
) -> Any:
    """The model's names are left out, so that all models of one shape share a compilation."""
    with jax.default_matmul_precision("highest"):
        return function(family.nameless(arrays, structure), first, *static, *rest)


def _read(model: "Model", inputs: dict[str, Any]) -> Any:
    return model.read(inputs)


def _concept_logits(model: "Model", reading: Any, key: str) -> Any:
    return model.concept_logits(reading, key)


def _decide(model: "Model", reading: Any, key: str, interventions: Interventions) -> Any:
    return model.decide(reading, key, interventions)


def _all_logits(model: "Model", reading: Any, interventions: Interventions) -> Any:
    return {key: model.decide(reading, key, interventions).logits for key in model.classifiers}


def _terms(
    model: "Model", reading: Any, key: str, interventions: Interventions, classes: Any
) -> Any:
    return jax.vmap(partial(model.terms, reading, key, interventions), 1, 1)(classes)


def _logits_under(model: "Model", reading: Any, key: str, states: Any) -> Any:
    def under(states: Any) -> Any:
        return model.decide(reading, key, Interventions.of_states(states)).logits

    return jax.vmap(under, 1, 1)(states)
