"""Loading pretrained weights, or failing: random ones never stand in."""

import hashlib
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, argument, some
from cbm_jax.precompute.specs import PRESETS

_REFUSALS = {
    401: "Check the name, and if the model is private or gated, set HF_TOKEN",
    403: "It, or a proxy on the way, refuses this model. Ask for access and set HF_TOKEN",
    404: "Check the name",
    429: "It has had too many requests. Try again later",
}


def pick_device(name: str | None) -> torch.device:
    """The named device, or else the accelerator if there is one."""
    accelerator = (
        torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    )
    if name is None:
        return accelerator or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).split(". ")[0].splitlines()[0]
        raise CbmError(f"PyTorch cannot use device {name!r}: {cause}. Try 'cpu'.") from error


def ready(model: Any, device: torch.device) -> None:
    """Prepare a model for inference. Convolutions are faster with their channels last."""
    model.eval().to(device, memory_format=torch.channels_last)


@contextmanager
def loading(role: str, name: str, way_out: str) -> Iterator[None]:
    """Turn whatever a model library raises into an error that says what to do."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except CbmError:
        raise
    except Exception as error:  # hubs, archives and state dicts each fail in their own way
        status = _http_status(error)
        if status in _REFUSALS:  # which the libraries report as a lack of internet
            raise CbmError(
                f"Cannot load the {role} {name}: the hub answered {status}. {_REFUSALS[status]}, "
                f"or {way_out}."
            ) from error
        cause = textwrap.shorten(str(error), 300, placeholder="…")
        smaller = f" The models of {argument('preset', 'light')} are smaller downloads."
        raise CbmError(
            f"Cannot load the {role} {name} ({type(error).__name__}: {cause}). Check the name and "
            f"the connection, or {way_out}.{smaller if name in PRESETS['paper'] else ''}"
        ) from error


def _http_status(error: BaseException | None) -> int | None:
    """The status of the HTTP response that led to `error`, if one did."""
    if error is None:
        return None
    status = getattr(getattr(error, "response", None), "status_code", None)
    return status or _http_status(error.__cause__ or error.__context__)


def from_transformers(
    auto_class: Any, name: str, unused: tuple[str, ...] = (), dtype: Any = torch.float32
) -> tuple[Any, bool]:
    """The model, and whether all its weights were found. Only `unused` prefixes may be missing."""
    model, report = auto_class.from_pretrained(name, dtype=dtype, output_loading_info=True)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise CbmError(
            f"{name} has no weights for {some(missing, 3)}, which would be random. "
            f"Name a complete checkpoint of a {type(model).__name__}."
        )
    return model, not report["missing_keys"]


def describe(name: str, model: torch.nn.Module, preprocessing: Any) -> Json:
    """An entry's origin. The digest identifies weights whichever library or file they came from."""
    digest = hashlib.sha256()
    # Sorted by content, since libraries rename and reorder their tensors between releases.
    statistics = [
        b for key, b in model.named_buffers() if key.endswith(("running_mean", "running_var"))
    ]
    tensors = (t.detach().cpu().contiguous().numpy() for t in [*model.parameters(), *statistics])
    for part in sorted(hashlib.sha256(tensor.tobytes()).digest() for tensor in tensors):
        digest.update(part)
    return {
        "model": name,
        "revision": getattr(getattr(model, "config", None), "_commit_hash", None),
        "weights": digest.hexdigest()[:16],
        "preprocessing": preprocessing,
    }
