"""`embed`: from photos to a model's inputs, with the pretrained model that it was trained on."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from cbm_jax import progress
from cbm_jax.data.origin import Origin
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.io.images import open_image
from cbm_jax.io.pictures import as_upright_rgb
from cbm_jax.io.store.entry import changed_preprocessing, require_same_weights
from cbm_jax.models.inputs import Embeddings
from cbm_jax.models.model import Model
from cbm_jax.models.provenance import Provenance
from cbm_jax.precompute import pretrained
from cbm_jax.precompute.batching import batches
from cbm_jax.precompute.pretrained import RowModel, backbone_rows, encoder_rows
from cbm_jax.precompute.specs import BackboneSpec, TokenShape

Photo = str | Path | Image.Image

# The pretrained model that each living model last used, with the arguments that loaded it.
_loaded: WeakKeyDictionary[Provenance, tuple[Any, RowModel]] = WeakKeyDictionary()


def embed(
    model: Model,
    images: Photo | Iterable[Photo],
    *,
    checkpoint: str | Path | None = None,
    device: str | None = None,
) -> Any:
    """What the model's methods take, for some photos. `model.embed(images)` does the same.

    This needs PyTorch, and a model that was trained on a store of images. The backbone stays loaded
    for the next call.

    Args:
        images: paths or PIL images. One that cannot be read is an error, so row i is image i.
        checkpoint: where the backbone's weights are, if they have moved.
        device: for PyTorch. By default the GPU, if there is one.

    Returns:
        A matrix of images × features. For a located model, images × rows × columns × features. For
        one that reads patches, a pair of `.features` and `.patches`, which is one argument.

    Examples:
        >>> model.explain(model.embed(["photo.jpg"]))  # doctest: +SKIP
    """
    photos = [images] if isinstance(images, str | Path | Image.Image) else list(images)
    if odd := [photo for photo in photos if not isinstance(photo, str | Path | Image.Image)]:
        raise CbmError(f"images must be paths or PIL images, not a {type(odd[0]).__name__}.")
    if not photos:
        raise CbmError("images is empty. Give at least one path or PIL image.")
    if absent := [str(p) for p in photos if isinstance(p, str | Path) and not Path(p).is_file()]:
        raise CbmError(f"There is no file {some(absent)}. Check the path.")
    provenance, asked = model.provenance, (Path(checkpoint) if checkpoint else None, device)
    if provenance not in _loaded or _loaded[provenance][0] != asked:
        _loaded[provenance] = asked, photo_reader(provenance.origin, *asked)
    reader, bits = _loaded[provenance][1], provenance.origin.backbone.get("bits")

    def prepare(at: int) -> Any:
        photo = photos[at]
        try:
            if isinstance(photo, Image.Image):
                return reader.prepare(as_upright_rgb(photo, f"images[{at}]", bits))
            return reader.prepare(open_image(Path(photo), bits))
        except ValueError as error:  # `batches` would leave an unreadable image out
            raise CbmError(f"images[{at}]: {error}") from error

    with progress.track("Embedding", len(photos), announce=False) as advance:
        prepared = batches(range(len(photos)), prepare, reader.batch_size, advance)
        parts = [reader.encode(list(batch.values())) for batch in prepared]
    arrays = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return as_inputs(arrays)


def as_inputs(arrays: dict[str, np.ndarray]) -> Any:
    """What a `photo_reader` encodes, as the one argument of a model's methods."""
    return Embeddings(**arrays) if "patches" in arrays else arrays["features"]


def photo_reader(origin: Origin, checkpoint: Path | None, device: str | None) -> RowModel:
    """Loads the pretrained model. Its `encode` gives a model's inputs by name."""
    recorded = origin.backbone
    if recorded["model"] is None:
        raise CbmError(
            "The model was trained on imported features, so its backbone is not known. Compute the "
            "image's features as you did those, and call model.explain(features)."
        )
    reader = _load(BackboneSpec.of(recorded, checkpoint), device, origin)
    way_out = f"give {argument('checkpoint')}"
    require_same_weights(recorded, reader.origin, "the model was trained on", way_out)
    if changed := changed_preprocessing(recorded, reader.origin):
        raise CbmError(
            f"The backbone prepares images otherwise than in training, in {some(changed)}, so the "
            f"model would get other inputs. Restore those settings, or {way_out}."
        )
    return reader


def _load(spec: BackboneSpec, device: str | None, origin: Origin) -> RowModel:
    """What computes, from photos, the array of `ConceptData` that a model reads."""
    if origin.field == "embeddings":
        return encoder_rows(pretrained.load_encoder(spec, device), **origin.patches or {})
    if origin.field == "tokens":
        shape = TokenShape(**origin.backbone["tokens"])
        return backbone_rows(pretrained.load_token_backbone(spec, shape, device))
    return backbone_rows(pretrained.load_backbone(spec, device))
