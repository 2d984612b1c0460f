"""The data that the page's scripts read. The budgets add up to under 25 MB."""

from collections.abc import Iterator

from cbm_jax.data.origin import Json
from cbm_jax.methods.labelled import RARE
from cbm_jax.models.base import Model
from cbm_jax.report.page import outcomes, replay, sightings
from cbm_jax.report.page.album import Album
from cbm_jax.report.page.concepts import concept_content
from cbm_jax.report.page.names import class_titles, head_phrase, image_titles
from cbm_jax.report.survey import Survey
from cbm_jax.report.tables import LEVEL_NAMES

MOST_IMAGES = 500
MODEL_NUMBERS = 1_200_000  # a number takes 16/3 bytes
IMAGE_NUMBERS = 900_000
PICTURE_BYTES = 9_000_000
_SIDE = 320
_FEW_OF_A_CLASS = 10
_TITLES = {"dense": "dense", **LEVEL_NAMES}


def page_content(survey: Survey, audit: Json | None) -> Json:
    model, test, replayed = survey.model, survey.test, replay.replayable(survey, MODEL_NUMBERS)
    per_image = replay.numbers_per_image(survey, replayed) + sightings.numbers_per_image(survey)
    chosen = outcomes.spread(survey, min(MOST_IMAGES, max(1, IMAGE_NUMBERS // max(1, per_image))))
    rows = test.rows[chosen]
    album = Album(test.gallery, PICTURE_BYTES)
    all_pictured = album.add(rows.tolist(), _SIDE)
    concepts = concept_content(survey, audit, album)
    grid, names = survey.grid, image_titles([test.image_name(row) for row in rows.tolist()])
    truths = outcomes.truths(test.encoded_labels[chosen])
    return {
        "metrics": survey.metrics,
        "classes": class_titles(model.classes),
        "classSizes": test.class_members().sum(axis=0).tolist(),
        "concepts": concepts,
        "groups": [
            {"name": name, "members": members, "values": values}
            for name, members, values in model.group_layout
        ],
        "hasProbabilities": model.has_probabilities,
        "scoreMeaning": _score_meaning(model),
        "main": survey.main,
        "heads": [
            {
                "key": key,
                "title": _TITLES.get(key, key).capitalize(),
                "phrase": head_phrase(key),
                "predicted": outcomes.as_lists(predicted[chosen]),
                **outcomes.tallies(survey, predicted),
                **replay.classifier(survey, key, rows, key in replayed),
            }
            for key, predicted in survey.findings.predicted.items()
        ],
        **replay.model_inputs(survey, rows, replayed),
        "shownWeights": replay.SHOWN_WEIGHTS,
        "grid": grid,
        "images": [
            {"row": row, "id": name, **truth}
            for row, name, truth in zip(rows.tolist(), names, truths, strict=True)
        ],
        **sightings.sightings(survey, rows),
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


def _score_meaning(model: Model) -> str:
    if not model.heads:
        return "A score is the similarity that the concept's gate lets through."
    if model.provenance.settings.get("head", {}).get("positive_evidence"):
        return "A score is 0 unless the model sees the concept."
    if model.can_locate:
        return "A score is positive if the model thinks that the concept is more likely than not."
    return "A score is 0 for the average training image, and higher the more the concept is seen."


def _image_notes(shown: int, total: int, all_pictured: bool) -> Iterator[str]:
    if shown < total:
        yield (
            f"The page holds {shown:,} of the {total:,} test images, drawn evenly from each "
            "class's right and wrong decisions. So their share of mistakes is not the model's."
        )
    if not all_pictured:
        yield "To keep the page small, the last of these images are without their pictures."
