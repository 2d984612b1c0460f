"""`GatedModel`: concepts behind Bernoulli gates, at one level or two."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, get_args

import jax
import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array

from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json, Origin
from cbm_jax.data.places import patch_corners
from cbm_jax.errors import CbmError, some
from cbm_jax.models.batch import Batch
from cbm_jax.models.flips import Flip
from cbm_jax.models.gated.evaluation import GatedEvaluation, evaluate_levels
from cbm_jax.models.gated.inference import Inference, LevelOutput, Mode, draw, pooled, summarise
from cbm_jax.models.inputs import Embeddings, Inputs, Shapes
from cbm_jax.models.interventions import Interventions
from cbm_jax.models.measuring import measure
from cbm_jax.models.model import Model, Refit
from cbm_jax.models.names import Names
from cbm_jax.models.provenance import Provenance
from cbm_jax.models.records import Classifier, Decision, Linear, Scan, Terms, Wording
from cbm_jax.nn.discovery import CERTAIN, HIGH, LOW, DiscoveryNetwork
from cbm_jax.tasks.explanation import Explanation, first_few

FIELDS = {HIGH: "embeddings", LOW: "patches"}
"""The array of `ConceptData` that each level reads."""

_TITLES = {HIGH: "whole image", LOW: "patches"}


@dataclass(frozen=True, kw_only=True)
class GatedExplanation(Explanation):
    """Why a gated model chose a class for one image.

    A reason's `score` is its similarity times its gate, pooled over patches and draws.

    Attributes:
        level: the one that decided, `"high"` (the whole image) or `"low"` (its patches).
        uncertainty: the share of the draws that chose another class; `None` without draws.
        active: the whole-image concepts whose gates are open, the most similar first. Those less
            similar than in the average training image begin with "NOT".
        patches: likewise the attributes of each patch, row by row.
    """

    level: str
    uncertainty: float | None
    active: tuple[str, ...]
    patches: tuple[tuple[str, ...], ...]

    @property
    def regions(self) -> tuple[tuple[str, ...], ...]:
        return self.patches

    def for_page(self, most_names: int) -> Json:
        image, *patches = (
            {"names": names[:most_names], "count": len(names)}
            for names in (self.active, *self.patches)
        )
        return {"gates": {"uncertainty": self.uncertainty, "image": image, "patches": patches}}

    def notes(self) -> Iterator[str]:
        if self.uncertainty is not None:
            yield f"{self.uncertainty:.0%} of the draws choose another class"
        if self.active or not self.patches:
            yield f"Active in the whole image: {first_few(self.active)}"
        yield from super().notes()


class _Arrays(NamedTuple):
    network: DiscoveryNetwork
    bars: dict[str, Any]  # for each level, `Inference.thresholds`


class GatedModel(Model):
    """Concepts behind Bernoulli gates, at one level or two.

    Its methods take the image–text model's embeddings of whole images (`features`, images ×
    width), of their `patches` (images × patches × width), or both. Given patches, the low level
    decides; else the high level does. Logits are the mean over the draws. It has no heads, so `nec`
    must be left out.

    `values` opens or shuts a concept's gates in every image and patch. An attribute still needs an
    active owner. `flip` is greedy, so fewer changes may do.
    """

    kind = "gated"
    arrays: _Arrays

    def __init__(
        self,
        network: DiscoveryNetwork,
        inference: Inference,
        names: Names,
        patches: int | None,
        provenance: Provenance | None = None,
    ) -> None:
        """`names` has the high level's concepts, and then the low level's."""
        bars = {
            level: inference.thresholds(level, (patches if level == LOW else 1, len(block.texts)))
            for level, block in network.blocks.items()
        }
        provenance = provenance or Provenance(origin=Origin("embeddings"))
        super().__init__(
            _Arrays(network, bars), names, provenance, inference.soft_cutoff, inference
        )

    def __repr__(self) -> str:
        sizes = [f"{len(names)} {level}-level concepts" for level, names in self.levels.items()]
        return f"GatedModel({', '.join(sizes)}, {len(self.classes)} classes)"

    @property
    def input_shapes(self) -> Shapes:
        blocks = self.arrays.network.blocks
        width = next(iter(blocks.values())).texts.shape[-1]
        shapes: Shapes = {HIGH: (width,), LOW: (self.patches, width)}
        return {FIELDS[level]: shapes[level] for level in FIELDS if level in blocks}

    @property
    def classifiers(self) -> dict[str, Classifier]:
        found, blocks, first, inputs = {}, self.arrays.network.blocks, 0, list[str]()
        for level in (level for level in FIELDS if level in blocks):
            linear, inputs = Linear(**blocks[level].classifier.arrays()), [*inputs, FIELDS[level]]
            found[level] = Classifier(linear, _TITLES[level], first=first, inputs=tuple(inputs))
            first = found[level].columns.stop
        return found

    def read(self, inputs: dict[str, Any]) -> Any:
        """Each level's similarities and gate logits. A whole image is one patch."""
        given = {level: inputs[name] for level, name in FIELDS.items() if name in inputs}
        return self.arrays.network.read(
            {level: array[:, None] if level == HIGH else array for level, array in given.items()}
        )

    def concept_logits(self, reading: Any, key: str) -> Any:
        """Each gate's highest logit over the patches. Without gates, the highest similarity."""
        has_gates = self.arrays.network.blocks[key].gate is not None
        return (reading[key].gate_logits if has_gates else reading[key].scores).max(axis=1)

    def decide(self, reading: Any, key: str, interventions: Interventions) -> Decision:
        """A score is a similarity times its gate, pooled as it is for the predicted class."""
        logits = self._draw(reading, interventions)[key].logits.mean(axis=0)
        return Decision(logits, self.terms(reading, key, interventions, logits.argmax(1)).scores)

    def terms(self, reading: Any, key: str, interventions: Interventions, classes: Any) -> Terms:
        draws = self._draw(reading, interventions)[key]
        scores = pooled(reading[key], draws, self.arrays.network.pool, classes)
        return Terms(scores, jnp.asarray(self.classifiers[key].linear.weight)[classes])

    @property
    def elements_an_image(self) -> int:
        return sum(b.size + b[..., 0].size * len(self.classes) for b in self.arrays.bars.values())

    @property
    def wording(self) -> Wording:
        choice = (
            " It can decide from concepts of the whole image, or from finer ones that it finds in "
            "the image's patches. The switch chooses which."
        )
        return Wording(
            score="A score is the similarity that the concept's gate lets through.",
            classifiers="In each image the model opens a gate for a few concepts, and only those "
            "count." + choice * (len(self.classifiers) > 1),
            measures="Gates open by chance, so a decision averages several draws, of which some "
            "may disagree. Matching accuracy is the share of concepts that are open just when they "
            "should be, by the class's list or by the image's true labels. The Jaccard index "
            "leaves out those rightly shut.",
        )

    @property
    def levels(self) -> dict[str, list[str]]:
        """The concepts of the `"high"` level (whole images), the `"low"` (patches), or both."""
        return {key: self.names.concepts[each.columns] for key, each in self.classifiers.items()}

    @property
    def patches(self) -> int | None:
        """How many patches an image has, or `None` without a low level."""
        return self.arrays.bars[LOW].shape[1] if LOW in self.arrays.bars else None

    @property
    def inference(self) -> Inference:
        """How the gates get their values. `with_inference` changes it."""
        return self.notes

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
        return self._changed(
            self.arrays.network, Inference(mode, draws, seed, threshold), self.names
        )

    # The methods of every model, with `patches` as their second argument.

    def logits(self, features: Any = None, patches: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return super().logits(self._given(features, patches), **options)

    def predict(self, features: Any = None, patches: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return super().predict(self._given(features, patches), **options)

    def predict_proba(self, features: Any = None, patches: Any = None, **options: Any) -> Any:  # type: ignore[override]
        return super().predict_proba(self._given(features, patches), **options)

    def concept_scores(self, features: Any = None, patches: Any = None, **options: Any) -> Any:
        return super().concept_scores(self._given(features, patches), **options)

    def concept_probabilities(self, features: Any = None, patches: Any = None) -> Any:
        """The probability that a concept's own gate is open, in the patch where that is highest."""
        inputs = self._given(features, patches)
        key = self.classifier_key(None, inputs)
        return self.compute(inputs, lambda batch: batch.call(_gate_probabilities, static=(key,)))

    def explain(  # type: ignore[override]
        self, features: Any = None, patches: Any = None, top: int = 5, **options: Any
    ) -> list[Explanation]:
        """For each image a `GatedExplanation`: its `top` concepts, and all that are active."""
        return super().explain(self._given(features, patches), top=top, **options)

    def flip(self, features: Any = None, patches: Any = None, **options: Any) -> list[Flip]:  # type: ignore[override]
        return super().flip(self._given(features, patches), **options)

    def uncertainty(self, features: Any = None, patches: Any = None, *, values: Any = None) -> Any:
        """For each image, the share of the draws that choose another class than `predict` does."""
        if self.inference.mode != "draws":
            raise CbmError('Uncertainty is over draws. Use model.with_inference("draws").')
        inputs, (interventions, _) = self._given(features, patches), self.corrections(values)
        key = self.classifier_key(None, inputs)
        return self.compute(inputs, lambda b: b.call(_outputs, interventions)[key].uncertainty)

    def elaborate(
        self, explanations: list[Explanation], batch: Batch, key: str, interventions: Interventions
    ) -> list[Explanation]:
        outputs, levels = batch.call(_outputs, interventions), self.levels
        has_draws = self.inference.mode == "draws"

        def with_gates(row: int, explanation: Explanation) -> GatedExplanation:
            active = {k: _active_names(each, row, levels[k]) for k, each in outputs.items()}
            return GatedExplanation(
                **vars(explanation),
                level=key,
                uncertainty=float(outputs[key].uncertainty[row]) if has_draws else None,
                active=active[HIGH][0] if HIGH in active else (),
                patches=tuple(active.get(LOW, ())),
            )

        return [with_gates(*each) for each in enumerate(explanations)]

    def module(self) -> DiscoveryNetwork:
        """The blocks and their link as a Flax module. Train it with `nn.negative_elbo`."""
        return jax.tree.map(jnp.array, self.arrays.network)

    def with_module(self, module: DiscoveryNetwork) -> Self:
        return self._changed(jax.device_get(module), self.inference, self.names)

    def scan(self, data: ConceptData) -> Iterator[Scan]:
        for at, outputs in self._all_outputs(data):
            scores = {level: outputs[level].scores for level in self.levels}
            yield Scan(
                at,
                {level: outputs[level].logits for level in self.levels},
                np.hstack([each.max(axis=1) for each in scores.values()]),
                np.hstack([np.where(k == LOW, each.argmax(1), -1) for k, each in scores.items()]),
            )

    def places(self, data: ConceptData) -> tuple[np.ndarray, np.ndarray] | None:
        """The centre of the patch that scores a concept highest, if the patches cover the photo."""
        origin = self.provenance.origin
        if not (self.patches and origin.patches and origin.backbone.get("frame") == "whole"):
            return None
        corners = patch_corners((1, 1), origin.patches["grid"], "whole")
        best = np.concatenate([scan.patch[:, -len(self.concepts) :] for scan in self.scan(data)])
        return corners.reshape(-1, 2, 2).mean(axis=1)[best], np.zeros(best.shape, int)

    def measure(self, data: ConceptData) -> GatedEvaluation:
        has_draws, training = self.inference.mode == "draws", self.provenance.training
        return GatedEvaluation(
            **vars(measure(self, data, next(iter(self.classifiers)), self.classifiers)),
            levels=evaluate_levels(self._all_outputs(data), self.levels, data, has_draws),
            kl_weights=training.get("kl_weights"),
            search=training.get("search"),
        )

    def without(self, concepts: Iterable[str], refit: Refit) -> Self:
        """The model as if those concepts' gates were always shut. The other weights stay."""
        left, every = self.names.without(concepts), np.arange(len(self.names.concepts))
        kept = {
            k: np.flatnonzero(np.isin(every[c.columns], left)) for k, c in self.classifiers.items()
        }
        if empty := [level for level, at in kept.items() if not len(at)]:
            raise CbmError(f"That would ban every concept of the {empty[0]} level. Keep some.")
        names = self.names._replace(concepts=[self.names.concepts[at] for at in left])
        return self._changed(_keep_concepts(self.arrays.network, kept), self.inference, names)

    def replay(self, data: Any, keys: list[str]) -> Json:
        network, bars = self.arrays
        reading = self.compute(self.inputs(data, keys[-1]), lambda batch: batch.call(_reading))
        levels = {
            level: {
                "patches": bars[level].shape[1],
                "bars": bars[level],
                "scores": reading[level].scores,
                "gates": reading[level].gate_logits,
            }
            for level in keys
        }
        owners = csr_array(network.arrays()["owners"]) if network.link and LOW in keys else None
        link = {"pool": network.pool, "link": network.link, "owners": owners}
        cutoffs = {"softCutoff": self.inference.soft_cutoff, "certain": CERTAIN}
        return {"gated": {"levels": levels, **link, **cutoffs}}

    def saved(self) -> tuple[Json, dict[str, Any]]:
        network = self.arrays.network
        description = {
            "levels": self.levels,
            "network": {"pool": network.pool, "link": network.link},
            "inference": self.inference._asdict(),
            "patches": self.patches,
        }
        return description, network.arrays()

    @classmethod
    def from_saved(
        cls, description: Json, arrays: dict[str, Any], names: Names, provenance: Provenance
    ) -> Self:
        network = DiscoveryNetwork.from_arrays(**arrays, **description["network"])
        levels, inference = description["levels"], Inference(**description["inference"])
        names = names._replace(concepts=[*levels.get(HIGH, ()), *levels.get(LOW, ())])
        return cls(network, inference, names, description["patches"], provenance)

    def exported(self) -> tuple[Json, dict[str, Any]]:
        """The draws are exported as they fall, so that no random generator has to be matched."""
        (network, bars), arrays = self.arrays, self.arrays.network.arrays()
        arrays |= arrays.pop("blocks")
        for level in self.levels if self.inference.mode != "probabilities" else ():
            arrays[level]["bars"] = bars[level]
        return {"levels": self.levels, "pool": network.pool, "link": network.link}, arrays

    def inputs(self, features: Any, key: str | None = None) -> Inputs:
        return super().inputs(
            self._by_name(*features) if isinstance(features, Embeddings) else features, key
        )

    def _given(self, features: Any, patches: Any) -> Inputs:
        """The inputs among a method's arguments: two arrays, `Embeddings`, or a `ConceptData`."""
        is_whole = isinstance(features, ConceptData | Inputs | Embeddings)
        return self.inputs(features if is_whole else self._by_name(features, patches))

    def _by_name(self, features: Any, patches: Any) -> dict[str, Any]:
        if patches is not None and not self.patches:
            raise CbmError("This model reads whole images. Leave out patches.")
        given = {"embeddings": features, "patches": patches}
        first = next(iter(self.input_shapes))
        if given[first] is None:
            name = "features" if first == "embeddings" else first
            raise CbmError(f"{name} is missing. Give the image–text model's {first} as {name}=….")
        return {name: given[name] for name in self.input_shapes if given[name] is not None}

    def _changed(self, network: DiscoveryNetwork, inference: Inference, names: Names) -> Self:
        changed = type(self)(network, inference, names, self.patches, self.provenance)
        return changed.with_fitted({k: self.calibration(k) for k in self.levels}, self.familiarity)

    def _draw(self, reading: Any, interventions: Interventions) -> dict[str, Any]:
        states = {k: interventions.states[..., c.columns] for k, c in self.classifiers.items()}
        return draw(*self.arrays, reading, states, is_soft=self.structure is not None)

    def _all_outputs(self, data: ConceptData) -> Iterator[tuple[slice, dict[str, LevelOutput]]]:
        unset = Interventions.of(None, self.names)
        return ((batch.where, batch.call(_outputs, unset)) for batch in self.batches(data))


def _reading(model: GatedModel, reading: Any) -> Any:
    return reading


def _gate_probabilities(model: GatedModel, reading: Any, key: str) -> Any:
    return jax.nn.sigmoid(reading[key].gate_logits.max(axis=1))


def _outputs(model: GatedModel, reading: Any, interventions: Interventions) -> Any:
    draws = model._draw(reading, interventions)
    return {level: summarise(reading[level], draws[level], model.structure or 0) for level in draws}


def _active_names(output: LevelOutput, row: int, names: list[str]) -> list[tuple[str, ...]]:
    """For each patch of an image, the concepts whose gates are open, the most similar first."""
    return [
        tuple(f"NOT {names[k]}" if scores[k] < 0 else names[k] for k in order if is_open[k])
        for scores, is_open in zip(output.scores[row], output.active[row] > 0.5, strict=True)
        for order in [np.argsort(-scores)]
    ]


def _keep_concepts(network: DiscoveryNetwork, kept: Mapping[str, np.ndarray]) -> DiscoveryNetwork:
    """The network with only the concepts at these positions of each level."""
    arrays = network.arrays()
    for level, block in arrays["blocks"].items():
        block["texts"] = block["texts"][kept[level]]
        block["classifier"]["weight"] = block["classifier"]["weight"][:, kept[level]]
        if "gate" in block:
            block["gate"] = jax.tree.map(lambda a, at=kept[level]: a[at], block["gate"])
    if "owners" in arrays:
        arrays["owners"] = arrays["owners"][np.ix_(kept[HIGH], kept[LOW])]
    return DiscoveryNetwork.from_arrays(**arrays, pool=network.pool, link=network.link)
