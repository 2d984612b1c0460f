"""The interface that every fitted model has, whatever method trained it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.special import expit

import cbm_jax
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.metrics.anec import default_nec
from cbm_jax.models.batch import Batch
from cbm_jax.models.evaluation import Evaluation
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.explaining import Explainer
from cbm_jax.models.familiarity import Familiarity
from cbm_jax.models.flips import Flip, greedy_flip
from cbm_jax.models.inputs import Inputs, Shapes
from cbm_jax.models.interventions import Interventions, Values, by_concept
from cbm_jax.models.measuring import measure
from cbm_jax.models.names import Names, class_position
from cbm_jax.models.provenance import Provenance
from cbm_jax.models.records import Classifier, Decision, Locations, Scan, Terms, Wording
from cbm_jax.solver.head import Head
from cbm_jax.tasks import Calibration, Task
from cbm_jax.tasks.explanation import Explanation

Nec = int | Literal["dense"] | None
"""Which head to use: the one at this NEC, a method's dense head, or the default."""

Refit = Callable[[Callable[[ConceptData], Table], Names, bool], dict[int, Head]]
"""Fits heads, given a function from data to scores, their names, and if they are rectified."""

_ELEMENTS_AT_ONCE = 2**21
_MOST_CALIBRATION_LOGITS = 2**24


class _Leaves(NamedTuple):
    """The arrays of a model: its family's, and those that are fitted for every family."""

    arrays: Any
    calibration: dict[str, Calibration]
    familiarity: Familiarity | None


@dataclass(frozen=True, eq=False)
class _Static:
    """All of a model but its arrays. A user's `jax.jit` compiles once for each of these."""

    names: Names
    provenance: Provenance = field(default_factory=Provenance)
    structure: Hashable = None
    notes: Any = None


