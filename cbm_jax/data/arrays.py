"""Users' NumPy files. Nothing here unpickles."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import ml_dtypes
import numpy as np

from cbm_jax.errors import CbmError, some, warn

STORED_DTYPES: dict[str, np.dtype] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
}


def load_npy(path: Path) -> np.ndarray:
    """A read-only memory map."""
    return _with_dtype(np.lib.format.open_memmap(path, mode="r"))


def read_array(source: str) -> np.ndarray:
    """The array in `FILE.npy`, in `FILE.npz:KEY`, or in an `.npz` that holds only one."""
    name, _, key = (source, "", "") if Path(source).exists() else source.rpartition(":")
    path = Path(name or source)
    with _opening(path):
        if not zipfile.is_zipfile(path):
            return load_npy(path)
        with np.load(path, allow_pickle=False) as archive:
            key = key or (archive.files[0] if len(archive.files) == 1 else "")
            if key not in archive.files:
                raise CbmError(f"{path} holds {some(archive.files)}. Name one, as in {path}:KEY.")
            return _with_dtype(archive[key])


def read_bundle(
    path: Path, required: Sequence[str], optional: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Named arrays from an `.npz`, or memory-mapped from a folder of `NAME.npy` files."""
    with _opening(path):
        if path.is_dir():
            sources = {file.stem: str(file) for file in sorted(path.glob("[!.]*.npy"))}
        else:
            with zipfile.ZipFile(path) as archive:
                keys = [name.removesuffix(".npy") for name in archive.namelist()]
            sources = {key: f"{path}:{key}" for key in keys}
    if missing := [name for name in required if name not in sources]:
        raise CbmError(f"{path} lacks {some(missing)}. It holds {some(sources, 8) or 'no arrays'}.")
    if unused := [name for name in sources if name not in (*required, *optional)]:
        warn(f"Not used from {path}: {some(unused)}.")
    return {name: read_array(source) for name, source in sources.items() if name not in unused}


def _with_dtype(array: np.ndarray) -> np.ndarray:
    """The `.npy` format has no name for bfloat16, and records it as two raw bytes."""
    return array.view(ml_dtypes.bfloat16) if array.dtype == "V2" else array


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    if not path.exists():
        raise CbmError(f"{path} does not exist. Check the path.")
    try:
        yield
    except CbmError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise CbmError(
            f"Cannot read {path} as NumPy data ({error}). Save plain arrays of numbers or strings, "
            "not Python objects, with numpy.savez or numpy.save."
        ) from error
