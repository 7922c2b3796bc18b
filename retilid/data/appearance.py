"""What a picture looks like, without a model: whether it is a B-scan."""

import math

import numpy as np

from retilid.data.retina import resize

SIDE = 32  # of the thumbnail that is judged
LEAST_BSCAN_SCORE = 0.74


def screen(scan: np.ndarray) -> str:
    """The flag "blank" or "not_bscan", or "" for what could be a B-scan.

    A B-scan has layers, so it bends more from top to bottom than from side to side, and most of its columns
    are partly dark. A fundus photograph has no such direction and is lit throughout.
    """
    stretch = min(max(math.sqrt(scan.shape[1] / scan.shape[0]), 0.25), 4)
    small = resize(scan, (round(SIDE / stretch), round(SIDE * stretch))).astype(np.float32)
    if np.ptp(small) <= 2:
        return "blank"
    down, across = (np.abs(np.diff(small, 2, axis)).mean() for axis in (0, 1))
    columns = np.sort(small, 0)
    darkness = np.sort(1 - columns[len(columns) * 3 // 10] / (columns[-1] + 1))[columns.shape[1] // 2]
    return "" if down / (down + across + 1e-6) + darkness / 4 >= LEAST_BSCAN_SCORE else "not_bscan"
