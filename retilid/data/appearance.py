"""What a picture looks like, without a model: whether it is an upright, straight B-scan."""

import math

import numpy as np
from scipy import ndimage

from retilid.data.retina import remove_wedges, resize

SIDE = 32  # of the thumbnail that is judged
LEAST_BSCAN_SCORE = 0.74
PROFILE_SHAPE = (124, 256)  # fine enough to show layers and vessels' shadows
LEAST_VOTE = 0.15  # the share of columns by which "upside down" must win
LEAST_WRAP, LEAST_SHADOWS = 0.7, 10


def screen(scan: np.ndarray) -> str:
    """The flag "blank", "not_bscan", "upside_down" or "circular"; or "" for an ordinary B-scan."""
    small = _thumbnail(scan)
    if np.ptp(small) <= 2:
        return "blank"
    if not _shows_layers(small):
        return "not_bscan"
    profiles = remove_wedges(resize(scan, PROFILE_SHAPE)).astype(np.float32)
    if _upside_down_vote(profiles) >= LEAST_VOTE:
        return "upside_down"
    if _wrap(profiles) >= LEAST_WRAP and _shadows(profiles) >= LEAST_SHADOWS:
        return "circular"
    return ""


def _thumbnail(scan: np.ndarray) -> np.ndarray:
    stretch = min(max(math.sqrt(scan.shape[1] / scan.shape[0]), 0.25), 4)
    return resize(scan, (round(SIDE / stretch), round(SIDE * stretch))).astype(np.float32)


def is_layered(scan: np.ndarray) -> bool:
    return _shows_layers(_thumbnail(scan))


def _shows_layers(small: np.ndarray) -> bool:
    """A B-scan has layers, so it bends more from top to bottom than from side to side, and most of its
    columns are partly dark. A fundus photograph has no such direction and is lit throughout.
    """
    down, across = (np.abs(np.diff(small, 2, axis)).mean() for axis in (0, 1))
    columns = np.sort(small, 0)
    darkness = np.sort(1 - columns[len(columns) * 3 // 10] / (columns[-1] + 1))[columns.shape[1] // 2]
    return bool(down / (down + across + 1e-6) + darkness / 4 >= LEAST_BSCAN_SCORE)


def _upside_down_vote(profiles: np.ndarray) -> float:
    """From -1 to 1. Light meets the retina abruptly and fades slowly behind it, so each column votes for the
    darker side of its tissue as the top.
    """
    small = profiles.reshape(len(profiles), SIDE, -1).mean(2)
    dark, bright = np.percentile(small, [20, 99.5])
    tissue = small > dark + 0.35 * (bright - dark)
    first, last = tissue.argmax(0), len(small) - 1 - tissue[::-1].argmax(0)
    voters = np.flatnonzero((first >= 8) & (last < len(small) - 8))
    gaps = np.arange(3, 9)[:, None]
    above, below = small[first[voters] - gaps, voters], small[last[voters] + gaps, voters]
    return float(np.sign(above.mean(0) - below.mean(0)).sum() / SIDE)


def _wrap(profiles: np.ndarray) -> float:
    """The correlation between the layers at the left and right edges. A circle ends where it began."""
    left, right = np.diff(profiles[:, :2].mean(1)), np.diff(profiles[:, -2:].mean(1))
    return float(left @ right / (np.linalg.norm(left) * np.linalg.norm(right) + 1))


def _shadows(profiles: np.ndarray) -> int:
    """How many narrow shadows cross the scan. A circle round the disc cuts every large vessel."""
    light = np.sort(profiles, 0)[-len(profiles) // 4 :].mean(0)
    return ndimage.label(light < 0.9 * ndimage.median_filter(light, 21))[1]
