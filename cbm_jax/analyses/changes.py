"""What a change broke: the classes and the test images on which a new model is worse."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # loads its slow `stats` on first use
import xxhash
from rich.console import Group, RenderableType
from rich.text import Text

from cbm_jax.analyses.evaluation import known_to, model_and_test, positions_among
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.splits import Splits
from cbm_jax.drawing import Grid, percent, sentences
from cbm_jax.errors import CbmError, counted, some
from cbm_jax.models.model import Model, Nec

_MOST_SHOWN = 20
_REASONS = 3


@dataclass(frozen=True, kw_only=True)
class Changes:
    """The result of `diff`. `rich.print` shows it as `cbm diff` does.

    Attributes:
        images: how many were compared. Both models are tested on them, and the old has their class.
        accuracy: of the `"old"` and the `"new"` model on those. With several labels an image, it
            is over the known pairs of an image and a label that the old model has.
        fixed: how many images have a decision that was wrong and is now right.
        p_value: of the sign test, that an image is as likely to be fixed as to get worse.
        added: the `"classes"` and the `"concepts"` that only the new model has.
        removed: likewise, those that only the old one has.
        worse_classes: each `class` of whose `images` the new model finds fewer (`old_recall`,
            `new_recall`), or whose F1 fell (`old_f1`, `new_f1`), and the class that most of its
            lost images `went_to`. The largest loss is first.
        new_classes: each added `class`, with its test `images` and the new model's `recall`.
        worse_images: each `image` with a decision that was right and is now wrong. It has the
            classes that are `true`, those of the `old` and the `new` model, and the new `reasons`.
    """

    images: int
    accuracy: dict[str, float]
    fixed: int
    p_value: float
    added: dict[str, list[Any]]
    removed: dict[str, list[Any]]
    worse_classes: list[Json]
    new_classes: list[Json]
    worse_images: list[Json]

    def to_json(self) -> Json:
        return asdict(self)

    def __rich__(self) -> Group:
        old, new = map(percent, self.accuracy.values())
        lines = [
            f"On {counted(self.images, 'test image')}, the accuracy went from {old} to {new}.",
            f"{len(self.worse_images):,} got worse and {self.fixed:,} got better "
            f"(sign test: p = {self.p_value:.2g}).",
        ]
        for verb, names in {"Added": self.added, "Removed": self.removed}.items():
            lines += [f"{verb} {kind}: {some(each)}." for kind, each in names.items() if each]
        titled = {"Classes that got worse": self.worse_classes, "Added classes": self.new_classes}
        parts: list[RenderableType] = [sentences(lines)]
        parts += [_table(title, rows) for title, rows in titled.items() if rows]
        if self.worse_images:
            parts.append(Text(_title("Images that got worse", self.worse_images), "bold"))
        for row in self.worse_images[:_MOST_SHOWN]:
            old, new, reasons = (_cell(row[key]) for key in ("old", "new", "reasons"))
            parts.append(sentences([row["image"], f"  {old} → {new}: {reasons}"]))
        return Group(*parts)


def _table(title: str, rows: list[Json]) -> Grid:
    header = [key.replace("_", " ").replace("f1", "F1") for key in rows[0]]
    cells = [[*map(_cell, row.values())] for row in rows[:_MOST_SHOWN]]
    return Grid(_title(title, rows), header, cells)


def _title(title: str, rows: list[Json]) -> str:
    return f"\n{title}" + f": the first {_MOST_SHOWN} of {len(rows):,}" * (len(rows) > _MOST_SHOWN)


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return f"{value:.1%}" if isinstance(value, float) else "" if value is None else str(value)


def diff(
    old: str | Path | Model,
    new: str | Path | Model,
    data: ConceptData | Splits | None = None,
    *,
    nec: Nec = None,
    store: str | Path | None = None,
) -> Changes:
    """List the classes and the test images on which a new model is worse than an old one.

    The two may differ in their classes, their concepts and their method.

    Args:
        old: a model, or a run's folder.
        new: likewise.
        data: test examples, which neither was trained on. Two runs need none: they are compared on
            the images that are in the test splits of both, by the new run's labels.
        nec: the head of both; by default each one's own.
        store: where the runs' store is, if it has moved.

    Examples:
        >>> blind = cbm.ban(model, ["red wings"], data=train)
        >>> changes = cbm.diff(model, blind, test)
        >>> changes.removed["concepts"], changes.worse_classes[0]["class"]
        (['red wings'], 'magpie')
    """
    (before, old_test), (after, test) = (model_and_test(at, data, store) for at in (old, new))
    test.task.require(before.task, "the old model")
    classes = list(dict.fromkeys([*test.classes, *after.classes, *before.classes]))
    test = test.with_classes(classes, "the new model")
    old_rows = _rows_in(old_test, test) if data is None else test.rows
    is_shared = (old_rows >= 0) & np.isin(test.rows, known_to(test, before.classes).rows)
    if not is_shared.any():
        raise CbmError(
            "The two runs have no test image in common. Give both the same test split, or give "
            "cbm_jax.diff test `data` that neither was trained on."
        )
    shared, everywhere = test[is_shared], _decisions(after, test, nec, classes)
    was = _decisions(before, old_test.with_(rows=old_rows[is_shared]), nec, classes)
    now, y = everywhere[is_shared], shared.encoded_labels

    is_judged = (y != MISSING) & (was != MISSING)
    was_right, is_right = is_judged & (was == y), is_judged & (now == y)
    worse, better = (
        np.flatnonzero((first & ~second).reshape(len(y), -1).any(axis=1))
        for first, second in ((was_right, is_right), (is_right, was_right))
    )
    images = _worse_images(after, nec, shared, was, now, worse) if len(worse) else []
    changed = len(worse) + len(better)
    added, scores = _only_in(after, before), _by_class(test, everywhere)
    return Changes(
        images=len(shared),
        accuracy={
            "old": float(was_right.sum() / is_judged.sum()),
            "new": float(is_right.sum() / is_judged.sum()),
        },
        fixed=len(better),
        p_value=float(scipy.stats.binomtest(len(worse), changed).pvalue) if changed else 1.0,
        added=added,
        removed=_only_in(before, after),
        worse_classes=_worse_classes(_by_class(shared, was), _by_class(shared, now), images),
        new_classes=[
            {"class": name, "images": scores[name][0], "recall": scores[name][1]}
            for name in added["classes"]
            if name in scores
        ],
        worse_images=images,
    )


def _rows_in(old: ConceptData, new: ConceptData) -> np.ndarray:
    """For each new example its row in the old data, or -1."""

    def pictures(data: ConceptData) -> list[Hashable]:
        assert data.gallery  # a run's data is a store's
        return [*map(data.gallery.fingerprint, data.rows.tolist())]

    def contents(data: ConceptData) -> list[Hashable]:
        array = next(iter(data.sources.values()))
        return [xxhash.xxh3_128_digest(array[row].tobytes()) for row in data.rows]

    for identities in (pictures, contents):  # the second is for stores of imported arrays
        row_of = dict(zip(identities(old), old.rows, strict=True))
        rows = np.array([row_of.get(identity, -1) for identity in identities(new)])
        if (rows >= 0).any():
            break
    return rows


def _decisions(model: Model, data: ConceptData, nec: Nec, classes: list[Any]) -> np.ndarray:
    """In the form of encoded labels of `classes`. Those that the model lacks are `MISSING`."""
    thresholds = model.calibration(model.classifier_key(nec)).thresholds
    decided = model.task.decide(model.logits(data, nec) - thresholds)
    return model.task.reindexed(decided, positions_among(model.classes, classes), len(classes))


def _only_in(model: Model, other: Model) -> dict[str, list[Any]]:
    pairs = {
        "classes": (model.classes, other.classes),
        "concepts": (model.concepts, other.concepts),
    }
    return {
        kind: np.array(own, object)[positions_among(own, others) < 0].tolist()
        for kind, (own, others) in pairs.items()
    }


def _by_class(data: ConceptData, decided: np.ndarray) -> dict[Any, tuple[int, float, float]]:
    """The images, the recall and the F1 of each class that has images."""
    decided = np.where(data.encoded_labels == MISSING, MISSING, decided)
    true, said = data.class_members(), data.task.members(decided, len(data.classes))
    counts = (each.sum(axis=0).tolist() for each in (true, said, true * said))
    return {
        name: (images, hits / images, 2 * hits / (images + claims))
        for name, images, claims, hits in zip(data.classes, *counts, strict=True)
        if images
    }


def _worse_classes(before: Json, after: Json, worse_images: list[Json]) -> list[Json]:
    rows = []
    for name, (images, old_recall, old_f1) in before.items():
        _, new_recall, new_f1 = after[name]
        if new_recall < old_recall or new_f1 < old_f1:
            lost = [row for row in worse_images if name in row["true"] and name not in row["new"]]
            rivals = Counter(each for row in lost for each in row["new"] if each not in row["true"])
            rows.append(
                {"class": name, "images": images}
                | {"old_recall": old_recall, "new_recall": new_recall}
                | {"old_f1": old_f1, "new_f1": new_f1}
                | {"went_to": max(rivals, key=rivals.__getitem__, default=None)}
            )
    return sorted(
        rows, key=lambda row: (row["new_recall"] - row["old_recall"], row["new_f1"] - row["old_f1"])
    )


def _worse_images(
    model: Model, nec: Nec, data: ConceptData, was: np.ndarray, now: np.ndarray, worse: np.ndarray
) -> list[Json]:
    def names(encoded: np.ndarray) -> list[Any]:
        return [data.classes[i] for i in data.task.members(encoded, len(data.classes)).indices]

    rows = []
    for at, explanation in zip(worse, model.explain(data[worse], nec, _REASONS), strict=True):
        true, old, new = names(data[at].encoded_labels), names(was[[at]]), names(now[[at]])
        broken = {None} | (({*old} ^ {*new}) & ({*true} ^ {*new}))
        decisions = [why for why, _ in explanation.itemised() if why.subject in broken]
        reasons = [reason.text for why in decisions for reason in why.reasons]
        name = data.image_name(int(data.rows[at]))
        rows.append({"image": name, "true": true, "old": old, "new": new, "reasons": reasons})
    return rows
