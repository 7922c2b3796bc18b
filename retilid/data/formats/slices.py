"""What every reader returns, and the rules that they share: size limits, grey levels and identity."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

MOST_PIXELS, MOST_VOLUME_PIXELS = 25_000_000, 2_000_000_000
PLACEHOLDERS = {"", "0", "anon", "anonymised", "anonymized", "anonymous", "none", "removed", "unknown"}


@dataclass(frozen=True)
class Slice:
    """One scan of a file. `person` and `series` are digests of what its header says, or empty."""

    pixels: np.ndarray  # (height, width) uint8
    person: str = ""
    series: str = ""
    photograph: bool = False  # the header says that it is no B-scan
    circular: bool = False  # the header says that the scan runs round a circle, as at the optic disc


def check_size(width: int, height: int, slices: int = 1) -> None:
    """Called on a header, before any pixel is decoded."""
    if width * height > MOST_PIXELS:
        raise ValueError(f"{width} x {height} pixels is past the limit of {MOST_PIXELS:,} a scan")
    if width * height * slices > MOST_VOLUME_PIXELS:
        raise ValueError(f"its {slices:,} slices are past the limit of {MOST_VOLUME_PIXELS:,} pixels a file")


def concealed(*identifiers: object) -> str:
    """A digest of the first identifier that is more than an anonymiser's placeholder."""
    for text in (str(identifier or "").strip(" ^").casefold() for identifier in identifiers):
        if text not in PLACEHOLDERS:
            return hashlib.sha256(text.encode()).hexdigest()[:32]
    return ""


def as_grey(frames: list[np.ndarray], inverted: bool = False) -> Iterator[np.ndarray]:
    """A file's grey or RGB frames, of any depth, as (height, width) uint8. `inverted` ones have white at 0.

    Headers often claim more bits than are used, so the file's brightest pixel tells the depth.
    """
    if inverted or any(frame.dtype != np.uint8 for frame in frames):
        frames = [np.nan_to_num(frame).clip(0) for frame in frames]
        if frames[0].dtype.kind == "f" and max(frame.max() for frame in frames) <= 1:
            frames = [(frame * 255).round() for frame in frames]
        bits = max(*(math.ceil(frame.max()).bit_length() for frame in frames), 8)
        white = 2 ** (bits + bits % 2) - 1
        frames = [np.float32(white) - frame if inverted else frame for frame in frames]
        # 8 bits that were widened by a shift or by repeating the byte come back exactly.
        exact = (s for s in (256, 257, 16) if all(f.max() <= 255 * s and not (f % s).any() for f in frames))
        step = next(exact, white / 255) if white > 255 else 1
        frames = [(frame / step).round().astype(np.uint8) for frame in frames]
    return (frame if frame.ndim == 2 else np.asarray(Image.fromarray(frame).convert("L")) for frame in frames)
