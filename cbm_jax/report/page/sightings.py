"""For each image and concept on the page: its true label, and where the model places it.

Each is a table of images × concepts in whole percents, with -1 where nothing is known.
"""

import numpy as np

from cbm_jax.analyses.faithfulness import true_values
from cbm_jax.data.concept_labels import MISSING
from cbm_jax.report.page.replay import packed
from cbm_jax.report.survey import Survey

_LOCATED_AT_ONCE = 32


def sightings(survey: Survey, rows: np.ndarray) -> dict[str, str]:
    tables = {}
    if (truth := true_values(survey.model, survey.test.with_(rows=rows))) is not None:
        coarse = len(survey.concepts) - truth.shape[1]  # those of a gated model's whole image
        truth = np.pad(truth, ((0, 0), (coarse, 0)), constant_values=MISSING)
        tables["truth"] = np.where(truth == MISSING, np.nan, truth)
    if survey.model.can_locate:
        tables["x"], tables["y"] = np.moveaxis(places(survey, rows), -1, 0)
    return {
        name: packed(np.nan_to_num(np.round(100 * table), nan=-1), "i1")
        for name, table in tables.items()
    }


def numbers_per_image(survey: Survey) -> int:
    """The room that the tables take, in float32 numbers."""
    tables = (survey.test.true_labels is not None) + 2 * survey.model.can_locate
    return tables * len(survey.concepts) // 4


def places(survey: Survey, rows: np.ndarray) -> np.ndarray:
    """Images × concepts × (x, y), with NaN for a concept that the model cannot place."""
    batches = np.split(rows, range(_LOCATED_AT_ONCE, len(rows), _LOCATED_AT_ONCE))
    found = (survey.model.locate(survey.test.with_(rows=batch)) for batch in batches)
    return np.concatenate([np.where(each.placed[..., None], each.points, np.nan) for each in found])
