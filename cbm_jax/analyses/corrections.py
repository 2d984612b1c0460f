"""What correcting concepts is worth: in which order, and as evidence or by overwriting."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text
from scipy.optimize import minimize
from scipy.special import expit, log_softmax

from cbm_jax import progress
from cbm_jax.data.concept_labels import MISSING, MatchedLabels
from cbm_jax.data.data import ConceptData
from cbm_jax.data.splits import Splits
from cbm_jax.drawing import BLUE, GREY, ORANGE, drawing, percent, percent_axis, plain_table
from cbm_jax.errors import CbmError, MissingDataError, argument, warn
from cbm_jax.methods import METHODS
from cbm_jax.methods.fitting import trial_of
from cbm_jax.models.batch import Batch
from cbm_jax.models.evidence import Evidence
from cbm_jax.models.interventions import OFF, SOMEWHERE, Interventions
from cbm_jax.models.model import Model, Nec

ORDERS = ("random", "uncertain", "influential")
_PRIOR_IMAGES = 2.0  # each class's rates start from this many images at the overall rate
_TRUST_COUNTS = np.array([1, 3, 10, 30])  # of corrections in an image, for choosing the trust
_MOST_LOGITS = 2**22  # of the corrected validation images
_ROWS_AT_ONCE = 4096
_COUNTS = (0, 1, 2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100, 200, 500, 1000, 2000, 5000)
ORDER_STYLES = {
    "random": ("random order", GREY),
    "uncertain": ("most uncertain first", BLUE),
    "influential": ("most influential first", ORANGE),
}
_MOST_ON_A_LINEAR_AXIS = 30
_TICKS = (0, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Beliefs(NamedTuple):
    """What one classifier thinks of a batch of images, which decides the order of corrections.

    Attributes:
        logits: images × classes.
        probability: images × concepts, that the concept is present.
        influence: likewise, how much a correction is expected to matter to the decision.
    """

    logits: np.ndarray
    probability: np.ndarray
    influence: np.ndarray

    @classmethod
    def of(cls, batch: Batch, key: str) -> "Beliefs":
        model, (logits, scores) = batch.model, batch.decide(key)
        present = expit(batch.concept_logits(key).astype(float))
        every = np.ones(len(model.concepts), np.int8)
        on, off = (
            batch.decide(key, Interventions.of_states(among_all(model, key, state * every))).scores
            for state in (SOMEWHERE, OFF)
        )
        squared_move = present * (on - scores) ** 2 + (1 - present) * (off - scores) ** 2
        margins = np.asarray(logits - model.calibration(key).thresholds, float)
        weight = np.asarray(model.classifiers[key].linear.weight, float)
        return cls(logits, present, model.task.influence(margins, weight) * squared_move)


def among_all(model: Model, key: str, states: np.ndarray) -> np.ndarray:
    """The states of one classifier's concepts, with the model's others left as they are."""
    result = np.zeros((*states.shape[:-1], len(model.names.concepts)), np.int8)
    result[..., model.classifiers[key].columns] = states
    return result


class Units(NamedTuple):
    """What counts as one correction: a concept, or all the concepts of a group."""

    of_concept: np.ndarray  # for each concept, the position of the first concept of its unit
    is_exclusive: np.ndarray  # for each concept, whether it is in one of the model's own groups

    @classmethod
    def of(cls, model: Model, truth: MatchedLabels, by_group: bool = False) -> "Units":
        """The model's own groups are always units. `by_group` adds those of the labels."""
        groups = [group.positions(model.concepts) for group in model.names.groups]
        is_exclusive = np.isin(
            np.arange(len(model.concepts)), [k for members in groups for k in members]
        )
        for group in truth.labels.groups if by_group else ():
            is_member = np.isin(truth.columns, group.positions(truth.labels.names))
            groups.append(np.flatnonzero(is_member & ~is_exclusive).tolist())
        of_concept = np.arange(len(model.concepts))
        for members in filter(None, groups):
            of_concept[members] = min(members)
        return cls(of_concept, is_exclusive)

    @property
    def has_groups(self) -> bool:
        return bool((self.of_concept != np.arange(len(self.of_concept))).any())

    def pooled(self, operation: np.ufunc, values: Any) -> np.ndarray:
        """… × concepts, with each value replaced by `operation` over the concepts of its unit."""
        if not self.has_groups:
            return values
        order = np.argsort(self.of_concept, kind="stable")
        _, starts = np.unique(self.of_concept[order], return_index=True)
        by_unit = operation.reduceat(values[..., order], starts, axis=-1)
        return by_unit[..., np.unique(self.of_concept, return_inverse=True)[1]]

    def said(self, states: np.ndarray) -> np.ndarray:
        """As evidence: to name a group's value says nothing more by denying its rivals."""
        is_implied = self.is_exclusive & self.pooled(np.maximum, states > 0) & (states < 0)
        return np.where(is_implied, 0, states)


