"""Decoding a file of any supported format into its scans."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from retilid.data.formats import dicom, heidelberg, pictures, vendors
from retilid.data.formats.slices import Slice
from retilid.errors import RetilidError

READERS = {
    **dict.fromkeys([".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff"], pictures.read),
    **dict.fromkeys([".dcm", ".dicom"], dicom.read),
    ".vol": heidelberg.read_vol,
    ".e2e": heidelberg.read_e2e,
}


def is_scan(folder: str, name: str) -> bool:
    """By its suffix. DICOM exports often have none, or end in a number, so those files are looked into."""
    _, dot, suffix = name.lower().rpartition(".")
    if dot and not suffix.isdigit():
        return dot + suffix in READERS
    return (path := Path(folder, name)).is_file() and dicom.has_preamble(path)


def advice(name: str) -> str:
    """For a file that is no scan to us: a sentence on what it is and how to export it, or nothing."""
    return vendors.ADVICE.get("." + name.lower().rpartition(".")[2], "")


def read_slices(path: Path) -> Iterator[Slice]:
    try:
        reader = READERS.get(path.suffix.lower()) or (
            dicom.read if dicom.has_preamble(path) else pictures.read
        )
        yield from reader(path)
    except MemoryError:
        raise
    except Exception as error:  # on damaged files, the decoders raise nearly every type
        reason = " ".join(str(error).replace(repr(str(path)), "").split()).rstrip(".")
        raise RetilidError(f"Cannot read {path}: {reason or type(error).__name__}.") from error


def read_scan(path: str | Path, slice: int | str | None = None) -> np.ndarray:
    """One B-scan as (height, width) uint8. A volume needs its `slice`, counted from 0."""
    whole = slice is None or slice == ""
    start = max(int(slice or 0), 0)
    found = list(islice(read_slices(Path(path)), start, start + 1 + whole))
    if len(found) != 1 or start != int(slice or 0):
        lack = "is a volume" if whole and found else f"has no slice {slice or 0}"
        raise RetilidError(f"{path} {lack}. Name one of its slices, counting from 0.")
    return found[0].pixels
