"""What every reader returns, and the rules that they share: size limits, grey levels and identity."""

import hashlib
from dataclasses import dataclass

import numpy as np
from PIL import Image

MOST_PIXELS, MOST_VOLUME_PIXELS = 25_000_000, 2_000_000_000
PLACEHOLDERS = {"", "0", "anon", "anonymised", "anonymized", "anonymous", "none", "unknown"}


@dataclass(frozen=True)
class Slice:
    """One scan of a file. `person` and `series` are digests of what its header says, or empty."""

    pixels: np.ndarray  # (height, width) uint8
    person: str = ""
    series: str = ""
    photograph: bool = False  # the header says that it is no B-scan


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


def as_grey(pixels: np.ndarray, inverted: bool = False) -> np.ndarray:
    """Grey or RGB pixels of any depth as (height, width) uint8. `inverted` ones have white at 0.

    Headers often claim more bits than are used, so the brightest pixel tells the depth.
    """
    if pixels.dtype != np.uint8 or inverted:
        values = np.nan_to_num(pixels.astype(np.float64)).clip(0)
        if pixels.dtype.kind == "f" and values.max() <= 1:
            values = (values * 255).round()
        bits = max(int(np.ceil(values.max())).bit_length(), 8)
        white = 2 ** (bits + bits % 2) - 1
        values = white - values if inverted else values
        # 8 bits that were widened by a shift or by repeating the byte come back exactly.
        steps = (step for step in (256, 257, 16) if values.max() <= 255 * step and not (values % step).any())
        pixels = (values / (next(steps, white / 255) if white > 255 else 1)).round().astype(np.uint8)
    return pixels if pixels.ndim == 2 else np.asarray(Image.fromarray(pixels).convert("L"))
