"""A model with sparse heads as a description and plain arrays: in a run, and in an export."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from cbm_jax.data.groups import ConceptGroup
from cbm_jax.data.origin import Json
from cbm_jax.data.table import Moments
from cbm_jax.models.base import Model
from cbm_jax.models.explanation import Linear, Names
from cbm_jax.models.sparse_parts import InterventionValues, Parts, inverse
from cbm_jax.solver.head import Head


def saved(parts: Parts, names: Names, heads: Mapping[int, Head]) -> tuple[Json, dict[str, Any]]:
    """As `docs/formats.md` describes a run."""
    description: Json = {
        "concepts": names.concepts,
        "classes": names.classes,
        "heads": {str(nec): h.evidence() | {"variant": h.variant} for nec, h in heads.items()},
    }
    if names.groups:
        description["groups"] = [group._asdict() for group in names.groups]
    arrays = {
        "layer": parts.layer.arrays(),
        "moments": parts.moments._asdict(),
        "switches": parts.intervention_values._asdict(),
        "heads": {str(nec): head._asdict() for nec, head in parts.heads.items()},
    }
    if parts.floor is not None:
        arrays["floor"] = parts.floor
    if parts.thresholds is not None:
        description["multilabel"], arrays["thresholds"] = True, parts.thresholds
    return description, arrays | ({"dense": parts.dense._asdict()} if parts.dense else {})


def from_saved(description: Json, arrays: dict[str, Any], layer: Any) -> tuple[Parts, Names]:
    """The inverse of `saved`, given the layer, which each family reads in its own way."""
    heads = {
        int(nec): Head(
            **arrays["heads"][nec],
            **facts | {"variant": tuple(facts["variant"])},
            classes=np.arange(len(description["classes"])),
        )
        for nec, facts in description["heads"].items()
    }
    groups = [ConceptGroup(**group) for group in description.get("groups", ())]
    parts = Parts(
        layer,
        Moments(**arrays["moments"]),
        InterventionValues(**arrays["switches"]),
        heads,
        Linear(**arrays["dense"]) if "dense" in arrays else None,
        arrays.get("floor"),
        arrays.get("thresholds"),
    )
    return parts, Names(description["concepts"], description["classes"], groups)


def exported(model: Model, parts: Parts) -> tuple[Json, dict[str, Any]]:
    """As `docs/export.md` describes an export."""
    layer = parts.layer.arrays()
    heads = {key: classifier.linear for key, classifier in model.classifiers.items()}
    keys = ("name", "concepts", "values")
    groups = [dict(zip(keys, group, strict=True)) for group in model.group_layout]
    description = {
        "concepts": model.concepts,
        "layers": len(layer.get("layers", ())),
        "heads": list(heads),
        "default_head": model.classifier_key(),
        **({"groups": groups} if groups else {}),
        **({"multilabel": True} if model.multilabel else {}),
    }
    return description, layer | {
        "mean": parts.moments.mean,
        "inverse_std": inverse(parts.moments.std),
        **({} if parts.floor is None else {"floor": parts.floor}),
        **({} if parts.thresholds is None else {"thresholds": parts.thresholds}),
        "switches": parts.intervention_values,
        "heads": heads,
    }
