"""`cbm theory`."""


def theory() -> None:
    """How well random concepts imitate a classifier."""
