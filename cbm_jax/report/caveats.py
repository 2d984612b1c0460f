"""What a reader must know to read a run's figures rightly, for the terminal and the page alike."""

import re
from collections.abc import Iterable, Iterator

import scipy

from cbm_jax.data.origin import Json
from cbm_jax.methods.targets import are_default
from cbm_jax.solver.nec import NEC_TARGETS

HANDFUL = 30
"""A figure from fewer images than this is marked as rough."""

_FOLDERS = re.compile(r"""(?<![^\s'"(=:])(?:~|[A-Za-z]:)?[/\\](?:[^\s/\\]+[/\\])+""")


def with_warnings(metrics: Json, warnings: Iterable[str]) -> Json:
    """`metrics` for the page, with warnings. As it may be shared, paths lose their folders."""
    return metrics | {"warnings": list(dict.fromkeys(_FOLDERS.sub("", text) for text in warnings))}


def shown_necs(metrics: Json) -> list[str]:
    """The NECs to list: those with a head, and those that were asked for and not reached."""
    missed = [] if _has_default_targets(metrics) else metrics["unreached"]
    return [str(nec) for nec in sorted({*map(int, metrics["anec"]), *missed})]


def unreached_notes(metrics: Json) -> Iterator[str]:
    """Why the mean over NECs is missing, and why a cell says "not reached"."""
    if missed := metrics["unreached"]:
        lacking = f"NEC {listed(missed)} cannot be reached: {_cause(metrics, min(missed))}."
        if _has_default_targets(metrics):
            span = f"NEC {NEC_TARGETS[0]} to {NEC_TARGETS[-1]}"
            yield f"The VLG-CBM paper's average over {span} is missing, because {lacking}"
        else:
            yield lacking
    random = metrics.get("baselines", {}).get("random")
    if random and (missed := [nec for nec in metrics["anec"] if nec not in random["anec"]]):
        yield f"The random layer does not reach NEC {listed(missed)}: it has no use for so many."


def small_sample_notes(metrics: Json) -> Iterator[str]:
    """What limits trust in the figures: any warnings, and resting on a handful of images."""
    yield from (f"Warning: {text}" for text in metrics.get("warnings", ()))
    images = metrics.get("images")
    count = images["test"] if isinstance(images, dict) else images
    if not count or count >= HANDFUL:
        return
    if metrics.get("multilabel"):
        yield f"These figures are rough, as they rest on {counted(count, 'test image')}."
    elif metrics["accuracy"] is not None:
        low, high = interval(metrics["accuracy"], count)
        yield (
            f"These accuracies are rough, as they rest on {counted(count, 'test image')}: "
            f"{metrics['accuracy']:.0%} could as well be {low:.0%} to {high:.0%}."
        )


def interval(accuracy: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval."""
    test = scipy.stats.binomtest(round(accuracy * images), images)
    low, high = test.proportion_ci(method="wilson")
    return float(low), float(high)


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def listed(items: list) -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last


def _has_default_targets(metrics: Json) -> bool:
    return are_default([*map(int, metrics["anec"]), *metrics["unreached"]])


def _cause(metrics: Json, nec: int) -> str:
    count = metrics.get("concepts", {}).get("count")
    if count is not None and count < nec:
        return f"there are only {counted(count, 'concept')}"
    return "even under the weakest penalty tried, the classes use fewer concepts than that"
