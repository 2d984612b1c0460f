"""The random-CBL study as tables and plots. Errors are shown as shares of the variance."""

from pathlib import Path

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.ticker import NullLocator, PercentFormatter
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cbm_jax.analyses.random_cbl_results import ErrorStudy, TheoryResult
from cbm_jax.report.plots import BLUE, GREY, ORANGE, drawing
from cbm_jax.report.tables import anec_title, percent, plain_table

_BLUES = LinearSegmentedColormap.from_list("blues", ["white", BLUE, "black"])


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

    with drawing(path, height=3.8) as axes:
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
    with drawing(path, height=3.8) as axes:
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
    return f"Random CBL: {anec_title(result.widths[-1].heads)}"


def _targets(result: TheoryResult) -> list[int]:
    row = result.widths[0]
    return sorted({*map(int, row.heads["anec"]), *row.heads["unreached"]})


def _share(fraction: float) -> str:
    """A percentage, in which even a very small error keeps two digits."""
    return percent(fraction) if fraction >= 1e-3 or not fraction else f"{100 * fraction:#.2g}%"
