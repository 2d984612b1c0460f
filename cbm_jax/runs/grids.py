"""`plot_grid`: several models' explanations of the same images, side by side."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from cbm_jax.analyses.evaluation import model_and_test
from cbm_jax.data.data import ConceptData
from cbm_jax.data.splits import Splits
from cbm_jax.drawing import FORMATS
from cbm_jax.errors import CbmError, MissingDataError, argument, keeping_warnings, some, warn
from cbm_jax.io import remote
from cbm_jax.io.images import open_image
from cbm_jax.io.outputs import Output
from cbm_jax.models.model import Model, Nec
from cbm_jax.report.grid_figure import Example, draw_grid
from cbm_jax.runs import run_folder
from cbm_jax.runs.kept import RUNS, first_models
from cbm_jax.tasks.explanation import Explanation

_DEFAULT_IMAGES = 4

Folder = str | Path


@remote.uploading()
@keeping_warnings()
def plot_grid(
    models: Folder | Iterable[Folder] | Mapping[str, Folder | Model],
    out: str | Path,
    images: Iterable[str | Path | int] = (),
    *,
    data: ConceptData | Splits | None = None,
    nec: Nec = None,
    top: int = 5,
    store: str | Path | None = None,
) -> Path:
    """Draw several images' explanations, with a row for each image and a column for each model.

    Args:
        models: the folders of runs, or of a comparison, which stands for each row's first seed. Or
            a mapping from the title of each column to a run's folder or a model.
        out: the file to write, which ends in `.png`, `.pdf` or `.svg`.
        images: test images, by their ids or their positions in the test split; or the paths of
            other photos, for which the backbones run. By default four from across the test split.
        data: the test examples, which models need. Runs have their own.
        nec: the head of each model that has heads.
        top: how many reasons to show.
        store: where the runs' store is, if it has moved.

    Returns:
        The path of the file.

    Examples:
        >>> cbm.plot_grid({"mine": model}, "grid.pdf", [0, 1, 2], data=test).exists()
        True
    """
    path = remote.local_copy(out)
    if path.suffix[1:].lower() not in FORMATS:
        raise CbmError(f"{argument('out')} must end in .png, .pdf or .svg, but is {path.name!r}.")
    output = Output.of_file(path)
    opened = {name: model_and_test(each, data, store) for name, each in _by_title(models).items()}
    if not opened:
        raise CbmError("There is no model to draw. Give at least one.")
    first, test = next(iter(opened.values()))
    asked = [images] if isinstance(images, str | Path | int) else list(images)
    spread = np.linspace(0, len(test), min(_DEFAULT_IMAGES, len(test)), endpoint=False)
    names = [_name(test, image) for image in asked or spread.astype(int)]
    rows = {title: _rows(title, own, names) for title, (_, own) in opened.items()}
    columns = {
        title: _explain(model, own, rows[title], names, nec if model.necs else None, top)
        for title, (model, own) in opened.items()
    }
    bits = first.provenance.origin.backbone.get("bits")
    examples = _examples(test, next(iter(rows.values())), names, bits)
    with output.replacing() as draft:
        draw_grid(examples, columns, draft / path.name)
    return path


def _by_title(
    models: Folder | Iterable[Folder] | Mapping[str, Folder | Model],
) -> Mapping[str, Folder | Model]:
    """A run is called by its folder's name; or by its whole path, if two have the same name."""
    if isinstance(models, Mapping):
        return models
    folders = (
        list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    )
    if not all(isinstance(folder, str | Path) for folder in folders):
        raise CbmError('A model needs a title for its column, as in {"mine": model}.')
    found: list[tuple[str, Path]] = []
    for folder in map(remote.local_copy, folders):
        is_comparison = (folder / RUNS).exists() and not run_folder.is_run(folder)
        found += (
            first_models(folder).items() if is_comparison else [(folder.resolve().name, folder)]
        )
    titles = [title for title, _ in found]
    return {t if titles.count(t) == 1 else remote.location_of(at): at for t, at in found}


def _name(test: ConceptData, image: str | Path | int) -> str:
    if isinstance(image, str | Path):
        return str(image)
    if not 0 <= image < len(test):
        raise CbmError(f"There is no test image {image}. They are from 0 to {len(test) - 1}.")
    return test.image_name(int(test.rows[image]))


def _rows(title: str, test: ConceptData, names: list[str]) -> list[int | None]:
    """The row of each test image, and `None` for a file."""
    row_of = {test.image_name(row): row for row in test.rows.tolist()}
    if unknown := [name for name in names if name not in row_of and not Path(name).is_file()]:
        raise CbmError(
            f"{some(unknown)} is neither a file nor a test image of {title}. Give a path, or an id "
            f"as the report shows it, such as {next(iter(row_of))!r}."
        )
    return [row_of.get(name) for name in names]


def _explain(
    model: Model, test: ConceptData, rows: list[int | None], names: list[str], nec: Nec, top: int
) -> list[Explanation]:
    inputs = (
        model.embed([name]) if row is None else test.with_(rows=np.array([row]))
        for row, name in zip(rows, names, strict=True)
    )
    return [model.explain(each, nec=nec, top=top)[0] for each in inputs]


def _examples(
    test: ConceptData, rows: list[int | None], names: list[str], bits: int | None
) -> list[Example]:
    examples = []
    for row, name in zip(rows, names, strict=True):
        if row is None:
            examples.append(Example(Path(name).name, open_image(Path(name), bits), None))
            continue
        try:
            picture = test.gallery.opener()(row) if test.gallery else None
        except CbmError as error:
            picture = None
            if not isinstance(error, MissingDataError):  # which says that there never were any
                warn(f"The grid is drawn without a picture: {error}")
        members = test.with_(rows=np.array([row])).class_members().indices
        examples.append(Example(name, picture, [test.classes[at] for at in members]))
    return examples
