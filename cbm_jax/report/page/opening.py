"""What a newcomer reads first: the headline figures, and a few plain sentences about them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from cbm_jax.data.origin import Json
from cbm_jax.report import caveats
from cbm_jax.report.caveats import counted
from cbm_jax.report.findings import baseline_warning
from cbm_jax.report.page.names import without_folders
from cbm_jax.report.survey import Survey
from cbm_jax.report.tables import LEVEL_NAMES


class Headline(NamedTuple):
    value: str
    title: str
    meaning: str
    is_baseline: bool = False


class Opening(NamedTuple):
    """The opening figures and sentences for one classifier."""

    headlines: list[Headline]
    answers: dict[str, str]  # by question


def opening(survey: Survey, key: str, is_audited: bool) -> Opening:
    answers = {
        "How accurate is it?": _accuracy(survey, key),
        "Compared with what?": _comparison(survey, key),
        "Can its concepts be trusted?": _trust(survey, is_audited),
        "What does the switch do?": _switch(survey),
    }
    paragraphs = {question: " ".join(sentences) for question, sentences in answers.items()}
    return Opening(list(_headlines(survey, key)), paragraphs)


def switch_name(survey: Survey) -> str:
    return f"Concepts per {_class_word(survey)} (NEC)" if survey.model.heads else "Decide from"


class _Figures(NamedTuple):
    """Accuracies; or with several labels an image, where those say little, mean AUROCs."""

    model: float
    random: float | None  # the random concept layer's, at the same NEC
    probe: float | None
    name: str
    text: Callable[[float], str]


def _figures(survey: Survey, key: str) -> _Figures:
    metrics, baselines = survey.metrics, survey.metrics.get("baselines", {})
    by_nec, measure, name, form = ("anec", "accuracy", "accuracy", "{:.1%}")
    if survey.model.multilabel:
        by_nec, measure, name, form = ("auroc_by_nec", "auroc", "AUROC", "{:.3f}")
    return _Figures(
        model=metrics[by_nec][key] if key.isdecimal() else metrics[f"{measure}_{key}"],
        random=baselines.get("random", {}).get(by_nec, {}).get(key),
        probe=baselines.get("probe", {}).get(measure),
        name=name,
        text=form.format,
    )


def _class_word(survey: Survey) -> str:
    return "label" if survey.model.multilabel else "class"


def _using(survey: Survey, key: str) -> str:
    if key.isdecimal():
        return f"with {counted(int(key), 'concept')} per {_class_word(survey)}"
    return f"from the {LEVEL_NAMES[key]}" if key in LEVEL_NAMES else "with all its concepts"


def _headlines(survey: Survey, key: str) -> Iterator[Headline]:
    model, random, probe, name, text = _figures(survey, key)
    yield Headline(text(model), "This model", f"{name} {_using(survey, key)}")
    if key in LEVEL_NAMES:
        share = survey.metrics[f"active_{key}"]
        yield Headline(f"{share:.1%}", "Gates open", "concepts in use at a time")
    if random is not None:
        yield Headline(text(random), "Random concepts", "the same, with noise for concepts", True)
    if probe is not None:
        yield Headline(text(probe), "Dense probe", "a classifier with no concepts", True)


def _accuracy(survey: Survey, key: str) -> Iterator[str]:
    figure, images, classes = _figures(survey, key).model, len(survey.test), survey.model.classes
    what = "named concepts" if survey.has_concepts else "unnamed features"
    task = f"chooses among {len(classes):,} classes"
    if survey.model.multilabel:
        task = f"decides for each of {counted(len(classes), 'label')} whether the image has it"
    yield (
        f"The model scores {len(survey.concepts):,} {what} in an image, and from those scores "
        f"alone {task}."
    )
    if survey.model.multilabel:
        yield (
            f"On {counted(images, 'test image')} its AUROC is {figure:.3f} {_using(survey, key)}. "
            "That is how often it ranks an image with a label above one without, averaged over the "
            "labels: 1 is perfect, and 0.5 is chance."
        )
        return
    yield (
        f"It is right about {round(figure * images):,} of {counted(images, 'test image')} "
        f"({figure:.1%}) {_using(survey, key)}."
    )
    low, high = caveats.interval(figure, images)
    rough = "That is only a handful: on" if images < caveats.HANDFUL else "On"
    yield f"{rough} other such images, expect {low:.0%} to {high:.0%}."


def _comparison(survey: Survey, key: str) -> Iterator[str]:
    model, random, probe, name, text = _figures(survey, key)
    if random is not None:
        yield (
            "A random concept layer, which has meaningless mixtures of the image's features in "
            f"place of concepts, gets {text(random)} with as many."
        )
        if baseline_warning(survey.metrics, key):
            better = "no better" if model <= random else "not clearly better"
            yield f"This model is {better}, so its {name} is no sign that its concepts mean much."
    if probe is None:
        yield "No baselines were fitted. The command cbm evaluate adds them."
        return
    yield (
        "A dense probe, a linear classifier on all the image's features that explains nothing, "
        f"gets {text(probe)}."
    )
    if (cost := probe - model) < 0.0005:
        yield f"So deciding by concepts costs no {name} here."
    else:
        amount = text(cost) if survey.model.multilabel else f"{100 * cost:.1f} points"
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
    yield "Look at each one's images under Concepts."
    if is_audited:
        yield "The audit's verdict is below."
    elif not survey.model.multilabel:
        yield "The command cbm audit tests them."


def _by_true_labels(judged: Json) -> Iterator[str]:
    yield (
        f"By true labels of {counted(judged['concepts'], 'concept')}, an image that shows one "
        f"outscores an image that does not {judged['auc']:.0%} of the time, where 50% is chance."
    )
    if (within := judged["within_class_auc"]) is not None:
        yield f"Among images of one class, where knowing the class is no help, it is {within:.0%}."


def _switch(survey: Survey) -> Iterator[str]:
    if survey.model.heads:
        yield (
            "NEC, the number of effective concepts, is how many concepts a "
            f"{_class_word(survey)} uses on average. Fewer are easier to check, and more are "
            "often more accurate."
        )
        count = len(survey.classifiers)
        if count > 1:
            yield f"The switch chooses among {count} classifiers on the same concept scores."
        if "dense" in survey.classifiers:
            yield "The dense one uses every concept."
    else:
        yield "In each image the model opens a gate for a few concepts, and only those count."
        if len(survey.classifiers) > 1:
            yield (
                "It can decide from concepts of the whole image, or from finer ones that it finds "
                "in the image's patches. The switch chooses which."
            )
    if len(survey.classifiers) > 1:
        yield "The explanations follow it, and so does every figure that depends on the choice."
    else:
        yield "This run has one classifier, so there is nothing to switch to."
