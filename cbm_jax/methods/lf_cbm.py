"""Label-free CBM (Oikarinen et al. 2023): project features onto image–text similarities."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import Field, PositiveFloat, PositiveInt

from cbm_jax.data.data import ConceptData
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError, argument, some, warn
from cbm_jax.methods.base import LoopSettings, Method, Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.methods.image_text import Texts
from cbm_jax.methods.labelled import unit_scale
from cbm_jax.nn.concept_layer import ConceptLayer, unit_length
from cbm_jax.training import Examples, Job, Trained, epochs_for, train

_STRONGEST = 5
_ACTIVATION_CUTOFFS = {"clip": 0.25, "siglip": 0.05}
_PATIENT_STEPS = 50


class LfCbmSettings(LoopSettings):
    activation_cutoff: float | None = Field(default=None, ge=-1, le=1)
    fit_cutoff: float = Field(default=0.45, ge=-1, le=1)
    learning_rate: PositiveFloat = 1e-3
    batch_size: int = Field(default=4096, ge=2)
    epochs: PositiveInt | None = None

    @property
    def needs(self) -> tuple[str, ...]:
        return ("features", "embeddings", "texts")


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    tasks = [_Task.of(trial) for trial in trials]
    trained = train([task.job() for task in tasks], "Training the projection", vmap)
    return [task.bottleneck(result) for task, result in zip(tasks, trained, strict=True)]


def cubed_cosine(
    outputs: Float[Array, "images concepts"], targets: Array, weights: Float[Array, " images"]
) -> Float[Array, " concepts"]:
    """For each concept, the cosine between its outputs and its targets, centred and cubed.

    Cubing favours the images that stand out.
    """
    weights = jnp.where(weights.any(), weights, 1)  # a batch may be all padding
    share = weights[:, None] / weights.sum()

    def cubed(columns: Array) -> Array:
        centred = columns - (share * columns).sum(axis=0)
        # Rescaled first, or a small column's sixth powers would underflow.
        cubes = (centred / jnp.sqrt((share * centred**2).sum(axis=0) + 1e-20)) ** 3
        return cubes / jnp.sqrt((share * cubes**2).sum(axis=0) + 1e-20)

    return (share * cubed(outputs) * cubed(targets)).sum(axis=0)


def _misfit(
    layer: ConceptLayer, batch: tuple[Array, Array], weights: Array, texts: Array, _: Array | None
) -> Array:
    features, embeddings = batch
    fits = cubed_cosine(layer(features), unit_length(embeddings) @ texts.T, weights)
    return -fits.mean() * weights.sum()


@dataclass(frozen=True)
class _Task:
    trial: Trial
    texts: Texts  # those that pass the activation filter
    cutoff: float
    inactive: list[str]

    @classmethod
    def of(cls, trial: Trial) -> "_Task":
        # Only the projection reads the embeddings, so some of the images are enough for it.
        trial = replace(
            trial, train=trial.train.having("embeddings"), val=trial.val.having("embeddings")
        )
        data, cutoff = trial.train, trial.settings.activation_cutoff
        if cutoff is None:
            cutoff = _ACTIVATION_CUTOFFS[_encoder_family(data)]
        texts = Texts.of_concepts(data)
        strongest = np.zeros((0, len(texts.names)))
        for _, rows in _similarities(data, texts).batches():
            strongest = np.sort(np.vstack([strongest, rows]), axis=0)[-_STRONGEST:]
        what = "mean of its five highest similarities"
        kept, inactive = _filter(texts.names, strongest.mean(axis=0), cutoff, "activation", what)
        return cls(trial, texts.take(kept), cutoff, inactive)

    def job(self) -> Job:
        trial, settings, features = self.trial, self.trial.settings, self.trial.train.table()
        # The fit ignores scale, so a start this small is soon forgotten and leaves little noise.
        shape = len(self.texts.names), features.width
        start = np.random.default_rng(trial.seed).normal(0, 1e-3, shape)
        # The loss is over a whole batch, so each validation batch must be a fair sample.
        shuffled_val = trial.val[np.random.default_rng(trial.seed).permutation(len(trial.val))]
        size = len(trial.train), settings.batch_size
        return Job(
            model=ConceptLayer.linear(start, unit_scale(features)),
            loss=_misfit,
            constants=self.texts.directions,
            train=_examples(trial.train),
            validation=_examples(shuffled_val),
            epochs=settings.epochs or epochs_for(1000, *size, 5, 1000),
            batch_size=settings.batch_size,
            learning_rate=settings.learning_rate,
            patience=epochs_for(_PATIENT_STEPS, *size, 2, _PATIENT_STEPS),
            **trial.loop_options(),
        )

    def bottleneck(self, trained: Trained) -> Bottleneck:
        val, names = self.trial.val, self.texts.names
        fits = _whole_fit(val.table().then(trained.model.as_step()), _similarities(val, self.texts))
        kept, unfit = _filter(names, fits, self.trial.settings.fit_cutoff, "fit", "validation fit")
        arrays = trained.model.arrays()
        layer = ConceptLayer.linear(arrays["layers"][0]["weight"][kept], arrays["scale"][0])
        training = {
            "activation_cutoff": self.cutoff,
            "dropped_concepts": self.inactive + unfit,
            **trained.record(),
            "by_concept": {"val_fit": fits[kept].tolist()},
        }
        return Bottleneck(layer, [names[i] for i in kept], training)


def _examples(data: ConceptData) -> Examples:
    return Examples((data.source("features"), data.source("embeddings")), data.rows)


def _similarities(data: ConceptData, texts: Texts) -> Table:
    cosines = ConceptLayer.linear(texts.directions, scale=None)
    return data.table("embeddings").then(cosines.as_step())


def _whole_fit(outputs: Table, targets: Table) -> np.ndarray:
    """`cubed_cosine` over all rows, a batch at a time."""
    first, second = (table.then(table.moments.standardizer()) for table in (outputs, targets))
    sums = np.zeros((3, outputs.width))
    for at, rows in first.batches():
        x, y = rows.astype(float) ** 3, second.take(np.r_[at]).to_array().astype(float) ** 3
        sums += [(x * y).sum(axis=0), (x * x).sum(axis=0), (y * y).sum(axis=0)]
    return sums[0] / np.maximum(np.sqrt(sums[1] * sums[2]), 1e-30)


def _filter(
    names: list[str], values: np.ndarray, cutoff: float, key: str, what: str
) -> tuple[np.ndarray, list[str]]:
    """Where the concepts above `cutoff` are, and the names of the others."""
    dropped = [name for name, value in zip(names, values, strict=True) if value <= cutoff]
    if len(dropped) == len(names):
        raise CbmError(
            f"The {key} filter drops every concept: the best {what} is {values.max():.3g}, and the "
            f"cut-off {cutoff:g}. Lower train.{key}_cutoff, as each encoder has its own scale."
        )
    if dropped:
        warn(
            f"The {key} filter dropped {len(dropped)} of {len(names)} concepts, at a cut-off of "
            f"{cutoff:g}: {some(dropped, 3)}. To keep more, lower it, as in "
            f"{argument(f'train.{key}_cutoff', f'{cutoff / 2:g}')}."
        )
    return np.flatnonzero(values > cutoff), dropped


def _encoder_family(data: ConceptData) -> str:
    """SigLIP's cosines are far smaller than CLIP's. An unknown encoder is taken for CLIP."""
    return (
        "siglip" if "siglip" in json.dumps(data.origins["embeddings"].backbone).lower() else "clip"
    )


METHOD = Method(settings=LfCbmSettings, fit=fit, multilabel=True)
