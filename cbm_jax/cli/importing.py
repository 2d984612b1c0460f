"""`cbm import`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def _array(name: str) -> Any:
    return typer.Option(metavar="ARRAY", help=f"{name}, as FILE.npy or FILE.npz:KEY.")


def import_(
    store: Annotated[Path, typer.Option(help="The store to make.")],
    data: Annotated[
        Path | None,
        typer.Argument(metavar="[DATA]", help="An .npz of the arrays, or a folder of .npy files."),
    ] = None,
    features: Annotated[str | None, _array("X_train")] = None,
    labels: Annotated[str | None, _array("y_train")] = None,
    concept_labels: Annotated[str | None, _array("C_train")] = None,
    test_features: Annotated[str | None, _array("X_test")] = None,
    test_labels: Annotated[str | None, _array("y_test")] = None,
    concepts: Annotated[Path | None, typer.Option(help="Names of C's columns, one a line.")] = None,
    class_names: Annotated[
        Path | None, typer.Option(help="Names of labels 0, 1, …, one a line.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="How the features are stored.")] = Dtype.float32,
) -> None:
    """Make a store from your own arrays, without PyTorch.

    The arrays are features X, labels y and, if there are any, concept labels C from 0 to 1.
    They are named X_train, y_train, C_train, X_test and so on; the val split is optional.
    """
    from cbm_jax.data.arrays import read_array, read_bundle
    from cbm_jax.data.concepts import read_names
    from cbm_jax.data.importing import ARRAY_NAMES, import_arrays

    arrays = read_bundle(data, (), ARRAY_NAMES) if data else {}
    named = {"X_train": features, "y_train": labels, "C_train": concept_labels}
    named |= {"X_test": test_features, "y_test": test_labels}
    arrays |= {name: read_array(source) for name, source in named.items() if source}
    names = [read_names(file) if file else None for file in (concepts, class_names)]
    made = import_arrays(store, arrays, names[0], names[1], dtype.value)
    sizes = ", ".join(f"{size:,} {split}" for split, size in made.sizes.items() if size)
    typer.echo(f"{store} holds {len(made.classes):,} classes and these rows: {sizes}")
