"""Where the patches of a grid lie in a picture."""

from typing import Literal

import numpy as np

Frame = Literal["whole", "centre"] | float
"""What an encoder sees: the picture stretched to a square, or its central square.

A number stands for a smaller central square, and is its side over the picture's shorter side.
"""


def patch_corners(size: tuple[int, int], grid: int, frame: Frame) -> np.ndarray:
    """`x0, y0, x1, y1` of each patch, row by row, as fractions of a picture of `size`."""
    share = 1.0 if isinstance(frame, str) else frame
    extent = np.ones(2) if frame == "whole" else share * min(size) / np.array(size)
    row, column = np.divmod(np.arange(grid * grid), grid)
    low = (1 - extent) / 2 + extent * np.column_stack([column, row]) / grid
    return np.hstack([low, low + extent / grid]).round(12)
