"""Making a store from a user's own arrays."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from cbm_jax.data.checks import as_labels, as_numbers, name_classes, require_shape
from cbm_jax.data.data import ConceptData
from cbm_jax.data.origin import Json
from cbm_jax.data.splits import SPLITS, TEST_SHARE, stratified_holdout
from cbm_jax.data.table import Table
from cbm_jax.data.targets import encode_targets, is_one_hot
from cbm_jax.errors import CbmError, some
from cbm_jax.io.arrays import STORED_DTYPES
from cbm_jax.io.listing import divided_groups
from cbm_jax.io.store.entry import Parts
from cbm_jax.io.store.store import Store
from cbm_jax.progress import Advance
from cbm_jax.strata import rarest_label

_INPUTS = ("X", "embeddings", "patches")
_TEXTS = ("texts", "class_texts", "class_attributes")
_BY_SPLIT = (*_INPUTS, "y", "C", "groups")
ARRAY_NAMES = (*(f"{name}_{split}" for split in SPLITS for name in _BY_SPLIT), *_TEXTS, "groups")
_THRESHOLD = 0.5
_Columns = dict[str, dict[str, np.ndarray]]  # of the store's rows, each by the given split


class _Source(NamedTuple):
    """Where a split of the store comes from."""

    split: str  # as the user named it
    rows: np.ndarray


def import_arrays(
    path: Path,
    arrays: Mapping[str, np.ndarray],
    concept_names: list[str] | None = None,
    class_names: list[str] | None = None,
    dtype: str = "float32",
) -> Store:
    """Store features `X_SPLIT`, labels `y_SPLIT` and concept labels `C_SPLIT`, from 0 to 1.

    An image–text model's arrays are `embeddings_SPLIT`, `patches_SPLIT`, `texts`, `class_texts` and
    `class_attributes`, shaped as for `ConceptData`. With embeddings, features may be left out.
    For several labels a row, `y_SPLIT` is rows × labels, of 1, 0, or NaN or −1 if unknown.
    `groups_SPLIT` is each row's patient or specimen; `groups` alone is that of the training rows.

    Everything is checked before anything is written. With only a `val` split, that is the test
    split; with neither, a fifth of each class is held out.
    """
    splits = [s for s in SPLITS if s == "train" or any(name.endswith(f"_{s}") for name in arrays)]
    inputs = [name for name in _INPUTS if any(f"{name}_{s}" in arrays for s in splits)] or ["X"]
    annotated = [s for s in splits if f"C_{s}" in arrays]
    _require_companions(arrays, splits, inputs, annotated)
    grid = _patch_grid(arrays, splits) if "patches" in inputs else None
    tables = {name: _tables(arrays, name, splits) for name in inputs}
    tables["C"] = _tables(arrays, "C", annotated)
    read_labels = _several_labels if _are_several(arrays["y_train"]) else _one_class
    class_list, columns = read_labels(arrays, tables[inputs[0]], class_names)
    _check_rows(tables, columns["label"])
    for name in inputs:
        _check_inputs(tables[name].values(), dtype)
    _check_concept_labels(tables["C"].values())
    concepts = _concept_names(concept_names, arrays)
    texts = _checked_texts(arrays, concepts, class_list)
    if groups := _groups(arrays, columns["label"]):
        columns["group"] = groups

    sources = _partition(columns["label"], groups.get("train"))
    store = _open_rows(path, class_list, sources, columns)
    in_order = {
        name: [by_split[split].take(rows) for split, rows in sources.values() if split in by_split]
        for name, by_split in tables.items()
    }
    if "X" in inputs:
        _store_inputs(store, "features", in_order["X"], dtype)
    if annotated:
        _store_concept_labels(store, in_order["C"], concepts)
    if "embeddings" in inputs:
        encoder = _store_inputs(store, "embeddings", in_order["embeddings"], dtype)
        if grid:
            _store_patches(store, in_order["patches"], grid, dtype, encoder)
        if texts is not None:
            _store_texts(store, texts, encoder)
    return store


def _require_companions(
    arrays: Mapping[str, np.ndarray], splits: list[str], inputs: list[str], annotated: list[str]
) -> None:
    """Refuse an array that is of no use without another."""
    needed = [f"{name}_{split}" for split in splits for name in (*inputs, "y")]
    needed += [f"C_{split}" for split in splits[: len(annotated)]]  # labelled rows come first
    if arrays.keys() & set(_TEXTS):
        needed.append("texts")
    if "patches" in inputs or "texts" in needed:
        needed += [f"embeddings_{split}" for split in splits]
    if missing := [name for name in dict.fromkeys(needed) if name not in arrays]:
        raise CbmError(f"{some(missing)} must be given too, with {some(arrays, 9)}.")


def _patch_grid(arrays: Mapping[str, np.ndarray], splits: list[str]) -> int:
    """The number of patches along each side of an image."""
    width, count = Table.of(arrays["embeddings_train"], "embeddings_train").width, None
    for split in splits:
        patches = arrays[name := f"patches_{split}"]
        require_shape(patches, name, {"examples": None, "patches": count, "dimensions": width})
        count = patches.shape[1]
    if (grid := math.isqrt(count or 0)) ** 2 != count:
        raise CbmError(f"An image has {count} patches. Give a square grid, such as 4, 9 or 16.")
    return grid


def _tables(arrays: Mapping[str, np.ndarray], name: str, splits: list[str]) -> dict[str, Table]:
    """One kind of array, by split. An image's patches are laid side by side in its row."""
    given = {split: arrays[f"{name}_{split}"] for split in splits}
    if name == "patches":
        given = {split: array.reshape(len(array), -1) for split, array in given.items()}
    tables = {split: Table.of(array, f"{name}_{split}") for split, array in given.items()}
    if len({table.width for table in tables.values()}) > 1:
        widths = ", ".join(f"{table.name} has {table.width}" for table in tables.values())
        raise CbmError(f"The splits must have the same columns, but {widths}.")
    return tables


