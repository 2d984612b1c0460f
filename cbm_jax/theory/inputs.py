"""What the theory is given: covariances, of features or by name, and checks on the rest.

A vector of variances stands for a diagonal covariance.
"""

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError

_LARGEST_COUNT = 2**32 - 1  # JAX would wrap a larger seed around


def isotropic(d: int) -> np.ndarray:
    """`d` variances of 1."""
    return np.ones(whole_number("d", d, 1))


def power_law(d: int, exponent: float = 1.0) -> np.ndarray:
    """The variances 1, 2^-exponent, …, d^-exponent."""
    return np.arange(1.0, whole_number("d", d, 1) + 1) ** -_not_negative("exponent", exponent)


def spiked(d: int, spikes: int = 10, strength: float = 100.0) -> np.ndarray:
    """`d` variances: `spikes` of them are `strength`, and the rest are 1."""
    variances = isotropic(d)
    variances[: whole_number("spikes", spikes, 0, d)] = _not_negative("strength", strength)
    return variances


def feature_covariance(X: Any) -> np.ndarray:
    """The covariance of the rows of `X`, without Bessel's correction, summed in float64 batches."""
    table = Table.of(X)
    what = f"The covariance of {table.width:,} features"
    require_memory(24 * table.width**2, what, "Use fewer.")
    origin = table.moments.mean
    sums = np.zeros((table.width + 1, table.width))
    for _, rows in table.batches(devices.host_share(len(table))):
        offsets = np.subtract(rows, origin, dtype=np.float64)
        sums[:-1] += offsets.T @ offsets
        sums[-1] += offsets.sum(axis=0)
    means = devices.gather_hosts(sums).sum(axis=0) / len(table)
    return means[:-1] - np.outer(means[-1], means[-1])


def _not_negative(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < np.inf):
        raise CbmError(f"{name} must be a number from 0 up, not {value!r}.")
    return float(value)


def whole_number(name: str, value: Any, least: int, most: int = _LARGEST_COUNT) -> int:
    if not (isinstance(value, numbers.Real) and least <= float(value) <= most and value % 1 == 0):
        raise CbmError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")
    return int(float(value))


def concept_counts(ks: int | Iterable[int]) -> np.ndarray:
    """Numbers of concepts as an array of whole numbers, in the order given."""
    given = np.ravel(np.array(list(ks) if np.iterable(ks) else ks, object)).tolist()
    if not given:
        raise CbmError("ks is empty. Give one or more numbers of concepts.")
    return np.array([whole_number("Each k", k, 0) for k in given])


def error_share(error: Any) -> float:
    if not (isinstance(error, numbers.Real) and 0 <= float(error) <= 1):
        raise CbmError(
            f"The error is a share of the outputs' variance from 0 to 1, such as 0.05, "
            f"not {error!r}."
        )
    return float(error)


def vector_or_matrix(name: str, value: Any) -> np.ndarray:
    """Finite real numbers, in the precision that they came in."""
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise CbmError(f"{name} is not an array of numbers: {error}") from error
    if array.ndim not in (1, 2) or not array.size:
        raise CbmError(f"{name} must be a vector or a matrix, but its shape is {array.shape}.")
    array = Table.of(np.atleast_2d(array), name).source.reshape(array.shape)
    if len(bad := np.argwhere(~np.isfinite(array))):
        raise CbmError(f"{name}{bad[0].tolist()} is {array[tuple(bad[0])]}, which is not finite.")
    return array
