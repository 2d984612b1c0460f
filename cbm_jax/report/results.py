"""A run's `metrics.json` as people read it: its tables, its caveats and its plots.

The terminal and the page show the same ones."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from rich.console import Group
from rich.text import Text

from cbm_jax.data.origin import Json
from cbm_jax.drawing import BLUE, GREY, ORANGE, Grid, drawing, percent_axis, sentences
from cbm_jax.errors import counted, in_words
from cbm_jax.methods import METHODS
from cbm_jax.methods.heads import are_default
from cbm_jax.report.measures import FAITHFULNESS, MEASURES, OF_DECISIONS, facts
from cbm_jax.solver.nec import NEC_TARGETS
from cbm_jax.tasks import Task, task_of

HANDFUL = 30
"""A figure from fewer images than this is marked as rough."""

_MOST_ROWS, _MOST_PAIRS = 30, 3
_STANDARD_ERRORS = 1.96
_FOLDERS = re.compile(r"""(?<![^\s'"(=:])(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+""")
_LABELS = {
    "detector": "the detector",
    "combined": "the model-made labels that it learnt from",
    "class-blind": "the model-made labels that it learnt from",
    "lists": "the classes' lists",
}


@dataclass(frozen=True)
class Results:
    """The content of a `metrics.json`. Its classifiers go by their keys, such as `"5"`."""

    metrics: Json

    @property
    def task(self) -> Task:
        return task_of(self.metrics.get("multilabel", False))

    @property
    def scores(self) -> dict[str, float]:
        """Each classifier's score: its accuracy, or whatever else the task is judged by."""
        by_classifier = self.metrics.get("by_classifier", {})
        return {key: found[self.task.score] for key, found in by_classifier.items()}

    @property
    def random(self) -> dict[str, float]:
        """The scores of the random concept layer, if it was fitted."""
        return Results(self.metrics.get("baselines", {}).get("random", {})).scores

    @property
    def probe(self) -> float | None:
        return self.metrics.get("baselines", {}).get("probe", {}).get(self.task.score)

    @property
    def necs(self) -> list[str]:
        """The NECs to list: those with a head, and those that were asked for and not reached."""
        missed = [] if self._has_default_targets else self.metrics.get("unreached", [])
        return [str(nec) for nec in sorted({*self._reached, *missed})]

    @property
    def title(self) -> str:
        """It says so when the heads are not the paper's."""
        if variant := ", ".join(self.metrics["variant"]):
            return f"Test {self.task.score_name} ({variant}: not the paper's ANEC)"
        return self.task.curve_title

    def __rich__(self) -> Group:
        metrics, key = self.metrics, f"NEC: concepts per {self.task.noun}."
        key += " Random CBL: noise in place of concepts." * bool(self.random)
        key += " λ: the penalty. kkt: the solver's error." * bool(metrics.get("heads"))
        grids = [attribute_grid(metrics["attributes"])] if "attributes" in metrics else []
        if any(row["threshold"] is not None for row in metrics.get("labels", ())):
            grids.insert(0, label_grid(metrics["labels"], self.task, self._main_phrase))
        # A long table is left to the report, but for its means.
        grids = [g._replace(rows=g.rows[-1:]) if len(g.rows) > _MOST_ROWS + 1 else g for g in grids]
        return Group(
            self.classifier_grid(),
            *[Text(key, "dim")] * bool(self.necs),
            sentences([*self.caveats(), *self._notes()]),
            *(Group(Text(), grid) for grid in grids),
        )

    def classifier_grid(self) -> Grid:
        """The classifiers side by side: a row for each NEC, or without NECs a column for each."""
        metrics, found = self.metrics, self.metrics["by_classifier"]
        if self.necs:
            return self._nec_grid()
        rows = [
            [measure.title, *(_figure(name, each.get(name), "") for each in found.values())]
            for name, measure in MEASURES.items()
            if any(name in each for each in found.values())
        ]
        return Grid("On the test split", [metrics["method"], *metrics["titles"].values()], rows)

    def caveats(self) -> Iterator[str]:
        """What a reader must know to read the figures rightly."""
        metrics, task = self.metrics, self.task
        if missed := metrics.get("unreached"):
            lacking = f"NEC {in_words(missed)} cannot be reached: {self._cause(min(missed))}."
            mean = f"The VLG-CBM paper's average over NEC {NEC_TARGETS[0]} to {NEC_TARGETS[-1]}"
            yield f"{mean} is missing, because {lacking}" if self._has_default_targets else lacking
        if self.random and (missed := [n for n in self._reached if str(n) not in self.random]):
            yield f"The random layer does not reach NEC {in_words(missed)}: it needs fewer."
        yield from (f"Warning: {text}" for text in metrics.get("warnings", ()))
        images = metrics.get("images")
        count = images["test"] if isinstance(images, dict) else images
        if (
            count
            and count < HANDFUL
            and (score := self.scores.get(metrics["classifier"])) is not None
        ):
            rough = f"These figures are rough, as they rest on {counted(count, 'test image')}"
            span = task.interval(score, count)
            yield rough + (
                ": {:.0%} could as well be {:.0%} to {:.0%}.".format(score, *span) if span else "."
            )

    def against_random(self, key: str) -> str | None:
        """Says if a head does "no better" than a random layer, or is "not clearly better"."""
        if key not in self.random or not METHODS[self.metrics["method"]].has_concepts:
            return None
        ours, theirs, images = self.scores[key], self.random[key], self.metrics["images"]["test"]
        if ours <= theirs:
            return "no better"
        noise = math.sqrt((ours * (1 - ours) + theirs * (1 - theirs)) / images)
        is_close = self.task.interval(ours, images) and ours - theirs < _STANDARD_ERRORS * noise
        return "not clearly better" if is_close else None

    def confusions(self) -> Iterator[str]:
        """The classes that need another concept, and the group that fares worst."""
        for pair in self.metrics.get("confused_pairs", ())[:_MOST_PAIRS]:
            yield (
                f"{in_words(pair['classes'])} are taken for each other in {pair['images']:,} "
                "images, and no concept tells them apart. Add one that does."
            )
        if worst := self.metrics.get("worst_group"):
            size = counted(worst["images"], "test image")
            yield f"The worst group is {worst['group']}: {worst['accuracy']:.1%} right, on {size}."

    def plot(self, path: Path) -> None:
        """The score against NEC, beside any baselines."""
        curves = [(self.metrics.get("method", "sparse head"), self.scores, BLUE)]
        curves += [("random CBL", self.random, ORANGE)] * bool(self.random)
        with drawing(path) as axes:
            for name, scores, colour in curves:
                necs = [nec for nec in self.necs if nec in scores]
                axes.plot([*map(int, necs)], [scores[n] for n in necs], "o-", c=colour, label=name)
            if self.probe is not None:
                axes.axhline(self.probe, c=GREY, ls="--", label="dense probe")
            ticks = [*map(int, self.necs)]
            axes.set(title=self.title, xlabel="NEC (non-zero weights per class)", xticks=ticks)
            percent_axis(axes.yaxis)

    @property
    def _reached(self) -> list[int]:
        return [int(key) for key in self.scores if key.isdecimal()]

    @property
    def _has_default_targets(self) -> bool:
        return are_default([*self._reached, *self.metrics.get("unreached", ())])

    @property
    def _main_phrase(self) -> str:
        key = self.metrics["classifier"]
        return f"at NEC {key}" if key.isdecimal() else f"from the {self.metrics['titles'][key]}"

    def _cause(self, nec: int) -> str:
        count = self.metrics.get("concepts", {}).get("count")
        if count is not None and count < nec:
            return f"there are only {counted(count, 'concept')}"
        return "even under the weakest penalty tried, the classes use fewer concepts than that"

    def _nec_grid(self) -> Grid:
        metrics, score, heads = self.metrics, self.task.score, self.metrics.get("heads", {})
        columns = {
            metrics.get("method", "accuracy") if name == score else MEASURES[name].title: (
                name,
                {key: found[name] for key, found in metrics["by_classifier"].items()},
            )
            for name in self.task.compared
        }
        columns |= {"random CBL": (score, self.random)} if self.random else {}
        of_solver, rows = ["λ", "kkt"] * bool(heads), []  # a test on another store has none
        for nec in self.necs:
            cells = [
                _figure(name, found.get(nec), "not reached") for name, found in columns.values()
            ]
            if head := heads.get(nec):
                flag = "" if head["converged"] else " (not converged)"
                cells += [f"{head['lam']:.2e}", f"{head['kkt']:.2g}{flag}"]
            rows.append([nec, *cells])
        if metrics["anec_avg"] is not None and len(rows) > 1:
            means = (
                _figure(
                    name, fmean(found[n] for n in self.necs) if {*self.necs} <= {*found} else None
                )
                for name, found in columns.values()
            )
            rows.append(["mean", *means])
        for key in [key for key in self.scores if not key.isdecimal()]:
            rows.append(
                [key, *(_figure(name, found.get(key), "") for name, found in columns.values())]
            )
        header = ["NEC", *columns, *of_solver]
        return Grid(self.title, header, [row + [""] * (len(header) - len(row)) for row in rows])

    def _notes(self) -> Iterator[str]:
        metrics, task, key = self.metrics, self.task, self.metrics["classifier"]
        names = [name for name in OF_DECISIONS if name not in task.compared]
        if found := facts(MEASURES, metrics, names):
            at = self._main_phrase[0].upper() + self._main_phrase[1:]
            yield f"{at}: " + ", ".join(f"{fact.title} {fact.value}" for fact in found)
        if self.probe is not None:
            yield f"Dense probe on the same features: {_figure(task.score, self.probe)}"
        if search := metrics.get("search"):
            level = search["level"]
            yield (
                f"KL weight {metrics['kl_weights'][level]:.3g} leaves "
                f"{metrics['val'][f'active_{level}']:.1%} of the {level} level active on validation"
            )
        if how := self.against_random(key):
            ours, theirs = (task.score_text(each[key]) for each in (self.scores, self.random))
            yield (
                f"This run is {how} than a random concept layer ({ours} against {theirs} at NEC "
                f"{key}, on {metrics['images']['test']:,} test images), so its {task.score_name} "
                "is no evidence that its concepts mean anything."
            )
        yield from self.confusions()
        yield from self._on_concepts()

    def _on_concepts(self) -> Iterator[str]:
        metrics, concepts = self.metrics, self.metrics.get("concepts", {})
        if concepts.get("val_auc") is not None:
            source, images = metrics.get("label_source"), metrics["images"].get("val")
            labels = _LABELS.get(source or "", "the labels that it learnt from")
            count = "the" if images is None else f"{images:,}"
            yield (
                f"{concepts['count']} concepts; agreement with {labels}, on {count} validation "
                f"images: mean AUC {concepts['val_auc']:.3f}, average precision "
                f"{concepts['val_average_precision']:.3f}"
            ) + ". That does not show that they are true" * (source in _LABELS)
        if judged := metrics.get("faithfulness"):
            count, images = judged["concepts"], judged["images"]
            yield f"Against true labels of {count:,} concepts in {images:,} test images:"
            yield from (f"  {fact.title}: {fact.value}" for fact in facts(FAITHFULNESS, judged))


def with_warnings(metrics: Json, warnings: Iterable[str]) -> Json:
    """`metrics` for the page, with warnings. As it may be shared, paths lose their folders."""
    return metrics | {"warnings": list(dict.fromkeys(_FOLDERS.sub("", text) for text in warnings))}


def label_grid(labels: list[Json], task: Task, phrase: str) -> Grid:
    """Each class's or label's figures. `phrase` says whose they are, as in "at NEC 5"."""
    titles = {"auroc": "AUROC", "average_precision": "AP", "threshold": "threshold"}
    titles |= {"precision": "precision", "recall": "recall", "f1": "F1"}
    known = {name: [row[name] for row in labels if row[name] is not None] for name in titles}
    names = [name for name in titles if known[name]]
    rows = [
        [str(row["label"]), f"{row['positives']:,}", *(_figure(name, row[name]) for name in names)]
        for row in labels
    ]
    means = ("" if name == "threshold" else _figure(name, fmean(known[name])) for name in names)
    rows.append([f"mean of {len(rows):,}", "", *means])
    title = f"Each {task.noun} {phrase}" + ", by thresholds from validation" * (
        "threshold" in names
    )
    return Grid(title, [task.noun, "positives", *map(titles.__getitem__, names)], rows)


def attribute_grid(attributes: Json) -> Grid:
    """Each group of concepts, or lone concept, against its true labels."""

    def figures(row: Json) -> list[str]:
        return [_figure(key, row[key]) for key in ("accuracy", "macro_f1")]

    rows = [
        [row["name"], str(row["values"]), f"{row['labelled']:,}", *figures(row)]
        for row in attributes["each"]
    ]
    rows.append([f"mean of {len(rows):,}", "", "", *figures(attributes)])
    header = ["attribute", "values", "labelled", "accuracy", "macro F1"]
    return Grid("Concepts against their true labels, on the test split", header, rows)


def plot_search(search: Json, path: Path) -> None:
    """The KL weights that were tried on the way to a share of active concepts."""
    tried = sorted((point["active"], point["accuracy"]) for point in search["tried"])
    with drawing(path) as axes:
        axes.plot(*zip(*tried, strict=True), "o-", c=BLUE, label="validation")
        axes.axvline(search["wanted"], c=GREY, ls="--", label="asked for")
        axes.set(xlabel="Share of active concepts", ylabel="Accuracy")
        percent_axis(axes.xaxis)
        percent_axis(axes.yaxis)


def _figure(key: str, value: float | None, otherwise: str = "–") -> str:
    if value is None:
        return otherwise
    return f"{value:.3f}" if key in ("auroc", "average_precision", "threshold") else f"{value:.2%}"
