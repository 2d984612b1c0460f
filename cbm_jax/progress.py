"""Progress on standard error: a live bar in a terminal, and occasional lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

SECONDS_BETWEEN_LINES = 30.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Advance = Callable[[int], None]


def say(message: str) -> None:
    console.print(message)


@contextmanager
def track(label: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Yield a function to call with the number of items just finished.

    `done` counts the items of an earlier attempt, which do not enter the estimate of time left.
    """
    if not console.is_terminal:
        yield _log_lines(label, total, done)
        return
    columns = (TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn())
    clock = TimeRemainingColumn(elapsed_when_finished=True)
    with Progress(*columns, clock, console=console, speed_estimate_period=600) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda count: bar.advance(task, count)


def _log_lines(label: str, total: int, done: int) -> Advance:
    start = last_line = time.monotonic()
    finished = done
    say(f"{label}: {done:,}/{total:,}" if done else label)

    def advance(count: int) -> None:
        nonlocal finished, last_line
        finished += count
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES and finished > done:
            left = (now - start) * (total - finished) / (finished - done)
            say(f"{label}: {finished:,}/{total:,}, {timedelta(seconds=round(left))} left")
            last_line = now

    return advance
