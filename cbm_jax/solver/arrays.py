"""Code that serves NumPy and JAX arrays alike.

On a CPU the solver's small matrices are handled by NumPy, which has nothing to compile. On an
accelerator the same lines are traced.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

AnyArray = Any  # of NumPy or of JAX, or a number


def namespace(*trees: Any) -> Any:
    """`jax.numpy` if any of these holds a JAX array, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def divide_up(size: int, parts: int) -> int:
    return (size + parts - 1) // parts
