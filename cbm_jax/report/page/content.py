"""The data that the page's scripts read. The budgets add up to under 25 MB."""

from collections.abc import Iterator

import numpy as np

from cbm_jax.analyses.faithfulness import true_values
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.methods.labelled import RARE
from cbm_jax.models.model import Model
from cbm_jax.models.records import UNPLACED
from cbm_jax.report.page import outcomes, replay
from cbm_jax.report.page.album import Album
from cbm_jax.report.page.concepts import concept_content
from cbm_jax.report.page.names import class_titles, image_titles
from cbm_jax.report.survey import Survey
from cbm_jax.tasks.explanation import UNFAMILIAR

MOST_IMAGES = 500
MODEL_NUMBERS = 1_200_000  # a number takes 16/3 bytes
IMAGE_NUMBERS = 900_000
PICTURE_BYTES = 9_000_000
_SIDE = 320
_FEW_OF_A_CLASS = 10


def page_content(survey: Survey, audit: Json | None) -> Json:
    model, test, replayed = survey.model, survey.test, replay.replayable(survey, MODEL_NUMBERS)
    tables = (test.true_labels is not None) + 2 * model.can_locate  # with a byte in each cell
    per_image = replay.numbers_per_image(survey, replayed) + tables * len(survey.concepts) // 4
    chosen = outcomes.spread(survey, min(MOST_IMAGES, max(1, IMAGE_NUMBERS // max(1, per_image))))
    rows = test.rows[chosen]
    album = Album(test.gallery, PICTURE_BYTES)
    all_pictured = album.add(rows.tolist(), _SIDE)
    concepts = concept_content(survey, audit, album)
    grid, names = survey.grid, image_titles([test.image_name(row) for row in rows.tolist()])
    y = test.encoded_labels[chosen]
    unknown = [np.flatnonzero(row == MISSING).tolist() for row in y]
    facts = zip(rows.tolist(), names, outcomes.as_lists(survey, y), unknown, strict=True)
    return {
        "metrics": survey.metrics,
        **model_content(model),
        "classSizes": test.class_members().sum(axis=0).tolist(),
        "concepts": concepts,
        "main": survey.main,
        "heads": [
            {
                **replay.classifier(model, key, key in replayed),
                "recorded": None if key in replayed else replay.recorded(survey, key, rows),
                "predicted": outcomes.as_lists(survey, predicted[chosen]),
                **outcomes.tallies(survey, predicted),
            }
            for key, predicted in survey.findings.predicted.items()
        ],
        **replay.model_inputs(survey, rows, replayed),
        "shownWeights": replay.SHOWN_WEIGHTS,
        "grid": grid,
        "images": [dict(zip(("row", "id", "labels", "unknown"), f, strict=True)) for f in facts],
        "unfamiliar": {
            "images": model.familiarity and model.unfamiliar(test[chosen]).tolist(),
            "text": UNFAMILIAR,
        },
        **_sightings(survey, test[chosen]),
        "handful": _FEW_OF_A_CLASS,
        "rare": RARE,
        "pictures": {
            row: shown._asdict()
            | {"frame": grid and survey.patch_corners(shown.size, 1)[0].tolist()}
            for row, shown in album.pictures.items()
        },
        "pictureNotes": list(album.notes()),
        "imageNotes": list(_image_notes(len(rows), len(test.rows), all_pictured)),
    }


def model_content(model: Model) -> Json:
    """The names and the words that depend on no data."""
    return {
        "classes": class_titles(model.classes),
        "groups": [
            {"name": each.name, "members": each.positions(model.concepts), "values": each.values}
            for each in model.names.groups
        ],
        "hasProbabilities": model.has_probabilities,
        "scoreMeaning": model.wording.score,
        "task": {"noun": model.task.noun, "score": model.task.score},
    }


def _sightings(survey: Survey, data: ConceptData) -> Json:
    """Tables of images × concepts, with a byte in each cell: the true labels, and the places."""
    tables: Json = {"truth": None, "places": None}
    if (truth := true_values(survey.model, data)) is not None:
        others = len(survey.concepts) - truth.shape[1]  # those of its coarser classifiers
        truth = np.pad(truth, ((0, 0), (others, 0)), constant_values=MISSING)
        tables["truth"] = replay.packed(truth, "i1")
    if survey.model.can_locate and (places := survey.model.places(data)):
        points, unplaced = places
        percents = np.round(100 * points)
        percents[unplaced > 0] = -unplaced[unplaced > 0, None]  # the cause stands in their place
        tables["places"] = {"percents": replay.packed(percents, "i1"), "causes": UNPLACED}
    return tables


def _image_notes(shown: int, total: int, all_pictured: bool) -> Iterator[str]:
    if shown < total:
        yield (
            f"The page holds {shown:,} of the {total:,} test images, drawn evenly from each "
            "class's right and wrong decisions. So their share of mistakes is not the model's."
        )
    if not all_pictured:
        yield "To keep the page small, the last of these images are without their pictures."
