"""Decoding one picture."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps

from cbm_jax.data.limits import MOST_ELONGATED
from cbm_jax.errors import CbmError
from cbm_jax.extras import needs_extra

_NOT_THE_DISK = (None, errno.EINVAL)  # the second is a seek to where a damaged header points
_HEIF_START = re.compile(rb"....ftyp(hei[cmsx]|hev[cmsx]|mif1|msf1)", re.DOTALL)


class UnreadableImageError(CbmError):
    """The file is there, but is not a picture that can be decoded."""


def open_file(path: Path) -> IO[bytes]:
    try:
        return path.open("rb")
    except OSError as error:
        raise CbmError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def decode(file: IO[bytes], name: str, bits: int | None = None) -> Image.Image:
    """The picture as a viewer shows it: upright, 8-bit RGB, with transparency over white.

    `bits` is how many bits of a 16-bit picture are in use, as the 12 of most X-rays.
    """
    with opened(file, name) as stored:
        if bits and bits < 16 and _is_deep_colour(stored):
            raise CbmError(
                f"{name} has 16-bit colour, of which only the upper 8 bits can be read, so "
                "pixel_bits cannot apply. Convert it to 8 bits, or to 16-bit grey."
            )
        return as_upright_rgb(stored, name, bits)


def as_upright_rgb(stored: Image.Image, name: str, bits: int | None = None) -> Image.Image:
    """Like `decode`, for a picture that is open already."""
    image = ImageOps.exif_transpose(stored)
    if image.mode == "F" or (image.mode == "I" and stored.format not in ("PNG", "PPM")):
        raise ValueError("32-bit pixels have no set range")
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 255 rather than scale
        image = _to_eight_bits(np.asarray(image), bits or 16, name)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def brightest_deep_pixel(file: IO[bytes], name: str) -> int | None:
    """The largest value in a 16-bit picture. `None` for any other, which is not decoded."""
    with opened(file, name) as stored:
        if _is_deep_colour(stored):
            return int(np.asarray(stored.convert("RGB")).max()) * 256 + 255
        return int(np.asarray(stored).max()) if stored.mode.startswith("I") else None


def is_stored_grey(file: IO[bytes], name: str) -> bool:
    with opened(file, name) as stored:
        return stored.mode == "L"


def stored_frame(file: IO[bytes], name: str) -> tuple[tuple[int, int], int]:
    """The width and height before the picture is turned upright, and its EXIF orientation."""
    with opened(file, name) as stored:
        orientation = stored.getexif().get(ExifTags.Base.Orientation, 1)
        return stored.size, orientation if orientation in range(1, 9) else 1


def _is_deep_colour(stored: Image.Image) -> bool:
    layouts = [str(tile.args) for tile in getattr(stored, "tile", [])]
    return stored.mode.startswith("RGB") and any(";16" in layout for layout in layouts)


def _to_eight_bits(pixels: np.ndarray, bits: int, name: str) -> Image.Image:
    if pixels.max() > (white := 2**bits - 1):
        raise CbmError(
            f"{name} has the pixel value {pixels.max():,}, and {bits} bits end at {white:,}. "
            "Raise pixel_bits."
        )
    return Image.fromarray((pixels / (white / 255)).round().clip(0, 255).astype(np.uint8))


@contextmanager
def opened(file: IO[bytes], name: str) -> Iterator[Image.Image]:
    """Open a picture, and close `file` afterwards. Pillow refuses too many pixels by the header."""
    try:
        with file:
            if _HEIF_START.match(file.read(12)):
                with needs_extra("heif", f"Reading {name}"):
                    import pi_heif
                pi_heif.register_heif_opener()
            stored = Image.open(file)  # which goes back to the start
            if max(stored.size) > MOST_ELONGATED * min(stored.size):
                raise ValueError(f"one side is over {MOST_ELONGATED} times the other")
            yield stored
    except CbmError:
        raise
    except Exception as error:  # a damaged file can make a decoder raise nearly anything
        if isinstance(error, MemoryError) or getattr(error, "errno", None) not in _NOT_THE_DISK:
            raise CbmError(f"Cannot read {name}: {error!r}. Run the command again.") from error
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UnreadableImageError(f"{name} is not a readable image ({reason}).") from error
