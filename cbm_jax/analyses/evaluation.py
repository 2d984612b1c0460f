"""`evaluate`: a model's accuracy and the figures that go with it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import cbm_jax
from cbm_jax.analyses.baselines import fit_baselines
from cbm_jax.analyses.faithfulness import faithfulness_if_known
from cbm_jax.data.concept_labels import MISSING, ConceptLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.groups import exclusive_groups
from cbm_jax.data.names import concept_key
from cbm_jax.data.splits import Splits
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.methods import METHODS
from cbm_jax.methods.fitting import trial_of
from cbm_jax.metrics.concepts import ranking_columns
from cbm_jax.models.evaluation import AttributeScore, AttributeScores, ConceptColumns, Evaluation
from cbm_jax.models.model import Model
from cbm_jax.tasks.measures import Tally
from cbm_jax.training.checkpoints import Checkpoints

_ELEMENTS_AT_ONCE = 2**22


def evaluate(model: Model, test: ConceptData | Splits, *, baselines: bool = False) -> Evaluation:
    """Test a model. The result's `to_json()` is what a run's `metrics.json` holds.

    Args:
        model: from `fit`, `run` or `load`.
        test: the examples to test on. With `Splits`, the result also has the validation figures.
        baselines: also fit a dense probe and a random concept layer. This needs `Splits`.

    Returns:
        A `HeadsEvaluation` for a model with sparse heads, and a `GatedEvaluation` for a gated one.
        With several labels an image, it is a `MultilabelEvaluation`.

    Examples:
        >>> result = cbm.evaluate(model, test)
        >>> result.nec, result.accuracy > 0.95
        (2, True)
    """
    return evaluate_resumably(model, test, baselines, None)


def evaluate_resumably(
    model: Model, test: ConceptData | Splits, baselines: bool, checkpoints: Checkpoints | None
) -> Evaluation:
    """`evaluate`, with `checkpoints` for the fitting of the baselines."""
    data = held_out_data(model, test)
    if baselines and not isinstance(test, Splits):
        raise CbmError("The baselines must be trained. Give Splits(train=…, test=…).")
    judged = faithfulness_if_known(model, data)
    result = replace(
        model.measure(data),
        attributes=attribute_scores(model, data),
        faithfulness=judged,
        label_source=model.provenance.label_source,
        by_concept=concept_columns(model, data) | (judged.by_concept if judged else {}),
    )
    if not isinstance(test, Splits):
        return result
    trial = trial_of(model, test, checkpoints)
    return replace(
        result.with_validation(model.measure(trial.val)),
        images={"train": len(trial.train), "val": len(trial.val), "test": len(data)},
        baselines=fit_baselines(model, trial, data) if baselines else None,
    )


def held_out_data(model: Model, data: ConceptData | Splits) -> ConceptData:
    """`data`, or its test split, indexed by the model's classes."""
    if not isinstance(model, Model):
        raise CbmError(f"Give a model from fit, run or load, not a {type(model).__name__}.")
    if not isinstance(data, ConceptData | Splits):
        raise CbmError(
            f"The data must be a ConceptData or Splits, but is a {type(data).__name__}. Wrap the "
            "arrays: ConceptData(labels=…, features=…)."
        )
    test = data.require_test() if isinstance(data, Splits) else data
    return test.for_model(model.classes, model.task)


def model_and_test(
    run: str | Path | Model,
    data: ConceptData | Splits | None = None,
    store: str | Path | None = None,
) -> tuple[Model, ConceptData]:
    """What an analysis works on, given a model with `data`, or a run's folder.

    A run has its own test split, unless there is `data`. `store` says where its store is, if that
    has moved. The classes are left as the data has them.
    """
    if store and data is not None:
        raise CbmError(f"{argument('store')} gives a run its own data. Leave out that or `data`.")
    if isinstance(run, str | Path):  # this layer knows of no folder, so it calls up to the package
        model = cbm_jax.load(run)
        return model_and_test(model, cbm_jax.load_data(store, run=run) if data is None else data)
    if not isinstance(run, Model):
        raise CbmError(f"Give a model or a run's folder, not a {type(run).__name__}.")
    if not isinstance(data, ConceptData | Splits):
        raise CbmError("A model needs test examples. Give `data` as a ConceptData or Splits.")
    test = data.require_test() if isinstance(data, Splits) else data
    test.task.require(run.task, "the model")
    return run, test


