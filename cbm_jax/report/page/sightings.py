"""For each image and concept on the page: its true label, and where the model places it."""

from typing import cast

import numpy as np

from cbm_jax.analyses.faithfulness import true_values
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.data.origin import Json
from cbm_jax.models.located import UNPLACED, LocatedModel
from cbm_jax.report.page.replay import packed
from cbm_jax.report.survey import Survey


def sightings(survey: Survey, rows: np.ndarray) -> Json:
    """Tables of images × concepts, with a byte in each cell: the true labels, and the places."""
    tables: Json = {"truth": None, "places": None}
    if (truth := true_values(survey.model, survey.test.with_(rows=rows))) is not None:
        coarse = len(survey.concepts) - truth.shape[1]  # those of a gated model's whole image
        truth = np.pad(truth, ((0, 0), (coarse, 0)), constant_values=MISSING)
        tables["truth"] = packed(np.where(truth == MISSING, -1, truth), "i1")
    if survey.model.can_locate:
        points, unplaced = places(survey, rows)
        percents = np.round(100 * points)
        percents[unplaced > 0] = -unplaced[unplaced > 0, None]  # the cause stands in their place
        tables["places"] = {"percents": packed(percents, "i1"), "causes": UNPLACED}
    return tables


def numbers_per_image(survey: Survey) -> int:
    """The room that the tables take, in float32 numbers."""
    tables = (survey.test.true_labels is not None) + 2 * survey.model.can_locate
    return tables * len(survey.concepts) // 4


def places(survey: Survey, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each image and concept a point, and a position in `UNPLACED` that says if it holds."""
    return cast(LocatedModel, survey.model).places(survey.test.with_(rows=rows))
