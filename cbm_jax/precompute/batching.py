"""Feeding a model with batches, and checking what comes back."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from cbm_jax.data.images import UnreadableImageError
from cbm_jax.errors import CbmError, warn
from cbm_jax.progress import Advance

IMAGES_AT_ONCE = 32


@contextmanager
def needs_precompute_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise CbmError(
            f"This needs PyTorch models, and {error.name} is not installed. "
            'In the cbm-jax folder, run: pip install ".[precompute]"'
        ) from error


def batches(
    items: range, prepare: Callable[[int], Any], size: int, advance: Advance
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


def finite(values: np.ndarray, model: str) -> np.ndarray:
    if not np.isfinite(values).all():
        raise CbmError(
            f"{model} gave features that are NaN or too large for {values.dtype}. "
            "Check its weights, and store float32."
        )
    return values
