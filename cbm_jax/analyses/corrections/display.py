"""The table and the plot of accuracy under corrections."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from cbm_jax.analyses.corrections.curves import Corrections
from cbm_jax.drawing import BLUE, GREY, ORANGE, drawing, percent, percent_axis, plain_table

ORDER_STYLES = {
    "random": ("random order", GREY),
    "uncertain": ("most uncertain first", BLUE),
    "influential": ("most influential first", ORANGE),
}
_MOST_ON_A_LINEAR_AXIS = 30
_TICKS = (0, 1, 3, 10, 30, 100, 300, 1000, 3000)


def corrections_table(result: Corrections) -> Group:
    parts: list[RenderableType] = [Text(_title(result), "bold"), _table(result, result["accuracy"])]
    if "as_evidence" in result:
        parts.append(Text(f"They are taken as evidence, with trust {result['trust']:.2f}.\n"))
        title = "If they overwrite the model's scores instead"
        parts += [Text(title, "bold"), _table(result, result["overwriting"])]
    note = f"{result['labelled_images']:,} of {result['images']:,} test images have concept labels"
    return Group(*parts, Text(note))


def _table(result: Corrections, by_order: dict[str, list[float]]) -> Table:
    table = plain_table("corrected", *(ORDER_STYLES[order][0] for order in by_order))
    for count, *row in zip(result["corrected"], *by_order.values(), strict=True):
        table.add_row(str(count), *map(percent, row))
    return table


def plot_corrections(result: Corrections, path: Path) -> None:
    with drawing(path) as axes:
        for order, accuracy in result["accuracy"].items():
            name, colour = ORDER_STYLES[order]
            axes.plot(result["corrected"], accuracy, "o-", c=colour, label=name, ms=4)
        for order, accuracy in result["overwriting"].items() if "as_evidence" in result else ():
            name, colour = ORDER_STYLES[order]
            axes.plot(result["corrected"], accuracy, "--", c=colour, label=f"{name}, overwriting")
        count_axis(axes, result["corrected"][-1])
        axes.set(
            title=_title(result), xlabel=f"{_counted(result).capitalize()} corrected in each image"
        )
        percent_axis(axes.yaxis)


def count_axis(axes: Axes, most: int) -> None:
    """Make the x-axis one of numbers of corrections, of which the first few matter most."""
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if most > _MOST_ON_A_LINEAR_AXIS:
        axes.set_xscale("symlog", linthresh=1, linscale=0.3)
        ticks = [count for count in _TICKS if count <= most]
        axes.set_xticks(ticks, [*map(str, ticks)])


def _title(result: Corrections) -> str:
    nec = result["nec"]
    head = "" if nec is None else " of the dense head" if nec == "dense" else f" at NEC {nec}"
    return f"Test accuracy{head} with corrected {_counted(result)}"


def _counted(result: Corrections) -> str:
    return "attributes" if result.get("counted") == "groups" else "concepts"
