"""Accuracy against the number of corrected concepts, as a table and as a plot."""

from pathlib import Path

from matplotlib.ticker import MaxNLocator, ScalarFormatter
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cbm_jax.analyses.corrections import Corrections
from cbm_jax.report.plots import BLUE, GREY, ORANGE, drawing, percent_axis
from cbm_jax.report.tables import percent, plain_table

_ORDERS = {
    "random": ("random order", GREY),
    "uncertain": ("most uncertain first", BLUE),
    "influential": ("most influential first", ORANGE),
}
_MOST_ON_A_LINEAR_AXIS = 30


def corrections_table(result: Corrections) -> Group:
    parts: list[RenderableType] = [Text(_title(result), "bold"), _table(result, result["accuracy"])]
    if "as_evidence" in result:
        title = (
            f"The same corrections as evidence, with trust {result['trust']:.2f} from validation"
        )
        parts += [Text(), Text(title, "bold"), _table(result, result["as_evidence"])]
    note = f"{result['labelled_images']:,} of {result['images']:,} test images have concept labels"
    return Group(*parts, Text(note))


def _table(result: Corrections, by_order: dict[str, list[float]]) -> Table:
    table = plain_table("corrected", *(_ORDERS[order][0] for order in by_order))
    for count, *row in zip(result["corrected"], *by_order.values(), strict=True):
        table.add_row(str(count), *map(percent, row))
    return table


def plot_corrections(result: Corrections, path: Path) -> None:
    with drawing(path, height=3.8) as axes:
        for order, accuracy in result["accuracy"].items():
            name, colour = _ORDERS[order]
            axes.plot(result["corrected"], accuracy, "o-", c=colour, label=name, ms=4)
        for order, accuracy in result.get("as_evidence", {}).items():
            name, colour = _ORDERS[order]
            axes.plot(result["corrected"], accuracy, "--", c=colour, label=f"{name}, as evidence")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if result["corrected"][-1] > _MOST_ON_A_LINEAR_AXIS:
            axes.set_xscale("symlog", linthresh=1, linscale=0.3)
            axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.set(
            title=_title(result), xlabel=f"{_counted(result).capitalize()} corrected in each image"
        )
        percent_axis(axes.yaxis)


def _title(result: Corrections) -> str:
    nec = result["nec"]
    head = "" if nec is None else " of the dense head" if nec == "dense" else f" at NEC {nec}"
    return f"Test accuracy{head} with corrected {_counted(result)}"


def _counted(result: Corrections) -> str:
    return "attributes" if result.get("counted") == "groups" else "concepts"
