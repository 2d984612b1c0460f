"""The family of models whose concept layer reads a grid of tokens, and can say where it looked."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from cbm_jax.data.limits import require_memory
from cbm_jax.models.batch import Batch
from cbm_jax.models.interventions import Interventions
from cbm_jax.models.records import UNPLACED, Locations
from cbm_jax.models.sparse.model import ConceptModel
from cbm_jax.nn.located import LocatedConceptLayer, peaks
from cbm_jax.reasons import Place, Reason
from cbm_jax.tasks.explanation import Explanation

_LEAST_SHARPNESS = 2.0  # a peak must hold twice the attention that a uniform map has there


@dataclass(frozen=True, kw_only=True)
class LocatedReason(Reason):
    """A reason with its place in the photo.

    Attributes:
        point: `(x, y)` as fractions of the upright photo, or `None` if it cannot be placed.
        unplaced: why it cannot be placed, if so.
        heat_map: the model's attention over the whole photo, row by row. It sums to 1.
    """

    point: tuple[float, float] | None
    unplaced: str | None
    heat_map: tuple[tuple[float, ...], ...] = field(repr=False)

    @property
    def place(self) -> Place:
        return Place(self.point, self.heat_map)

    def cells(self) -> dict[str, str]:
        cells, point = super().cells(), self.point and "{:.2f}, {:.2f}".format(*self.point)
        return {"probability": cells.pop("probability", ""), "x, y": point or "unplaced"} | cells

    def notes(self) -> Iterator[str]:
        if self.unplaced:
            yield f"“{self.concept}” cannot be placed: {self.unplaced}"
        yield from super().notes()


class _View(NamedTuple):
    """What the layer makes of some images, for each part."""

    maps: Any
    points: Any
    unplaced: Any  # a position in `UNPLACED`


class LocatedModel(ConceptModel):
    """A `ConceptModel` that takes grids of tokens, and can `locate` its concepts.

    Its methods take an array of images × rows × columns × features, as `embed` returns it. Each
    reason of `explain` is a `LocatedReason`, with its `point` and its `heat_map`.
    """

    kind = "located"
    can_locate = True
    layer_class = LocatedConceptLayer

    @property
    def parts(self) -> np.ndarray:
        """For each concept the number of its part. The concepts of a part share a map."""
        return self.arrays.layer.parts.get_value()

    def locate(self, features: Any) -> Locations:
        """A point and a heat map for every concept in every image.

        For example, with `found = model.locate(model.embed(["photo.jpg"]))`, the red wings are at
        `found.points[0, model.concepts.index("red wings")]`.
        """

        def of_batch(batch: Batch) -> Locations:
            maps, points, unplaced = (each[:, self.parts] for each in _look(batch))
            size = 8 * batch.where.stop * math.prod(maps.shape[1:])
            require_memory(size, "Keeping the maps of all these images", "Locate fewer at a time.")
            return Locations(points, maps, unplaced == 0)

        return self.compute(features, of_batch)

    def places(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        points, unplaced = self.compute(data, lambda batch: _look(batch)[1:])
        return points[:, self.parts], unplaced[:, self.parts]

    def elaborate(
        self, explanations: list[Explanation], batch: Batch, key: str, interventions: Interventions
    ) -> list[Explanation]:
        part_of = dict(zip(self.concepts, np.asarray(self.parts), strict=True))
        views = (_View(*one) for one in zip(*_look(batch), strict=True))
        return [
            explanation.map_reasons(partial(_placed, view=view, part_of=part_of))
            for explanation, view in zip(explanations, views, strict=True)
        ]


def _look(batch: Batch) -> _View:
    return batch.call(_view, batch.inputs["tokens"])


def _view(model: LocatedModel, logits: Any, tokens: Any) -> _View:
    points, sharpness = peaks(maps := jnp.exp(model.arrays.layer.attend(tokens).log_maps))
    is_of_part = model.parts[:, None] == jnp.arange(sharpness.shape[1])
    is_seen = (logits > 0).astype(float) @ is_of_part.astype(float) > 0
    return _View(maps, points, jnp.select([~is_seen, sharpness < _LEAST_SHARPNESS], [1, 2]))


def _placed(reason: Reason, view: _View, part_of: dict[str, int]) -> LocatedReason:
    part = part_of[reason.concept]
    (x, y), unplaced = view.points[part].tolist(), UNPLACED[view.unplaced[part]]
    return LocatedReason(
        **vars(reason),
        point=None if unplaced else (x, y),
        unplaced=unplaced,
        heat_map=tuple(map(tuple, view.maps[part].astype(float).round(5).tolist())),
    )
