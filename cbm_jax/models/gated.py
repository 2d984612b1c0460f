"""The family of models whose concepts lie behind gates: CF-CBM and CDM."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit

from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json, Origin
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.models.base import Beliefs, Classifier, Model, Nec, Refit, Scan, Static, Values
from cbm_jax.models.corrections import with_corrections
from cbm_jax.models.explanation import GatedExplanation, Linear, Names, explain_scores
from cbm_jax.models.flips import Flip
from cbm_jax.models.forcing import GatedImage, by_level, gated_images
from cbm_jax.models.gated_inputs import GatedInputs
from cbm_jax.models.gated_parts import active_names, evaluate_levels, keep_concepts
from cbm_jax.models.inference import Inference, Mode, Outcome, infer, infer_traced
from cbm_jax.models.naming import class_position, distinct, positions, remaining
from cbm_jax.models.provenance import Provenance
from cbm_jax.models.results import GatedEvaluation
from cbm_jax.nn.discovery import CERTAIN, HIGH, LOW, DiscoveryNetwork


class _Structure(NamedTuple):
    inference: Inference
    levels: dict[str, list[str]]
    patches: int | None


class GatedModel(Model):
    """Concepts behind Bernoulli gates, at one level or two.

    Its methods take the image–text model's embeddings of whole images (`features`, images ×
    width), of their `patches` (images × patches × width), or both. Given patches, the low level
    decides; else the high level does. Logits are the mean over the draws. It has no heads, so `nec`
    must be left out.

    `values` intervenes: it maps concepts to `True` or `False`, which opens or shuts their gates in
    every image and patch. An attribute still needs an active owner.
    """

    kind = "gated"
    flips_are_minimal = False
    _arrays: DiscoveryNetwork

    def __init__(
        self,
        network: DiscoveryNetwork,
        inference: Inference,
        levels: dict[str, list[str]],
        classes: list[Any],
        patches: int | None,
        provenance: Provenance | None = None,
    ) -> None:
        provenance = provenance or Provenance(origin=Origin("embeddings"))
        structure = _Structure(inference, levels, patches)
        self._arrays = network
        self._static = Static(levels[_finest(levels)], classes, provenance, structure)

    def __repr__(self) -> str:
        sizes = [f"{len(names)} {level}-level concepts" for level, names in self.levels.items()]
        return f"GatedModel({', '.join(sizes)}, {len(self.classes)} classes)"

    @property
    def levels(self) -> dict[str, list[str]]:
        """The concepts of the `"high"` level (whole images), the `"low"` (patches), or both."""
        return self._static.structure.levels

    @property
    def patches(self) -> int | None:
        """How many patches an image has, or `None` without a low level."""
        return self._static.structure.patches

    @property
    def inference(self) -> Inference:
        """How the gates get their values. `with_inference` changes it."""
        return self._static.structure.inference

    def with_inference(
        self,
        mode: Mode,
        *,
        draws: int | None = None,
        seed: int | None = None,
        threshold: float | None = None,
    ) -> "GatedModel":
        """The same model, deciding by `"draws"`, `"probabilities"` or a `"threshold"` on those.

        What is not given stays as it is, but a new `mode` has its own default threshold.
        """
        now = self.inference
        draws, seed = now.draws if draws is None else draws, now.seed if seed is None else seed
        threshold = now.threshold if threshold is None and mode == now.mode else threshold
        if mode not in get_args(Mode):
            raise CbmError(f"mode must be one of {some(get_args(Mode))}, but is {mode!r}.")
        if draws < 1 or seed < 0 or not (threshold is None or 0 < threshold < 1):
            raise CbmError("draws must be positive, seed at least 0, and threshold within (0, 1).")
        structure = _Structure(Inference(mode, draws, seed, threshold), self.levels, self.patches)
        return self._assemble(self._arrays, replace(self._static, structure=structure))

    def logits(
        self, features: Any = None, patches: Any = None, *, nec: Nec = None, values: Values = None
    ) -> Any:
        self.classifier_key(nec)
        return self._of_finest_level(lambda outcome: outcome.logits, features, patches, values)

    def predict(
        self, features: Any = None, patches: Any = None, *, nec: Nec = None, values: Values = None
    ) -> Any:
        return self._labels(self.logits(features, patches, nec=nec, values=values).argmax(axis=-1))

    def concept_scores(
        self, features: Any = None, patches: Any = None, *, values: Values = None
    ) -> Any:
        """Each concept's similarity times its gate, pooled as it is for the predicted class."""
        return self._of_finest_level(lambda outcome: outcome.pooled, features, patches, values)

    def concept_probabilities(self, features: Any = None, patches: Any = None) -> Any:
        """The probability that a concept's own gate is open, in the patch where that is highest."""
        logits = self._of_finest_level(lambda o: o.gate_logits.max(axis=1), features, patches, None)
        return jax.nn.sigmoid(logits) if isinstance(logits, jax.Array) else expit(logits)

    def uncertainty(
        self, features: Any = None, patches: Any = None, *, values: Values = None
    ) -> Any:
        """For each image, the share of the draws that choose another class than `predict` does."""
        if self.inference.mode != "draws":
            raise CbmError('Uncertainty is over draws. Use model.with_inference("draws").')
        return self._of_finest_level(lambda outcome: outcome.uncertainty, features, patches, values)

    def explain(
        self,
        features: Any = None,
        patches: Any = None,
        top: int = 5,
        *,
        nec: Nec = None,
        values: Values = None,
    ) -> list[GatedExplanation]:
        """For each image the predicted class, its `top` concepts, and all that are active."""
        self.classifier_key(nec)
        classifiers = self.classifiers
        explanations = [
            self._explain(batch, row, classifiers[_finest(batch)].linear, top)
            for at, batch in self._batches(features, patches, values)
            for row in range(at.stop - at.start)
        ]
        # A whole-image concept bears on the low level too, through the attributes that it owns.
        names = Names(self.all_concepts, self.classes)
        weight = np.hstack([each.linear.weight for each in classifiers.values()])
        return [with_corrections(each, values, names, weight) for each in explanations]

    def flip(
        self,
        features: Any = None,
        patches: Any = None,
        *,
        nec: Nec = None,
        to: Any = None,
        values: Values = None,
    ) -> list[Flip]:
        """For each image, gates to open or shut for another class, or for the class `to`.

        The search is greedy, so fewer may do, and `None` means only that it found none. The gates
        in `values` stay as they are set.
        """
        self.classifier_key(nec)
        target = None if to is None else class_position(to, self.classes)
        start = _gate_states(values, distinct(self.all_concepts)[0])
        return [image.flip(start, target) for image in self._images(features, patches)]

    def module(self) -> DiscoveryNetwork:
        """The blocks and their link as a Flax module. Train it with `nn.negative_elbo`."""
        return jax.tree.map(jnp.array, self._arrays)

    def with_module(self, module: DiscoveryNetwork) -> Self:
        return self._assemble(jax.device_get(module), self._static)

    @property
    def all_concepts(self) -> list[str]:
        return [name for names in self.levels.values() for name in names]

    @property
    def classifiers(self) -> dict[str, Classifier]:
        draws = self.inference.draws if self.inference.mode == "draws" else 1
        return {
            level: Classifier(
                Linear(**jax.device_get(self._arrays.blocks[level].classifier.arrays())),
                first=len(self.levels.get(HIGH, ())) if level == LOW else 0,
                gate_draws=(draws, self._gate_shape(level)[0]),
                depends_on=HIGH if level == LOW and HIGH in self.levels else None,
            )
            for level in self.levels
        }

    def classifier_key(self, nec: Nec = None) -> str:
        if nec is not None:
            raise CbmError(
                f"This model has gates, and no head at a NEC. Leave out {argument('nec')}."
            )
        return _finest(self.levels)

    def arguments(self, data: ConceptData, key: str | None = None) -> dict[str, Any]:
        arguments = {"features": data.array("embeddings")} if HIGH in self.levels else {}
        if (key or self.classifier_key()) == LOW:
            arguments["patches"] = data.array("patches")
        return arguments

    def scan(self, data: ConceptData) -> Iterator[Scan]:
        for at, batch in self._batches(data):
            scores = {level: batch[level].scores for level in self.levels}
            yield Scan(
                at,
                {level: batch[level].logits for level in self.levels},
                np.hstack([each.max(axis=1) for each in scores.values()]),
                np.hstack([np.where(k == LOW, each.argmax(1), -1) for k, each in scores.items()]),
            )

    def concept_evidence(self, data: ConceptData) -> Table:
        """Each gate's highest logit over the patches. Without gates, the highest similarity."""
        has_gates = self._arrays.blocks[self.classifier_key()].gate is not None

        def highest(outcome: Outcome) -> np.ndarray:
            return (outcome.gate_logits if has_gates else outcome.scores).max(axis=1)

        return Table.of(np.asarray(self._of_finest_level(highest, data, None, None)))

    def measure(self, data: ConceptData) -> GatedEvaluation:
        has_draws, training = self.inference.mode == "draws", self.provenance.training
        levels = evaluate_levels(self._batches(data), self.levels, data, has_draws)
        return GatedEvaluation(
            method=self.provenance.method,
            accuracy=next(iter(levels.values())).accuracy,
            images={"test": len(data)},
            levels=levels,
            kl_weights=training.get("kl_weights"),
            search=training.get("search"),
        )

    def beliefs(self, data: ConceptData, key: str) -> Iterator[tuple[slice, Beliefs]]:
        for i, image in enumerate(self._images(data)):
            yield slice(i, i + 1), image.beliefs(key)

    def without(self, concepts: Iterable[str], refit: Refit) -> Self:
        """The model as if those concepts' gates were always shut. The other weights stay."""
        is_kept = np.zeros(len(self.all_concepts), bool)
        is_kept[remaining(self.all_concepts, concepts)] = True
        kept = {k: np.flatnonzero(mask) for k, mask in by_level(self.levels, is_kept).items()}
        if empty := [level for level, at in kept.items() if not len(at)]:
            raise CbmError(f"That would ban every concept of the {empty[0]} level. Keep some.")
        levels = {level: [self.levels[level][i] for i in at] for level, at in kept.items()}
        network = keep_concepts(self._arrays, kept)
        rest = (self.classes, self.patches, self.provenance)
        return type(self)(network, self.inference, levels, *rest)

    def replay(self, data: ConceptData, keys: list[str]) -> Json:
        network, inputs = self._arrays, self.arguments(data, _finest(keys))
        batches = [
            batch for _, batch in self._batches(inputs.get("features"), inputs.get("patches"))
        ]
        levels = {
            level: {
                "patches": self._gate_shape(level)[0],
                "bars": self.inference.thresholds(level, self._gate_shape(level)),
                "scores": np.concatenate([batch[level].scores for batch in batches]),
                "gates": np.concatenate([batch[level].gate_logits for batch in batches]),
            }
            for level in keys
        }
        owners = csr_array(network.arrays()["owners"]) if network.link and LOW in keys else None
        link = {"pool": network.pool, "link": network.link, "owners": owners}
        cutoffs = {"softCutoff": self.inference.soft_cutoff, "certain": CERTAIN}
        return {"gated": {"levels": levels, **link, **cutoffs}}

    def saved(self) -> tuple[Json, dict[str, Any]]:
        description = {
            "levels": self.levels,
            "classes": self.classes,
            "network": {"pool": self._arrays.pool, "link": self._arrays.link},
            "inference": self.inference._asdict(),
            "patches": self.patches,
        }
        return description, self._arrays.arrays()

    @classmethod
    def from_saved(cls, description: Json, arrays: dict[str, Any], provenance: Provenance) -> Self:
        network = DiscoveryNetwork.from_arrays(**arrays, **description["network"])
        levels, classes, patches = (description[key] for key in ("levels", "classes", "patches"))
        inference = Inference(**description["inference"])
        return cls(network, inference, levels, classes, patches, provenance)

    def exported(self) -> tuple[Json, dict[str, Any]]:
        """The draws are exported as they fall, so that no random generator has to be matched."""
        network, arrays = self._arrays, self._arrays.arrays()
        arrays |= arrays.pop("blocks")
        for level in self.levels if self.inference.mode != "probabilities" else ():
            arrays[level]["bars"] = self.inference.thresholds(level, self._gate_shape(level))
        return {"levels": self.levels, "pool": network.pool, "link": network.link}, arrays

    def _gate_shape(self, level: str) -> tuple[int, int]:
        return (self.patches or 1) if level == LOW else 1, len(self.levels[level])

    def _inputs(self, features: Any, patches: Any) -> GatedInputs:
        width = self._arrays.blocks[_finest(self.levels)].texts.shape[-1]
        shapes = {k: (self.patches, width) if k == LOW else (width,) for k in self.levels}
        return GatedInputs.of(features, patches, shapes)

    def _forced(self, values: Values) -> dict[str, np.ndarray]:
        return by_level(self.levels, _gate_states(values, self.all_concepts))

    def _batches(
        self, features: Any, patches: Any = None, values: Values = None
    ) -> Iterator[tuple[slice, dict[str, Outcome]]]:
        embeddings, rows = self._inputs(features, patches).on_host()
        return infer(self._arrays, self.inference, embeddings, rows, self._forced(values))

    def _images(self, features: Any, patches: Any = None) -> Iterator[GatedImage]:
        embeddings, rows = self._inputs(features, patches).on_host()
        return gated_images(self._arrays, self.inference, self.levels, embeddings, rows)

    def _of_finest_level(
        self, pick: Callable[[Outcome], Any], features: Any, patches: Any, values: Values
    ) -> Any:
        inputs = self._inputs(features, patches)
        if not self._is_for_jax(*inputs.arrays.values()):
            batches = self._batches(features, patches, values)
            return np.concatenate([pick(batch[_finest(batch)]) for _, batch in batches])
        embeddings, leading_axes = inputs.as_one_batch()
        outcomes = infer_traced(self._arrays, self.inference, embeddings, self._forced(values))
        result = pick(outcomes[_finest(outcomes)])
        return result.reshape((*leading_axes, *result.shape[1:]))

    def _explain(
        self, batch: dict[str, Outcome], row: int, head: Linear, top: int
    ) -> GatedExplanation:
        level = _finest(batch)
        outcome, names = batch[level], Names(self.levels[level], self.classes)
        active = {k: active_names(each, row, self.levels[k]) for k, each in batch.items()}
        return GatedExplanation(
            **vars(explain_scores(outcome.pooled[row], outcome.logits[row], head, names, top)),
            level=level,
            uncertainty=float(outcome.uncertainty[row]) if self.inference.mode == "draws" else None,
            active=active[HIGH][0] if HIGH in active else (),
            patches=tuple(active.get(LOW, ())),
        )


def _finest(levels: Iterable[str]) -> str:
    return LOW if LOW in levels else HIGH


def _gate_states(values: Values, names: list[str]) -> np.ndarray:
    """For each name, 1 if `values` opens its gate, -1 if it shuts it, and else 0."""
    states = np.zeros(len(names), np.int8)
    for name, value in (values or {}).items():
        if not isinstance(value, bool | np.bool_):
            raise CbmError(f"{name!r} is set to {value!r}. A gate takes True or False.")
        states[positions(name, names)] = 1 if value else -1
    return states
