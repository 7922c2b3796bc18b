"""Heidelberg's .vol and .e2e files, through eyepy's descriptions of the two formats.

Its own readers refuse radial and circular patterns, ids outside ASCII and .e2e files of several volumes,
and version 0.21 decodes .e2e pixels with the bits of the mantissa reversed.
"""

import struct
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from retilid.data.formats.identity import concealed, field_text
from retilid.data.formats.slices import Slice, check_size

PATIENT, GEOMETRY, IMAGE = 9, 10004, 2**30  # types of .e2e record
BSCAN = 35652097  # a type of image; the infrared view has another
RECORD_HEADER = 60  # bytes
CIRCLE = 2  # a scan pattern, in both formats


def _require_eyepy() -> None:
    if not find_spec("eyepy"):
        raise ValueError('Heidelberg files need the eyepy extra: pip install "retilid[eyepy]"')


def read_vol(path: Path) -> Iterator[Slice]:
    _require_eyepy()
    from eyepy.core.utils import from_vol_intensity
    from eyepy.io.he.vol_reader import vol_format

    contents = bytearray(path.read_bytes())
    width, slices, height = struct.unpack_from("<3I", contents, 12)
    check_size(width, height, slices)
    number, patient = struct.unpack_from("<I21s", contents, 136)
    person = concealed(field_text(patient), number and f"HEYEX {number}")
    contents[104:258] = bytes(154)  # ids and dates, which eyepy would quote if it could not parse them
    volume = vol_format.parse(contents)
    for bscan in volume.bscans:
        yield Slice(from_vol_intensity(bscan.data.copy()), person, circular=volume.scan_pattern == CIRCLE)


def _e2e_intensities(values: np.ndarray) -> np.ndarray:
    """16-bit floats with no sign, six bits of exponent and ten of mantissa."""
    return ((1 + (values & 1023) / 1024) * 2.0 ** ((values >> 10) - 63.0)).astype(np.float32)


def _e2e_person(contents: bytes, start: int) -> str:
    first, last, patient = map(field_text, struct.unpack_from("<31s66s5x25s", contents, start))
    return concealed(patient, f"{last}^{first}")


def _e2e_circles(contents: bytes, records: list) -> set[int]:
    """The ids of a series' circular slices. One series may hold both circles and lines."""
    patterns = {
        record.slice_id: struct.unpack_from("<72xI", contents, record.start + RECORD_HEADER)[0]
        for record in records
        if record.type == GEOMETRY
    }
    return {slice_id for slice_id, pattern in patterns.items() if pattern == CIRCLE}


def read_e2e(path: Path) -> Iterator[Slice]:
    """Every series in turn: one file often holds both eyes, or several visits."""
    _require_eyepy()
    from eyepy.core.utils import from_e2e_intensity
    from eyepy.io.he.e2e_format import e2e_format

    contents = path.read_bytes()
    if contents.startswith(b"E2EMultipleVolumeFile"):
        contents = contents[64:]  # an ordinary file follows, and its positions count from there
    index = e2e_format.parse(contents)
    if index.header.current >= len(contents):
        raise ValueError("it ends before its last directory")

    people: dict[int, str] = {}
    series: dict[tuple[int, int, int], list] = {}
    for record in (record for chunk in index.chunks for record in chunk.folders):
        key = record.series_id, record.patient_id, record.study_id
        if record.type == PATIENT:
            people[record.patient_id] = _e2e_person(contents, record.start + RECORD_HEADER)
        elif -1 not in key:
            series.setdefault(key, []).append(record)
    if not series:
        raise ValueError("it holds no series of scans")

    for number, key in enumerate(sorted(series, key=lambda key: key[0])):
        person, circles = people.get(key[1], ""), _e2e_circles(contents, series[key])
        images = [record for record in series[key] if record.type == IMAGE and record.slice_id != -1]
        for record in sorted(images, key=lambda record: record.slice_id):
            start = record.start + RECORD_HEADER
            _, kind, _, height, width = struct.unpack_from("<5I", contents, start)
            if kind == BSCAN:
                check_size(width, height, len(images))
                values = np.frombuffer(contents, "<u2", height * width, start + 20).reshape(height, width)
                pixels = from_e2e_intensity(_e2e_intensities(values))
                yield Slice(pixels, person, str(number), circular=record.slice_id in circles)
