"""The overview, which the page shows without its scripts: plain sentences first, then tables."""

from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

from cbm_jax.analyses.faithfulness import true_shares
from cbm_jax.data.origin import Json
from cbm_jax.drawing import Grid
from cbm_jax.errors import counted
from cbm_jax.methods.label_sources import doubts_text
from cbm_jax.methods.settings import dotted
from cbm_jax.models.measuring import measure
from cbm_jax.models.provenance import Provenance
from cbm_jax.report import measures, results
from cbm_jax.report.measures import FAITHFULNESS, MEASURES, OF_DECISIONS, Fact
from cbm_jax.report.page.names import without_folders
from cbm_jax.report.results import HANDFUL, Results
from cbm_jax.report.survey import Survey

_LABEL_TERMS = (
    "Precision is the share of a prediction's uses that are right, recall the share of its true "
    "images that are found, and F1 their harmonic mean. AUROC and average precision (AP) judge the "
    "order of the images at any threshold, and are 1 at best."
)
_ATTRIBUTE_TERMS = (
    "An attribute is a group of concepts of which one holds, or a lone concept that is present or "
    "absent. Macro F1 counts each of its values equally, so it is low if a rare one is missed."
)


class Headline(NamedTuple):
    value: str
    title: str
    meaning: str
    is_baseline: bool = False


class CaptionedTable(NamedTuple):
    grid: Grid
    notes: list[str]


class Overview(NamedTuple):
    """The parts of the overview that are drawn once for each classifier."""

    headlines: list[Headline]
    answers: dict[str, str]  # by question
    faithfulness: list[Fact]
    measures: list[Fact]
    labels: CaptionedTable
    reliability: Json

    @classmethod
    def of(cls, survey: Survey, key: str, is_audited: bool) -> "Overview":
        model, found = survey.model, measure(survey.model, survey.test, key)
        figures, judged = found.test_json(), survey.metrics.get("faithfulness", {})
        answers = {
            "How accurate is it?": _accuracy(survey, key),
            "Compared with what?": _comparison(survey, key),
            "Can its concepts be trusted?": _trust(survey, is_audited),
            "What does the switch do?": _switch(survey),
        }
        names = (*OF_DECISIONS, "not_reasons", "top5_changed")
        labels = results.label_grid(figures["labels"], model.task, model.classifiers[key].phrase)
        return cls(
            list(_headlines(survey, key)),
            {question: " ".join(sentences) for question, sentences in answers.items()},
            measures.facts(FAITHFULNESS, judged and judged | true_shares(model, survey.test, key)),
            [_capitalised(fact) for fact in measures.facts(MEASURES, figures, names)],
            CaptionedTable(labels, [*Results(figures).confusions(), _LABEL_TERMS]),
            asdict(found.reliability) | {"error": found.calibration_error},
        )


def tables(survey: Survey) -> Iterator[CaptionedTable]:
    """The table that sets the classifiers side by side, and that of the concepts' accuracy."""
    notes = [*survey.results.caveats(), *filter(None, [survey.model.wording.measures])]
    yield CaptionedTable(survey.results.classifier_grid(), notes)
    if attributes := survey.metrics.get("attributes"):
        yield CaptionedTable(results.attribute_grid(attributes), [_ATTRIBUTE_TERMS])


def facts(survey: Survey) -> Iterator[Fact]:
    """What the run was made from."""
    provenance, metrics = survey.model.provenance, survey.metrics
    splits = {"train": "training", "val": "validation", "test": "test"}
    yield Fact("Images", ", ".join(f"{n:,} {splits[k]}" for k, n in metrics["images"].items()))
    backbone = without_folders(provenance.origin.backbone.get("model") or "given as arrays")
    yield Fact("Features", backbone, "the numbers that stand for an image")
    if patches := provenance.origin.patches:
        source = f"from {patches['mode']}" if patches["mode"] else "given as arrays"
        yield Fact("Patches", f"{patches['grid']} × {patches['grid']}, {source}")
    if detector := provenance.detector:
        model = detector.get("model")
        source = f"model-labelled by {without_folders(model)}" if model else "imported"
        yield Fact("Concept labels", source)
    if dropped := provenance.training.get("dropped_concepts"):
        yield Fact("Concepts dropped in training", f"{len(dropped):,}", "run.json names them")


def settings(provenance: Provenance) -> list[Fact]:
    """The settings that decide the model. Folders are left out, as the page may be shared."""
    deciding = {k: v for k, v in provenance.settings.items() if k in ("seed", "train", "head")}
    given = {key: value for key, value in dotted(deciding).items() if value is not None}
    return [Fact(k, without_folders(str(v))) for k, v in (given | provenance.versions).items()]


