"""The size of the job that a store holds, for `cbm plan`."""

from typing import Any

import numpy as np

from cbm_jax.data.parts import concept_parts
from cbm_jax.errors import CbmError
from cbm_jax.io.store.store import Store
from cbm_jax.methods.experiment import Experiment


def sizes_in(store: Store) -> dict[str, Any]:
    """Arguments of a `Workload`. Where the store has several entries of a kind, the largest."""

    def largest(name: str, kind: str) -> np.ndarray | None:
        arrays = [entry.unchecked_array(name) for entry in store.entries(kind)]
        return max(arrays, key=lambda array: array.nbytes, default=None)

    features = largest("features", "features")
    features = largest("features", "embeddings") if features is None else features
    if features is None:
        raise CbmError(f"{store.path} has no features yet. Plan from its shape instead.")
    recipes = store.recipes("detections", "labels", "texts", "truth")
    concepts: list[str] = max((recipe["concepts"] for recipe in recipes), key=len, default=[])
    held_out = 0 if store.sizes["val"] else Experiment().validation_share
    rows = round(store.sizes["train"] * (1 - held_out))
    sizes = {
        "rows": rows,
        "other_rows": len(store) - rows,
        "classes": len(store.classes),
        # Without concepts, the heads are fitted on the features themselves.
        "concepts": len(concepts) or features.shape[1],
        "features": features.shape[1] if concepts else 0,
        "itemsize": features.dtype.itemsize,
    }
    if (crops := largest("features", "crops")) is not None:
        sizes["crops"] = len(crops)
    if (patches := largest("patches", "patches")) is not None:
        sizes |= {"patches": patches.shape[1], "embedding_width": patches.shape[2]}
    if concepts and (tokens := largest("tokens", "tokens")) is not None:
        sizes |= {"token_grid": tokens.shape[1], "token_width": tokens.shape[3]}
        sizes["parts"] = len(concept_parts(concepts).names)
    return sizes
