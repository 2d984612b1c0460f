"""What random concepts can do: their error in imitating a classifier, and their accuracy."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import jax
import numpy as np
from jax.tree_util import Partial

from cbm_jax import progress
from cbm_jax.analyses.baselines import prefixed_warnings
from cbm_jax.analyses.random_cbl_results import ErrorRow, ErrorStudy, NeededRow, WidthRow
from cbm_jax.data.data import ConceptData
from cbm_jax.data.limits import require_memory
from cbm_jax.data.origin import Json
from cbm_jax.errors import CbmError, argument
from cbm_jax.methods.base import Trial
from cbm_jax.methods.probe import best_probe
from cbm_jax.metrics.anec import accuracies, anec, anec_record
from cbm_jax.solver.head import Head
from cbm_jax.theory.error import Eigenbasis, error_in


def error_study(
    basis: Eigenbasis, ks: Sequence[int] | None, shares: Sequence[float], draws: int, seed: int
) -> ErrorStudy:
    """The error at each k, and the k that each of `shares` needs, checked on the same draws."""
    if not basis.variance:
        raise CbmError("The classifier's outputs never vary, so there is nothing to imitate.")
    ks = sorted(set(ks or _default_ks(basis.rank)))
    needed = [basis.needed(share) for share in shares]
    result = error_in(basis, [*ks, *(k for k, _ in needed)], draws, seed)
    columns = result.simulated, result.standard_error, result.predicted, result.bound
    rows = [ErrorRow(int(k), *map(float, row)) for k, *row in zip(result.ks, *columns, strict=True)]
    return ErrorStudy(
        dimension=basis.dimension,
        rank=basis.rank,
        outputs=len(basis.targets),
        variance=basis.variance,
        draws=draws,
        seed=seed,
        errors=rows[: len(ks)],
        needed=[
            NeededRow(**asdict(row), error=share, k_by_bound=by_bound)
            for share, (_, by_bound), row in zip(shares, needed, rows[len(ks) :], strict=True)
        ],
    )


def _default_ks(rank: int) -> list[int]:
    """1, 2, 5, 10, 20 and so on, then the last stretch, where the error falls to zero."""
    round_numbers = [m * 10**power for power in range(len(str(rank))) for m in (1, 2, 5)]
    last = [3 * rank // 4, 15 * rank // 16, rank]
    return [k for k in round_numbers if k < 0.7 * rank] + last


def linear_probe(trial: Trial) -> Head:
    """The dense probe, with λ chosen on validation, as a head on unstandardised features."""
    best = best_probe(trial, features := trial.train.table(), trial.val.table())
    mean, std = features.moments
    weight = best.weight.astype(float) / np.where(std > 0, std, np.inf)
    return replace(best, weight=weight, bias=best.bias - weight @ mean)


def accuracy_on_test(head: Head, test: ConceptData) -> float:
    return accuracies({0: head}, test.table(), test.class_indices)[0]


def accuracy_study(
    trial: Trial,
    test: ConceptData,
    probe: Head,
    covariance: np.ndarray,
    widths: Sequence[int],
) -> list[WidthRow]:
    """Test accuracy on the first concepts of one random layer, for each of `widths`.

    It is that of the probe's best imitation, and of a sparse head at each NEC up to the width.
    """
    shape = (max(widths), len(covariance))
    fix = f"Lower {argument('widths')}."
    require_memory(8 * shape[0] * shape[1], f"A layer of {shape[0]:,} concepts", fix)
    layer = np.random.default_rng(trial.seed).standard_normal(shape, np.float32)
    mean, rows = trial.train.table().moments.mean, []
    for width in sorted(set(widths)):
        progress.say(f"Fitting heads on {width:,} random concepts")
        imitation = _imitate(probe, layer[:width], mean, covariance)
        with prefixed_warnings(f"Width {width}"):
            sparse = _sparse_heads(trial, test, layer[:width])
        rows.append(WidthRow(width, accuracy_on_test(imitation, test), sparse))
    return rows


def _imitate(probe: Head, layer: np.ndarray, mean: np.ndarray, covariance: np.ndarray) -> Head:
    """The affine function of the concepts that is nearest to the probe's logits."""
    layer = layer[: len(covariance)].astype(float)  # further concepts are sums of these
    cross = layer @ covariance
    weight = np.linalg.lstsq(cross @ layer.T, cross @ probe.weight.T)[0].T @ layer
    return replace(probe, weight=weight, bias=probe.bias + (probe.weight - weight) @ mean)


def _sparse_heads(trial: Trial, test: ConceptData, layer: np.ndarray) -> Json:
    settings = trial.head
    targets = [nec for nec in settings.nec if nec <= len(layer)]
    if not targets:
        return anec_record({}, {}, settings.nec)
    X, X_test = (data.table().then(Partial(_project, layer)) for data in (trial.train, test))
    options = settings.of_any_matrix() | {"nec": targets}
    result = anec(X, trial.train.class_indices, X_test, test.class_indices, **options)
    return anec_record(result.accuracy, result.heads, settings.nec)


def _project(layer: jax.Array, rows: jax.Array) -> jax.Array:
    return rows @ layer.T
