"""Explaining pictures, with the backbone that a run was trained on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cbm_jax.data import run_folder
from cbm_jax.data.entry import changed_preprocessing, require_same_weights
from cbm_jax.data.images import open_image
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.precompute.specs import BackboneSpec
from cbm_jax.precompute.stages import load_backbone


def features_for(
    run: Path, images: Sequence[Path], checkpoint: Path | None = None, device: str | None = None
) -> np.ndarray:
    """`checkpoint` says where the backbone's weights are, if they have moved."""
    recorded = run_folder.read_record(run)["backbone"]
    if recorded["model"] is None:
        raise CbmError(
            f"{run} was trained on imported features, so its backbone is not known. Compute the "
            "image's features as you did those, and call cbm_jax.load(run).explain(features)."
        )
    open_image(images[0])  # a mistyped name should not wait for a model to load
    if checkpoint is None and recorded["checkpoint"]:
        checkpoint = Path(recorded["checkpoint"])
    backbone = load_backbone(BackboneSpec(recorded["model"], checkpoint), device)
    require_same_weights(recorded, backbone.origin, f"{run} was trained on", "give --checkpoint")
    if changed := changed_preprocessing(recorded, backbone.origin):
        warn(f"The backbone prepares images otherwise than in training, in {some(changed)}.")
    return np.concatenate([backbone.embed([backbone.prepare(open_image(i))]) for i in images])
