"""The last sentence of an audit's verdict: what to try next."""

from collections.abc import Iterator

from cbm_jax.analyses.audit.results import Audit, ComparedAccuracy
from cbm_jax.errors import argument

_MOST_STEPS = 3


def what_to_try(audit: Audit) -> str:
    """Advice on what to change, the most pressing first."""
    steps = list(_steps(audit))[:_MOST_STEPS] or [
        "explain a few photos, and check the reasons by eye"
    ]
    return f"What to try next: {'; or '.join(steps)}."


def _steps(audit: Audit) -> Iterator[str]:
    controls, located = audit.anec[audit.classifier], argument("method", "located-cbm")
    is_from_detector = audit.label_source == "detector"
    is_judged_by_people = audit.labels is not None and audit.labels.model is None
    weight = dict.fromkeys(("concept", "class detector", "no signal", "undecided"), 0.0)
    for finding in audit.concepts:
        weight[finding.verdict] += finding.weight_share

    if not audit.has_concepts:
        yield "audit a method that has named concepts, as this one is a baseline"
        return
    if _fails_to_beat(controls.get("random") or controls.get("random_texts")):
        yield "write concepts that tell the classes apart, as random ones are as accurate"
    if is_from_detector and _fails_to_beat(controls.get("class_lists")):
        yield f"train with {located}, as the detector adds no accuracy to the class lists"
    elif not audit.can_locate and weight["class detector"] > weight["concept"]:
        yield f"train with {located}, as most of the weight is on class detectors"
    elif audit.label_source == "combined" and weight["class detector"] > weight["concept"]:
        yield f"keep the class out of the labels with {argument('train.labels', 'class-blind')}"
    if audit.hiding and not audit.hiding.passed:
        if audit.can_locate:
            yield f"let a concept see only its own place with {argument('train.context', 0)}"
        else:
            yield "do not read the reasons as being about the detector's boxes"
    if not is_judged_by_people:
        yield f"label the concepts of some test images, and audit with {argument('truth', 'PATH')}"
    elif weight["undecided"] > 0.5:
        yield "label more test images, as most of the weight is on undecided concepts"
    if weight["no signal"] > 0:
        yield "ban the concepts that follow neither their labels nor the class"


def _fails_to_beat(control: ComparedAccuracy | None) -> bool:
    return bool(control and control.gap_interval and control.gap_interval[0] <= 0)
