"""The classic CBM (Koh et al. 2020), trained in sequence on true concept labels."""

from collections.abc import Sequence

from cbm_jax.data.annotations import read_true_labels
from cbm_jax.methods.base import Trial
from cbm_jax.methods.bottleneck import Bottleneck
from cbm_jax.methods.labelled import LayerSettings, Task, fit_tasks


class SupervisedSettings(LayerSettings):
    @property
    def needs(self) -> tuple[str, ...]:
        return ("features", "truth")


def fit(trials: Sequence[Trial], vmap: bool | None = None) -> list[Bottleneck]:
    tasks = [Task.of(t, read_true_labels(t.dataset.sources.entry("truth"))) for t in trials]
    return fit_tasks(tasks, vmap)
