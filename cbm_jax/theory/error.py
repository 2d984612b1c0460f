"""The error of a random concept layer (Srivastava, Yan and Weng 2024), three ways.

A Gaussian layer is the same in every orthonormal basis, so all that matters is the classifier in
the eigenbasis of its features. The paper's bound and our prediction are formulas on that, in NumPy
and float64 whatever JAX is set to. The simulation measures actual draws of the layer, for every k
from one QR factorisation each.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.optimize import brentq
from scipy.special import expit

from cbm_jax import devices
from cbm_jax.data.limits import require_memory
from cbm_jax.errors import CbmError, warn
from cbm_jax.theory.inputs import concept_counts, error_share, vector_or_matrix, whole_number

_ROUNDING = 1e-5  # float32's, as a float64 matrix may well have been computed in that
_ROUNDING_16_BIT = 1e-2

DRAWS = 100

_CPU_BATCH_ELEMENTS = 2**20
_ACCELERATOR_BATCH_ELEMENTS = 2**26


@dataclass(frozen=True, eq=False)
class Eigenbasis:
    """Only the directions in which the features vary are kept.

    Attributes:
        variances: the positive eigenvalues, largest first.
        targets: Σ^½w, outputs × directions.
        dimension: d, which counts the other directions too.
        worst: λ_max·‖w‖², the paper's bound at k = 0.
    """

    variances: np.ndarray
    targets: np.ndarray
    dimension: int
    worst: float

    @classmethod
    def of(cls, covariance: Any, w: Any = None) -> Self:
        """Without `w`, the errors are the mean over all unit vectors.

        That mean is the error of one vector, with equal weight in every eigendirection.
        """
        covariance = vector_or_matrix("covariance", covariance)
        d = len(covariance)
        if covariance.shape[-1] != d:
            raise CbmError(
                f"covariance has shape {covariance.shape}, and must be square. If these are "
                "features, take their covariance first."
            )
        weights = np.full((1, d), d**-0.5) if w is None else _weights(w, d)
        if covariance.ndim == 1:
            variances, rotated = _diagonal(covariance), weights
        else:
            variances, vectors = _eigenpairs(covariance)
            rotated = weights if w is None else weights @ vectors
        kept = np.argsort(-variances, kind="stable")[: np.count_nonzero(variances)]
        targets = rotated[:, kept] * np.sqrt(variances[kept])
        basis = cls(variances[kept], targets, d, float(variances.max() * np.sum(weights**2)))
        if covariance.ndim == 2 and w is not None and basis.rank < d:
            _check_nothing_lost(covariance, weights, basis.variance)
        return basis

    @property
    def rank(self) -> int:
        return len(self.variances)

    @property
    def variance(self) -> float:
        """The summed variance of the outputs, which is the error with no concept at all."""
        return float(np.sum(self.targets**2))

    def bound(self, k: int) -> float:
        return self.worst * max(1 - k / self.dimension, 0)

    def predicted(self, k: int) -> float:
        """Σᵢ sᵢ(vᵢᵀw)² / (1 + γsᵢ), where Σᵢ γsᵢ / (1 + γsᵢ) = k."""
        if k >= self.rank:
            return 0.0
        if k == 0:
            return self.variance
        logs = np.log(self.variances)
        odds = np.log(k / (self.rank - k))  # log γs, if all the variances were s
        log_gamma = brentq(
            lambda t: expit(t + logs).sum() - k, odds - logs[0] - 1, odds - logs[-1] + 1
        )
        return float(np.sum(self.targets**2 @ expit(-log_gamma - logs)))

    def needed(self, error: float) -> tuple[int, int]:
        """The least k within this share of the variance: as predicted, and by the bound."""
        allowed, ks = error_share(error) * self.variance, range(self.dimension + 1)
        return (
            bisect_left(ks, True, key=lambda k: self.predicted(k) <= allowed),
            bisect_left(ks, True, key=lambda k: self.bound(k) <= allowed),
        )


def _weights(w: Any, d: int) -> np.ndarray:
    weights = vector_or_matrix("w", w)
    if weights.shape[-1] != d:
        fix = "Transpose it." if len(weights) == d else "Give both for the same features."
        raise CbmError(
            f"w has shape {weights.shape}, and the covariance is of {d} features, so it must be "
            f"({d},) or (outputs, {d}). {fix}"
        )
    return np.atleast_2d(weights).astype(float)


def _diagonal(variances: np.ndarray) -> np.ndarray:
    if variances.min() < 0:
        at = variances.argmin()
        raise CbmError(f"covariance[{at}] is {variances[at]}, and no variance is negative.")
    return variances.astype(float)


def _eigenpairs(covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues that are negative by rounding, or that float64 cannot tell from 0, become 0."""
    d, matrix = len(covariance), covariance.astype(float)
    rounding = _ROUNDING_16_BIT if covariance.itemsize == 2 else _ROUNDING
    if (skew := abs(matrix - matrix.T)).max() > rounding * abs(matrix).max():
        i, j = np.unravel_index(skew.argmax(), skew.shape)
        raise CbmError(
            f"covariance must be symmetric, but [{i}, {j}] is {matrix[i, j]:g} and [{j}, {i}] is "
            f"{matrix[j, i]:g}."
        )
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    if values[0] < -rounding * values[-1]:
        raise CbmError(
            f"covariance must be positive semidefinite, but its eigenvalues run from "
            f"{values[0]:.3g} to {values[-1]:.3g}. Compute it in float64, from centred features."
        )
    return np.where(values > d * np.finfo(float).eps * values[-1], values, 0), vectors


