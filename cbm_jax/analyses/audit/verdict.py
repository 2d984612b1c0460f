"""An audit's findings in plain sentences."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from cbm_jax.analyses.audit.advice import what_to_try
from cbm_jax.analyses.audit.results import Audit, ComparedAccuracy, ConceptFinding
from cbm_jax.errors import argument, some

_MOSTLY_CLASS = 0.8
_LEVELS = {"high": "From the whole image,", "low": "From the patches,"}
_CONTROLS = {
    "random": "a random concept layer",
    "random_texts": "the same gates on random texts",
    "class_lists": "a layer trained on each class's list, with no detector",
    "control": "a control whose labels were shuffled within each class",
}
_FINDINGS = {
    "concept": "Real concepts tell images of one class apart. That is true of",
    "class detector": "Class detectors follow the class and not the picture. That is true of",
    "no signal": "Some follow neither their labels nor the class. That is true of",
}


def verdict(audit: Audit) -> list[str]:
    accuracy = on_accuracy(audit.anec[audit.classifier], audit.classifier)
    return [
        *accuracy,
        *_on_concepts(audit),
        *_on_places(audit),
        *_on_heads(audit),
        what_to_try(audit),
    ]


def on_accuracy(row: dict[str, ComparedAccuracy], key: str) -> Iterator[str]:
    """Sentences that compare the model's accuracy with its controls'.

    `row` has the model and its controls at the classifier `key`.
    """
    where = f"At NEC {key}" if key.isdecimal() else _LEVELS[key]
    for name, control in row.items():
        if name not in ("model", "control"):
            yield f"{where} the model is {_beside(name, control, key)}."
    if (shuffled := row.get("control")) is None:
        yield "There is no control on shuffled labels for this method and NEC."
        return
    meaning = (
        "So, with this seed, labels that are about their own image add to the accuracy."
        if shuffled.gap_interval and shuffled.gap_interval[0] > 0
        else "So its accuracy is no evidence that the concepts mean anything."
    )
    yield f"It is {_beside('control', shuffled, key)}. {meaning}"


def at(control: ComparedAccuracy, key: str) -> str:
    """Says so if a control was tested at another NEC than the model."""
    return "" if str(control.nec) == key else f", at NEC {control.nec}"


def _beside(name: str, control: ComparedAccuracy, key: str) -> str:
    assert control.gap is not None
    low, high = (100 * bound for bound in control.gap_interval or ())
    how = "better" if low > 0 else "worse" if high < 0 else "not clearly better or worse"
    what = _CONTROLS.get(name, f"the control {name!r}") + at(control, key)
    gap = f"{100 * control.gap:+.1f} points of accuracy, and could be {low:+.1f} to {high:+.1f}"
    return f"{how} than {what}: the gap is {gap}"


def _on_concepts(audit: Audit) -> Iterator[str]:
    concepts, labels = audit.concepts, audit.labels

    def judged_as(name: str) -> tuple[list[ConceptFinding], str]:
        found = [concept for concept in concepts if concept.verdict == name]
        found.sort(key=lambda concept: -concept.weight_share)
        weight = f"{sum(concept.weight_share for concept in found):.0%} of the head's weight"
        return found, f"{len(found)} of {len(concepts)} concepts, which carry {weight}"

    if variances := [c.class_variance for c in concepts if c.class_variance is not None]:
        most = sum(variance > _MOSTLY_CLASS for variance in variances)
        yield (
            f"An image's class explains {np.median(variances):.0%} of the variance of a typical "
            f"concept's score. For {most} of them it explains over {_MOSTLY_CLASS:.0%}."
        )
    if labels is None:
        yield "There are no concept labels, so nothing can tell concepts from class detectors here."
        return
    source = f"agreement with the detector {labels.model}" if labels.model else "the given labels"
    yield f"Concepts are judged by {source}, on {labels.images:,} held-out images."
    for name, what in _FINDINGS.items():
        found, size = judged_as(name)
        if found or name != "no signal":
            examples = f": {some((c.concept for c in found), 8)}" if found else ""
            yield f"{what} {size}{examples}."
    undecided, size = judged_as("undecided")
    if undecided:
        causes = Counter(map(_why_undecided, undecided))
        why = "; ".join(f"{count} with {cause}" for cause, count in causes.items())
        more = labels.model and labels.images < labels.held_out
        fix = f" For more labels, run with {argument('annotate.test', True)}." if more else ""
        yield f"The labels do not allow a verdict on {size}: {why}.{fix}"
    if labels.prompts == "class":
        yield "The detector was told each image's class, so its labels leak the class."


def _on_places(audit: Audit) -> Iterator[str]:
    if (test := audit.hiding) is None:
        return
    low, high = test.interval
    meaning = "the places matter" if test.passed else "there is no sign that the places matter"
    yield (
        f"Hiding a concept's place in the {test.hidden_in} lowers its score more than hiding "
        f"another place in {test.own_place_matters_more:.0%} of {test.images} images ({low:.0%} "
        f"to {high:.0%}; chance is 50%). So {meaning}."
    )


def _why_undecided(concept: ConceptFinding) -> str:
    if concept.pairs:
        return "too few labels or too weak a signal"
    return "the same label throughout each class" if concept.labelled else "no labels"


def _on_heads(audit: Audit) -> Iterator[str]:
    if audit.ncc is None:
        return
    counts = [count for _, count in audit.weights_by_class]
    yield (
        f"At NEC {audit.nec}, {audit.ncc:.1f} concepts make up 95% of a decision, on average. The "
        f"classes use from {min(counts)} to {max(counts)} concepts each."
    )
    if bare := audit.classes_without_concept:
        yield (
            f"No concept is used for {some(bare, 8)}, which is predicted when no other class fits. "
            f"To give every class concepts, train with {argument('head.per_class', True)}."
        )