def _are_several(y: np.ndarray) -> bool:
    if np.ndim(y) != 2 or np.shape(y)[1] == 1:
        return False
    if is_one_hot(as_numbers(y, "y_train")):
        raise CbmError("y_train is one-hot. For one class a row, save y_train.argmax(axis=1).")
    return True


def _one_class(
    arrays: Mapping[str, np.ndarray], features: dict[str, Table], names: list[str] | None
) -> tuple[list[Any], _Columns]:
    y = {s: as_labels(arrays[f"y_{s}"], len(table), f"y_{s}") for s, table in features.items()}
    classes = np.unique(y["train"])
    for split, labels in y.items():
        if unseen := sorted(set(labels.tolist()) - set(classes.tolist())):
            raise CbmError(
                f"y_{split} has the labels {some(unseen)}, and y_train has no row of them."
            )
    positions = {split: np.searchsorted(classes, labels) for split, labels in y.items()}
    return name_classes(classes, names), {"label": positions}


def _several_labels(
    arrays: Mapping[str, np.ndarray], features: dict[str, Table], names: list[Any] | None
) -> tuple[list[Any], _Columns]:
    targets = {}
    for split, table in features.items():
        names, targets[split] = encode_targets(arrays[f"y_{split}"], names, f"y_{split}")
        require_shape(targets[split], f"y_{split}", {"rows": len(table), "labels": None})
    strata = {split: rarest_label(y == 1) for split, y in targets.items()}
    return list(names or ()), {"label": strata, "targets": targets}


def _check_rows(tables: Mapping[str, Mapping[str, Table]], y: Mapping[str, np.ndarray]) -> None:
    for split, labels in y.items():
        for table in (by_split[split] for by_split in tables.values() if split in by_split):
            if len(table) != len(labels):
                raise CbmError(
                    f"{table.name} has {len(table):,} rows, and y_{split} {len(labels):,}."
                )


def _check_inputs(tables: Iterable[Table], dtype: str) -> None:
    for table in tables:
        table.require_finite()
        with np.errstate(over="ignore"):
            stored = (values.astype(STORED_DTYPES[dtype]) for _, values in table.batches())
            if not all(np.isfinite(values).all() for values in stored):
                raise CbmError(f"{table.name} has values too large for {dtype}. Store float32.")


def _check_concept_labels(tables: Iterable[Table]) -> None:
    for table in tables:
        for at, values in table.batches():
            if len(bad := np.argwhere(~((values >= 0) & (values <= 1)))):
                row, column = bad[0]
                raise CbmError(
                    f"{table.name}[{at.start + row}, {column}] is {values[row, column]:g}. "
                    "Concept labels are 0 or 1, or scores between them."
                )


def _concept_names(names: list[str] | None, arrays: Mapping[str, np.ndarray]) -> list[str]:
    """The columns of the concept labels and the rows of the texts are the same concepts."""
    if "texts" in arrays and "C_train" not in arrays:
        count = len(Table.of(arrays["texts"], "texts"))
        held = f"texts has {count} rows"
    else:
        count = Table.of(arrays["C_train"]).width if "C_train" in arrays else 0
        held = f"C_train has {count} columns"
    if names is not None and len(names) != count:
        raise CbmError(f"{len(names)} concepts are named, and {held}.")
    return names or [f"concept {i}" for i in range(count)]


def _checked_texts(
    arrays: Mapping[str, np.ndarray], concepts: list[str], classes: list[Any]
) -> ConceptData | None:
    """The texts' arrays as `ConceptData` checks and keeps them, beside a single example."""
    if "texts" not in arrays:
        return None
    texts: dict[str, Any] = {name: arrays[name] for name in _TEXTS if name in arrays}
    return ConceptData(
        labels=[0],
        classes=[str(name) for name in classes],
        concepts=concepts,
        embeddings=arrays["embeddings_train"][:1],
        **texts,
    )


