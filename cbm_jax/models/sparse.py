"""The family of models that have a concept layer and a sparse head for each NEC."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from scipy.special import expit

from cbm_jax.data.checks import with_columns
from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import group_positions, groups_among
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.metrics.anec import default_nec
from cbm_jax.models import sparse_formats
from cbm_jax.models.base import Beliefs, Classifier, Model, Nec, Refit, Scan, Static, Values
from cbm_jax.models.classifier import ConceptClassifier
from cbm_jax.models.corrections import set_probabilities, with_corrections
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.explanation import Explanation, Linear, Names, explain_scores
from cbm_jax.models.flips import Flip, fewest_for_labels, fewest_switches
from cbm_jax.models.groups import by_concept, ruling_out, with_rivals, with_whole_groups
from cbm_jax.models.multilabel import (
    chosen_thresholds,
    even_odds,
    explain_labels,
)
from cbm_jax.models.naming import class_position, positions, remaining
from cbm_jax.models.provenance import Provenance
from cbm_jax.models.results import HeadsEvaluation
from cbm_jax.models.sparse_evaluation import evaluate_heads
from cbm_jax.models.sparse_parts import (
    InterventionValues,
    Parts,
    as_scores,
    head_beliefs,
    inverse,
    keep_outputs,
)
from cbm_jax.models.switches import Switches
from cbm_jax.nn import Affine, ConceptLayer
from cbm_jax.nn.groups import with_groups
from cbm_jax.solver.head import Head


class ConceptModel(Model):
    """A concept layer, and a sparse head for each NEC (number of effective concepts).

    Its methods take a matrix of features with a row for each image, and use the head at NEC 5
    unless told otherwise (or the nearest, in a model that has none at 5). Models of `labo` and
    `probe` also have the head `nec="dense"`.

    `values` intervenes. It maps concepts to `True` (on), `False` (off) or a score, which then
    stand for the concept layer's in every row. With `evidence`, from `cbm_jax.fit_evidence`, the
    scores stay as they are, and the values move the classes' logits instead.

    Setting one value of a group, as `{"colour: pink": True}` or `{"colour": "pink"}`, switches its
    rivals off. Switching a value off shares its probability among the others.

    If it is `multilabel`, a head has a sigmoid and a threshold for each label. `explain` then gives
    `MultilabelExplanation`s.
    """

    kind = "sparse"
    _arrays: Parts

    def __init__(self, parts: Parts, names: Names, provenance: Provenance | None = None) -> None:
        # The weights are leaves of the pytree, and the record of how they were solved is not.
        weights = {nec: Linear(head.weight, head.bias) for nec, head in parts.heads.items()}
        self._arrays = parts._replace(heads=weights)
        (concepts, classes, groups), records = names, dict(parts.heads)
        self._static = Static(concepts, classes, provenance or Provenance(), records, groups)

    def __repr__(self) -> str:
        sizes = f"{len(self.concepts)} concepts, {len(self.classes)} "
        sizes += "labels" if self.multilabel else "classes"
        return f"{type(self).__name__}({sizes}, NEC {list(self._arrays.heads)})"

    @property
    def heads(self) -> dict[int, Head]:
        names: dict[str, Any] = {
            "classes": np.array(self.classes),
            "concepts": tuple(self.concepts),
            "multilabel": self.multilabel,
        }
        return {
            nec: replace(head, **self._arrays.heads[nec]._asdict(), **names)
            for nec, head in self._static.structure.items()
        }

    @property
    def multilabel(self) -> bool:
        return self._arrays.thresholds is not None

    def thresholds(self, nec: Nec = None) -> np.ndarray:
        """If `multilabel`, for each label the probability above which `predict` gives it."""
        if not self.multilabel:
            raise CbmError("The model gives an image one class, so it has no thresholds.")
        return expit(np.asarray(self._thresholds(nec), float))

    def with_thresholds(self, val: ConceptData) -> Self:
        if not self.multilabel:
            return super().with_thresholds(val)
        val.require_same_task(True, "the model")
        targets = val.with_classes(self.classes, "the model").encoded_labels
        found = chosen_thresholds(self._scores(val), targets, self.classifiers, self.classes)
        return self._assemble(self._arrays._replace(thresholds=found), self._static)

    @property
    def intervention_values(self) -> InterventionValues:
        """The scores that `True` (`.on`) and `False` (`.off`) stand for in `values`."""
        return self._arrays.intervention_values

    def concept_scores(self, features: Any, *, values: Values = None) -> Any:
        """Concept logits, standardised by the training images' mean and deviation."""
        if not self._is_for_jax(features):
            return self._checked_scores(features, values).to_array()
        (mean, std), logits = self._arrays.moments, self._traced_logits(features)
        if condition := ruling_out(values, self.names):
            logits = condition(logits)
        scores = (logits - mean) * inverse(std)
        if self._arrays.floor is not None:
            scores = jnp.maximum(scores, self._arrays.floor)
        if not values:
            return scores
        return _override(self._overrides(values), scores)

    def concept_probabilities(self, features: Any) -> Any:
        """The sigmoid of the concept logits, for a layer that was trained on concept labels."""
        if not self.has_probabilities:
            raise CbmError(
                f"{self.provenance.method} is not trained on concept labels, so its concepts have "
                "no probabilities. Use concept_scores."
            )
        if self._is_for_jax(features):
            return jax.nn.sigmoid(self._traced_logits(features))
        (table := self._logit_table(features)).require_finite()
        return expit(table.to_array())

    def logits(
        self,
        features: Any,
        nec: Nec = None,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
    ) -> Any:
        head, values = self._corrected_head(nec, values, evidence)
        if self._is_for_jax(features):
            with jax.default_matmul_precision("highest"):
                return head(self.concept_scores(features, values=values))
        batches = self._checked_scores(features, values).batches()
        return np.concatenate([head(scores) for _, scores in batches])

    def predict(
        self,
        features: Any,
        nec: Nec = None,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
    ) -> Any:
        if self.multilabel:
            logits = self.logits(features, nec, values=values, evidence=evidence)
            return logits > self._thresholds(nec)
        head, values = self._corrected_head(nec, values, evidence)
        if self._is_traced(features):
            with jax.default_matmul_precision("highest"):
                return self._labels(head(self.concept_scores(features, values=values)).argmax(-1))
        batches = self._checked_scores(features, values).batches()
        return self._labels(np.concatenate([head(scores).argmax(1) for _, scores in batches]))

    def explain(
        self,
        features: Any,
        nec: Nec = None,
        top: int = 5,
        *,
        values: Values = None,
        evidence: Evidence | None = None,
    ) -> list[Explanation]:
        head, names = jax.device_get(self._head(nec)), self.names
        values = by_concept(values, names)
        deciding, overwritten = self._corrected_head(nec, values, evidence)
        shifts = evidence.shifts(values) if evidence else None
        thresholds = jax.device_get(self._thresholds(nec))

        def explain(scores: Any, logits: Any, believed: Any, label: int | None) -> Explanation:
            found = explain_scores(scores, logits, head, names, top, believed, label)
            return with_corrections(found, values, names, head.weight, shifts)

        images = (
            image
            for batch, believed in self._scores_and_probabilities(features, overwritten)
            for image in zip(batch, deciding(batch), believed, strict=True)
        )
        if thresholds is None:
            return [explain(*image, None) for image in images]
        labels = range(len(self.classes))
        return [explain_labels([explain(*one, k) for k in labels], thresholds) for one in images]

    def flip(
        self, features: Any, nec: Nec = None, *, to: Any = None, values: Values = None
    ) -> list[Flip]:
        """For each row, the fewest concepts to switch on or off for another class, or for `to`.

        Each answer can be passed as `values`. It is empty if the row is of class `to` already, and
        `None` if no switches would do. The concepts in `values` stay as they are set. Giving a
        group another value is one change.

        With several labels an image, the switches change the decision on any label, or on `to`,
        whether that is present or absent now.
        """
        head, ends = jax.device_get((self._head(nec), self.intervention_values))
        target = None if to is None else class_position(to, self.classes)
        named = by_concept(values, self.names)
        held = [self.concepts[at] for name in named for at in positions(name, self.concepts)]
        switches = Switches.of(head.weight, ends, self.names, held)
        search = fewest_for_labels if self.multilabel else fewest_switches
        zero = jax.device_get(self._thresholds(nec)) if self.multilabel else 0
        return [
            switches.as_values(search(logits - zero, switches.effects(scores), target))
            for _, batch in self._checked_scores(features, values).batches()
            for scores, logits in zip(batch, head(batch), strict=True)
        ]

    def module(self, nec: Nec = None) -> ConceptClassifier:
        """The concept layer and the head at `nec` as one Flax module, whose call gives `logits`."""
        layer, (mean, std), head = jax.tree.map(
            jnp.array, (self._arrays.layer, self._arrays.moments, self._head(nec))
        )
        head = Affine.from_arrays(*head)
        return ConceptClassifier(
            layer, mean, inverse(std), head, self.chosen_nec(nec), self._arrays.floor
        )

    def with_module(self, module: ConceptClassifier) -> Self:
        """The model with the layer and the head of `module`.

        The other heads are left out, as they belong to the layer as it was. The head keeps the NEC
        that it began at as its key, and is marked as the variant `"fine-tuned"`. Any thresholds
        stay as they were, until `with_thresholds` chooses them again.
        """
        module = jax.device_get(module)
        nec = default_nec(self.heads) if module.nec == "dense" else module.nec
        variant = tuple(dict.fromkeys((*self.heads[nec].variant, "fine-tuned")))
        head = replace(self.heads[nec], **module.head.arrays(), variant=variant, converged=False)
        parts = self._arrays._replace(layer=module.layer, heads={nec: head}, dense=None)
        if self.multilabel:
            parts = parts._replace(thresholds={str(nec): self._thresholds(module.nec)})
        return type(self)(parts, self.names, replace(self.provenance, path=None))

    @property
    def classifiers(self) -> dict[str, Classifier]:
        heads, dense = jax.device_get((self._arrays.heads, self._arrays.dense))
        found = {str(nec): heads[nec] for nec in sorted(heads)}
        found |= {"dense": dense} if dense else {}
        thresholds = jax.device_get(self._arrays.thresholds) or {}
        return {
            key: Classifier(head, thresholds=thresholds.get(key)) for key, head in found.items()
        }

    def classifier_key(self, nec: Nec = None) -> str:
        held = [*self._arrays.heads, *(["dense"] if self._arrays.dense else [])]
        if nec is not None and nec not in held:
            raise CbmError(f"The model has no head at NEC {nec}, only at {some(held, 20)}.")
        return str(default_nec(self._arrays.heads) if nec is None else held[held.index(nec)])

    def arguments(self, data: ConceptData, key: str | None = None) -> dict[str, Any]:
        head = {} if key is None else {"nec": int(key) if key.isdecimal() else key}
        return {"features": data.array(self.provenance.origin.field), **head}

    def scan(self, data: ConceptData) -> Iterator[Scan]:
        classifiers = self.classifiers
        for at, scores in self._scores(data).batches():
            logits = {key: classifier.linear(scores) for key, classifier in classifiers.items()}
            yield Scan(at, logits, scores, np.full(scores.shape, -1, np.int16))

    def concept_evidence(self, data: ConceptData) -> Table:
        return self._logit_table(data)

    def measure(self, data: ConceptData) -> HeadsEvaluation:
        return evaluate_heads(self, self._scores(data), data.encoded_labels)

    def beliefs(self, data: ConceptData, key: str) -> Iterator[tuple[slice, Beliefs]]:
        head, values = self.classifiers[key], jax.device_get(self.intervention_values)
        for at, scores in self._scores(data).batches():
            yield at, head_beliefs(scores, head, values)

    def without(self, concepts: Iterable[str], refit: Refit) -> Self:
        banned = with_whole_groups(list(concepts), self.names)
        kept, parts = remaining(self.concepts, banned), self._arrays
        moments, values, floor = jax.tree.map(
            lambda a: a[kept], (parts.moments, parts.intervention_values, parts.floor)
        )
        left = [self.concepts[i] for i in kept]
        names = Names(left, self.classes, groups_among(self.names.groups, left))
        training = {k: v for k, v in self.provenance.training.items() if k != "dense"}
        if columns := training.get("by_concept"):
            training["by_concept"] = {k: [each[i] for i in kept] for k, each in columns.items()}
        provenance = replace(self.provenance, training=training, path=None)
        narrower = Parts(
            _grouped(self._keep_outputs(kept), names), moments, values, {}, floor=floor
        )
        heads = refit(type(self)(narrower, names, provenance)._scores, names)
        if parts.dense:
            warn("The dense head uses the banned concepts, so only the sparse heads are kept.")
        thresholds = even_odds(heads, len(self.classes)) if self.multilabel else None
        return type(self)(narrower._replace(heads=heads, thresholds=thresholds), names, provenance)

    def replay(self, data: ConceptData, keys: list[str]) -> Json:
        parts = jax.device_get(self._arrays)
        scored = {"logits": self._logit_table(data).to_array(), "floor": parts.floor}
        return {"scored": scored | parts.moments._asdict() | parts.intervention_values._asdict()}

    def saved(self) -> tuple[Json, dict[str, Any]]:
        return sparse_formats.saved(jax.device_get(self._arrays), self.names, self.heads)

    @classmethod
    def from_saved(cls, description: Json, arrays: dict[str, Any], provenance: Provenance) -> Self:
        layer = cls._layer_from_saved(description, arrays["layer"])
        parts, names = sparse_formats.from_saved(description, arrays, layer)
        return cls(parts._replace(layer=_grouped(layer, names)), names, provenance)

    def exported(self) -> tuple[Json, dict[str, Any]]:
        return sparse_formats.exported(self, self._arrays)

    # A family with another kind of layer overrides the next four methods.

    def _logit_table(self, features: Any) -> Table:
        """The concept logits of arrays or of a `ConceptData`, computed a batch at a time."""
        origin, layer = self.provenance.origin, self._arrays.layer
        if isinstance(features, ConceptData):
            features.require_columns(origin)
            table = features.table(origin.field)
        else:
            table = Table.of(with_columns(features, origin.columns), "features")
        if table.width != layer.in_features:
            raise CbmError(
                f"{table.name} has {table.width} columns, and the model takes {layer.in_features}. "
                "Use the backbone that it was trained on."
            )
        return table.then(layer.as_step())

    def _traced_logits(self, features: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return self._arrays.layer(with_columns(features, self.provenance.origin.columns))

    def _keep_outputs(self, kept: np.ndarray) -> Any:
        return keep_outputs(self._arrays.layer, kept)

    @classmethod
    def _layer_from_saved(cls, description: Json, arrays: dict[str, Any]) -> Any:
        return ConceptLayer.from_arrays(**arrays)

    def _scores(self, features: Any) -> Table:
        return self._as_scores(self._logit_table(features))

    def _checked_scores(self, features: Any, values: Values) -> Table:
        (logits := self._logit_table(features)).require_finite()
        return self._as_scores(logits, values)

    def _as_scores(self, logits: Table, values: Values = None) -> Table:
        scale = jax.device_get((self._arrays.moments, self._arrays.floor))
        table = as_scores(self._conditioned(logits, values), *scale)
        return table.then(Partial(_override, self._overrides(values))) if values else table

    def _conditioned(self, logits: Table, values: Values) -> Table:
        """The concept logits, given that the values which are switched off do not hold."""
        return logits.then(step) if (step := ruling_out(values, self.names)) else logits

    def _overrides(self, values: Values) -> Any:
        return self.intervention_values.overrides(with_rivals(values, self.names), self.concepts)

    def _scores_and_probabilities(self, features: Any, values: Values) -> Iterator[tuple[Any, Any]]:
        """A batch at a time. A model without probabilities has `None` for each image."""
        (logits := self._logit_table(features)).require_finite()
        scores, logits = self._as_scores(logits, values), self._conditioned(logits, values)
        settled = with_rivals(values, self.names)
        given = set_probabilities(settled, self.concepts, jax.device_get(self._arrays.moments))
        for at, batch in scores.batches():
            if self.has_probabilities:
                predicted = expit(logits.take(np.arange(len(logits))[at]).to_array().astype(float))
                yield batch, np.where(np.isnan(given), predicted, given)
            else:
                yield batch, [None] * len(batch)

    def _corrected_head(
        self, nec: Nec, values: Values, evidence: Evidence | None
    ) -> tuple[Linear, Values]:
        """The head, with `values` in its bias if they are evidence; and those left to overwrite."""
        head = self._head(nec)
        if evidence is None:
            return head, values
        evidence.require_model(self.concepts, self.classes)
        return head._replace(bias=head.bias + evidence.shift(by_concept(values, self.names))), None

    def _thresholds(self, nec: Nec) -> Any:
        """Of the logits; `None` for one class an image."""
        return (self._arrays.thresholds or {}).get(self.classifier_key(nec))

    def _head(self, nec: Nec) -> Any:
        key = self.classifier_key(nec)
        return self._arrays.heads[int(key)] if key.isdecimal() else self._arrays.dense


def _grouped(layer: Any, names: Names) -> Any:
    return with_groups(layer, group_positions(names.groups, names.concepts))


def _override(overrides: jax.Array, scores: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(overrides), scores, overrides)
