"""Time `random_cbl_error` against NumPy loops of QR factorisations, and check its prediction.

    python scripts/benchmark_theory.py [FEATURES.npz] [--draws 100]

The file holds `features` and `labels`. The classifier is their least-squares fit to one-hot labels.
"""

import argparse
from pathlib import Path

import numpy as np
from benchmarking import hardware, timed

from cbm_jax import theory
from cbm_jax.io.arrays import read_array


def load_classifier(path: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """The covariance, and classes × features weights. Without a file, 512 made-up features."""
    if path is None:
        rng = np.random.default_rng(0)
        vectors = np.linalg.qr(rng.normal(size=(512, 512)))[0]
        return vectors * theory.power_law(512) @ vectors.T, rng.normal(size=(100, 512))
    X, y = read_array(f"{path}:features"), read_array(f"{path}:labels")
    covariance, mean = theory.feature_covariance(X), X.mean(axis=0, dtype=float)
    cross = np.array([(X[y == label] - mean).sum(axis=0) for label in np.unique(y)]) / len(X)
    return covariance, np.linalg.lstsq(covariance, cross.T)[0].T


def plain_loop(covariance: np.ndarray, w: np.ndarray, ks: np.ndarray, draws: int) -> np.ndarray:
    """As the theorem reads: one QR of Σ^½Aᵀ a draw, which serves every k."""
    values, vectors = np.linalg.eigh(covariance)
    root = vectors * np.sqrt(values.clip(0)) @ vectors.T
    rng, targets, explained = np.random.default_rng(0), root @ w.T, np.zeros(ks.max())
    for _ in range(draws):
        q = np.linalg.qr(root @ rng.standard_normal((len(root), ks.max())))[0]
        explained += np.square(q.T @ targets).sum(axis=1)
    return np.square(targets).sum() - np.cumsum(explained)[ks - 1] / draws


def tuned_loop(covariance: np.ndarray, w: np.ndarray, ks: np.ndarray, draws: int) -> np.ndarray:
    """The library's own method in NumPy, whose QR is always float64: the eigenbasis, and no Q."""
    values, vectors = np.linalg.eigh(covariance)
    scales = np.sqrt(values.clip(0))
    rng, targets, squares = np.random.default_rng(0), w @ vectors * scales, 0.0
    for _ in range(draws):
        layer = scales * rng.standard_normal((ks.max(), len(scales)))
        r = np.linalg.qr(np.vstack([layer, targets]).T, mode="r")
        squares += np.square(r[:, ks.max() :]).sum(axis=1)
    return np.cumsum(squares[::-1])[::-1][ks] / draws


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("features", nargs="?", type=Path, help="synthetic if left out")
    parser.add_argument("--draws", type=int, default=100)
    args = parser.parse_args()
    covariance, w = load_classifier(args.features)
    ks = np.arange(5, min(501, np.linalg.matrix_rank(covariance, hermitian=True)))

    def ours() -> theory.RandomCblError:
        return theory.random_cbl_error(covariance, w, ks, draws=args.draws)

    print(f"d = {len(covariance)}, {len(w)} outputs, {args.draws} draws; {hardware()}")
    (result, cold), (_, warm) = timed(ours), timed(ours)
    gap, slack = abs(result.predicted / result.simulated - 1), result.bound / result.simulated
    print(f"At every k from {ks[0]} to {ks[-1]}:")
    print(f"  the prediction is within {gap.max():.2%} (furthest at k = {ks[gap.argmax()]})")
    print(f"  the standard error is at most {max(result.standard_error / result.simulated):.2%}")
    print(f"  the bound is {slack.min():.0f} to {slack.max():.0f} times the simulation")
    print(f"random_cbl_error: {cold:.2f} s with compilation, then {warm:.2f} s")
    for name, loop in (("plain", plain_loop), ("tuned", tuned_loop)):
        errors, seconds = timed(lambda loop=loop: loop(covariance, w, ks, args.draws))
        print(
            f"{name} NumPy loop: {seconds:.2f} s, which is {seconds / cold:.1f} × and "
            f"{seconds / warm:.1f} × that; within {abs(errors / result.simulated - 1).max():.2%}"
        )


if __name__ == "__main__":
    main()
