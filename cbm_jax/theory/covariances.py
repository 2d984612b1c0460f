"""Covariances: of features, or by name. A vector of variances stands for a diagonal one."""

import numbers
from typing import Any

import numpy as np

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.data.table import Table
from cbm_jax.errors import CbmError
from cbm_jax.theory.inputs import whole_number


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