def positions_among(names: list[Any], classes: list[Any]) -> np.ndarray:
    """Where each of `names` is among `classes`, or -1 if nowhere."""
    position = {name: at for at, name in enumerate(classes)}
    return np.array([position.get(name, -1) for name in names], np.int32)


def known_to(data: ConceptData, classes: list[Any]) -> ConceptData:
    """The examples that say something of these classes, indexed by them."""
    narrowed = data.with_positions(classes, positions_among(data.classes, classes))
    is_known = (narrowed.encoded_labels != MISSING).reshape(len(data), -1).any(axis=1)
    if not is_known.any():
        raise CbmError(
            f"No test image is of a class that all the models have. The images are of "
            f"{some(data.classes)}. Give a class the same name for every model."
        )
    return narrowed[is_known]


def concept_columns(model: Model, test: ConceptData) -> ConceptColumns:
    """Training's figures for each concept, and its ranking of `test` if that has labels."""
    recorded = model.provenance.training.get("by_concept", {})
    columns = {name: values for name, values in recorded.items() if not name.startswith("test_")}
    method = METHODS.get(model.provenance.method)
    annotations = method.annotations(test) if method and method.annotations else None
    if annotations is None or model.provenance.label_source not in ("detector", "given"):
        return columns
    labels = annotations.labels(model.provenance.label_threshold).named(model.concepts)
    if labels is None or test.rows.max() >= labels.labelled_rows:
        return columns
    return columns | ranking_columns("test", model.concept_evidence(test), *labels.masks(test.rows))


def attribute_scores(model: Model, data: ConceptData) -> AttributeScores | None:
    """`None` if the model's concepts have no probabilities, or `data` no true labels of them.

    A group's prediction is its likeliest value. A lone concept is present above one half.
    """
    if not model.has_probabilities or (truth := data.true_labels) is None:
        return None
    labels = truth.labels()
    position = {concept_key(name): at for at, name in enumerate(labels.names)}
    columns = np.array([position.get(concept_key(name), -1) for name in model.concepts])
    attributes = list(_attributes(labels, columns))
    if not attributes:
        return None
    counts = [np.zeros((3, max(len(members), 2)), int) for _, members in attributes]
    for values, evidence in _batches(model, data, labels, columns):
        for total, (_, members) in zip(counts, attributes, strict=True):
            total += _tally(values[:, members], evidence[:, members])
    tallies = [Tally(*total) for total in counts]
    each = [
        AttributeScore(
            name=name,
            values=len(tally.actual),
            labelled=int(tally.actual.sum()),
            accuracy=tally.accuracy,
            macro_f1=tally.macro_f1,
        )
        for (name, _), tally in zip(attributes, tallies, strict=True)
        if tally.actual.any()
    ]
    return AttributeScores(each=each) if each else None


def _attributes(labels: ConceptLabels, columns: np.ndarray) -> Iterator[tuple[str, list[int]]]:
    """Each group or lone concept that the model has, with its columns in `labels`."""
    group_of = {name: g for g in exclusive_groups(labels.groups) for name in g.concepts}
    seen = set()
    for column in dict.fromkeys(columns[columns >= 0].tolist()):
        if (group := group_of.get(labels.names[column])) is None:
            yield labels.names[column], [column]
        elif group.name not in seen:
            seen.add(group.name)
            yield group.name, group.positions(labels.names)


def _batches(
    model: Model, data: ConceptData, labels: ConceptLabels, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The labels, and the model's logits in their order. One that it lacks is never predicted."""
    size, logits = max(1, _ELEMENTS_AT_ONCE // len(labels.names)), model.concept_evidence(data)
    for start in range(0, len(data), size):
        at = np.arange(start, min(start + size, len(data)))
        values = labels.values(data.rows[at])
        evidence = np.full(values.shape, -np.inf, np.float32)
        evidence[:, columns[columns >= 0]] = logits.take(at).to_array()[:, columns >= 0]
        yield values, evidence


def _tally(values: np.ndarray, logits: np.ndarray) -> Tally:
    """Of one group's columns, or of a lone concept's single column."""
    if values.shape[1] == 1:
        known = values[:, 0] != MISSING
        return Tally.of(values[known, 0], (logits[known, 0] > 0).astype(int), 2)
    known = (values == 1).any(axis=1)
    return Tally.of(values[known].argmax(axis=1), logits[known].argmax(axis=1), values.shape[1])