def _check_nothing_lost(covariance: np.ndarray, weights: np.ndarray, kept: float) -> None:
    whole = np.sum(weights @ covariance * weights)
    if whole - kept > _ROUNDING * np.sum(abs(weights) @ abs(covariance) * abs(weights)):
        warn(
            f"{1 - kept / whole:.2%} of the outputs' variance is left out, as it lies in "
            "directions too weak for float64 beside the strongest. Rescale the features."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class RandomCblError:
    """Expected squared errors, added over the outputs. Each array has one value a k.

    Attributes:
        ks: the numbers of concepts, as given.
        simulated: the mean over the draws.
        standard_error: of that mean.
        predicted: the approximation from the covariance's whole spectrum.
        bound: the paper's, λ_max·(1 − k/d)·‖w‖², and 0 from k = d.
        variance: of the outputs. It is the error at k = 0, and the unit of a relative error.
        rank: of the covariance. From k = `rank` the error is 0.
    """

    ks: np.ndarray
    simulated: np.ndarray
    standard_error: np.ndarray
    predicted: np.ndarray
    bound: np.ndarray
    variance: float
    rank: int


def random_cbl_error(
    covariance: Any, w: Any, ks: int | Iterable[int], *, draws: int = DRAWS, seed: int = 0
) -> RandomCblError:
    """How far the best affine function of k Gaussian concepts is from the classifier `z @ w.T`.

    Args:
        covariance: of the features z: d × d, or the d variances of a diagonal one. It may be
            singular.
        w: d weights, or outputs × d as in `Head.weight`.
        ks: numbers of concepts, from 0 up.
        draws: how many layers to simulate. Every k is measured on the same ones.
    """
    return error_in(Eigenbasis.of(covariance, w), ks, draws, seed)


def concepts_needed(covariance: Any, w: Any, error: float) -> int:
    """The least k whose predicted error is at most the share `error` of the outputs' variance."""
    return Eigenbasis.of(covariance, w).needed(error)[0]


def error_in(basis: Eigenbasis, ks: int | Iterable[int], draws: int, seed: int) -> RandomCblError:
    counts, draws = concept_counts(ks), whole_number("draws", draws, 2)
    errors = draw_errors(basis, counts, draws, whole_number("seed", seed, 0))
    return RandomCblError(
        ks=counts,
        simulated=errors.mean(axis=0),
        standard_error=errors.std(axis=0, ddof=1) / np.sqrt(draws),
        predicted=np.array([basis.predicted(k) for k in counts]),
        bound=np.array([basis.bound(k) for k in counts]),
        variance=basis.variance,
        rank=basis.rank,
    )


def draw_errors(basis: Eigenbasis, ks: np.ndarray, draws: int, seed: int) -> np.ndarray:
    """Draws × `ks`. A draw's layer of k concepts is the start of its wider ones."""
    errors, inexact = np.zeros((draws, len(ks))), ks < basis.rank
    if not (inexact.any() and basis.variance):
        return errors
    # Outputs beyond the rank add columns but no information: their R has the same distances.
    targets = basis.targets / np.sqrt(basis.variance)
    if len(targets) > basis.rank:
        targets = np.asarray(np.linalg.qr(targets, mode="r"))
    scales = np.sqrt(basis.variances / basis.variances[0])
    problem = jax.device_put((scales.astype(np.float32), targets.astype(np.float32)))

    width = int(ks[inexact].max())
    elements = (width + len(targets)) * basis.rank
    require_memory(
        12 * elements, f"A layer of {width:,} concepts", "Ask for fewer.", on_device=True
    )
    size = _batch_size(draws, elements)
    batches = [
        _coordinates(np.uint32(seed), np.arange(start, start + size), *problem, width)
        for start in range(0, draws, size)
    ]
    squares = np.concatenate(batches)[:draws].astype(float) ** 2
    # Summed from the far end, as the variance less the explained part would cancel.
    tails = np.cumsum(squares[:, ::-1], axis=1)[:, ::-1]
    errors[:, inexact] = basis.variance * tails[:, ks[inexact]]
    return errors


def _batch_size(draws: int, elements: int) -> int:
    """How many draws to simulate at once. All batches are as large, to be compiled once."""
    budget = _CPU_BATCH_ELEMENTS if devices.on_cpu() else _ACCELERATOR_BATCH_ELEMENTS
    batches = math.ceil(draws / max(1, budget // elements))
    return math.ceil(draws / batches)


@partial(jax.jit, static_argnames="width")
def _coordinates(
    seed: Int[Array, ""],
    draws: Int[Array, " draws"],
    scales: Float[Array, " rank"],
    targets: Float[Array, "outputs rank"],
    width: int,
) -> Float[Array, "draws rank"]:
    """How far the targets reach along each vector of a basis whose first k span k concepts.

    The targets ride along as further columns of the factorisation, so R holds Qᵀ·targets and Q is
    never formed. Float32 is enough only because `scales` falls: Householder's rounding is then
    relative to each row, and not to the largest.
    """

    def one(draw: Array) -> Array:
        key = jax.random.fold_in(jax.random.key(seed), draw)
        layer = scales * jax.random.normal(key, (width, len(scales)), scales.dtype)
        transposed, _ = jnp.linalg.qr(jnp.vstack([layer, targets]).T, mode="raw")
        return jnp.linalg.norm(jnp.tril(transposed[width:], width), axis=0)

    with jax.default_matmul_precision("highest"):
        return jax.vmap(one)(draws)
