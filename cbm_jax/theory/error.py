"""The error of a random concept layer (Srivastava, Yan and Weng 2024), three ways."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cbm_jax.theory.eigenbasis import Eigenbasis
from cbm_jax.theory.inputs import concept_counts, whole_number
from cbm_jax.theory.simulation import draw_errors

DRAWS = 100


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
