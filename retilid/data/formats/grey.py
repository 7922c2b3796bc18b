"""Pixels of any depth as 8-bit grey.

Headers often claim more bits than are used, so a file's brightest pixels tell its depth, strays apart.
"""

import math
from collections.abc import Iterator

import numpy as np
from PIL import Image


def _brightest(frames: list[np.ndarray]) -> float:
    """The top of the scan's own range, which hot pixels and burnt-in marks exceed."""
    bright = max(np.quantile(frame, 0.99, method="lower") for frame in frames)
    top = np.sort(np.concatenate([frame[frame >= bright] for frame in frames])).astype(float)
    before_gap = top[:-1][(top[1:] / 1.5 > top[:-1]) & (top[:-1] > 0)]  # tissue thins out with no gap
    one_in_10_000 = math.ceil(sum(frame.size for frame in frames) / 10_000)
    return min([top[max(len(top) - 1 - one_in_10_000, 0)], *before_gap])


def _widened_by(frames: list[np.ndarray], brightest: float) -> int | None:
    """The factor, if these are 8 bits that were widened by a shift or by repeating the byte."""
    for step in (256, 257, 16):
        if 255 < brightest <= 255 * step and not any((f[f <= brightest] % step).any() for f in frames):
            return step
    return None


def _eight_bits(frames: list[np.ndarray], inverted: bool) -> list[np.ndarray]:
    frames = [np.nan_to_num(frame).clip(0) for frame in frames]
    brightest = _brightest(frames)
    if frames[0].dtype.kind == "f" and brightest < 1.3 * 255:  # resampling overshoots white, be it 1 or 255
        white = 1 if brightest < 2 else 255
        frames, brightest = [(frame.clip(0, white) * (255 / white)).round() for frame in frames], 255
    bits = max(math.ceil(brightest).bit_length(), 8)
    white = 2 ** (bits + bits % 2) - 1
    if inverted:
        frames = [(np.float32(white) - frame).clip(0) for frame in frames]
        brightest = max(frame.max() for frame in frames)
    # A dim scan with a few white pixels is told from hot ones when all are multiples of one step.
    highest = max(frame.max() for frame in frames)
    step = _widened_by(frames, highest) or _widened_by(frames, brightest) or white / 255
    return [(frame / step).round().clip(0, 255).astype(np.uint8) for frame in frames]


def as_grey(frames: list[np.ndarray], inverted: bool = False) -> Iterator[np.ndarray]:
    """A file's grey or RGB frames as (height, width) uint8, on one scale. `inverted` ones have white at 0."""
    if inverted or any(frame.dtype != np.uint8 for frame in frames):
        frames = _eight_bits(frames, inverted)
    return (frame if frame.ndim == 2 else np.asarray(Image.fromarray(frame).convert("L")) for frame in frames)
