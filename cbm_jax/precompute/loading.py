"""Loading pretrained weights, or failing: random ones never stand in."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, argument, some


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


def fastest_precision(model: Any) -> AbstractContextManager[None]:
    """Within this, a transformer multiplies in bfloat16, if it is on a CPU that has that type.

    Networks with batch normalisation stay in float32. Bfloat16 would change the features of CLIP
    RN50 several times as much as those of a transformer.
    """
    has = getattr(torch.cpu, "get_capabilities", dict)()
    is_faster = next(model.parameters()).is_cpu and (has.get("avx512_bf16") or has.get("amx_bf16"))
    is_safe = not any(key.endswith("running_var") for key, _ in model.named_buffers())
    is_allowed = not os.environ.get("CBM_JAX_FLOAT32")
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(is_faster and is_safe and is_allowed))


@contextmanager
def loading(model: str, way_out: str, in_presets: bool = True) -> Iterator[None]:
    """Turn whatever a model library raises into an error that says what to do."""
    try:
        yield
    except CbmError:
        raise
    except Exception as error:  # hubs, archives and state dicts each fail in their own way
        cause = " ".join(str(error).split())
        cause = cause if len(cause) <= 300 else f"{cause[:300]}…"
        light = argument("preset", "light")
        smaller = f" The models of {light} are smaller downloads." if in_presets else ""
        raise CbmError(
            f"Cannot load {model} ({type(error).__name__}: {cause}). Check the name and the "
            f"connection, or {way_out}.{smaller}"
        ) from error


def quiet_transformers() -> None:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def from_transformers(
    auto_class: Any, name: str, unused: tuple[str, ...] = (), dtype: Any = torch.float32
) -> tuple[Any, bool]:
    """The model, and whether all its weights were found. Only `unused` prefixes may be missing."""
    quiet_transformers()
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
