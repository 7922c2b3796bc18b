"""Laying one thumbnail over another, to see whether they hold the same fine detail.

A warp is a (2, 3) matrix that takes a row, a column and 1 in one thumbnail to a row and column in the other.
"""

import numpy as np
from scipy import ndimage

STEPS = 4
LEAST_PIXELS = 400  # fewer could agree by chance


def _sample(picture: np.ndarray, points: np.ndarray) -> np.ndarray:
    return ndimage.map_coordinates(picture, points, order=1, cval=np.nan)


def _refine(a: np.ndarray, b: np.ndarray, points: np.ndarray, warp: np.ndarray) -> np.ndarray:
    """Lucas and Kanade's method: explain `b` as `a`, slightly moved and under another grey curve."""
    rows, columns, ones = points
    grey, down, across = (image[rows, columns] for image in (a, *np.gradient(a)))
    terms = np.vstack([down * points, across * points, grey, grey**2, ones])
    known = np.isfinite(terms.sum(0))
    terms, points, grey = terms[:, known], points[:, known].astype(float), grey[known]
    weights = np.ones(len(grey))
    for _ in range(STEPS):
        seen = _sample(b, warp @ points)
        shared = np.isfinite(seen)
        if not shared.any():
            break
        gain = (seen[shared].sum() + 1) / (grey[shared].sum() + 1)
        seen[~shared] = 0
        weighted = terms * (weights * shared)
        fit = np.linalg.solve(weighted @ terms.T + 0.01 * np.eye(len(terms)), weighted @ seen)
        warp = warp - warp[:, :2] @ fit[:6].reshape(2, 3) / gain
        errors = np.abs(seen - fit @ terms) * shared
        weights = 1 / (1 + (errors / (2 * errors.mean() + 0.01)) ** 2)
    return warp


def _grain(picture: np.ndarray) -> np.ndarray:
    """The finest changes from side to side, which come mostly from speckle and small vessels."""
    bends = np.diff(picture[1:] + picture[:-1], 2, axis=1)
    return np.sign(bends) * np.sqrt(np.abs(bends))  # so that a few edges cannot outweigh the rest


def agreement(
    a: np.ndarray, b: np.ndarray, region: np.ndarray, these: np.ndarray, those: np.ndarray
) -> float:
    """The correlation of two thumbnails' grain in a `region` of `a`, once they are aligned.

    The points `these` of `a`, (2, n), must lie within a pixel or two of `those` of `b`.
    """
    a, b = (np.where(thumbnail > 0, thumbnail, np.nan) for thumbnail in (a, b))
    warp = those @ np.linalg.pinv(np.vstack([these, np.ones(these.shape[1])]))
    points = np.stack([*np.nonzero(region), np.ones(region.sum(), int)])
    warp = _refine(a, b, points[:, ::3], warp)

    overlay = np.full(a.shape, np.nan)
    overlay[region] = _sample(b, warp @ points)
    x, y = _grain(a), _grain(overlay)
    shared = np.isfinite(x + y)
    if shared.sum() < LEAST_PIXELS:
        return 0
    x, y = x[shared], y[shared]
    return x @ y / (np.linalg.norm(x) * np.linalg.norm(y) + 1e-9)
