"""Images by the name that a user gives, and those that a store was made from."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from cbm_jax.errors import CbmError, MissingDataError, argument, some, warn
from cbm_jax.io import sheets, tfds
from cbm_jax.io.columns import TableSettings
from cbm_jax.io.cub import cub_root, read_cub
from cbm_jax.io.image_tables import lists_images, read_image_tables
from cbm_jax.io.images import (
    file_digest,
    has_class_folders,
    is_wrapper,
    scan_images,
    tables_in,
)
from cbm_jax.io.listing import Images
from cbm_jax.io.pictures import decode, open_file
from cbm_jax.io.store.store import Store

_TABLE_SUFFIXES = (*sheets.SUFFIXES, ".txt")


def open_images(
    source: str | Sequence[str],
    class_names: list[str] | None = None,
    settings: TableSettings | None = None,
    bits: int | None = None,
) -> Images:
    """List labelled images, without decoding any.

    Args:
        source: Class folders, CUB's folder, `tfds:NAME`, a table of images, several such tables,
            or a folder that has them.
        class_names: Names for the sorted classes, where those are codes.
        settings: How tables are read.
        bits: How many bits of a 16-bit picture are in use, if the user has said.
    """
    sources = [source] if isinstance(source, str) else list(source)
    settings = settings or TableSettings()
    images = _open(sources, class_names, settings)
    if settings.about_images and not images.tables:
        raise CbmError(
            f"{some(settings.about_images)} cannot apply, as no table with such columns lists the "
            f"images of {sources[0]}. Give the table as {argument('images')}, and the pictures' "
            "folder as table.folder."
        )
    return replace(images, bits=bits)


def _open(sources: list[str], class_names: list[str] | None, settings: TableSettings) -> Images:
    paths = [Path(source).expanduser() for source in sources]
    if all(path.suffix.lower() in _TABLE_SUFFIXES and not path.is_dir() for path in paths):
        return read_image_tables(paths, class_names, settings)
    if len(paths) > 1:
        raise CbmError(
            f"Only tables can be given together as {argument('images')}, unlike {some(sources)}. "
            "For folders, name the one that holds train/ and test/."
        )
    if sources[0].startswith(tfds.PREFIX):
        return tfds.open_dataset(sources[0], class_names)
    if not (folder := paths[0]).is_dir():
        raise CbmError(
            f"{folder} is not a folder. Name one that holds a folder for each class, or a CSV of "
            "path and label, or tfds:NAME."
        )
    if root := cub_root(folder):
        return read_cub(root, class_names)
    if tables := _tables_that_list(folder, settings):
        return read_image_tables(tables, class_names, settings)
    return scan_images(folder, class_names)


def _tables_that_list(folder: Path, settings: TableSettings) -> list[Path]:
    """The tables that list the images. Class folders win, unless a `table` setting is given."""
    has_classes = has_class_folders(folder)
    if has_classes and not (is_wrapper(folder) or settings.about_images or settings.image):
        return []
    tables = tables_in(folder)
    if not (labelled := [table for table in tables if lists_images(table, settings)]):
        return [] if has_classes else tables  # whose reader says what they lack
    if unlabelled := [str(table) for table in tables if table not in labelled]:
        warn(f"Ignored {some(unlabelled)}, for lack of a column of images or of labels.")
    return labelled


def images_of(store: Store) -> Callable[[int], Image.Image]:
    """A function that opens a row's picture, and raises if that has gone or has been edited."""
    if store.images is None:
        for entry in store.entries("thumbnails"):
            pixels = entry.array("thumbnails")
            return lambda row: Image.fromarray(np.array(pixels[row])).convert("RGB")
        raise MissingDataError(f"{store.path} was made from arrays, so it has no pictures.")
    if store.images.startswith(tfds.PREFIX):
        return tfds.pictures_of(store.images, store.rows["digest"].to_pylist(), store.bits)
    folder = Path(store.images)
    if not folder.is_dir():  # only the generation in use is told of a move
        folder = Path(Store(store.path).images or folder)
    if not folder.is_dir():
        raise CbmError(
            f"The images of {store.path} are no longer in {folder}. Put them back, or run "
            f"`cbm embed` with {argument('images')} where they are now."
        )

    def picture(row: int) -> Image.Image:
        with open_file(path := folder / store.rows["id"][row].as_py()) as file:
            if file_digest(path) != store.rows["digest"][row].as_py():
                raise CbmError(f"{path} has been edited since it went into {store.path}.")
            return decode(file, str(path), store.bits)

    return picture