def correction_states(
    beliefs: Beliefs,
    weight: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    rng: np.random.Generator,
    units: Units,
) -> Iterator[np.ndarray]:
    """For each of `ORDERS`, counts × images × concepts of 1 (present), -1 (absent) or 0 (as is).

    Only units that have a weight, and a label in that image, are corrected and counted. No order
    sees a label.
    """
    is_rival = units.is_exclusive & units.pooled(np.maximum, labels == 1)
    known = units.pooled(np.maximum, weight.any(axis=0)) & ((labels != MISSING) | is_rival)
    signs = np.where(labels == 1, np.int8(1), np.int8(-1)) * known
    is_first = units.of_concept == np.arange(len(units.of_concept))
    takes_a_turn = is_first & units.pooled(np.maximum, known)
    uncertainty = units.pooled(np.maximum, -abs(beliefs.probability - 0.5))
    for priority in (
        rng.random(labels.shape),
        uncertainty,
        units.pooled(np.add, beliefs.influence),
    ):
        order = np.where(takes_a_turn, -priority, np.inf).argsort(axis=1, kind="stable")
        yield signs * (order.argsort(axis=1)[:, units.of_concept] < counts[:, None, None])


def true_labels(model: Model, data: ConceptData, split: str) -> MatchedLabels:
    """The true concept labels. A detector's will not do, as it may have been told the class."""
    name = model.provenance.method
    if name in METHODS and not METHODS[name].has_concepts:
        raise CbmError(f"The outputs of a {name} model are not concepts to correct.")
    if (truth := data.true_labels) is None:
        raise MissingDataError(
            f"The {split} data has no true concept labels. Give them as {argument('truth')}."
        )
    return MatchedLabels.of(truth.labels(model.provenance.label_threshold), model.concepts)


def fit_evidence(model: Model, data: ConceptData | Splits, nec: Nec = None) -> Evidence:
    """Learn to take corrections as evidence, which does less harm than overwriting if they err.

    The training examples give how often each class shows each concept. The validation examples,
    which are those of the model's own training, give the trust.

    Args:
        model: from `fit`, `run` or `load`.
        data: what the model was trained on, with true concept labels.
        nec: the head that the trust is chosen for.

    Examples:
        >>> evidence = cbm.fit_evidence(model, train)
        >>> (why,) = model.explain(X[:1], values={"red wings": True}, evidence=evidence)
        >>> why.corrections[0].concept
        'red wings'
    """
    if not isinstance(model, Model) or not isinstance(data, ConceptData | Splits):
        raise CbmError("Give a model, and the ConceptData or Splits that it was trained on.")
    splits = data if isinstance(data, Splits) else Splits(train=data)
    splits.train.task.require_one_class("Taking corrections as evidence")
    trial = trial_of(model, splits)
    rates = _rates(true_labels(model, trial.train, "training"), trial.train)
    evidence = Evidence(model.concepts, model.classes, rates, trust=1.0)
    return replace(evidence, trust=_trust(model, evidence, trial.val, model.classifier_key(nec)))


def evidence_if_known(model: Model, splits: Splits, nec: Nec) -> Evidence | None:
    """The evidence of corrections, or `None` if the training images have no true labels."""
    if splits.train.true_labels is None or not model.task.compares_classes:
        return None
    try:
        return fit_evidence(model, splits, nec)
    except MissingDataError as error:
        warn(f"Only overwriting is measured. {error}")
        return None


