"""What the library raises and warns about, and how it lists the culprits."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any


class CbmError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


class MissingDataError(CbmError):
    """The data, or the store that it comes from, lacks something that the method needs."""


class CbmWarning(UserWarning):
    """The work went on, but something was left out, merged or changed."""


class ConvergenceWarning(CbmWarning):
    """A solution missed its tolerance."""


class NecWarning(CbmWarning):
    """A target NEC was not reached, or only by pruning more than usual."""


def warn(message: str, category: type[CbmWarning] = CbmWarning) -> None:
    warnings.warn(message, category, stacklevel=3)


_kept: ContextVar[list[str] | None] = ContextVar("kept warnings", default=None)


@contextmanager
def keeping_warnings() -> Iterator[None]:
    """Keep the text of this library's warnings within the block, for `warnings_from_now`.

    Each is shown once, or hidden or raised, as the filters outside it say. It may be nested.
    """
    if _kept.get() is not None:
        yield
        return
    kept, filters, show = list[str](), list(warnings.filters), warnings.showwarning

    def keep(
        message: Warning | str, category: type[Warning], file: str, line: int, *_: Any
    ) -> None:
        if not issubclass(category, CbmWarning):
            show(message, category, file, line)
            return
        is_new = str(message) not in kept
        kept.append(str(message))
        if is_new:
            with warnings.catch_warnings():
                warnings.filters, warnings.showwarning = filters, show
                warnings.warn_explicit(message, category, file, line)

    token = _kept.set(kept)
    try:
        with warnings.catch_warnings(action="always", category=CbmWarning):
            warnings.showwarning = keep  # type: ignore[assignment]
            yield
    finally:
        _kept.reset(token)


def warnings_from_now() -> Callable[[], list[str]]:
    """A function that lists, once each, the warnings that have been kept since this call."""
    kept = [] if (held := _kept.get()) is None else held
    start = len(kept)
    return lambda: list(dict.fromkeys(kept[start:]))


def kept_warnings() -> list[str]:
    """All that have been kept so far, once each."""
    return list(dict.fromkeys(_kept.get() or ()))


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few `items` for a message, as in `'a', 'b' and 7 more`."""
    items = list(items)
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


Spelling = Callable[[str, object], str]
_spellings: list[Spelling] = [
    lambda name, value: f"`{name}`" if value is None else f"`{name}={value}`"
]


def argument(name: str, value: object = None) -> str:
    """How the user would write an argument or a config key, for a message.

    From Python, `argument("overwrite", True)` reads `overwrite=True`. The command line puts its
    own spelling in force, under which the same message names a flag.
    """
    return _spellings[-1](name, value)


@contextmanager
def arguments_spelled(spelling: Spelling) -> Iterator[None]:
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.pop()


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def in_words(items: Iterable[object]) -> str:
    """As in "5, 10 and 15"."""
    *others, last = map(str, items)
    return f"{', '.join(others)} and {last}" if others else last
