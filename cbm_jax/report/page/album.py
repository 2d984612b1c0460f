"""The pictures that the page holds, within a budget of bytes."""

import base64
import io
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from PIL import Image

from cbm_jax import progress
from cbm_jax.data.origin import Gallery
from cbm_jax.errors import CbmError, MissingDataError
from cbm_jax.report.page.names import without_folders

_LOSSLESS_SIDE = 48  # a smaller picture is shown enlarged, where artefacts would be too


class Picture(NamedTuple):
    url: str
    size: tuple[int, int]


class Album:
    """Holds each row's picture once, at the size that it was first asked for."""

    def __init__(self, gallery: Gallery | None, budget: int) -> None:
        self.pictures: dict[int, Picture] = {}
        self._room = budget
        self._gallery = gallery
        self._failures: set[int] = set()
        self._open: Callable[[int], Image.Image] | None = None
        self._absence = "the data was made from arrays"
        try:
            self._open = gallery.opener() if gallery else None
        except MissingDataError:
            pass
        except CbmError as error:
            self._absence = "the photos were no longer where the run had found them"
            progress.say(f"The report has no pictures: {error}")

    def add(self, rows: Iterable[int], side: int) -> bool:
        """Whether there was room for those of `rows` that can be opened."""
        for row in rows:
            if self._open is None or row in self.pictures or row in self._failures:
                continue
            if self._room <= 0:
                return False
            try:
                self.pictures[row] = thumbnail(self._open(row), side)
                self._room -= len(self.pictures[row].url)
            except CbmError as error:
                if not self._failures:
                    progress.say(f"The report lacks a picture: {error}")
                self._failures.add(row)
        return True

    def notes(self) -> Iterator[str]:
        """Why pictures are missing, other than for want of room. These name no folder."""
        if self._gallery is None or self._open is None:
            yield f"There are no pictures, because {self._absence}."
        elif count := len(self._failures):
            name = without_folders(self._gallery.name(min(self._failures)))
            lead = "One picture is missing" if count == 1 else f"{count:,} pictures are missing"
            yield f"{lead}: {name}{', for one,' * (count > 1)} has been edited or cannot be read."


def thumbnail(image: Image.Image, side: int) -> Picture:
    image.thumbnail((side, side))
    file = io.BytesIO()
    image.save(file, "WEBP", quality=70, method=2, lossless=max(image.size) <= _LOSSLESS_SIDE)
    url = "data:image/webp;base64," + base64.b64encode(file.getvalue()).decode()
    return Picture(url, image.size)
