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
    count = int(header.get("NumberOfFrames") or 1)
    check_size(header.Columns, header.Rows, count)
    person = concealed(header.get("PatientID"), header.get("PatientName"))
    uid = header.get_item("SeriesInstanceUID")  # unparsed, as pydicom's warning of a bad one would quote it
    series = concealed(uid and uid.value) if count == 1 else ""
    frames, shades = list(iter_pixels(path)), header.PhotometricInterpretation
    if len(frames) < count:
        raise ValueError(f"it holds {len(frames)} of its {count} frames")
    if shades == "PALETTE COLOR":
        frames = [apply_color_lut(frame, header) for frame in frames]
    elif np.mean([(frame < 0).mean() for frame in frames]) > 0.05:  # signed, with black far below 0
        frames = [frame.astype(np.int32) + 2 ** (header.BitsStored - 1) for frame in frames]
    for pixels in as_grey(frames, shades == "MONOCHROME1"):
        yield Slice(pixels, person, series, header.get("Modality") == "OP")