def _capitalised(fact: Fact) -> Fact:
    return fact._replace(title=fact.title[0].upper() + fact.title[1:])


def _using(survey: Survey, key: str) -> str:
    if nec := survey.classifiers[key].nec:
        return f"with {counted(nec, 'concept')} per {survey.model.task.noun}"
    return survey.classifiers[key].phrase


def _headlines(survey: Survey, key: str) -> Iterator[Headline]:
    found, task, text = survey.results, survey.model.task, survey.model.task.score_text
    yield Headline(
        text(found.scores[key]), "This model", f"{task.score_name} {_using(survey, key)}"
    )
    if (share := survey.metrics["by_classifier"][key].get("active")) is not None:
        yield Headline(f"{share:.1%}", "Gates open", MEASURES["active"].meaning)
    if key in found.random:
        meaning = "the same, with noise for concepts"
        yield Headline(text(found.random[key]), "Random concepts", meaning, True)
    if found.probe is not None:
        yield Headline(text(found.probe), "Dense probe", "a classifier with no concepts", True)


def _accuracy(survey: Survey, key: str) -> Iterator[str]:
    score, images, task = survey.results.scores[key], len(survey.test), survey.model.task
    what = "named concepts" if survey.has_concepts else "unnamed features"
    source = (
        "and a residual that bypasses them" if survey.classifiers[key].has_residual else "alone"
    )
    yield (
        f"The model scores {len(survey.concepts):,} {what} in an image, and from those scores "
        f"{source} {task.aim(len(survey.model.classes))}."
    )
    yield task.outcome(score, images, _using(survey, key))
    if span := task.interval(score, images):
        rough = "That is only a handful: on" if images < HANDFUL else "On"
        yield f"{rough} other such images, expect {span[0]:.0%} to {span[1]:.0%}."


def _comparison(survey: Survey, key: str) -> Iterator[str]:
    found, task, name = survey.results, survey.model.task, survey.model.task.score_name
    if key in found.random:
        yield (
            "A random concept layer, which has meaningless mixtures of the image's features in "
            f"place of concepts, gets {task.score_text(found.random[key])} with as many."
        )
    if how := found.against_random(key):
        yield f"This model is {how}, so its {name} is no sign that its concepts mean much."
    if found.probe is None:
        yield "No baselines were fitted. The command cbm evaluate adds them."
        return
    yield (
        "A dense probe, a linear classifier on all the image's features that explains nothing, "
        f"gets {task.score_text(found.probe)}."
    )
    cost = found.probe - found.scores[key]
    amount = task.gap_text(cost) if cost >= 5e-4 else f"no {name}"
    yield f"So deciding by concepts costs {amount} here."


def _trust(survey: Survey, is_audited: bool) -> Iterator[str]:
    if not survey.has_concepts:
        yield "It has none: this method is a baseline, and its features have no meaning."
        return
    judged = survey.metrics.get("faithfulness", {})
    detector = (survey.model.provenance.detector or {}).get("model")
    if judged.get("auc") is not None:
        yield from _by_true_labels(judged)
    elif detector:
        yield (
            f"Nobody has checked them. They were learnt from the guesses of another model, "
            f"{without_folders(detector)}, so a concept may follow the class and not the picture."
        )
    else:
        yield "They have not been checked against true labels."
    if doubted := survey.model.provenance.training.get("doubted_entries"):
        yield doubts_text(doubted)
    yield "Look at each one's images under Concepts."
    if is_audited:
        yield "The audit's verdict is below."
    elif survey.model.task.compares_classes:
        yield "The command cbm audit tests them."


def _by_true_labels(judged: Json) -> Iterator[str]:
    yield (
        f"By true labels of {counted(judged['concepts'], 'concept')}, an image that shows one "
        f"outscores an image that does not {judged['auc']:.0%} of the time, where 50% is chance."
    )
    if (within := judged["within_class_auc"]) is not None:
        yield f"Among images of one class, where knowing the class is no help, it is {within:.0%}."


def _switch(survey: Survey) -> Iterator[str]:
    yield from filter(None, [survey.model.wording.classifiers])
    if (count := len(survey.classifiers)) > 1:
        yield f"There are {count} classifiers to switch among. The explanations follow the switch,"
        yield "and so does every figure that depends on the choice."
    else:
        yield "This run has one classifier, so there is nothing to switch to."
