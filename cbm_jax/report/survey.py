"""One pass over the test images, for the page and the figures: predictions and top examples."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from cbm_jax.analyses.evaluation import concept_columns
from cbm_jax.analyses.faithfulness import true_columns
from cbm_jax.data.data import ConceptData
from cbm_jax.data.grid import patch_corners
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError
from cbm_jax.methods import METHODS
from cbm_jax.models.base import Classifier, Model
from cbm_jax.models.results import ConceptColumns
from cbm_jax.models.sparse_parts import decide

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
    """A tested model. Its classifiers go by a key: `"5"`, `"dense"`, `"high"` or `"low"`."""

    model: Model
    metrics: Json  # as in `metrics.json`
    test: ConceptData

    @cached_property
    def concepts(self) -> list[str]:
        return self.model.all_concepts

    @cached_property
    def classifiers(self) -> dict[str, Classifier]:
        return self.model.classifiers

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
                classes[at] = decide(logits[key], self.classifiers[key].thresholds)
            rows = np.broadcast_to(self.test.rows[at, None], scores.shape)
            columns = zip(*kept, Examples(scores, rows, patches), strict=True)
            kept = [Examples(*map(np.concatenate, columns)).best()]
        return Findings(predicted, kept[0])

    def arguments(self, key: str, rows: np.ndarray) -> dict[str, Any]:
        """What makes the model's methods decide on these rows by the classifier `key`."""
        return self.model.arguments(self.test.with_(rows=rows), key)

    def by_use(self, key: str) -> np.ndarray:
        """All concepts, those first that have most weight in `key`, then in the others."""
        use = {k: np.zeros(len(self.concepts)) for k in self.classifiers}
        for k, classifier in self.classifiers.items():
            weight, first = classifier.linear.weight, classifier.first
            use[k][first : first + weight.shape[1]] = abs(weight).sum(axis=0)
        return np.lexsort((-np.sum([*use.values()], axis=0), -use[key]))

    @property
    def grid(self) -> int | None:
        """How many patches lie along a side of an image, if the model reads patches."""
        if layout := self.model.provenance.origin.patches:
            return layout["grid"]
        if any(each.gate_draws and each.gate_draws[1] > 1 for each in self.classifiers.values()):
            raise CbmError(
                "The report shows patches on a square grid, and the model's are not one."
            )
        return None

    def patch_corners(self, size: tuple[int, int], grid: int | None = None) -> np.ndarray:
        """In a picture of `size`; by default, those of the model's own grid."""
        frame = self.model.provenance.origin.backbone.get("frame", "whole")
        return patch_corners(size, grid or self.grid or 1, frame)
