"""What a method takes and gives, and the sparse heads that follow every one."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, PositiveInt

from cbm_jax.data.dataset import Dataset
from cbm_jax.data.entry import Record
from cbm_jax.methods.settings import Settings
from cbm_jax.models.concept_layer import ConceptLayer
from cbm_jax.models.fitted import ConceptModel
from cbm_jax.solver.inputs import nec_targets
from cbm_jax.solver.nec import NEC_TARGETS, fit_at_nec, fit_below


class HeadSettings(Settings):
    """The arguments of `fit_at_nec`."""

    nec: Annotated[list[int], BeforeValidator(nec_targets)] = Field(default=list(NEC_TARGETS))
    l1_ratio: float = Field(default=0.99, gt=0, le=1)
    tol: float = Field(default=1e-2, gt=0)
    protocol: Literal["search", "paper"] = "search"
    min_ratio: float = Field(default=1e-4, gt=0, le=1)
    max_iter: PositiveInt = 1000
    refit: bool = False
    per_class: bool = False
    nonnegative: bool = False
    class_weight: Literal["balanced"] | None = None


class Trial(NamedTuple):
    dataset: Dataset
    settings: Any
    seed: int


class Bottleneck(NamedTuple):
    layer: ConceptLayer
    concepts: list[str]
    training: Record  # what `run.json` says of how it went


class Method(NamedTuple):
    """`fit` takes several trials at once, and whether to `vmap` them, so that sweeps can batch."""

    settings: type[Settings]
    fit: Callable[[Sequence[Trial], bool | None], list[Bottleneck]]
    needs_labels: bool


def add_heads(bottleneck: Bottleneck, dataset: Dataset, settings: HeadSettings) -> ConceptModel:
    """Standardise the training images' concept logits, and fit a head at each NEC."""
    logits = dataset.train.features.then(bottleneck.layer.as_step())
    scores, y = logits.then(logits.moments.standardizer()), dataset.train.y
    options = settings.model_dump(exclude={"nec"})
    heads = fit_at_nec(scores, y, settings.nec, **options)
    heads = heads or fit_below(scores, y, settings.nec[0], **options)
    classes = dataset.sources.store.classes
    return ConceptModel(bottleneck.layer, logits.moments, heads, bottleneck.concepts, classes)
