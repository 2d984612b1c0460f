"""The interface that every fitted model has, whatever method trained it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import numpy as np
from flax import nnx
from scipy.special import expit, softmax

import cbm_jax
from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError
from cbm_jax.models.explanation import Explanation, Linear, Names
from cbm_jax.models.flips import Flip
from cbm_jax.models.provenance import Provenance
from cbm_jax.models.results import Evaluation
from cbm_jax.solver.head import Head

Nec = int | Literal["dense"] | None
"""Which head to use: the one at this NEC, a method's dense head, or the default."""

Values = Mapping[str, Any] | None
"""An intervention: concepts by name, each with the value that replaces the model's own.

A group of concepts may be given by its name, with one of its values.
"""

Refit = Callable[[Callable[[ConceptData], Table], Names], dict[int, Head]]
"""Fits heads, given a function from data to concept scores, and the names of those."""


class Classifier(NamedTuple):
    """A linear map from concepts to classes: a head, or one level of a gated model."""

    linear: Linear
    first: int = 0  # the position in `all_concepts` of the concept in its first column
    gate_draws: tuple[int, int] | None = None  # if gates come before it: draws, patches
    depends_on: str | None = None  # another classifier, whose gates open this one's
    thresholds: np.ndarray | None = None  # with several labels, the logit above which each holds


class Scan(NamedTuple):
    """What a model computes for one batch of the data."""

    at: slice  # where the batch lies in the data
    logits: dict[str, np.ndarray]  # by classifier: images × classes
    scores: np.ndarray  # images × all concepts; the highest over an image's patches
    patch: np.ndarray  # likewise: the patch that scored so, or -1 for the whole image


class Locations(NamedTuple):
    """Where a model looks for each concept. Coordinates are fractions of the upright photo.

    Attributes:
        points: images × concepts × (x, y), the main peak of each map.
        maps: images × concepts × rows × columns. Each sums to 1, and covers the whole photo.
        placed: images × concepts. False where the point means little, because the map has no
            clear peak, or because the model sees none of the concepts of that part.
    """

    points: Any
    maps: Any
    placed: Any


class Beliefs(NamedTuple):
    """What a model thinks of some images, which decides the order of corrections."""

    logits: np.ndarray  # images × classes
    probability: np.ndarray  # images × concepts: that the concept is present
    squared_move: np.ndarray  # likewise: how far a correction is expected to move its score
    # The classes (or the labels that are present) after corrections, which are
    # … × images × concepts of 1 (present), -1 (absent) or 0 (as is).
    predict: Callable[[np.ndarray], np.ndarray]
    thresholds: np.ndarray | None = None  # as in `Classifier`


@dataclass(frozen=True, eq=False)
class Static:
    """All of a model but its arrays. `jax.jit` compiles once for each of these."""

    concepts: list[str]
    classes: list[Any]
    provenance: Provenance
    structure: Any  # whatever else its family needs
    groups: Sequence[ConceptGroup] = ()


