"""Progress on standard error: live bars in a terminal, and occasional lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

SECONDS_BETWEEN_LINES = 30.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Advance = Callable[[int], None]

_spinner: ContextVar[Progress | None] = ContextVar("spinner", default=None)


@contextmanager
def keep_talking() -> Iterator[None]:
    """Within this, a terminal shows the present `stage` with a spinner. It may be nested."""
    if _spinner.get() is not None or not console.is_terminal:
        yield
        return
    token = _spinner.set(spinner := _display(TimeElapsedColumn(), transient=True))
    try:
        yield
    finally:
        _spinner.reset(token)
        if spinner.live.is_started:
            spinner.stop()


@contextmanager
def printing() -> Iterator[None]:
    """Keeps the spinner out of the way of whatever is printed within."""
    spinner = _spinner.get()
    if spinner is None or not spinner.live.is_started:
        yield
        return
    spinner.stop()
    try:
        yield
    finally:
        spinner.start()


def say(message: str) -> None:
    console.print(message)


def stage(label: str, *, announce: bool = True) -> None:
    """Names what is done from now on. Unless it is announced, it shows only beside the spinner."""
    if announce:
        say(label)
    if (spinner := _spinner.get()) is not None:
        for task in spinner.task_ids:
            spinner.remove_task(task)
        spinner.add_task(label, total=None)
        spinner.start()


@contextmanager
def track(label: str, total: int, done: int = 0, *, announce: bool = True) -> Iterator[Advance]:
    """Yield a function to call with the number of items just finished.

    `done` counts the items of an earlier attempt, which do not enter the estimate of time left.
    Unless it is announced, work that is quick leaves no line behind.
    """
    if not console.is_terminal:
        if announce:
            say(f"{label}: {done:,}/{total:,}" if done else label)
        yield _log_lines(label, total, done)
        return
    if (spinner := _spinner.get()) is not None and spinner.live.is_started:
        spinner.stop()  # its stage is over
    clock = TimeRemainingColumn(elapsed_when_finished=True)
    with _display(BarColumn(), MofNCompleteColumn(), clock, transient=not announce) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda count: bar.advance(task, count)


def _display(*columns: ProgressColumn, transient: bool) -> Progress:
    """A label and a spinner, then these columns."""
    return Progress(
        *(TextColumn("{task.description}", markup=False), SpinnerColumn(), *columns),
        console=console,
        transient=transient,
        speed_estimate_period=600,
        redirect_stdout=sys.stdout.isatty(),  # what goes to a file must stay there
    )


def _log_lines(label: str, total: int, done: int) -> Advance:
    start = last_line = time.monotonic()
    finished = done

    def advance(count: int) -> None:
        nonlocal finished, last_line
        finished += count
        now = time.monotonic()
        if now - last_line >= SECONDS_BETWEEN_LINES and finished > done:
            left = (now - start) * (total - finished) / (finished - done)
            say(f"{label}: {finished:,}/{total:,}, {timedelta(seconds=round(left))} left")
            last_line = now

    return advance
