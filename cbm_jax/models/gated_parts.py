"""Measuring, explaining and narrowing a gated network, for `GatedModel`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from cbm_jax.data.concept_labels import MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.metrics.attributes import agreement
from cbm_jax.models.inference import Outcome
from cbm_jax.models.results import LevelEvaluation
from cbm_jax.nn.discovery import HIGH, LOW, DiscoveryNetwork


def level_embeddings(data: ConceptData, levels: Iterable[str]) -> dict[str, np.ndarray]:
    """For each level, the data's whole array as rows × patches × width. An image is one patch."""
    return {
        level: data.source("patches") if level == LOW else data.source("embeddings")[:, None]
        for level in levels
    }


def evaluate_levels(
    batches: Iterable[tuple[slice, dict[str, Outcome]]],
    levels: Mapping[str, list[str]],
    data: ConceptData,
    has_draws: bool,
) -> dict[str, LevelEvaluation]:
    """The figures of every level. Each is a mean over the images for which it is defined."""
    by_class = {level: _concepts_of_classes(names, data) for level, names in levels.items()}
    by_example = {
        level: MatchedLabels.of(data.true_labels.labels(), names)
        for level, names in levels.items()
        if data.true_labels and not _are_class_names(names, data)
    }
    y = data.class_indices
    parts: dict[str, dict[str, list[np.ndarray]]] = {level: defaultdict(list) for level in levels}
    for at, batch in batches:
        for level, outcome in batch.items():
            figures = parts[level]
            figures["accuracy"].append(outcome.logits.argmax(axis=1) == y[at])
            figures["active"].append(outcome.active.mean(axis=(1, 2)))
            if has_draws:
                figures["uncertainty"].append(outcome.uncertainty)
            truths = {} if (matrix := by_class[level]) is None else {"class": matrix[y[at]]}
            if level in by_example:
                truths["example"] = by_example[level].values(data.rows[at])
            for kind, truth in truths.items():
                for name, values in agreement(outcome.shown > 0.5, truth)._asdict().items():
                    figures[f"{name}_{kind}"].append(values)
    return {level: LevelEvaluation(**_means(figures)) for level, figures in parts.items()}


def _means(figures: Mapping[str, list[np.ndarray]]) -> dict[str, float]:
    joined = {name: np.concatenate(parts) for name, parts in figures.items()}
    return {name: float(values.mean(dtype=float)) for name, values in joined.items() if len(values)}


def _are_class_names(names: list[str], data: ConceptData) -> bool:
    return set(names) <= {str(name) for name in data.classes}


def _concepts_of_classes(names: list[str], data: ConceptData) -> np.ndarray | None:
    """Classes × these concepts: whether the class has the concept, if the data says."""
    if _are_class_names(names, data):
        return np.array([str(name) for name in data.classes])[:, None] == np.array(names)
    matrix, column = data.class_attributes, {name: i for i, name in enumerate(data.text_names)}
    if matrix is None or names == data.text_names:
        return matrix
    return matrix[:, [column[name] for name in names]] if set(names) <= set(column) else None


def active_names(outcome: Outcome, row: int, names: list[str]) -> list[tuple[str, ...]]:
    """For each patch of an image, the concepts whose gates are open, the most similar first."""
    return [
        tuple(f"NOT {names[k]}" if scores[k] < 0 else names[k] for k in order if is_open[k])
        for scores, is_open in zip(outcome.scores[row], outcome.active[row] > 0.5, strict=True)
        for order in [np.argsort(-scores)]
    ]


def keep_concepts(network: DiscoveryNetwork, kept: Mapping[str, np.ndarray]) -> DiscoveryNetwork:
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
