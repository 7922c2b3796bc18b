"""What every reader returns, and the size limits that they share."""

from dataclasses import dataclass

import numpy as np

MOST_PIXELS, MOST_VOLUME_PIXELS = 25_000_000, 2_000_000_000


@dataclass(frozen=True)
class Slice:
    """One scan of a file. `person` and `series` are digests of what its header says, or empty."""

    pixels: np.ndarray  # (height, width) uint8
    person: str = ""
    series: str = ""
    photograph: bool = False  # the file says that it is no B-scan: a fundus view, a map, a report
    circular: bool = False  # the header says that the scan runs round a circle, as at the optic disc


def stand_in(person: str = "", series: str = "") -> Slice:
    """A black slice for a file that is no B-scan and cannot be shown, so that it is still counted."""
    return Slice(np.zeros((8, 8), np.uint8), person, series, photograph=True)


def check_size(width: int, height: int, slices: int = 1) -> None:
    """Called on a header, before any pixel is decoded."""
    if width * height > MOST_PIXELS:
        raise ValueError(f"{width} x {height} pixels is past the limit of {MOST_PIXELS:,} a scan")
    if width * height * slices > MOST_VOLUME_PIXELS:
        raise ValueError(f"its {slices:,} slices are past the limit of {MOST_VOLUME_PIXELS:,} pixels a file")
