"""Named columns: a DataFrame's are matched by name, so their order cannot go wrong."""

from collections.abc import Sequence
from typing import Any

from cbm_jax.data.checks import column_names
from cbm_jax.errors import CbmError, some


def in_order(table: Any, names: Sequence[str], what: str) -> Any:
    """`table` with its columns in the order of `names`. One without names is left as it is."""
    given = column_names(table)
    if given is None or given == list(names):
        return table
    if missing := [name for name in names if name not in set(given)]:
        raise CbmError(
            f"{what} has no column {some(missing)}, which the training data had. "
            "To go by position instead, pass an array."
        )
    if len(set(given)) < len(given) or len(set(names)) < len(names):
        raise CbmError(f"{what} has its columns in another order, and two of them share a name.")
    if extra := [name for name in given if name not in set(names)]:
        raise CbmError(f"{what} has the column {some(extra)}, which the training data had not.")
    return table.select(list(names)) if hasattr(table, "column_names") else table[list(names)]
