"""`evaluate`: a model's accuracy and the figures that go with it."""

from dataclasses import replace

import numpy as np

from cbm_jax.analyses.attributes import attribute_scores
from cbm_jax.analyses.baselines import fit_baselines
from cbm_jax.analyses.faithfulness import faithfulness_if_known
from cbm_jax.data.data import ConceptData
from cbm_jax.data.data_splits import Splits
from cbm_jax.errors import CbmError
from cbm_jax.methods import METHODS
from cbm_jax.methods.experiment import Experiment
from cbm_jax.metrics.classification import TOP, Tally, macro_auroc, top_accuracy
from cbm_jax.metrics.ranking import ranking_columns
from cbm_jax.models.base import Model
from cbm_jax.models.results import ConceptColumns, Evaluation
from cbm_jax.training.checkpoints import Checkpoints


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
        with_task_figures(model.measure(data), model, data),
        attributes=attribute_scores(model, data),
        faithfulness=judged,
        label_source=model.provenance.label_source,
        by_concept=concept_columns(model, data) | (judged.by_concept if judged else {}),
    )
    if not isinstance(test, Splits):
        return result
    trial = Experiment.of(model).trial(test.with_classes(model.classes), None, checkpoints)
    return replace(
        result.with_validation(model.measure(trial.val)),
        images={"train": len(trial.train), "val": len(trial.val), "test": len(data)},
        baselines=fit_baselines(model, trial, data) if baselines else None,
    )


def with_task_figures(result: Evaluation, model: Model, data: ConceptData) -> Evaluation:
    """With the other measures of the classifier that its `accuracy` is about."""
    if model.multilabel:  # its result has them already
        return result
    key = model.classifier_key() if model.heads else next(iter(model.classifiers))
    logits = np.concatenate([scan.logits[key] for scan in model.scan(data)])
    y = data.class_indices
    tally = Tally.of(y, logits.argmax(axis=1), len(model.classes))
    return replace(
        result,
        balanced_accuracy=tally.balanced_accuracy,
        macro_f1=tally.macro_f1,
        top5_accuracy=top_accuracy(logits, y) if len(model.classes) > TOP else None,
        auroc=macro_auroc(logits, y),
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
    test.require_same_task(model.multilabel, "the model")
    return test.with_classes(model.classes, "the model")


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
