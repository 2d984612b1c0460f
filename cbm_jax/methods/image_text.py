"""What the methods on an image–text model share: its embeddings, and the loss of a classifier."""

from typing import NamedTuple

import numpy as np
from jax.tree_util import Partial
from jaxtyping import ArrayLike, Float, Int

from cbm_jax.data.data import ConceptData
from cbm_jax.errors import MissingDataError, argument
from cbm_jax.nn.concept_layer import unit_length
from cbm_jax.training import Examples

UNIT_LENGTH = Partial(unit_length)


class Texts(NamedTuple):
    """Names, with their embeddings by the image–text model."""

    names: list[str]
    vectors: np.ndarray

    @classmethod
    def of_concepts(cls, data: ConceptData) -> "Texts":
        return cls(data.text_names, _required(data.texts, "texts"))

    @classmethod
    def of_classes(cls, data: ConceptData) -> "Texts":
        return cls([str(name) for name in data.classes], _required(data.class_texts, "class_texts"))

    @classmethod
    def of_dimensions(cls, data: ConceptData) -> "Texts":
        """The axes of the embeddings, which name nothing: the baseline without concepts."""
        width = data.source("embeddings").shape[1]
        return cls([f"dimension {i}" for i in range(width)], np.eye(width, dtype=np.float32))

    @property
    def directions(self) -> np.ndarray:
        return self.vectors / np.linalg.norm(self.vectors, axis=1, keepdims=True)

    def take(self, which: np.ndarray | list[int]) -> "Texts":
        return Texts([self.names[i] for i in which], self.vectors[which])


def _required(vectors: np.ndarray | None, name: str) -> np.ndarray:
    if vectors is None:
        raise MissingDataError(f"The method needs {name}, and the data has none.")
    return vectors


def class_concepts(data: ConceptData, method: str) -> list[list[int]]:
    """The concepts of each class, by position."""
    if not data.class_concepts:
        raise MissingDataError(
            f"{method} needs to know each class's concepts, and the data's are a flat list. Give "
            f"a per-class concept file, or a matrix as {argument('class_attributes', '…')}."
        )
    return data.class_concepts


class Labelled(NamedTuple):
    embeddings: Float[ArrayLike, "images width"]
    y: Int[ArrayLike, "images ..."]


def labelled_embeddings(data: ConceptData) -> Examples:
    """The embeddings and classes, as the examples of a training job."""
    return Examples(Labelled(data.source("embeddings"), data.source_labels), data.rows)
