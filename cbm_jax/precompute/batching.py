"""Feeding a model with batches, and checking what comes back."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from cbm_jax.data.limits import require_memory
from cbm_jax.errors import CbmError, warn
from cbm_jax.io.arrays import STORED_DTYPES
from cbm_jax.io.listing import Images
from cbm_jax.io.pictures import UnreadableImageError
from cbm_jax.io.store.entry import Compute, Parts, PlannedEntry
from cbm_jax.io.store.store import Store
from cbm_jax.precompute.pretrained import BY_PRODUCT, RowModel
from cbm_jax.precompute.reuse import covered_rows, known_rows
from cbm_jax.progress import Advance


def batches(
    items: Sequence[int], prepare: Callable[[int], Any], size: int, advance: Advance
) -> Iterator[dict[int, Any]]:
    """Prepared items by batch. Threads decode the next batch while the model has this one."""
    with ThreadPoolExecutor() as pool:

        def submit(start: int) -> dict[int, Future[Any]]:
            return {item: pool.submit(prepare, item) for item in items[start : start + size]}

        upcoming = submit(0)
        for start in range(0, len(items), size):
            current, upcoming = upcoming, submit(start + size)
            batch = {}
            for item, future in current.items():
                try:
                    batch[item] = future.result()
                except UnreadableImageError as error:
                    warn(f"{error} It is left out.")
            if batch:
                yield batch
            advance(len(current))


def row_by_row(
    model: RowModel,
    images: Images,
    store: Store,
    plan: PlannedEntry,
    by_products: dict[int, np.ndarray] | None = None,
) -> Compute:
    """Compute the rows that the recipe covers and that are not known yet.

    The others, and those of pictures that cannot be decoded, are marked as not `readable`.
    `by_products` is given the model's `BY_PRODUCT` for each row that it computes.
    """
    is_covered = covered_rows(store, plan.recipe)
    blank = {name: array for name, array in model.example().items() if name != BY_PRODUCT}
    dtype = STORED_DTYPES[plan.recipe["dtype"]]
    copy_known = known_rows(store, plan, model.origin)

    def prepare(row: int) -> Any:
        return model.prepare(images.open(row))

    def compute(rows: range, advance: Advance) -> Parts:
        require_memory(
            len(rows) * sum(array.size for array in blank.values()) * dtype.itemsize,
            f"A chunk of {len(rows):,} images' {plan.kind}",
            "Store float16, or use a smaller model or grid.",
        )
        arrays = {name: np.zeros((len(rows), *a.shape), dtype) for name, a in blank.items()}
        readable = np.zeros(len(rows), bool)
        copy_known(rows, arrays | {"readable": readable})
        readable &= (is_wanted := is_covered[rows.start : rows.stop])
        left = (rows.start + np.flatnonzero(is_wanted & ~readable)).tolist()
        advance(int(readable.sum()))
        for batch in batches(left, prepare, model.batch_size, advance):
            at = np.array(list(batch)) - rows.start
            readable[at] = True
            for name, values in model.encode(list(batch.values())).items():
                if name != BY_PRODUCT:
                    arrays[name][at] = values
                elif by_products is not None:
                    by_products.update(zip(batch, values, strict=True))
        checked = {name: finite(array, model.origin["model"]) for name, array in arrays.items()}
        return checked | {"readable": readable}

    return compute


def finite(values: np.ndarray, model: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise CbmError(
            f"{model} gave features that are NaN or too large for {values.dtype}. "
            "Check its weights, and store float32."
        )
    return values
