"""Telling whether saved work was computed by the code that is installed now."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

_FOLDERS = ("data", "methods", "metrics", "models", "nn", "solver", "training")
_LIBRARIES = ("jax", "jaxlib", "flax", "optax")


@cache
def numerics_digest() -> str:
    """Of the source that trains and measures models, and the versions of the libraries under it.

    A version number would do only if it were raised with every change, in every clone.
    """
    package = Path(__file__).parents[1]
    digest = hashlib.sha256(repr([version(name) for name in _LIBRARIES]).encode())
    for folder in _FOLDERS:
        for file in sorted((package / folder).rglob("*")):
            if file.suffix in (".py", ".c", ".h"):
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]
