"""`ConceptModel`: a concept layer, and a sparse head for each NEC."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import group_positions, groups_among
from cbm_jax.data.limits import require_memory
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Table, apply_steps
from cbm_jax.errors import CbmError, warn
from cbm_jax.models.batch import Batch
from cbm_jax.models.flips import Flip, Switches
from cbm_jax.models.inputs import Inputs, Shapes
from cbm_jax.models.interventions import Interventions
from cbm_jax.models.model import Model, Nec, Refit
from cbm_jax.models.names import Names
from cbm_jax.models.provenance import Provenance
from cbm_jax.models.records import Classifier, Decision, Linear, Wording
from cbm_jax.models.sparse.evaluation import HeadsEvaluation
from cbm_jax.models.sparse.scores import (
    ConceptClassifier,
    InterventionValues,
    Scoring,
    without_ruled_out,
)
from cbm_jax.nn import Affine, ConceptLayer
from cbm_jax.nn.own_layer import OwnLayer
from cbm_jax.solver.head import Head

DENSE = "dense"
_HALF_SPAN_LOG_ODDS = 3.0
_TOKENS_AT_ONCE = 2**22  # in numbers
_apply_steps = jax.jit(apply_steps)


class Parts(NamedTuple):
    """What a `ConceptModel` is made of."""

    layer: Any  # gives the concept logits: a `ConceptLayer`, or another with the same methods
    scoring: Scoring
    intervention_values: InterventionValues
    heads: Mapping[int, Any]  # by NEC, each with a `weight` and a `bias`
    dense: Linear | None = None


class _Structure(NamedTuple):
    field: str  # the array of `ConceptData` that the layer reads
    gives_log_odds: bool  # rather than a similarity, or some other number


class ConceptModel(Model):
    """A concept layer, and a sparse head for each NEC (number of effective concepts).

    Its methods take a matrix of features with a row for each image, and use the head at NEC 5
    unless told otherwise (or the nearest, in a model that has none at 5). Models of `labo` and
    `probe` also have the head `nec="dense"`.

    `values` may also give a concept its score, as a float. Setting one value of a group, as
    `{"colour: pink": True}` or `{"colour": "pink"}`, switches its rivals off. Switching a value off
    shares its probability among the others.

    `flip` finds the fewest switches. Giving a group another value is one change.
    """

    kind = "sparse"
    takes_scores = flips_are_minimal = True
    layer_class: ClassVar[Any] = ConceptLayer
    arrays: Parts

    def __init__(self, parts: Parts, names: Names, provenance: Provenance | None = None) -> None:
        provenance, values = provenance or Provenance(), parts.intervention_values
        structure = _Structure(provenance.origin.field, provenance.label_threshold is not None)
        if structure.gives_log_odds:
            values = values.counting_as_present(parts.scoring)
        # The weights are leaves of the pytree, and the record of how they were solved is not.
        weights = {nec: Linear(head.weight, head.bias) for nec, head in parts.heads.items()}
        arrays = parts._replace(heads=weights, intervention_values=values)
        super().__init__(arrays, names, provenance, structure, notes=dict(parts.heads))

    @property
    def input_shapes(self) -> Shapes:
        return {self.structure.field: self.arrays.layer.input_shape}

    @property
    def classifiers(self) -> dict[str, Classifier]:
        heads, dense = self.arrays.heads, self.arrays.dense
        found = {str(nec): Classifier(heads[nec], f"NEC {nec}", nec) for nec in sorted(heads)}
        return found | ({DENSE: Classifier(dense, "dense head")} if dense else {})

    def read(self, inputs: dict[str, Any]) -> Any:
        """The layer's outputs."""
        return self.arrays.layer(inputs[self.structure.field])

    def concept_logits(self, reading: Any, key: str) -> Any:
        """A layer that learnt from no labels has even odds halfway between off and on."""
        if self.structure.gives_log_odds:
            return reading
        on, off = self.intervention_values
        half_span = jnp.where(on > off, on - off, 2) / 2
        return _HALF_SPAN_LOG_ODDS * (self.arrays.scoring(reading) - (on + off) / 2) / half_span

    def decide(self, reading: Any, key: str, interventions: Interventions) -> Decision:
        logits = without_ruled_out(reading, interventions.states < 0, self.arrays.layer.groups)
        logits = jnp.where(interventions.states == 0, logits, reading)
        scores = interventions.applied(self.arrays.scoring(logits), *self.intervention_values)
        return Decision(self.classifiers[key].linear(scores), scores)

    @property
    def heads(self) -> dict[int, Head]:
        names: dict[str, Any] = {
            "classes": np.array(self.classes),
            "concepts": tuple(self.concepts),
            "multilabel": self.multilabel,
        }
        return {
            nec: replace(head, **self.arrays.heads[nec]._asdict(), **names)
            for nec, head in self.notes.items()
        }

    @property
    def wording(self) -> Wording:
        scoring, noun = self.arrays.scoring, self.task.noun
        score = "A score is 0 for the average training image, and higher the more it is seen."
        if scoring.softness is not None:
            score = "A score is about 0 unless the model sees the concept."
        elif not np.any(scoring.mean):
            score = "A score is positive if the model thinks the concept more likely than not."
        return Wording(
            score,
            f"NEC, the number of effective concepts, is how many concepts a {noun} uses on "
            "average. Fewer are easier to check, and more are often more accurate."
            + " The dense head uses every concept."
            * bool(self.arrays.dense),
            "λ is the penalty that left so few weights. Each classifier was solved a little denser "
            "than its NEC, and then pruned. The optimality error (kkt) is 0 for an exact solution.",
            f"Concepts per {noun} (NEC)",
        )

    @property
    def intervention_values(self) -> InterventionValues:
        """The scores that `True` (`.on`) and `False` (`.off`) stand for in `values`."""
        return self.arrays.intervention_values

    def concept_probabilities(self, features: Any) -> Any:
        """The sigmoid of the concept logits, for a layer that was trained on concept labels."""
        if not self.has_probabilities:
            raise CbmError(
                f"{self.provenance.method} is not trained on concept labels, so its concepts have "
                "no probabilities. Use concept_scores."
            )
        return super().concept_probabilities(features)

    def concept_evidence(self, data: ConceptData) -> Table:
        self.inputs(data).on_host()  # refuses another shape
        return layer_outputs(self.arrays.layer, data, self.structure.field)

    def flips(self, batch: Batch, key: str, start: Interventions, target: int | None) -> list[Flip]:
        logits, scores = batch.decide(key, start)
        margins = logits - np.asarray(self.calibration(key).thresholds)
        head, (on, off) = jax.device_get((self.classifiers[key].linear, self.intervention_values))
        switches = Switches.of(head.weight, self.names, start)
        moves = zip(margins, (on - scores).clip(min=0), (off - scores).clip(max=0), strict=True)
        return [switches.fewest(self.task.flip_goal(row, target), *to) for row, *to in moves]

    def measure(self, data: ConceptData) -> HeadsEvaluation:
        return HeadsEvaluation.of(self, super().measure(data))

    def module(self, nec: Nec = None) -> ConceptClassifier:
        """The concept layer and the head at `nec` as one Flax module, whose call gives `logits`."""
        key = self.classifier_key(nec)
        parts = self.arrays.layer, self.arrays.scoring, self.classifiers[key].linear
        layer, scoring, head = jax.tree.map(jnp.array, parts)
        return ConceptClassifier(layer, scoring, Affine.from_arrays(*head), key)

    def with_module(self, module: ConceptClassifier) -> Self:
        """The model with the layer and the head of `module`.

        The other heads are left out, as they belong to the layer as it was. The head keeps the NEC
        that it began at as its key, and is marked as the variant `"fine-tuned"`. Its calibration
        stays as it was, until `with_thresholds` chooses it again.
        """
        module = jax.device_get(module)
        nec = int(self.classifier_key() if module.key == DENSE else module.key)
        variant = tuple(dict.fromkeys((*self.heads[nec].variant, "fine-tuned")))
        head = replace(self.heads[nec], **module.head.arrays(), variant=variant, converged=False)
        parts = self.arrays._replace(layer=module.layer, heads={nec: head}, dense=None)
        tuned = type(self)(parts, self.names, replace(self.provenance, path=None))
        return tuned.with_fitted({str(nec): self.calibration(module.key)}, self.familiarity)

    def without(self, concepts: Iterable[str], refit: Refit) -> Self:
        kept, parts, field = self.names.without(concepts), self.arrays, self.structure.field
        scoring, values = jax.tree.map(
            lambda a: a[kept], (parts.scoring, parts.intervention_values)
        )
        left = [self.concepts[i] for i in kept]
        names = self.names._replace(concepts=left, groups=groups_among(self.names.groups, left))
        layer = _grouped(parts.layer.select(kept), names)
        heads = refit(
            lambda data: layer_outputs(layer, data, field).then(scoring.as_step()),
            names,
            scoring.softness is not None,
        )
        if parts.dense:
            warn("The dense head uses the banned concepts, so only the sparse heads are kept.")
        training = {k: v for k, v in self.provenance.training.items() if k != DENSE}
        if columns := training.get("by_concept"):
            training["by_concept"] = {k: [each[i] for i in kept] for k, each in columns.items()}
        provenance = replace(self.provenance, training=training, path=None)
        narrower = type(self)(Parts(layer, scoring, values, heads), names, provenance)
        return narrower.with_fitted({}, self.familiarity)

    def blind_to(self, directions: np.ndarray, centre: np.ndarray) -> Self | None:
        if isinstance(self.arrays.layer, OwnLayer):
            return None
        layer = _grouped(self.arrays.layer.blind_to(directions, centre), self.names)
        return self.with_arrays(self.arrays._replace(layer=layer))

    def replay(self, data: Any, keys: list[str]) -> Json:
        parts = jax.device_get(self.arrays)
        logits = self.compute(data, lambda batch: batch.reading[: len(batch)])
        arrays = parts.scoring._asdict() | parts.intervention_values._asdict()
        return {"scored": {"logits": logits, **arrays}}

    def saved(self) -> tuple[Json, dict[str, Any]]:
        """As `docs/formats.md` describes a run."""
        parts, heads = jax.device_get(self.arrays), self.heads.items()
        facts = {str(nec): head.evidence() | {"variant": head.variant} for nec, head in heads}
        arrays = {
            "layer": parts.layer.arrays(),
            "moments": {"mean": parts.scoring.mean, "std": parts.scoring.std},
            "softness": parts.scoring.softness,
            "switches": parts.intervention_values._asdict(),
            "heads": {str(nec): head._asdict() for nec, head in parts.heads.items()},
            DENSE: parts.dense and parts.dense._asdict(),
        }
        description = {"heads": facts} | getattr(parts.layer, "description", {})
        return description, {name: each for name, each in arrays.items() if each is not None}

    @classmethod
    def from_saved(
        cls, description: Json, arrays: dict[str, Any], names: Names, provenance: Provenance
    ) -> Self:
        heads = {
            int(nec): Head(
                **arrays["heads"][nec],
                **facts | {"variant": tuple(facts["variant"])},
                classes=np.arange(len(names.classes)),
            )
            for nec, facts in description["heads"].items()
        }
        if "module" in description:
            layer = OwnLayer.restored(description, arrays["layer"], provenance.given.get("layer"))
        else:
            layer = cls.layer_class.from_arrays(**arrays["layer"])
        # Format 2 had a `floor` of zeros for a ReLU, which is the same as a softness of zero.
        scoring = Scoring(**arrays["moments"], softness=arrays.get("softness", arrays.get("floor")))
        dense = Linear(**arrays[DENSE]) if DENSE in arrays else None
        values = InterventionValues(**arrays["switches"])
        return cls(Parts(_grouped(layer, names), scoring, values, heads, dense), names, provenance)

    def exported(self) -> tuple[Json, dict[str, Any]]:
        parts, groups = jax.device_get(self.arrays), self.names.groups
        layer, (mean, _, softness) = parts.layer.arrays(), parts.scoring
        description = {
            "concepts": self.concepts,
            "layers": len(layer.get("layers", ())),
            "heads": list(self.classifiers),
            "default_head": self.classifier_key(),
            "groups": [
                {"name": g.name, "concepts": g.positions(self.concepts), "values": g.values}
                for g in groups
            ],
        }
        scoring = {"mean": mean, "inverse_std": parts.scoring.inverse_std}
        if softness is not None and softness.any():  # apart, so that no reader can overlook it
            scoring = {"softplus": scoring | {"softness": softness}}
        elif softness is not None:
            scoring["floor"] = softness
        heads = {key: classifier.linear for key, classifier in self.classifiers.items()}
        return description, layer | scoring | {
            "switches": parts.intervention_values,
            "heads": heads,
        }


def layer_outputs(layer: Any, data: ConceptData, field: str) -> Table:
    """A layer's outputs on some data.

    From a matrix they are computed a batch at a time whenever they are read. From a grid of tokens
    they are computed once and kept, being far smaller than the tokens.
    """
    if data.source(field).ndim == 2:
        return data.table(field).then(layer.as_step())
    size = 8 * len(data) * layer.n_concepts
    require_memory(size, f"The concept logits of {len(data):,} images", "Use fewer concepts.")
    inputs = Inputs({field: data.source(field)}, {field: layer.input_shape}, data.rows).on_host()
    steps, most = (jax.device_put(layer.as_step()),), _TOKENS_AT_ONCE // data.source(field)[0].size
    parts = [
        np.asarray(_apply_steps(steps, batch[field]))[: at.stop - at.start]
        for at, batch in inputs.batches(min(32, max(1, most)))
    ]
    return Table.of(np.concatenate(parts), "concept logits")


def _grouped(layer: Any, names: Names) -> Any:
    layer.groups = group_positions(names.groups, names.concepts)
    return layer
