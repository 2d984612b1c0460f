"""What the page says of each concept: its measures, top images and the detector's boxes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from cbm_jax.data.origin import Json
from cbm_jax.data.places import Boxes
from cbm_jax.models.records import UNPLACED
from cbm_jax.report.page.album import Album
from cbm_jax.report.page.outcomes import as_lists
from cbm_jax.report.survey import EXAMPLES, Survey

_MOST_DETAILED = 5000
_MOST_BOXES = 4
_SIDE, _CROWDED_SIDE, _CROWD = 176, 96, 1200
_AUC = "how often an image labelled with it outscores one without; 0.5 is chance"
_MEASURES = {
    "true_auc": ("AUC, by true labels", "how often an image with it outscores one without"),
    "true_within_class_auc": ("AUC within a class, by true labels", "0.5 is chance"),
    "val_auc": ("AUC, validation", _AUC),
    "test_auc": ("AUC, test", "the same on the test images"),
    "val_average_precision": (
        "Average precision, validation",
        "1 if all images labelled with it come first when sorted by score",
    ),
    "val_fit": ("Fit, validation", "how closely it follows the image–text model; 1 is exactly"),
    "train_positives": ("Training images labelled with it", ""),
}
_AUDITED = {
    "class_variance": ("Variance due to the class", "near 1, the score is the class and no more"),
    "within_class_auc": ("AUC within a class", "among images of one class; 0.5 is chance"),
}


class Hit(NamedTuple):
    row: int
    score: float
    boxes: list[list[float]]  # each is (x0, y0, x1, y1), or a point (x, y)
    patch: int = -1
    unplaced: str | None = None  # why a model that places concepts has no point here


Strips = dict[str, list[Hit]]


def concept_content(survey: Survey, audit: Json | None, album: Album) -> Json:
    """What the page shows of each concept.

    The concepts with the most weight are the first to get pictures.
    """
    order = survey.by_use(survey.main)[:_MOST_DETAILED].tolist()
    boxes = dict(_detections(survey))
    strips = {
        k: {"top": _top_images(survey, k, boxes.get(k)), "detected": _best_boxes(boxes.get(k))}
        for k in order
    }
    rows = {k: [hit.row for hits in each.values() for hit in hits] for k, each in strips.items()}
    side = _CROWDED_SIDE if len(set().union(*rows.values())) > _CROWD else _SIDE
    pictured = next((at for at, k in enumerate(order) if not album.add(rows[k], side)), len(order))
    if survey.model.can_locate:
        strips = _with_places(survey, strips, album)
    named = sorted(set().union(*rows.values()))
    labels = dict(zip(named, as_lists(survey, survey.test.source_labels[named]), strict=True))
    audited = {row["concept"]: row for row in (audit or {}).get("concepts", [])}
    return {
        "names": survey.concepts,
        "measures": list(_measures(survey, audited)),
        "verdicts": [audited.get(name, {}).get("verdict") for name in survey.concepts],
        "examples": {
            k: {
                name: [_shown(survey, hit, album, labels) for hit in hits]
                for name, hits in each.items()
            }
            for k, each in strips.items()
        },
        "notes": list(_notes(survey, len(order), pictured)),
    }


def _with_places(survey: Survey, strips: dict[int, Strips], album: Album) -> dict[int, Strips]:
    """In a concept's top images, the model's own point stands in place of the detector's boxes."""
    tops = {hit.row for each in strips.values() for hit in each["top"]}
    rows = sorted(tops & album.pictures.keys())
    if not (places := rows and survey.model.places(survey.test.with_(rows=np.array(rows)))):
        return strips
    points, unplaced = places
    position = {row: at for at, row in enumerate(rows)}

    def pointed(hit: Hit, concept: int) -> Hit:
        if hit.row not in position:
            return hit
        cause = UNPLACED[unplaced[position[hit.row], concept]]
        boxes = [] if cause else [points[position[hit.row], concept].tolist()]
        return hit._replace(boxes=boxes, unplaced=cause)

    return {k: each | {"top": [pointed(h, k) for h in each["top"]]} for k, each in strips.items()}


def _notes(survey: Survey, detailed: int, pictured: int) -> Iterator[str]:
    of_all = f"of the {len(survey.concepts):,} concepts, those with the most weight"
    if detailed < len(survey.concepts):
        yield f"To keep the page small, top images are listed for {detailed:,} {of_all}."
    if pictured < detailed:
        yield f"To keep the page small, it holds the pictures of {pictured:,} {of_all}."
    if survey.model.provenance.detector and not survey.test.detections:
        yield "The store no longer holds the run's concept labels, so there are no boxes."


def _measures(survey: Survey, audited: dict[str, Json]) -> Iterator[Json]:
    held = survey.by_concept
    if survey.model.provenance.label_source == "given" and "true_auc" in held:
        held = {key: values for key, values in held.items() if key != "test_auc"}  # the same twice
    coarse = [None] * (len(survey.concepts) - len(survey.model.concepts))  # they have no measures
    columns = {key: [*coarse, *held[key]] for key in _MEASURES if key in held}
    if audited:
        columns |= {k: [audited.get(name, {}).get(k) for name in survey.concepts] for k in _AUDITED}
    for key, values in columns.items():
        title, meaning = (_MEASURES | _AUDITED)[key]
        yield {
            "key": key,
            "title": title,
            "meaning": meaning,
            "digits": 0 if key == "train_positives" else 3,
            "values": [value and round(value, 3) for value in values],
        }


def _detections(survey: Survey) -> Iterator[tuple[int, Boxes]]:
    """Each concept's boxes above the run's threshold, the best first."""
    annotations, provenance = survey.test.detections, survey.model.provenance
    if annotations is None or provenance.detector is None:
        return
    if (boxes := annotations.boxes(provenance.label_threshold)) is None:
        return
    boxes = boxes.take(np.lexsort((-boxes.score, boxes.concept)))
    asked = {name: at for at, name in enumerate(annotations.names)}
    starts = np.searchsorted(boxes.concept, np.arange(len(asked) + 1))
    for k, name in enumerate(survey.concepts):
        if (at := asked.get(name)) is not None:
            yield k, boxes.take(slice(starts[at], starts[at + 1]))


def _top_images(survey: Survey, concept: int, boxes: Boxes | None) -> list[Hit]:
    columns = (column[:, concept].tolist() for column in survey.findings.examples)
    return [
        Hit(row, score, _corners(boxes, row), patch)
        for score, row, patch in zip(*columns, strict=True)
    ]


def _best_boxes(boxes: Boxes | None) -> list[Hit]:
    if boxes is None:
        return []
    firsts = np.sort(np.unique(boxes.row, return_index=True)[1])[:EXAMPLES]
    best = boxes.take(firsts)
    columns = zip(best.row.tolist(), best.score.tolist(), best.corners.tolist(), strict=True)
    return [Hit(row, score, [corners]) for row, score, corners in columns]


def _corners(boxes: Boxes | None, row: int) -> list[list[float]]:
    return [] if boxes is None else boxes.corners[boxes.row == row][:_MOST_BOXES].tolist()


def _shown(survey: Survey, hit: Hit, album: Album, labels: dict[int, list[int]]) -> list:
    """Row, classes, score, boxes and any cause of no point: a list, as there can be 50,000."""
    boxes = []
    if picture := album.pictures.get(hit.row):
        corners = hit.boxes if hit.patch < 0 else [survey.patch_corners(picture.size)[hit.patch]]
        boxes = np.round(corners, 3).tolist()
    return [hit.row, labels[hit.row], round(hit.score, 2), boxes, *filter(None, [hit.unplaced])]
