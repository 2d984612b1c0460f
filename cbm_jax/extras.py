"""Packages that only one optional feature needs, and what to say when they are absent."""

from collections.abc import Iterator
from contextlib import contextmanager

from cbm_jax.errors import CbmError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import into the command that installs `extra`.

    `purpose` begins the message, as in "Reading labels.xlsx".
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise CbmError(
            f"{purpose} needs {error.name}, which is not installed. In the cbm-jax folder, run: "
            f'pip install ".[{extra}]"'
        ) from error
