"""A fitted concept bottleneck model: predict, explain, save and load."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cbm_jax.data import run_folder
from cbm_jax.data.entry import Record
from cbm_jax.data.files import reading_saved
from cbm_jax.data.table import Moments, Table
from cbm_jax.errors import CbmError, some
from cbm_jax.metrics.anec import accuracies, default_nec
from cbm_jax.models.concept_layer import ConceptLayer
from cbm_jax.models.explanation import Explanation, explain_scores
from cbm_jax.solver.head import Head


class ConceptModel:
    """A concept layer and a sparse head for each NEC. Get one from `cbm_jax.load`.

    Every method takes a matrix of backbone features, with a row for each image, and uses the head
    at NEC 5 unless told otherwise (or the nearest, in a run that has none at 5).

    Attributes:
        concepts: the names of the concept layer's outputs.
        classes: the labels, in the order of the logits.
        heads: by NEC. They take `concept_scores`.
    """

    def __init__(
        self,
        layer: ConceptLayer,
        moments: Moments,
        heads: dict[int, Head],
        concepts: list[str],
        classes: list[Any],
    ) -> None:
        self._layer = layer
        self._moments = moments
        self.concepts = concepts
        self.classes = classes
        self.heads = {nec: replace(head, classes=np.array(classes)) for nec, head in heads.items()}

    def __repr__(self) -> str:
        sizes = f"{len(self.concepts)} concepts, {len(self.classes)} classes"
        return f"ConceptModel({sizes}, NEC {list(self.heads)})"

    def concept_scores(self, features: Any) -> np.ndarray:
        """Concept logits, standardised by the training images' mean and deviation."""
        table = _scores(self, features)
        table.require_finite()
        return table.to_array()

    def logits(self, features: Any, nec: int | None = None) -> np.ndarray:
        return self._head(nec).logits(_scores(self, features))

    def predict(self, features: Any, nec: int | None = None) -> np.ndarray:
        return self._head(nec).predict(_scores(self, features))

    def explain(self, features: Any, nec: int | None = None, top: int = 5) -> list[Explanation]:
        """For each row, the predicted class and its `top` concepts."""
        if top < 0:
            raise CbmError(f"top must be at least 0, but is {top}.")
        head, scores = self._head(nec), self.concept_scores(features)
        return [explain_scores(row, head, self.concepts, top) for row in scores]

    def _head(self, nec: int | None) -> Head:
        if nec is not None and nec not in self.heads:
            raise CbmError(f"The model has no head at NEC {nec}, only at {some(self.heads, 20)}.")
        return self.heads[default_nec(self.heads) if nec is None else nec]


def _scores(model: ConceptModel, features: Any) -> Table:
    table = Table.of(features, "features")
    if table.width != model._layer.features:
        raise CbmError(
            f"features has {table.width} columns, and the model takes {model._layer.features}. "
            "Use the backbone that it was trained on."
        )
    return table.then(model._layer.as_step()).then(model._moments.standardizer())


def model_accuracies(model: ConceptModel, features: Table, y: np.ndarray) -> dict[int, float]:
    """By NEC. `y` holds indices into the classes, as two classes may share a name."""
    indices = np.arange(len(model.classes))
    heads = {nec: replace(head, classes=indices) for nec, head in model.heads.items()}
    return accuracies(heads, _scores(model, features), y)


def save(model: ConceptModel, path: Path, record: Record) -> None:
    """Write a run. `record` holds whatever else `run.json` is to say."""
    heads = {str(nec): head for nec, head in model.heads.items()}
    description = {
        "concepts": model.concepts,
        "classes": model.classes,
        "heads": {nec: h.evidence() | {"variant": h.variant} for nec, h in heads.items()},
    }
    arrays = {
        "layer": model._layer.arrays(),
        "moments": model._moments._asdict(),
        "heads": {nec: {"weight": h.weight, "bias": h.bias} for nec, h in heads.items()},
    }
    run_folder.write_run(path, record | {"model": description}, arrays)


def load(run: str | Path) -> ConceptModel:
    """The model in a run's folder. Needs neither the store nor PyTorch."""
    path = Path(run)
    record = run_folder.read_record(path)
    with reading_saved(path / "run.json"):
        model, arrays = record["model"], run_folder.read_arrays(path, record)
        heads = {
            int(nec): Head(
                **arrays["heads"][nec],
                **facts | {"variant": tuple(facts["variant"])},
                classes=np.array(model["classes"]),
            )
            for nec, facts in model["heads"].items()
        }
        layer, moments = ConceptLayer(**arrays["layer"]), Moments(**arrays["moments"])
        return ConceptModel(layer, moments, heads, model["concepts"], model["classes"])
