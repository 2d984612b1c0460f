"""Predicting with gates: by draws from their posterior, their probabilities, or a threshold."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import logit

from cbm_jax.models.interventions import SOMEWHERE
from cbm_jax.nn.discovery import CERTAIN, LOW, Decision, DiscoveryNetwork, Pool, Reading

Mode = Literal["draws", "probabilities", "threshold"]


class Inference(NamedTuple):
    """How gates get their values when a model predicts."""

    mode: Mode = "draws"
    draws: int = 16
    seed: int = 0
    threshold: float | None = None

    @property
    def cutoff(self) -> float:
        """The probability above which a gate opens, or in `"probabilities"` counts as active."""
        return self.threshold or (0.01 if self.mode == "probabilities" else 0.5)

    @property
    def soft_cutoff(self) -> float | None:
        """`cutoff` if the gates are their probabilities, and `None` if they are 0 or 1."""
        return self.cutoff if self.mode == "probabilities" else None

    def thresholds(self, level: str, shape: tuple[Any, int]) -> np.ndarray:
        """Draws × patches × concepts: a gate is open where its logit is above these.

        All images share them, so a prediction does not depend on what else is in the batch. Each
        gate's draws are stratified, which keeps their mean close to its probability.
        """
        if self.mode != "draws":
            return np.full((1, *shape), logit(self.cutoff), np.float32)
        rng = np.random.default_rng([self.seed, level == LOW])
        strata = rng.random((self.draws, *shape)).argsort(axis=0)
        return logit((strata + rng.random(strata.shape)) / self.draws).astype(np.float32)


class LevelOutput(NamedTuple):
    """What one level computes, with a row for each image. All are means over the draws."""

    logits: np.ndarray
    scores: np.ndarray  # patches × concepts: the similarities
    uncertainty: np.ndarray  # whether a draw chose another class than the mean logits do
    active: np.ndarray  # patches × concepts: whether the gate is open
    shown: np.ndarray  # concepts: whether it is open in any patch


def draw(
    network: DiscoveryNetwork,
    bars: Mapping[str, Any],
    readings: Mapping[str, Reading],
    states: Mapping[str, Any],
    is_soft: bool,
) -> dict[str, Decision]:
    """Each level's decision in every draw, along a new first axis.

    `states` has each level's part of `Interventions.states`. They open or shut a gate in every
    patch, but a concept that is only `SOMEWHERE` opens in the patch that is most similar.
    """
    gate_logits = {}
    for level, (scores, logits) in readings.items():
        state = states[level][..., None, :]
        is_set = jnp.where(state == SOMEWHERE, scores == scores.max(1, keepdims=True), state != 0)
        gate_logits[level] = jnp.where(is_set, CERTAIN * jnp.sign(state), logits)

    def one_draw(bars: Mapping[str, Any]) -> dict[str, Decision]:
        indicators = {
            level: jax.nn.sigmoid(logits) if is_soft else 1.0 * (logits > bars[level])
            for level, logits in gate_logits.items()
        }
        return network.decide(readings, indicators)

    return jax.vmap(one_draw)({level: bars[level] for level in readings})


def pooled(reading: Reading, draws: Decision, pool: Pool, classes: Any) -> Any:
    """Images × concepts: what the weights of one class for each image were applied to."""
    of_class = jnp.take_along_axis(draws.by_patch, classes[None, :, None, None], axis=-1)
    patches = of_class.shape[2]
    share = jax.nn.one_hot(of_class.argmax(2), patches, axis=2) if pool == "max" else 1 / patches
    return (share * draws.indicators * reading.scores).sum(axis=2).mean(axis=0)


def summarise(reading: Reading, draws: Decision, cutoff: float) -> LevelOutput:
    logits, active = draws.logits.mean(axis=0), draws.indicators > cutoff
    by_draw = draws.logits.argmax(axis=-1) != logits.argmax(axis=-1), active, active.any(axis=2)
    means: list[Any] = [each.mean(axis=0, dtype=jnp.float32) for each in by_draw]
    return LevelOutput(logits, reading.scores, *means)  # type: ignore[arg-type]