def _groups(arrays: Mapping[str, np.ndarray], y: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Each row's group, if any are given. In a split that has none, each row is its own."""
    given = {n.partition("_")[2] or "train": n for n in arrays if n.startswith("groups")}
    if not given:
        return {}
    if {"groups", "groups_train"} <= arrays.keys():
        raise CbmError("groups and groups_train are the same array. Keep one of them.")
    groups = {s: np.array([f"{s}/{row}" for row in range(len(y[s]))]) for s in y}
    groups |= {s: as_labels(arrays[n], len(y[s]), n).astype(str) for s, n in given.items()}
    splits = [split for split, each in groups.items() for _ in each]
    if shared := divided_groups(np.concatenate(list(groups.values())).tolist(), splits):
        raise CbmError(
            f"The groups {some(shared)} are in more than one split, which would flatter the test "
            "accuracy. Give each group one split."
        )
    return groups


def _partition(labels: dict[str, np.ndarray], groups: np.ndarray | None) -> dict[str, _Source]:
    """The store's splits."""
    sources = {split: _Source(split, np.arange(len(y))) for split, y in labels.items()}
    if "test" in sources:
        return sources
    if "val" in sources:
        return {"train": sources["train"], "test": sources["val"]}
    is_test = stratified_holdout(labels["train"], TEST_SHARE, seed=0, groups=groups)
    if not is_test.any():
        raise CbmError("No class has a row to spare for testing. Give X_test and y_test.")
    train, test = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    return {"train": _Source("train", train), "test": _Source("train", test)}


def _open_rows(
    path: Path, classes: list[Any], sources: dict[str, _Source], columns: _Columns
) -> Store:
    ids = [f"{split}/{row}" for split, rows in sources.values() for row in rows]
    joined = {
        name: np.concatenate([by_split[split][rows] for split, rows in sources.values()])
        for name, by_split in columns.items()
    }
    table = pa.table({"id": ids, "label": joined["label"].astype(np.int32)})
    if "group" in joined:
        table = table.append_column("group", pa.array(joined["group"]))
    if "targets" in joined:
        targets = pa.array(list(joined["targets"]), pa.list_(pa.int8()))
        table = table.append_column("targets", targets)
    sizes = {split: len(source.rows) for split, source in sources.items()}
    store = Store(path) if Store.exists(path) else Store.create(path, classes, sizes, table)
    if store.classes != classes or not store.rows.equals(table):
        raise CbmError(f"{path} holds other rows or classes than these. Name a new store.")
    return store


def _store_inputs(store: Store, kind: str, tables: list[Table], dtype: str) -> Json:
    """Store features or embeddings. Returns what a recipe says of the model that made them."""

    def compute(rows: range, advance: Advance) -> Parts:
        features = _rows_of(tables, rows).astype(STORED_DTYPES[dtype])
        advance(len(rows))
        return {"features": features, "readable": np.ones(len(rows), bool)}

    origin = _origin(tables)
    model = {"model": None, "files": [origin["weights"]]}
    plan = store.plan(kind, model | {"dtype": dtype})
    plan.fill(origin, len(store), compute, f"Importing {kind}")
    return model


def _store_patches(store: Store, tables: list[Table], grid: int, dtype: str, encoder: Json) -> None:
    def compute(rows: range, advance: Advance) -> Parts:
        patches = _rows_of(tables, rows).reshape(len(rows), grid**2, -1)
        advance(len(rows))
        return {"patches": patches.astype(STORED_DTYPES[dtype])}

    origin = _origin(tables)
    recipe = encoder | {"dtype": dtype, "grid": grid, "mode": None, "digest": origin["weights"]}
    store.plan("patches", recipe).fill(origin, len(store), compute, "Importing patches")


def _store_texts(store: Store, data: ConceptData, encoder: Json) -> None:
    given = {"concepts": data.texts, "classes": data.class_texts}
    parts: Any = {name: array for name, array in given.items() if array is not None}
    origin = _origin([Table.of(array) for array in parts.values()])
    names = {"concepts": data.concepts, "class_concepts": data.class_concepts}
    store.plan("texts", encoder | names | {"digest": origin["weights"]}).write(origin, parts)


def _store_concept_labels(store: Store, tables: list[Table], names: list[str]) -> None:
    def compute(rows: range, advance: Advance) -> Parts:
        scores = _rows_of(tables, rows)
        row, concept = (index.astype(np.int32) for index in np.nonzero(scores))
        advance(len(rows))
        columns = {"row": row + rows.start, "concept": concept, "score": scores[row, concept]}
        return {"labels": pa.table(columns)}

    origin = {**_origin(tables), "floor": 0.0, "threshold": _THRESHOLD}
    size = sum(map(len, tables))
    recipe = {"model": None, "files": [origin["weights"]], "rows": size, "concepts": names}
    store.plan_import("labels", recipe).fill(origin, size, compute, "Importing concept labels")


def _rows_of(tables: list[Table], rows: range) -> np.ndarray:
    """`rows` of the tables, stacked."""
    starts = np.cumsum([0, *map(len, tables)])
    pieces = [
        table.read(max(rows.start - start, 0), max(rows.stop - start, 0), 0).astype(np.float32)
        for table, start in zip(tables, starts, strict=False)
    ]
    return np.concatenate(pieces)


def _origin(tables: list[Table]) -> dict[str, Any]:
    digest = hashlib.sha256()
    for table in tables:
        for _, values in table.batches():
            digest.update(values.tobytes())
    return {"model": None, "revision": None, "weights": digest.hexdigest()[:16]}
