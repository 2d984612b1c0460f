"""Where the patches of a grid lie in a picture."""

from typing import Literal

import numpy as np

Frame = Literal["whole", "centre"]
"""What an encoder sees: the picture stretched to a square, or its central square."""


def patch_corners(size: tuple[int, int], grid: int, frame: Frame) -> np.ndarray:
    """`x0, y0, x1, y1` of each patch, row by row, as fractions of a picture of `size`."""
    extent = min(size) / np.array(size) if frame == "centre" else np.ones(2)
    row, column = np.divmod(np.arange(grid * grid), grid)
    low = (1 - extent) / 2 + extent * np.column_stack([column, row]) / grid
    return np.hstack([low, low + extent / grid]).round(12)
