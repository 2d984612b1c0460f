"""The stage that stores a grid of backbone tokens for each image."""

import shutil
from typing import TYPE_CHECKING

from PIL import Image

from cbm_jax import progress
from cbm_jax.data.limits import in_bytes
from cbm_jax.errors import CbmError, argument
from cbm_jax.io.store.entry import Entry, PlannedEntry
from cbm_jax.precompute.batching import IMAGES_AT_ONCE, RowModel, row_by_row
from cbm_jax.precompute.specs import BackboneSpec, TokenShape
from cbm_jax.precompute.stages import Precompute, load_backbone

if TYPE_CHECKING:
    from cbm_jax.precompute.token_grids import TokenBackbone


def load_token_backbone(
    spec: BackboneSpec, shape: TokenShape, device: str | None = None
) -> "TokenBackbone":
    backbone = load_backbone(spec, device)  # which says so if PyTorch is not installed
    from cbm_jax.precompute.token_grids import TokenBackbone

    return TokenBackbone(backbone, shape)


def embed_tokens(
    stages: Precompute, spec: BackboneSpec, shape: TokenShape, batch_size: int | None = None
) -> Entry | None:
    """The token grid of every image. Gives `None` while other shards have work left."""
    store = stages.store
    plan = store.plan("tokens", spec.recipe() | {"dtype": "float16"} | shape._asdict())
    if entry := plan.finished():
        return entry
    backbone = load_token_backbone(spec, shape, stages.device)
    _announce_size(backbone, len(store), plan)
    model = RowModel(
        backbone.origin,
        backbone.prepare,
        lambda prepared: {"tokens": backbone.embed(prepared)},
        batch_size or IMAGES_AT_ONCE,
    )
    compute = row_by_row(model, stages.images, store, plan)
    return plan.fill(model.origin, len(store), compute, "Embedding token grids", stages.shard)


def _announce_size(backbone: "TokenBackbone", images: int, plan: PlannedEntry) -> None:
    """Say how large the entry will be, and refuse it if the disk has no room."""
    (one,) = backbone.embed([backbone.prepare(Image.new("RGB", (64, 64)))])
    size, folder = images * one.nbytes, plan.path.parent
    what = f"{' × '.join(map(str, one.shape))} tokens of {images:,} images take {in_bytes(size)}"
    written = sum(file.stat().st_size for file in folder.glob(f"{plan.path.name}.partial/*/*.npy"))
    if 2 * size - written > (free := shutil.disk_usage(folder).free):
        raise CbmError(
            f"The {what}, and twice that while their chunks are joined, but {folder} has "
            f"{in_bytes(free)} free. Pool them with {argument('embed.token_grid', 7)}, or keep "
            "the store on a larger disk."
        )
    progress.say(f"The {what}")
