"""Telling whether an image is like those that a model was trained on."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cbm_jax.data.data import ConceptData

UNFAMILIAR_SHARE = 0.05
_MOST_JUDGED = 5000


class Familiarity(NamedTuple):
    """An image is unfamiliar if its features are far, by cosine, from the mean of every class.

    Attributes:
        centres: classes × features, the direction of each class's mean.
        cutoff: the cosine below which 5% of the model's own images fall.
    """

    centres: Any
    cutoff: Any

    @classmethod
    def of(cls, train: ConceptData, val: ConceptData, field: str) -> "Familiarity":
        """The cutoff is from the validation images, and the training images held out in turn."""
        members = train.class_members()
        sums: Any = sum(members[at].T @ rows for at, rows in _unit_vectors(train, field))
        centres, found = _unit(sums), []
        for _, rows in _unit_vectors(_sample(val), field):
            found.append((rows @ centres.T).max(axis=1))
        judged = _sample(train)
        members = judged.class_members()
        for at, rows in _unit_vectors(judged, field):
            cosines, (image, own) = rows @ centres.T, members[at].nonzero()
            cosines[image, own] = (rows[image] * _unit(sums[own] - rows[image])).sum(axis=1)
            found.append(cosines.max(axis=1))
        cutoff = np.quantile(np.concatenate(found), UNFAMILIAR_SHARE)
        return cls(centres.astype(np.float32), np.float32(cutoff))

    def is_unfamiliar(self, inputs: Any) -> Any:
        """For each image of a batch, in NumPy or in JAX."""
        return (_direction(inputs) @ self.centres.T).max(axis=1) < self.cutoff


def _sample(data: ConceptData) -> ConceptData:
    return data[:: -(-len(data) // _MOST_JUDGED)]


def _unit_vectors(data: ConceptData, field: str) -> Iterator[tuple[slice, np.ndarray]]:
    return ((at, _unit(rows)) for at, rows in data.vectors(field))


def _direction(inputs: Any) -> Any:
    """One vector of unit length for each image. A grid of tokens or patches gives its mean."""
    return _unit(inputs.reshape(len(inputs), -1, inputs.shape[-1]).mean(axis=1))


def _unit(vectors: Any) -> Any:
    return vectors / ((vectors**2).sum(axis=-1, keepdims=True) + 1e-30) ** 0.5
