"""An affine map whose weight has a row for each output, as the saved formats and heads have."""

from typing import Any, Self

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float

from cbm_jax.errors import CbmError


class Affine(nnx.Module):
    """`x @ weight.T + bias`, on the last axis.

    It differs from `nnx.Linear` in the layout of the weight, which is outputs × inputs. So
    `weight[c]` holds the weights of class or concept `c`, as it does in a `cbm_jax.Head`.

    Args:
        in_features: the size of the input's last axis.
        out_features: the size of the output's last axis.
        rngs: draws the weight, with a variance of 1 / `in_features`. With `None` the weight
            starts at zero. The bias always does.
    """

    def __init__(self, in_features: int, out_features: int, *, rngs: nnx.Rngs | None) -> None:
        shape = (out_features, in_features)
        draw = nnx.initializers.lecun_normal(in_axis=-1, out_axis=-2)
        weight: Any = np.zeros(shape, np.float32) if rngs is None else draw(rngs.params(), shape)
        bias: Any = np.zeros(out_features, np.float32)
        self.weight, self.bias = nnx.Param(weight), nnx.Param(bias)

    @classmethod
    def from_arrays(cls, weight: Any, bias: Any) -> Self:
        """The map with this `weight` (outputs × inputs) and `bias`."""
        affine = cls(0, 0, rngs=None)
        affine.weight, affine.bias = nnx.Param(weight), nnx.Param(bias)
        return affine

    def __call__(self, x: Float[Array, "... inputs"]) -> Float[Array, "... outputs"]:
        return project(x, self.weight.get_value()) + self.bias.get_value()

    def arrays(self) -> dict[str, Any]:
        """The arguments of `from_arrays`."""
        return {"weight": self.weight.get_value(), "bias": self.bias.get_value()}


def project(
    x: Float[Array, "... inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "... outputs"]:
    """`x @ weight.T` as one product of two matrices, which a CPU does faster than a stack."""
    return (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], weight.shape[0])


def as_float32(x: ArrayLike, width: int, name: str) -> Array:
    """A module's input as a JAX array, once its last axis is known to have the right size."""
    if np.shape(x)[-1:] != (width,):
        raise CbmError(
            f"The last axis of {name} must have size {width}, but the shape is {np.shape(x)}."
        )
    return jax.numpy.asarray(x, np.float32)


def without_directions(weight: np.ndarray, scale: Any, directions: np.ndarray) -> np.ndarray:
    """A weight on `scale * x`, changed so that it ignores some orthonormal directions of `x`."""
    along = (weight * scale) @ directions.T @ directions
    return (weight - along / np.where(scale == 0, np.inf, scale)).astype(np.float32)