class Model(ABC):
    """A fitted concept bottleneck model. Get one from `fit`, `run` or `load`.

    Its methods take what `embed` returns: a matrix with a row for each image, or for a model that
    reads patches, the embeddings of the images and of their patches. They take a `ConceptData` too.

    A model is a pytree, so it can pass through `jax.jit`, `jax.grad` and `jax.vmap`. Given JAX
    arrays, `logits`, `predict_proba`, `concept_scores` and `concept_probabilities` are pure
    functions that act on the last axes and return JAX arrays. Anything else is read a batch at a
    time, and the result is a NumPy array.

    A family of models, such as `ConceptModel`, implements the abstract methods. Evaluation, sweeps,
    the audit, corrections, bans, reports and exports use nothing else.
    """

    kind: ClassVar[str]
    """Names the family in a saved model."""

    flips_are_minimal: ClassVar[bool] = True
    """Whether `flip` finds the fewest changes, rather than some that will do."""

    can_locate: ClassVar[bool] = False
    """Whether `locate` can say where in an image each concept is."""

    _arrays: Any
    _static: Static

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda model: ((model._arrays,), model._static),
            lambda static, children: cls._assemble(children[0], static),
        )

    @classmethod
    def _assemble(cls, arrays: Any, static: Static) -> Self:
        model = object.__new__(cls)
        model._arrays, model._static = arrays, static
        return model

    @property
    def concepts(self) -> list[str]:
        """The names of the concepts. Of a model with two levels, those of the finer."""
        return self._static.concepts

    @property
    def classes(self) -> list[Any]:
        """The labels, in the order of the logits."""
        return self._static.classes

    @property
    def multilabel(self) -> bool:
        """Whether it gives an image any number of its `classes`, each by a threshold."""
        return False

    @property
    def concept_groups(self) -> dict[str, list[str]]:
        """The groups of concepts of which one holds at a time, by name. Most models have none."""
        return {group.name: group.concepts for group in self._static.groups}

    @property
    def provenance(self) -> Provenance:
        """How the model was made: its method, its settings and how its training went."""
        return self._static.provenance

    @property
    def heads(self) -> dict[int, Head]:
        """The sparse heads by NEC, which take `concept_scores`. A gated model has none."""
        return {}

    # Predicting and explaining.

    @abstractmethod
    def logits(self, features: Any, *, nec: Nec = None, values: Values = None) -> Any:
        """Images × classes."""

    @abstractmethod
    def predict(self, features: Any, *, nec: Nec = None, values: Values = None) -> Any:
        """Each image's label, from `classes`; if `multilabel`, images × labels of true or false."""

    def predict_proba(self, *arguments: Any, **options: Any) -> Any:
        """Images × classes: the softmax of `logits`, whose arguments it takes.

        If the model is `multilabel`, it is each logit's sigmoid.
        """
        logits = self.logits(*arguments, **options)
        if self.multilabel:
            return jax.nn.sigmoid(logits) if isinstance(logits, jax.Array) else expit(logits)
        return jax.nn.softmax(logits) if isinstance(logits, jax.Array) else softmax(logits, axis=-1)

    @abstractmethod
    def concept_scores(self, features: Any, *, values: Values = None) -> Any:
        """Images × concepts: what the classifier's weights are applied to."""

    @abstractmethod
    def concept_probabilities(self, features: Any) -> Any:
        """Images × concepts: the probability that the image shows the concept."""

    @abstractmethod
    def explain(
        self, features: Any, *, nec: Nec = None, top: int = 5, values: Values = None
    ) -> Sequence[Explanation]:
        """For each image, the predicted class and the `top` concepts that decided it."""

    @abstractmethod
    def flip(
        self, features: Any, *, nec: Nec = None, to: Any = None, values: Values = None
    ) -> list[Flip]:
        """For each image, concepts to switch on or off for another class, or for the class `to`."""

    @property
    def has_probabilities(self) -> bool:
        """Whether it learnt from concept labels, so that its reasons have probabilities."""
        return self.provenance.label_threshold is not None

    def locate(self, features: Any) -> Locations:
        """A point and a heat map for every concept in every image, if the model `can_locate`."""
        raise CbmError(
            f"A {self.provenance.method} model has no map of where its concepts are. Train one "
            "with the method located-cbm."
        )

    # Fine-tuning.

    @abstractmethod
    def module(self) -> nnx.Module:
        """A copy of the model as a Flax module, to be trained further."""

    @abstractmethod
    def with_module(self, module: Any) -> Self:
        """The model with the weights of `module`, which came from `module()`."""

    def with_thresholds(self, val: ConceptData) -> Self:
        """If `multilabel`, the model with each label's threshold chosen on `val`, by its F1."""
        raise CbmError("The model gives an image one class, so it has no thresholds.")

    # Photos and files. Models know of neither: these are shorthands for the package's functions.

    def embed(self, images: Any, **options: Any) -> Any:
        """The model's inputs for some photos, given as paths or PIL images. See `cbm_jax.embed`."""
        return cbm_jax.embed(self, images, **options)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to `folder`, from which `cbm_jax.load` reads it."""
        cbm_jax.save(self, folder, overwrite=overwrite)

    # What the analyses ask of a model.

    @property
    def all_concepts(self) -> list[str]:
        """The concepts of every level in turn."""
        return self.concepts

    @property
    def names(self) -> Names:
        """Those concepts, the classes and the groups together."""
        return Names(self.all_concepts, self.classes, self._static.groups)

    @property
    def group_layout(self) -> list[tuple[str, list[int], list[str]]]:
        """For each group its name, its concepts' positions and its values."""
        return [(g.name, g.positions(self.concepts), g.values) for g in self._static.groups]

    @property
    @abstractmethod
    def classifiers(self) -> dict[str, Classifier]:
        """By key: a NEC such as `"5"`, `"dense"`, or a level, `"high"` or `"low"`."""

    @abstractmethod
    def classifier_key(self, nec: Nec = None) -> str:
        """The classifier that `predict` uses, given all inputs and `nec`. Raises if it has none."""

    def chosen_nec(self, nec: Nec = None) -> Nec:
        """`nec` with the default filled in; `None` for a model without heads."""
        key = self.classifier_key(nec)
        return int(key) if key.isdecimal() else nec

    @abstractmethod
    def arguments(self, data: ConceptData, key: str | None = None) -> dict[str, Any]:
        """The keywords that make `logits` or `explain` decide on `data` by the classifier `key`."""

    @abstractmethod
    def scan(self, data: ConceptData) -> Iterator[Scan]:
        """One pass over `data`, with every classifier."""

    @abstractmethod
    def concept_evidence(self, data: ConceptData) -> Table:
        """Images × concepts: higher where the model is surer that a concept shows."""

    @abstractmethod
    def measure(self, data: ConceptData) -> Evaluation:
        """Every figure of the model on `data`, which must be indexed by the model's classes."""

    @abstractmethod
    def beliefs(self, data: ConceptData, key: str) -> Iterator[tuple[slice, Beliefs]]:
        """For each batch of `data`, what the classifier `key` makes of corrected concepts."""

    @abstractmethod
    def without(self, concepts: Iterable[str], refit: Refit) -> Self:
        """The model without some concepts. `refit` is called if it has heads to fit again."""

    @abstractmethod
    def replay(self, data: ConceptData, keys: list[str]) -> Json:
        """All that lies before the classifiers `keys`, so that a report can decide as they do."""

    @abstractmethod
    def saved(self) -> tuple[Json, dict[str, Any]]:
        """A description for JSON, and a tree of plain arrays, from which `from_saved` builds it."""

    @classmethod
    @abstractmethod
    def from_saved(cls, description: Json, arrays: dict[str, Any], provenance: Provenance) -> Self:
        """The inverse of `saved`."""

    @abstractmethod
    def exported(self) -> tuple[Json, dict[str, Any]]:
        """Like `saved`, in the layout of `docs/export.md`, for other tools to read."""

    def with_provenance(self, **changes: Any) -> Self:
        """The same model, with other values of some fields of its `provenance`."""
        provenance = replace(self.provenance, **changes)
        return self._assemble(self._arrays, replace(self._static, provenance=provenance))

    def _is_for_jax(self, *inputs: Any) -> bool:
        """Whether to answer with a pure function: for JAX inputs, or under a transformation."""
        return any(isinstance(each, jax.Array) for each in inputs) or self._is_traced()

    def _is_traced(self, *inputs: Any) -> bool:
        leaves = [*inputs, *jax.tree.leaves(self._arrays)]
        return any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)

    def _labels(self, indices: Any) -> Any:
        """The classes at these positions."""
        labels = np.array(self.classes)
        if not isinstance(indices, jax.core.Tracer):
            return labels[np.asarray(indices)]
        if labels.dtype.kind == "U":
            raise CbmError(
                "The classes are text, which JAX cannot hold. Under jit or vmap, take "
                "model.logits(…).argmax(-1) and look the result up in model.classes."
            )
        return jax.numpy.asarray(labels)[indices]
