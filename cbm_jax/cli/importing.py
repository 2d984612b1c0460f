"""`cbm import`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from cbm_jax.cli import options as o
from cbm_jax.errors import CbmError, some
from cbm_jax.io.remote import with_urls


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def _array(name: str) -> Any:
    return typer.Option(metavar="ARRAY", help=f"{name}, as FILE or FILE:KEY.")


def import_(
    store: Annotated[Path, typer.Option(help="The store to make, or to add to.")],
    data: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DATA]", help="One file of the arrays, or a folder with a file for each."
        ),
    ] = None,
    features: Annotated[str | None, _array("X_train")] = None,
    labels: Annotated[str | None, _array("y_train")] = None,
    concept_labels: Annotated[str | None, _array("C_train")] = None,
    test_features: Annotated[str | None, _array("X_test")] = None,
    test_labels: Annotated[str | None, _array("y_test")] = None,
    embeddings: Annotated[str | None, _array("embeddings_train")] = None,
    patches: Annotated[str | None, _array("patches_train")] = None,
    test_embeddings: Annotated[str | None, _array("embeddings_test")] = None,
    test_patches: Annotated[str | None, _array("patches_test")] = None,
    texts: Annotated[str | None, _array("The concepts' text embeddings")] = None,
    class_texts: Annotated[str | None, _array("The class names' text embeddings")] = None,
    class_attributes: Annotated[str | None, _array("Classes × concepts, of 0 and 1")] = None,
    concepts: Annotated[
        Path | None,
        typer.Option(help="Names of C's columns and the texts, or the concepts of --annotations."),
    ] = None,
    class_names: Annotated[
        Path | None, typer.Option(help="Names of labels 0, 1, …, one a line.")
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="How the features are stored.")] = Dtype.float32,
    images: Annotated[
        str | None, typer.Option(help="In place of arrays: the images that the labels are of.")
    ] = None,
    annotations: Annotated[
        Path | None,
        typer.Option(help="The original VLG-CBM's DATASET_train folder, or its parent."),
    ] = None,
    truth: Annotated[
        Path | None, typer.Option(help="True concept labels, with gaps: a CSV, or CUB's folder.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="table.*, pixel_bits or truth_majority. Repeatable."
        ),
    ] = None,
) -> None:
    """Bring your own arrays, annotations or true concept labels into a store.

    The arrays are features X, labels y and, if there are any, concept labels C from 0 to 1.
    They are named X_train, y_train, C_train, X_test and so on; the val split is optional.
    The methods on an image–text model take embeddings_train, patches_train and so on, with
    texts, class_texts and class_attributes.
    Files are .npy, .npz, .safetensors or .pt, and only the last needs PyTorch.
    """
    from cbm_jax.io.arrays import read_array, read_bundle
    from cbm_jax.io.concepts import read_concepts, read_names
    from cbm_jax.io.store.images import store_images
    from cbm_jax.io.store.importing import ARRAY_NAMES, import_arrays
    from cbm_jax.io.store.sources import open_images
    from cbm_jax.io.store.store import Store
    from cbm_jax.io.store.truth import store_truth
    from cbm_jax.io.store.vlg_annotations import store_annotations

    named = {"X_train": features, "y_train": labels, "C_train": concept_labels}
    named |= {"X_test": test_features, "y_test": test_labels}
    named |= {"embeddings_train": embeddings, "embeddings_test": test_embeddings}
    named |= {"patches_train": patches, "patches_test": test_patches}
    named |= {"texts": texts, "class_texts": class_texts, "class_attributes": class_attributes}
    has_arrays = data or any(named.values())
    if not (has_arrays or annotations or truth):
        raise CbmError("There is nothing to import. Give arrays, --annotations or --truth.")
    if has_arrays and images:
        raise CbmError("A store's rows are either arrays or --images. Give one of them.")
    if annotations and not concepts:
        raise CbmError("--annotations needs --concepts: the lists by class that made them.")
    config = o.configure(None, changes)
    usable = {"table": images or truth, "pixel_bits": images, "truth_majority": truth}
    is_idle = {f"--set {key}": not usable.get(key) for key in sorted(config.model_fields_set)}
    is_idle["--concepts"] = bool(concepts) and not (has_arrays or annotations)
    is_idle["--class-names"] = bool(class_names) and not (has_arrays or images)
    is_idle["--dtype"] = dtype != Dtype.float32 and not has_arrays
    if idle := [option for option in is_idle if is_idle[option]]:
        raise CbmError(f"{some(idle)} would have no effect on this import. Leave that out.")
    by_class = read_concepts(concepts) if annotations and concepts else None
    classes = read_names(class_names) if class_names else None
    pictures = open_images(images, classes, config.table, config.pixel_bits) if images else None
    if has_arrays:
        arrays = read_bundle(data, (), ARRAY_NAMES) if data else {}
        arrays |= {name: read_array(source) for name, source in named.items() if source}
        columns = read_names(concepts) if concepts and not annotations else None
        made = import_arrays(store, arrays, columns, classes, dtype.value)
    else:
        made = store_images(pictures, store) if pictures else Store(store)
    sizes = ", ".join(f"{size:,} {split}" for split, size in made.sizes.items() if size)
    typer.echo(with_urls(f"{store} holds {len(made.classes):,} classes and these rows: {sizes}"))
    entries = [store_truth(made, truth, None, config.table, config.truth_majority)] if truth else []
    if annotations and by_class:
        entries.append(store_annotations(made, annotations, by_class, pictures))
    for entry in entries:
        typer.echo(f"{entry.path}: {entry.summary()}")
