"""DICOM, with one frame or many."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from retilid.data.formats.slices import Slice, as_grey, check_size, concealed


def has_preamble(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read(path: Path) -> Iterator[Slice]:
    """Nothing for the reports and indexes that exports put beside the images."""
    from pydicom import dcmread
    from pydicom.pixels import apply_color_lut, iter_pixels

    header = dcmread(path, stop_before_pixels=True)
    if "Rows" not in header:
        kind = header.file_meta.MediaStorageSOPClassUID.name
        if len(header) and "Image" not in kind:
            return
        raise ValueError("it ends before its pixels")
    frames = int(header.get("NumberOfFrames") or 1)
    check_size(header.Columns, header.Rows, frames)
    person = concealed(header.get("PatientID"), header.get("PatientName"))
    series = concealed(header.get("SeriesInstanceUID")) if frames == 1 else ""
    shades, count = header.PhotometricInterpretation, 0
    for pixels in iter_pixels(path):
        if shades == "PALETTE COLOR":
            pixels = apply_color_lut(pixels, header)
        elif pixels.dtype.kind == "i" and pixels.min() < 0:
            pixels = pixels.astype(np.int64) + 2 ** (header.BitsStored - 1)
        yield Slice(as_grey(pixels, shades == "MONOCHROME1"), person, series, header.get("Modality") == "OP")
        count += 1
    if count < frames:
        raise ValueError(f"it holds {count} of its {frames} frames")
