"""SciPy's box filters by whole-array shifts, which is several times as quick for windows of a few pixels."""

from functools import reduce

import numpy as np


def sliding(combine: np.ufunc, picture: np.ndarray, size: int, axes: tuple[int, ...] = (0, 1)) -> np.ndarray:
    """`combine` over the window of an odd `size` around each pixel. The picture is mirrored at its edges."""
    for axis in axes:
        lines, reach = picture.swapaxes(0, axis), size // 2
        if len(lines) < reach:  # one mirror would not reach
            padded = np.pad(lines, ((reach, reach), (0, 0)), "symmetric")
        else:
            padded = np.concatenate([lines[:reach][::-1], lines, lines[-reach:][::-1]])
        shifts = (padded[start : start + len(lines)] for start in range(size))
        picture = reduce(combine, shifts).swapaxes(0, axis)
    return picture


def smoothed(picture: np.ndarray, size: int, axis: int) -> np.ndarray:
    return sliding(np.add, picture, size, (axis,)) / np.float32(size)
