"""The study of random concept layers, with its tables and plots."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import jax
import numpy as np
from jax.tree_util import Partial
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import NullLocator, PercentFormatter
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cbm_jax import progress
from cbm_jax.analyses.baselines import prefixed_warnings
from cbm_jax.data.data import ConceptData
from cbm_jax.data.limits import require_memory
from cbm_jax.data.origin import Json
from cbm_jax.drawing import BLUE, GREY, ORANGE, drawing, percent, plain_table
from cbm_jax.errors import CbmError, argument
from cbm_jax.methods.base import Trial
from cbm_jax.methods.probe import best_probe
from cbm_jax.metrics.anec import accuracies, anec, anec_record
from cbm_jax.solver.head import Head
from cbm_jax.theory.error import Eigenbasis, error_in

_BLUES = LinearSegmentedColormap.from_list("blues", ["white", BLUE, "black"])


@dataclass(frozen=True)
class ErrorRow:
    """The mean squared error with which `k` random concepts imitate the classifier."""

    k: int
    simulated: float
    standard_error: float  # of `simulated`
    predicted: float  # by the closed form
    bound: float  # the VLG-CBM paper's


@dataclass(frozen=True)
class NeededRow(ErrorRow):
    """The smallest `k` whose predicted error is within the share `error` of the variance."""

    error: float
    k_by_bound: int  # the smallest by the paper's bound


@dataclass(frozen=True, kw_only=True)
class ErrorStudy:
    """The errors of imitating one classifier, from features of this `dimension` and `rank`."""

    dimension: int
    rank: int
    outputs: int
    variance: float  # of the classifier's outputs, summed: the error with no concept at all
    draws: int
    seed: int
    errors: list[ErrorRow]
    needed: list[NeededRow]


@dataclass(frozen=True)
class WidthRow:
    """The test accuracy that a random layer of `width` concepts allows."""

    width: int
    imitation: float  # of the best imitation of the dense probe
    heads: Json  # of the sparse heads, laid out as in `metrics.json`


@dataclass(frozen=True)
class ImitatedProbe:
    """The test accuracy and the penalty λ of the dense probe that stood for the classifier."""

    accuracy: float
    lam: float


@dataclass(frozen=True, kw_only=True)
class TheoryResult:
    """The result of `cbm theory`.

    Attributes:
        source: where the features or their covariance came from.
        weights: the file of the classifier. With neither this nor `probe`, the errors are the mean
            over all classifiers of unit length.
    """

    source: str
    errors: ErrorStudy
    weights: str | None = None
    probe: ImitatedProbe | None = None
    widths: list[WidthRow] = field(default_factory=list)

    def to_json(self) -> Json:
        content: Json = {"source": self.source, "weights": self.weights}
        if self.probe:
            content["probe"] = asdict(self.probe)
        content |= asdict(self.errors)
        if self.widths:
            content["widths"] = [
                {"width": row.width, "imitation": row.imitation} | row.heads for row in self.widths
            ]
        return content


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
    options = settings.for_solver() | {"nec": targets}
    result = anec(X, trial.train.class_indices, X_test, test.class_indices, **options)
    return anec_record(result.accuracy, result.heads, settings.nec)


def _project(layer: jax.Array, rows: jax.Array) -> jax.Array:
    return rows @ layer.T


def theory_tables(result: TheoryResult) -> Group:
    study = result.errors
    parts: list[RenderableType] = [
        Text(f"Random concepts imitating {_classifier(result)}", "bold"),
        Text(
            f"{study.dimension:,} features of rank {study.rank:,}; {study.draws:,} "
            "draws. Errors are shares of the outputs' variance."
        ),
        _error_table(study),
        Text("\nRandom concepts needed", "bold"),
        _needed_table(study),
    ]
    if result.widths:
        parts += [Text(f"\n{_accuracy_title(result)}", "bold"), _accuracy_table(result)]
    if result.probe:
        parts.append(Text(f"\nThe probe's test accuracy is {percent(result.probe.accuracy)}"))
    return Group(*parts)


def _error_table(study: ErrorStudy) -> Table:
    table = plain_table("k", "simulated", "standard error", "predicted", "paper's bound")
    for row in study.errors:
        errors = row.simulated, row.standard_error, row.predicted, row.bound
        table.add_row(f"{row.k:,}", *(_share(error / study.variance) for error in errors))
    return table


def _needed_table(study: ErrorStudy) -> Table:
    table = plain_table("error within", "concepts", "simulated there", "concepts by the bound")
    for row in study.needed:
        simulated = _share(row.simulated / study.variance)
        table.add_row(f"{100 * row.error:g}%", f"{row.k:,}", simulated, f"{row.k_by_bound:,}")
    return table


def _accuracy_table(result: TheoryResult) -> Table:
    targets = _targets(result)
    table = plain_table("width", *(f"NEC {nec}" for nec in targets), "imitation")
    for row in result.widths:
        cells = [percent(row.heads["anec"].get(str(nec)), "–") for nec in targets]
        table.add_row(f"{row.width:,}", *cells, percent(row.imitation))
    return table


def plot_error(result: TheoryResult, path: Path) -> None:
    """The error against k. The scale is logarithmic and leaves out zeros, unless all are zero."""
    study = result.errors
    ks = np.array([row.k for row in study.errors])

    def shares(name: str) -> np.ndarray:
        return np.array([getattr(row, name) for row in study.errors]) / study.variance

    with drawing(path) as axes:
        axes.plot(ks, shares("bound"), ".--", c=GREY, label="paper's bound")
        axes.plot(ks, shares("predicted"), c=ORANGE, label="predicted")
        spread = 2 * shares("standard_error")
        label = "simulated, ± 2 s.e."
        axes.errorbar(ks, shares("simulated"), spread, fmt="o", ms=4, c=BLUE, label=label)
        if shares("simulated").any():
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_minor_formatter("")
        axes.yaxis.set_major_formatter(lambda value, _: f"{100 * value:g}%")
        axes.set(xlabel="Random concepts (k)", ylabel="Error, as a share of the variance")
        axes.set_title(f"Imitating {_classifier(result)}")


def plot_accuracy(result: TheoryResult, path: Path) -> None:
    """Accuracy against width: a curve for each NEC, darker as it grows."""
    rows, targets = result.widths, _targets(result)
    widths = [row.width for row in rows]
    with drawing(path) as axes:
        if result.probe:
            axes.axhline(result.probe.accuracy, c=GREY, ls="--", label="dense probe")
        axes.plot(widths, [row.imitation for row in rows], "s-", c=ORANGE, label="imitation")
        for nec, shade in zip(targets[::-1], np.linspace(0.7, 0.2, len(targets)), strict=True):
            accuracy = [row.heads["anec"].get(str(nec), np.nan) for row in rows]
            axes.plot(widths, accuracy, "o-", c=_BLUES(shade), label=f"NEC {nec}")
        axes.set(title=_accuracy_title(result), xlabel="Width (random concepts)", xscale="log")
        axes.set_xticks(widths, map(str, widths))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def _classifier(result: TheoryResult) -> str:
    if result.probe:
        return "the linear probe"
    return Path(result.weights).name if result.weights else "a random unit vector"


def _accuracy_title(result: TheoryResult) -> str:
    variant = ", ".join(result.widths[-1].heads["variant"])
    return "Random CBL: test accuracy by NEC" + f" ({variant}: not the paper's ANEC)" * bool(
        variant
    )


def _targets(result: TheoryResult) -> list[int]:
    row = result.widths[0]
    return sorted({*map(int, row.heads["anec"]), *row.heads["unreached"]})


def _share(fraction: float) -> str:
    """A percentage, in which even a very small error keeps two digits."""
    return percent(fraction) if fraction >= 1e-3 or not fraction else f"{100 * fraction:#.2g}%"
