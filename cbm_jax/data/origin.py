"""Where arrays came from: the pretrained model that computed them, and the images they show."""

from collections.abc import Callable
from dataclasses import dataclass
from dataclasses import field as dataclass_field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from PIL import Image

Json = dict[str, Any]
"""A JSON object, as it is written to a file or read from one."""


@dataclass(frozen=True)
class Origin:
    """How one kind of input was computed, so that new photos can be given the same treatment.

    Attributes:
        field: the attribute of `ConceptData` that holds such inputs, as in `"features"`.
        backbone: the pretrained model's name, a digest of its weights and its preprocessing.
            The name is `None` for arrays that a user brought.
        patches: the `grid` and the `mode` that patches were cut with, if there are any.
        columns: the names of the columns, if they came in a DataFrame.
    """

    field: str = "features"
    backbone: Json = dataclass_field(
        default_factory=lambda: {"model": None, "revision": None, "weights": None}
    )
    patches: Json | None = None
    columns: list[str] | None = None


class Gallery(Protocol):
    """The images behind the rows of some arrays."""

    def name(self, row: int) -> str:
        """What the image is called, such as its path."""

    def fingerprint(self, row: int) -> str:
        """What the image is known by in other data too, whatever its name there."""

    def opener(self) -> Callable[[int], "Image.Image"]:
        """A function that opens a row's image. Raises `CbmError` if the images are gone."""
