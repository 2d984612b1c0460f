"""Users' arrays: NumPy, safetensors and PyTorch files. None of them can run code."""

import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError

import ml_dtypes
import numpy as np
from safetensors import safe_open

from cbm_jax.data.limits import require_memory
from cbm_jax.data.splits import SPLIT_OF_NAME
from cbm_jax.errors import CbmError, some, warn
from cbm_jax.io import torch_files

Loaders = dict[str, Callable[[], np.ndarray]]

STORED_DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}
_SUFFIXES = (".npy", ".safetensors", *torch_files.SUFFIXES)
_ARRAY_OF_WORD = {"x": "X", "activations": "X", "y": "y", "labels": "y", "c": "C"}
_ARRAY_OF_WORD |= {"group": "groups", "groups": "groups"}
_MAP_IT = "Save each array as an .npy file, which is read in parts."


def load_npy(path: Path) -> np.ndarray:
    """A read-only memory map."""
    try:
        return _with_dtype(np.lib.format.open_memmap(path, mode="r"))
    except (TokenError, SyntaxError, OverflowError) as error:
        raise ValueError("its header cannot be parsed") from error


def read_array(source: str) -> np.ndarray:
    """The array in `FILE:KEY`, or in a `FILE` that holds only one."""
    name, _, key = (source, "", "") if Path(source).exists() else source.rpartition(":")
    path = Path(name or source)
    with _opening(path):
        loaders = _loaders(path)
        key = key or (next(iter(loaders)) if len(loaders) == 1 else "")
        if key not in loaders:
            raise CbmError(f"{path} holds {some(loaders)}. Name one, as in {path}:KEY.")
        return loaders[key]()


def read_bundle(
    path: Path, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Named arrays from one file, or from a folder with a file for each.

    `x_valid` is `X_val`, and the ANEC-evaluator's `test_labels` is `y_test`, and so on.
    """
    with _opening(path):
        held = list(_in_folder(path) if path.is_dir() else _loaders(path).items())
        names = [_usual_name(name) for name, _ in held]
        if missing := [name for name in required if name not in names]:
            holds = some((name for name, _ in held), 8) or "no arrays"
            raise CbmError(f"{path} lacks {some(missing)}. It holds {holds}.")
        if twice := [name for name in (*required, *optional) if names.count(name) > 1]:
            raise CbmError(f"{path} holds {some(twice)} twice, in two forms. Keep one of each.")
        if unused := [name for name in names if name not in (*required, *optional)]:
            warn(f"Not used from {path}: {some(unused)}.")
        return {
            name: load() for name, (_, load) in zip(names, held, strict=True) if name not in unused
        }


def _in_folder(folder: Path) -> Iterator[tuple[str, Callable[[], np.ndarray]]]:
    for file in sorted(folder.glob("[!.]*")):
        if file.suffix.lower() in _SUFFIXES:
            yield file.stem, partial(read_array, str(file))


def _usual_name(name: str) -> str:
    first, _, second = name.lower().partition("_")
    for array, split in ((first, second), (second, first)):
        if array in _ARRAY_OF_WORD and split in SPLIT_OF_NAME:
            return f"{_ARRAY_OF_WORD[array]}_{SPLIT_OF_NAME[split]}"
    return name


def _loaders(path: Path) -> Loaders:
    """For each array in the file, a function that reads it."""
    suffix = path.suffix.lower()
    if suffix in (".safetensors", *torch_files.SUFFIXES):
        require_memory(path.stat().st_size, f"Reading {path}", _MAP_IT)
    if suffix in torch_files.SUFFIXES:
        content = torch_files.read_pt(path)
        arrays = content if isinstance(content, dict) else {path.stem: content}
        return {key: partial(np.asarray, array) for key, array in arrays.items()}
    if suffix == ".safetensors":
        file = safe_open(path, "numpy")
        return {key: partial(file.get_tensor, key) for key in file.keys()}  # noqa: SIM118
    if not zipfile.is_zipfile(path):
        return {path.stem: partial(np.asanyarray, load_npy(path))}
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    require_memory(sum(member.file_size for member in members), f"Unpacking {path}", _MAP_IT)
    return {m.filename.removesuffix(".npy"): partial(_unpack, path, m) for m in members}


def _unpack(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(member.filename) as file:
        return _with_dtype(np.lib.format.read_array(file, allow_pickle=False))


def _with_dtype(array: np.ndarray) -> np.ndarray:
    """Restore bfloat16, which the `.npy` format records as two raw bytes."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    if not path.exists():
        raise CbmError(f"{path} does not exist. Check the path.")
    try:
        yield
    except (CbmError, Warning):
        raise
    except Exception as error:  # zip, zlib, safetensors and NumPy each have errors of their own
        raise CbmError(
            f"Cannot read {path} as arrays ({error}). Save plain arrays of numbers or strings, "
            "not Python objects, as .npy, .npz, .safetensors or .pt."
        ) from error