def _rates(truth: MatchedLabels, train: ConceptData) -> np.ndarray:
    """Classes × concepts. A class with few labels of a concept stays near the overall rate."""
    present, known = np.zeros((2, len(train.classes), len(truth.columns)))
    for start in range(0, len(train), _ROWS_AT_ONCE):
        batch = train[start : start + _ROWS_AT_ONCE]
        labels = truth.values(batch.rows)
        np.add.at(present, batch.class_indices, labels == 1)
        np.add.at(known, batch.class_indices, labels != MISSING)
    if not known.any():
        raise _unlabelled("training")
    overall = (present.sum(axis=0) + 0.5) / (known.sum(axis=0) + 1)
    return (present + _PRIOR_IMAGES * overall) / (known + _PRIOR_IMAGES)


def _trust(model: Model, evidence: Evidence, val: ConceptData, key: str) -> float:
    """The trust under which corrected validation images give their own class most probability.

    A temperature is fitted with it and then dropped. Sparse heads are timid, and the trust would
    otherwise rise just to sharpen them.
    """
    rng, truth = np.random.default_rng(0), true_labels(model, val, "validation")
    most = max(1, _MOST_LOGITS // (len(_TRUST_COUNTS) * len(model.classes)))
    val, weight = (
        val[np.sort(rng.permutation(len(val))[:most])],
        model.classifiers[key].linear.weight,
    )
    uncorrected, said, units = [], [], Units.of(model, truth)
    for batch in model.batches(val, copies=len(_TRUST_COUNTS)):
        beliefs, labels = Beliefs.of(batch, key), truth.values(val.rows[batch.where])
        by_order = map(
            units.said, correction_states(beliefs, weight, labels, _TRUST_COUNTS, rng, units)
        )
        uncorrected.append(beliefs.logits.astype(float))
        said.append(np.vstack([evidence.log_likelihoods(states) for states in by_order]))
    logits, likelihoods = np.vstack(uncorrected), np.hstack(said)
    if not likelihoods.any():
        raise _unlabelled("validation")
    examples, y = np.arange(len(val)), val.class_indices

    def loss(parameters: np.ndarray) -> float:
        sharpness, trust = parameters
        corrected = log_softmax(sharpness * (logits + trust * likelihoods), axis=-1)
        return -float(corrected[:, examples, y].mean())

    return float(minimize(loss, [1.0, 0.2], bounds=[(0.1, 10), (0, 1)]).x[1])


def _unlabelled(split: str) -> MissingDataError:
    return MissingDataError(
        f"Corrections as evidence need true labels of the model's concepts in the {split} images. "
        f"Give them as {argument('truth')}."
    )


class Corrections(TypedDict):
    """The result of `correct`, which is what a run's `corrections.json` holds."""

    method: str
    nec: Nec
    seed: int
    images: int
    labelled_images: int  # those with a true label of a concept that the model uses
    counted: str  # "concepts"; or "groups", if a group of concepts counts as one correction
    corrected: list[int]  # how many of those were corrected in each image
    accuracy: dict[str, list[float]]  # for each of `ORDERS`, the accuracy after that many
    overwriting: dict[str, list[float]]  # the same, if corrections replace the model's scores
    as_evidence: NotRequired[dict[str, list[float]]]  # or if they are evidence: then the default
    trust: NotRequired[float]  # of that evidence


def correction_curves(
    model: Model,
    test: ConceptData,
    nec: Nec,
    seed: int,
    evidence: Evidence | None = None,
    by_group: bool = False,
) -> Corrections:
    """Test accuracy by the number of corrected concepts, for each order of correcting them.

    Only concepts that have a weight, and a label in that image, are corrected and counted.

    With several labels an image, the accuracy is over the known pairs of an image and a label.
    """
    if seed < 0:
        raise CbmError(f"seed must be at least 0, but is {seed}.")
    truth, key = true_labels(model, test, "test"), model.classifier_key(nec)
    weight, y = model.classifiers[key].linear.weight, test.encoded_labels
    units = Units.of(model, truth, by_group)
    if by_group and not units.has_groups:
        raise CbmError(
            "The true labels have no groups of the model's concepts, such as CUB's "
            f"`attribute::value` names give. Leave out {argument('by_group', True)}."
        )
    usable = units.pooled(np.maximum, weight.any(axis=0)) & (truth.columns >= 0)
    total = len(np.unique(units.of_concept[usable]))
    counts = np.array([*(count for count in _COUNTS if count < total), total])
    right, labelled = np.zeros((2, len(ORDERS), len(counts)), np.int64), 0
    thresholds = model.calibration(key).thresholds
    rng = np.random.default_rng(seed)
    with progress.track("Correcting concepts", len(test)) as advance:
        for batch in model.batches(test, copies=len(counts)):
            at, beliefs = batch.where, Beliefs.of(batch, key)
            values = truth.values(test.rows[at])
            by_order = correction_states(beliefs, weight, values, counts, rng, units)
            for i, states in enumerate(by_order):
                said = among_all(model, key, np.where(states > 0, SOMEWHERE, states))
                corrected = batch.logits_under(key, said.swapaxes(0, 1)).swapaxes(0, 1)
                is_right = model.task.decide(corrected - thresholds) == y[at]
                right[0, i] += is_right.reshape(len(counts), -1).sum(axis=1)
                if evidence:
                    shift = evidence.trust * evidence.log_likelihoods(units.said(states))
                    logits = beliefs.logits + shift
                    right[1, i] += (logits.argmax(axis=-1) == y[at]).sum(axis=1)
            labelled += int((usable & (values != MISSING)).any(axis=1).sum())
            advance(len(values))
    if not labelled:
        raise CbmError(
            "No test image has a true label of a concept that the model uses. Give "
            f"{argument('truth')} labels of the test images and the model's concepts."
        )
    overwritten, as_evidence = (
        dict(zip(ORDERS, each, strict=True)) for each in (right / (y != MISSING).sum()).tolist()
    )
    result = Corrections(
        method=model.provenance.method,
        nec=model.chosen_nec(nec),
        seed=seed,
        images=len(test),
        labelled_images=labelled,
        counted="groups" if units.has_groups else "concepts",
        corrected=counts.tolist(),
        accuracy=as_evidence if evidence else overwritten,
        overwriting=overwritten,
    )
    if evidence:
        result["as_evidence"], result["trust"] = as_evidence, evidence.trust
    return result


def corrections_table(result: Corrections) -> Group:
    parts: list[RenderableType] = [Text(_title(result), "bold"), _table(result, result["accuracy"])]
    if "as_evidence" in result:
        parts.append(Text(f"They are taken as evidence, with trust {result['trust']:.2f}.\n"))
        title = "If they overwrite the model's scores instead"
        parts += [Text(title, "bold"), _table(result, result["overwriting"])]
    note = f"{result['labelled_images']:,} of {result['images']:,} test images have concept labels"
    return Group(*parts, Text(note))


def _table(result: Corrections, by_order: dict[str, list[float]]) -> Table:
    table = plain_table("corrected", *(ORDER_STYLES[order][0] for order in by_order))
    for count, *row in zip(result["corrected"], *by_order.values(), strict=True):
        table.add_row(str(count), *map(percent, row))
    return table


def plot_corrections(result: Corrections, path: Path) -> None:
    with drawing(path) as axes:
        for order, accuracy in result["accuracy"].items():
            name, colour = ORDER_STYLES[order]
            axes.plot(result["corrected"], accuracy, "o-", c=colour, label=name, ms=4)
        for order, accuracy in result["overwriting"].items() if "as_evidence" in result else ():
            name, colour = ORDER_STYLES[order]
            axes.plot(result["corrected"], accuracy, "--", c=colour, label=f"{name}, overwriting")
        count_axis(axes, result["corrected"][-1])
        axes.set(
            title=_title(result), xlabel=f"{_counted(result).capitalize()} corrected in each image"
        )
        percent_axis(axes.yaxis)


def count_axis(axes: Axes, most: int) -> None:
    """Make the x-axis one of numbers of corrections, of which the first few matter most."""
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if most > _MOST_ON_A_LINEAR_AXIS:
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        ticks = [count for count in _TICKS if count <= most]
        axes.set_xticks(ticks, [*map(str, ticks)])


def _title(result: Corrections) -> str:
    nec = result["nec"]
    head = "" if nec is None else " of the dense head" if nec == "dense" else f" at NEC {nec}"
    return f"Test accuracy{head} with corrected {_counted(result)}"


def _counted(result: Corrections) -> str:
    return "attributes" if result.get("counted") == "groups" else "concepts"
