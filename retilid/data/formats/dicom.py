"""DICOM, with one frame or many."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from retilid.data.formats.grey import as_grey
from retilid.data.formats.identity import concealed, digest
from retilid.data.formats.slices import Slice, check_size, stand_in

if TYPE_CHECKING:
    from pydicom import Dataset

STANDARD = "1.2.840.10008."  # every UID that the standard defines begins so
TOMOGRAPHY = STANDARD + "5.1.4.1.1.77.1.5.4"
CAPTURES = [STANDARD + "5.1.4.1.1.7" + kind for kind in ("", ".2", ".3", ".4")]  # Secondary Capture
MODALITIES = {"OPT", "OCT", "OT", "SC", ""}  # ophthalmic tomography, and what converters write for it
OTHER_TITLES = re.compile(r"report|screen.?(shot|save|capture)|print.?out|en.?face|thickness.?map")
CIRCLE_PATTERNS = {"128284", "128285"}  # the standard's codes for one circle and for concentric ones
SCRAMBLED = (
    "its pixels do not decode, and Zeiss Cirrus scrambles those of its DICOM files; "
    "export the B-scans from its viewer as pictures, or ask Zeiss for a standard DICOM export"
)


def is_dicom(path: Path) -> bool:
    """By the mark after its preamble; or, with none, by a first tag in group 2 or 8 and a standard UID."""
    with path.open("rb") as file:
        head = file.read(512)
    return head[128:132] == b"DICM" or (head[:2] in (b"\2\0", b"\x08\0") and STANDARD.encode() in head)


def _sop_class(header: Dataset) -> str:
    return header.get("SOPClassUID") or header.file_meta.get("MediaStorageSOPClassUID") or ""


def _may_be_bscan(header: Dataset) -> bool:
    """Not en-face images, flow cubes, maps, segmentations, photographs or reports."""
    kind = _sop_class(header)
    if (header.get("Modality") or "") not in MODALITIES:
        return False
    if kind.startswith(STANDARD) and kind not in CAPTURES:
        return kind == TOMOGRAPHY
    # A capture, or a class of the maker's own, can hold anything.
    titles = [header.get(tag) for tag in ("ImageType", "SeriesDescription", "DocumentTitle")]
    scanned_paper = header.get("ConversionType") == "SD"
    return not scanned_paper and not OTHER_TITLES.search(str(titles).lower())


def _orientation(header: Dataset, frame: int) -> str:
    """A frame's path over the fundus: LINEAR, NONLINEAR as a circle is, TRANSVERSE for en face, or empty."""
    own = header.get("PerFrameFunctionalGroupsSequence", [])[frame : frame + 1]
    for group in [*own, *header.get("SharedFunctionalGroupsSequence", [])]:
        for location in group.get("OphthalmicFrameLocationSequence", []):
            return location.get("OphthalmicImageOrientation") or ""
    return ""


def _is_page(frame: np.ndarray, grey: np.ndarray) -> bool:
    """Captured reports and maps may have the header of a converted B-scan, but a B-scan is dark and grey."""
    coloured = frame.ndim == 3 and np.mean(np.ptp(frame, axis=2) > frame.max() / 8) > 0.05
    return bool(coloured or np.median(grey) > 200)


def _frames(path: Path, header: Dataset, count: int) -> list[np.ndarray]:
    from pydicom import dcmread, uid
    from pydicom.pixels import apply_color_lut, iter_pixels

    check_size(header.Columns, header.Rows, count)
    source: Path | Dataset = path
    syntax = header.file_meta.get("TransferSyntaxUID")
    if header.preamble is None or syntax == uid.DeflatedExplicitVRLittleEndian:  # pydicom streams neither
        source = whole = dcmread(path, force=True)
        whole.file_meta.TransferSyntaxUID = syntax or uid.ImplicitVRLittleEndian
    try:
        frames = list(iter_pixels(source))
    except Exception as error:
        if "zeiss" in str(header.get("Manufacturer")).lower() and syntax in uid.JPEG2000TransferSyntaxes:
            raise ValueError(SCRAMBLED) from error
        raise
    if len(frames) < count:
        raise ValueError(f"it holds {len(frames)} of its {count} frames")
    if header.PhotometricInterpretation == "PALETTE COLOR":
        return [apply_color_lut(frame, header) for frame in frames]
    if np.mean([(frame < 0).mean() for frame in frames]) > 0.05:  # signed, with black far below 0
        return [frame.astype(np.int32) + 2 ** (header.BitsStored - 1) for frame in frames]
    return frames


def read(path: Path) -> Iterator[Slice]:
    """Nothing for the reports and indexes that exports put beside the images."""
    from pydicom import dcmread, uid

    if not is_dicom(path):
        raise ValueError("it is no DICOM file, whatever its name says")
    header = dcmread(path, stop_before_pixels=True, force=True)
    kind = _sop_class(header)
    if "Rows" not in header:
        stored_as = header.file_meta.get("MediaStorageSOPClassUID") or kind  # `kind` itself may be cut short
        if len(header) and stored_as and "Image" not in uid.UID(stored_as).name:
            return
        raise ValueError("it ends before its pixels")
    count = int(header.get("NumberOfFrames") or 1)
    person = concealed(header.get("PatientID"), header.get("PatientName"))
    raw = header.get_item("SeriesInstanceUID")  # unparsed, as pydicom's warning of a bad one would quote it
    series = digest(str(raw.value)) if raw and raw.value and count == 1 else ""
    bscan = _may_be_bscan(header)
    try:
        frames = _frames(path, header, count)
    except Exception:  # the decoders raise nearly every type
        if bscan:
            raise
        yield stand_in(person, series)
        return
    greys = as_grey(frames, header.PhotometricInterpretation == "MONOCHROME1")
    circles = any(
        code.get("CodeValue") in CIRCLE_PATTERNS for code in header.get("ScanPatternTypeCodeSequence", [])
    )
    for number, (frame, grey) in enumerate(zip(frames, greys, strict=True)):
        orientation = _orientation(header, number)
        photograph = (
            not bscan or orientation == "TRANSVERSE" or (kind != TOMOGRAPHY and _is_page(frame, grey))
        )
        yield Slice(grey, person, series, photograph, circular=circles or orientation == "NONLINEAR")