class Model(ABC):
    """A fitted concept bottleneck model. Get one from `fit`, `run` or `load`.

    Its methods take what `embed` returns, such as a matrix with a row for each image, or a
    `ConceptData`. `values` intervenes: it maps concepts to `True` (on) or `False` (off). With
    `evidence`, from `cbm_jax.fit_evidence`, the values move the classes' logits instead.

    A model is a pytree, so it can pass through `jax.jit`, `jax.grad` and `jax.vmap`. Given JAX
    arrays, `logits`, `predict_proba`, `concept_scores` and `concept_probabilities` are pure
    functions that act on the last axes and return JAX arrays. Anything else is read a batch at a
    time, and the result is a NumPy array.

    A *family* of models is a subclass with the five abstract members. Those are pure JAX, and may
    use only `arrays` and `structure`. Everything else is written once, on top of them.
    `docs/extending.md` has an example.

    Args:
        arrays: the family's weights, as any pytree.
        names: those of the concepts and classes. `Trial.names` gives them.
        provenance: how it was made. `Trial.provenance` gives it.
        structure: whatever else the family computes with. It must be hashable.
        notes: whatever else the family keeps.
    """

    kind: ClassVar[str]
    """Names the family in a saved model."""

    takes_scores: ClassVar[bool] = False
    """Whether `values` may set a concept to a number."""

    flips_are_minimal: ClassVar[bool] = False
    """Whether `flip` finds the fewest changes, rather than some that will do."""

    can_locate: ClassVar[bool] = False
    """Whether `locate` can say where in an image each concept is."""

    def __init__(
        self,
        arrays: Any,
        names: Names,
        provenance: Provenance | None = None,
        structure: Hashable = None,
        notes: Any = None,
    ) -> None:
        self._leaves = _Leaves(arrays, {}, None)
        self._static = _Static(names, provenance or Provenance(), structure, notes)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_node(
            cls,
            lambda model: ((model._leaves,), model._static),
            lambda static, children: cls._assemble(children[0], static),
        )

    def __repr__(self) -> str:
        sizes = f"{len(self.concepts)} concepts, {len(self.classes)} {self.task.plural}"
        return f"{type(self).__name__}({sizes}{f', NEC {self.necs}' if self.necs else ''})"

    # What a family must give.

    @property
    @abstractmethod
    def input_shapes(self) -> Shapes:
        """The arrays of `ConceptData` that it reads, each with the shape of one image's part."""

    @property
    @abstractmethod
    def classifiers(self) -> dict[str, Classifier]:
        """By key. That of a classifier with a NEC is the number, as in `"5"`."""

    @abstractmethod
    def read(self, inputs: dict[str, Any]) -> Any:
        """A batch's *reading*: all that no intervention changes, as arrays with a row an image."""

    @abstractmethod
    def concept_logits(self, reading: Any, key: str) -> Any:
        """Images × the concepts of the classifier `key`: the log-odds that each is present."""

    @abstractmethod
    def decide(self, reading: Any, key: str, interventions: Interventions) -> Decision:
        """What the classifier `key` makes of a reading, once some concepts are set."""

    # What a family may give.

    def terms(self, reading: Any, key: str, interventions: Interventions, classes: Any) -> Terms:
        """Each concept's part in the logit of one class for each image. Also pure JAX."""
        weights = jnp.asarray(self.classifiers[key].linear.weight)[classes]
        return Terms(self.decide(reading, key, interventions).scores, weights)

    def elaborate(
        self, explanations: list[Explanation], batch: Batch, key: str, interventions: Interventions
    ) -> list[Explanation]:
        """A batch's explanations, with whatever more the family can say."""
        return explanations

    def saved(self) -> tuple[Json, dict[str, Any]]:
        """A description for JSON, and nested dictionaries of arrays. By default just `arrays`."""
        return {}, jax.device_get(self.arrays)

    @classmethod
    def from_saved(
        cls, description: Json, arrays: dict[str, Any], names: Names, provenance: Provenance
    ) -> Self:
        """The inverse of `saved`."""
        return cls(arrays, names, provenance)

    def exported(self) -> tuple[Json, dict[str, Any]]:
        """Like `saved`, in the layout of `docs/export.md`, for other tools to read."""
        return self.saved()

    def replay(self, data: Any, keys: list[str]) -> Json:
        """All that lies before the classifiers `keys`, so that a report can decide as they do.

        Without it, the report shows decisions that have no switches. Like `places`, it must read
        `data` through `compute`, so that an export to ONNX can trace it.
        """
        return {}

    def without(self, concepts: Iterable[str], refit: Refit) -> Self:
        """The model without some concepts. `refit` is called if it has heads to fit again."""
        raise CbmError(f"A {self.provenance.method} model cannot have concepts taken out.")

    def blind_to(self, directions: np.ndarray, centre: np.ndarray) -> Self | None:
        """The model as if every image lay at `centre` along some directions of the features.

        They are the orthonormal rows of `directions`. `None` if the family cannot do that.
        """
        return None

    def module(self) -> nnx.Module:
        """A copy of the model as a Flax module, to be trained further."""
        raise CbmError(f"A {self.provenance.method} model has no Flax module to train further.")

    def with_module(self, module: Any) -> Self:
        """The model with the weights of `module`, which came from `module()`."""
        return self.with_arrays(jax.device_get(module))

    def locate(self, features: Any) -> Locations:
        """A point and a heat map for every concept in every image, if the model `can_locate`."""
        raise CbmError(
            f"A {self.provenance.method} model has no map of where its concepts are. Train one "
            "with the method located-cbm."
        )

    def places(self, data: Any) -> tuple[np.ndarray, np.ndarray] | None:
        """Its best guess of each concept's place, if it has any. No map is kept.

        That is images × concepts × (x, y), and for each point a position in `UNPLACED`.
        """
        return None

    @property
    def wording(self) -> Wording:
        return Wording()

    @property
    def heads(self) -> dict[int, Head]:
        """The sparse heads by NEC, which take `concept_scores`. Some families have none."""
        return {}

    @property
    def elements_an_image(self) -> int:
        """About how many numbers deciding on one image takes. It sets the size of a batch."""
        return len(self.names.concepts) + len(self.classes)

    # What it is.

    @property
    def arrays(self) -> Any:
        return self._leaves.arrays

    @property
    def structure(self) -> Any:
        return self._static.structure

    @property
    def notes(self) -> Any:
        return self._static.notes

    @property
    def names(self) -> Names:
        """The concepts of all its classifiers, its classes, its groups and its task."""
        return self._static.names

    @cached_property
    def concepts(self) -> list[str]:
        """The names of the concepts. Of a model with two levels, those of the finer."""
        return self.names.concepts[self.classifiers[self.classifier_key()].columns]

    @property
    def classes(self) -> list[Any]:
        """The labels, in the order of the logits."""
        return self.names.classes

    @property
    def task(self) -> Task:
        return self.names.task

    @property
    def multilabel(self) -> bool:
        """Whether it gives an image any number of its `classes`, each by a threshold."""
        return self.task.multilabel

    @property
    def concept_groups(self) -> dict[str, list[str]]:
        """The groups of concepts of which one holds at a time, by name. Most models have none."""
        return {group.name: group.concepts for group in self.names.groups}

    @property
    def provenance(self) -> Provenance:
        """How the model was made: its method, its settings and how its training went."""
        return self._static.provenance

    @property
    def has_probabilities(self) -> bool:
        """Whether it learnt from concept labels, so that its reasons have probabilities."""
        return self.provenance.label_threshold is not None

    @property
    def necs(self) -> list[int]:
        """The numbers of effective concepts that it has classifiers at."""
        return [each.nec for each in self.classifiers.values() if each.nec is not None]

    @property
    def familiarity(self) -> Familiarity | None:
        return self._leaves.familiarity

    def calibration(self, key: str) -> Calibration:
        """The thresholds and the temperature of the classifier `key`."""
        return self._leaves.calibration.get(key) or Calibration.none(len(self.classes))

    def thresholds(self, nec: Nec = None) -> np.ndarray:
        """If `multilabel`, for each label the probability above which `predict` gives it."""
        return self.task.threshold_probabilities(self.calibration(self.classifier_key(nec)))

    def classifier_key(self, nec: Nec = None, inputs: Inputs | None = None) -> str:
        """The classifier that decides: that at `nec`, or else at NEC 5 or the nearest to it.

        Without NECs, it is the last one that the inputs are enough for.
        """
        classifiers = self.classifiers
        if nec is None and inputs and inputs.classifier:
            return inputs.classifier
        if nec is None:
            given = set(inputs.arrays if inputs else self.input_shapes)
            usable = [key for key, each in classifiers.items() if given >= set(each.inputs)]
            return str(default_nec(self.necs)) if self.necs else usable[-1]
        if not self.necs:
            raise CbmError(f"This model has no head at a NEC. Leave out {argument('nec')}.")
        held = [each.nec or key for key, each in classifiers.items()]
        if nec not in held:
            raise CbmError(f"The model has no head at NEC {nec}, only at {some(held, 20)}.")
        return str(held[held.index(nec)])

    def chosen_nec(self, nec: Nec = None) -> Nec:
        """`nec` with the default filled in; `None` for a model without heads."""
        return self.classifiers[self.classifier_key(nec)].nec or nec

    # Predicting and explaining.

    def logits(
        self,
        features: Any,
        nec: Nec = None,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
    ) -> Any:
        """Images × classes."""
        inputs, key = self._resolve(features, nec)
        interventions, shifts = self.corrections(values, evidence)
        logits = self.compute(inputs, lambda batch: batch.decide(key, interventions).logits)
        return sum(shifts.values(), logits)

    def predict(
        self,
        features: Any,
        nec: Nec = None,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
    ) -> Any:
        """Each image's label, from `classes`; if `multilabel`, images × labels of true or false."""
        inputs, key = self._resolve(features, nec)
        interventions, shifts = self.corrections(values, evidence)
        offset = sum(shifts.values(), -self.calibration(key).thresholds)
        decisions = self.compute(
            inputs, lambda batch: self.task.decide(batch.decide(key, interventions).logits + offset)
        )
        return self.task.decoded(decisions, self.classes)

    def predict_proba(
        self,
        features: Any,
        nec: Nec = None,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
    ) -> Any:
        """Images × classes: probabilities that were calibrated on the validation images."""
        inputs, key = self._resolve(features, nec)
        logits = Model.logits(self, inputs, nec, values=values, evidence=evidence)
        return self.task.probabilities(self.calibration(key)(logits))

    def concept_scores(self, features: Any, *, values: Values = None) -> Any:
        """Images × concepts: what the classifier's weights are applied to."""
        (inputs, key), (interventions, _) = self._resolve(features), self.corrections(values)
        return self.compute(inputs, lambda batch: batch.decide(key, interventions).scores)

    def concept_probabilities(self, features: Any) -> Any:
        """Images × concepts: the probability that the image shows the concept."""
        inputs, key = self._resolve(features)
        logits = self.compute(inputs, lambda batch: batch.concept_logits(key))
        return jax.nn.sigmoid(logits) if isinstance(logits, jax.Array) else expit(logits)

    def unfamiliar(self, features: Any) -> Any:
        """For each image, whether it is unlike those that the model was trained on."""
        if (test := self.familiarity) is None:
            raise CbmError("This model was saved without that test. Train it again.")
        first = next(iter(self.input_shapes))
        return self.compute(features, lambda b: test.is_unfamiliar(b.inputs[first])[: len(b)])

    def explain(
        self,
        features: Any,
        nec: Nec = None,
        top: int = 5,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
        versus: Any = None,
    ) -> list[Explanation]:
        """For each image, the predicted class and the `top` concepts that decided it.

        With `versus`, a class or `"runner-up"`, it is the gap between the predicted class's logit
        and that class's that is explained. An image of that class is set against its runner-up.
        """
        inputs, key = self._resolve(features, nec)
        explainer = Explainer.of(self, key, top, values, evidence, versus)
        return [
            each
            for batch in self.batches(inputs, copies=2 * explainer.classes_an_image)
            for each in self.elaborate(
                explainer.explain(batch), batch, key, explainer.interventions
            )
        ]

    def flip(
        self, features: Any, nec: Nec = None, *, to: Any = None, values: Values = None
    ) -> list[Flip]:
        """For each image, concepts to switch on or off for another class, or for the class `to`.

        Each answer can be passed as `values`. It is empty if the image is of class `to` already,
        and `None` if no switches were found. The concepts in `values` stay as they are set. With
        several labels an image, the switches change the decision on any label, or on `to`.
        """
        (inputs, key), (start, _) = self._resolve(features, nec), self.corrections(values)
        target = None if to is None else class_position(to, self.classes)
        return [
            flip for batch in self.batches(inputs) for flip in self.flips(batch, key, start, target)
        ]

    def flips(self, batch: Batch, key: str, start: Interventions, target: int | None) -> list[Flip]:
        """`flip` for one batch. The search is greedy, unless a family has a better one."""
        return [greedy_flip(batch.one(row), key, start, target) for row in range(len(batch))]

    # Photos and files. Models know of neither: these are shorthands for the package's functions.

    def embed(self, images: Any, **options: Any) -> Any:
        """The model's inputs for some photos, given as paths or PIL images. See `cbm_jax.embed`."""
        return cbm_jax.embed(self, images, **options)

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write the model to `folder`, from which `cbm_jax.load` reads it."""
        cbm_jax.save(self, folder, overwrite=overwrite)

    # Changed copies.

    def with_thresholds(self, val: ConceptData) -> Self:
        """The model calibrated anew on `val`: its temperature, and any thresholds of labels."""
        val = val.for_model(self.classes, self.task)
        val = val[:: math.ceil(len(val) * len(self.classes) / _MOST_CALIBRATION_LOGITS)]
        batches = [batch.logits() for batch in self.batches(val)]
        calibration = {
            key: self.task.calibrate(
                np.concatenate([logits[key] for logits in batches]),
                val.encoded_labels,
                self.classes,
            )
            for key in self.classifiers
        }
        return self.with_fitted(calibration, self.familiarity)

    def with_fitted(
        self, calibration: dict[str, Calibration], familiarity: Familiarity | None
    ) -> Self:
        """The model with the parts that are fitted alike for every family."""
        return self._assemble(_Leaves(self.arrays, calibration, familiarity), self._static)

    def with_arrays(self, arrays: Any, **static: Any) -> Self:
        """The model with other `arrays`, and perhaps other `names`, `structure` or `notes`."""
        return self._assemble(self._leaves._replace(arrays=arrays), replace(self._static, **static))

    def with_provenance(self, **changes: Any) -> Self:
        """The same model, with other values of some fields of its `provenance`."""
        return self.with_arrays(self.arrays, provenance=replace(self.provenance, **changes))

    # What the analyses build on.

    def inputs(self, features: Any, key: str | None = None) -> Inputs:
        """What every method takes in place of `features`, to be decided by the classifier `key`."""
        inputs = Inputs.of(features, self.input_shapes, self.provenance.origin)
        if key is None:
            return inputs
        needed = self.classifiers[key].inputs or inputs.arrays
        return replace(inputs, arrays={n: inputs.arrays[n] for n in needed}, classifier=key)

    def batches(self, features: Any, copies: int = 1) -> Iterator[Batch]:
        """The images, a batch at a time. Batches leave room to decide `copies` times on each."""
        inputs = self.inputs(features).on_host()
        size = sum(array[0].size for array in inputs.arrays.values())
        most = max(1, _ELEMENTS_AT_ONCE // (size + copies * self.elements_an_image))
        on_device = self._assemble(jax.device_put(self._leaves), self._static)
        for at, arrays in inputs.batches(1 << (most.bit_length() - 1)):
            yield Batch.of(on_device, at, arrays)

    def compute(self, features: Any, function: Callable[[Batch], Any]) -> Any:
        """`function` of every batch, joined. With JAX inputs, or under a transformation, pure."""
        inputs = self.inputs(features)
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(self._leaves))
        if not (inputs.are_for_jax or is_traced):
            parts = map(function, self.batches(inputs))
            return jax.tree.map(lambda *rows: np.concatenate(rows), *parts)
        arrays, axes = inputs.as_one_batch()
        result = function(Batch.of(self, None, arrays))
        return jax.tree.map(lambda rows: rows.reshape((*axes, *rows.shape[1:])), result)

    def corrections(
        self, values: Values, evidence: Evidence | None = None
    ) -> tuple[Interventions, dict[str, np.ndarray]]:
        """`values` as interventions; or, as `evidence`, what each adds to the classes' logits."""
        if evidence is None:
            return Interventions.of(values, self.names, self.takes_scores), {}
        evidence.require_model(self.concepts, self.classes)
        return Interventions.of(None, self.names), evidence.shifts(by_concept(values, self.names))

    def scan(self, data: ConceptData) -> Iterator[Scan]:
        """One pass over `data`, with every classifier."""
        key = self.classifier_key()
        for batch in self.batches(data):
            scores = batch.decide(key).scores
            yield Scan(batch.where, batch.logits(), scores, np.full(scores.shape, -1, np.int16))

    def concept_evidence(self, data: ConceptData) -> Table:
        """Images × concepts: higher where the model is surer that a concept shows."""
        key = self.classifier_key()
        return Table.of(self.compute(data, lambda batch: batch.concept_logits(key)))

    def measure(self, data: ConceptData) -> Evaluation:
        """Every figure of the model on `data`, which must be indexed by the model's classes."""
        return measure(self, data, self.classifier_key(), self.classifiers)

    @classmethod
    def nameless(cls, arrays: Any, structure: Hashable) -> Self:
        """As much of a model as its pure functions may use."""
        return cls._assemble(_Leaves(arrays, {}, None), _Static(Names([], []), structure=structure))

    @classmethod
    def _assemble(cls, leaves: _Leaves, static: _Static) -> Self:
        model = object.__new__(cls)
        model._leaves, model._static = leaves, static
        return model

    def _resolve(self, features: Any, nec: Nec = None) -> tuple[Inputs, str]:
        inputs = self.inputs(features)
        return inputs, self.classifier_key(nec, inputs)
