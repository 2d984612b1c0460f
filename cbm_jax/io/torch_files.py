"""`.pt` files of tensors. PyTorch is imported on first use, and never runs a file's code."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from cbm_jax.data.limits import require_memory
from cbm_jax.errors import CbmError, some
from cbm_jax.io.files import staged

SUFFIXES = (".pt", ".pth")
_FORMS = "Save a tensor, or a dict of tensors, with torch.save."


def read_pt(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """A tensor or a dict of tensors, from whichever device saved it."""
    torch = _torch(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise CbmError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except pickle.UnpicklingError as error:
        raise CbmError(
            f"{path} is damaged, or holds Python objects, whose loading could run code. {_FORMS}"
        ) from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise CbmError(f"{path} is damaged or is not a PyTorch file. {_FORMS}") from error
    if torch.is_tensor(content):
        return _as_array(content, path)
    if not isinstance(content, Mapping):
        raise CbmError(f"{path} holds a {type(content).__name__}. {_FORMS}")
    if odd := [key for key, value in content.items() if not torch.is_tensor(value)]:
        raise CbmError(f"{path} holds something other than a tensor under {some(odd)}. {_FORMS}")
    return {str(key): _as_array(value, path) for key, value in content.items()}


def write_pt(path: Path, array: np.ndarray) -> None:
    torch = _torch(path)
    array = np.array(array, order="C")  # a copy, as PyTorch wants memory that it may write to
    if array.dtype == ml_dtypes.bfloat16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    with staged(path) as draft, draft.open("wb") as file:
        torch.save(tensor, file)


def _as_array(tensor: Any, path: Path) -> np.ndarray:
    torch = _torch(path)
    size = tensor.numel() * tensor.element_size()  # a sparse tensor's is more than its file's
    require_memory(size, f"A tensor in {path}", "Save fewer rows or columns.")
    tensor = tensor.detach().to_dense()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    try:
        return tensor.numpy()
    except TypeError as error:
        raise CbmError(f"{path} holds {tensor.dtype}. Convert it with .float().") from error


def _torch(path: Path) -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise CbmError(f"{path} is a PyTorch file, so needs it. Run: pip install torch") from error
    return torch
