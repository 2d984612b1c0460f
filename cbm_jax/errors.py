"""What the library raises and warns about, and how it lists the culprits."""

import warnings
from collections.abc import Iterable


class CbmError(ValueError):
    """Input that cannot be used. The message names the cause and the fix."""


class CbmWarning(UserWarning):
    """The work went on, but something was left out, merged or changed."""


class ConvergenceWarning(CbmWarning):
    """A solution missed its tolerance."""


class NecWarning(CbmWarning):
    """A target NEC was not reached, or only by pruning more than usual."""


def warn(message: str, category: type[CbmWarning] = CbmWarning) -> None:
    warnings.warn(message, category, stacklevel=3)


def some(items: Iterable[object], most: int = 5) -> str:
    """The first few `items` for a message, as in `'a', 'b' and 7 more`."""
    items = list(items)
    shown = ", ".join(repr(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"
