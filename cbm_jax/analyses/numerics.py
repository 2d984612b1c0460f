"""Telling whether saved work was computed by the release that is installed now."""

from functools import cache
from importlib.metadata import version

from cbm_jax import __version__

_LIBRARIES = ("jax", "jaxlib", "flax", "optax")


@cache
def numerics_digest() -> str:
    """The versions of this library and of those that it computes with."""
    return " ".join([__version__, *map(version, _LIBRARIES)])
