"""One pass over the test images, for the page and the figures: predictions and top examples."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np

from cbm_jax.analyses.evaluation import concept_columns
from cbm_jax.analyses.faithfulness import true_columns
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.places import patch_corners
from cbm_jax.errors import CbmError
from cbm_jax.methods import METHODS
from cbm_jax.models.evaluation import ConceptColumns
from cbm_jax.models.model import Model
from cbm_jax.models.records import Classifier
from cbm_jax.report.results import Results

EXAMPLES = 5


class Examples(NamedTuple):
    """The test images that score highest for each concept. Each array is images × concepts."""

    score: np.ndarray
    row: np.ndarray  # in the arrays under the test data
    patch: np.ndarray  # the one that scored so, or -1 for the whole image

    def best(self) -> "Examples":
        """The highest few of each concept, in order."""
        count = min(EXAMPLES, len(self.score))
        top = np.argpartition(-self.score, count - 1, axis=0)[:count]
        order = np.argsort(-np.take_along_axis(self.score, top, 0), axis=0)
        return Examples(
            *(np.take_along_axis(a, np.take_along_axis(top, order, 0), 0) for a in self)
        )


class Findings(NamedTuple):
    predicted: dict[str, np.ndarray]  # by classifier: each image's class, or its labels as a mask
    examples: Examples


@dataclass(frozen=True, eq=False)
class Survey:
    """A tested model. Its classifiers go by their keys, such as `"5"`."""

    model: Model
    metrics: Json  # as in `metrics.json`
    test: ConceptData

    @cached_property
    def concepts(self) -> list[str]:
        return self.model.names.concepts

    @cached_property
    def classifiers(self) -> dict[str, Classifier]:
        return {
            key: each._replace(linear=jax.device_get(each.linear))
            for key, each in self.model.classifiers.items()
        }

    @property
    def results(self) -> Results:
        return Results(self.metrics)

    @property
    def main(self) -> str:
        """The classifier that `predict` uses when given all inputs and no NEC."""
        return self.model.classifier_key()

    @property
    def has_concepts(self) -> bool:
        """False for the baselines whose layer has no meaning."""
        method = METHODS.get(self.model.provenance.method)
        return method is None or method.has_concepts

    @cached_property
    def by_concept(self) -> ConceptColumns:
        return concept_columns(self.model, self.test) | true_columns(self.model, self.test)

    @cached_property
    def findings(self) -> Findings:
        predicted = {key: np.zeros_like(self.test.encoded_labels) for key in self.classifiers}
        kept: list[Examples] = []
        for at, logits, scores, patches in self.model.scan(self.test):
            for key, classes in predicted.items():
                margins = logits[key] - self.model.calibration(key).thresholds
                classes[at] = self.model.task.decide(margins)
            rows = np.broadcast_to(self.test.rows[at, None], scores.shape)
            columns = zip(*kept, Examples(scores, rows, patches), strict=True)
            kept = [Examples(*map(np.concatenate, columns)).best()]
        return Findings(predicted, kept[0])

    def by_use(self, key: str) -> np.ndarray:
        """All concepts, those first that have most weight in `key`, then in the others."""
        use = {k: np.zeros(len(self.concepts)) for k in self.classifiers}
        for k, classifier in self.classifiers.items():
            use[k][classifier.columns] = abs(classifier.linear.weight).sum(axis=0)
        return np.lexsort((-np.sum([*use.values()], axis=0), -use[key]))

    @property
    def grid(self) -> int | None:
        """How many patches lie along a side of an image, if the model reads patches."""
        if layout := self.model.provenance.origin.patches:
            return layout["grid"]
        if self.model.input_shapes.get("patches", (1,))[0] != 1:
            raise CbmError(
                "The report shows patches on a square grid, and the model's are not one."
            )
        return None

    def patch_corners(self, size: tuple[int, int], grid: int | None = None) -> np.ndarray:
        """In a picture of `size`; by default, those of the model's own grid."""
        frame = self.model.provenance.origin.backbone.get("frame", "whole")
        return patch_corners(size, grid or self.grid or 1, frame)
