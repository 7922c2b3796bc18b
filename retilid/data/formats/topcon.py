"""Topcon's .fda files: named chunks, one of which holds the B-scans as JPEG 2000 pictures.

eyepy hands these files to oct-converter, which up to its version 0.7 fails on NumPy 2.3 and later.
"""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image

from retilid.data.formats.grey import as_grey
from retilid.data.formats.identity import concealed, field_text
from retilid.data.formats.slices import Slice, check_size


def _block(file: BinaryIO, length_bytes: int) -> bytes:
    """Bytes that follow their own length."""
    length = int.from_bytes(file.read(length_bytes), "little")
    block = file.read(length)
    if len(block) < length:
        raise ValueError("it is cut short")
    return block


def _chunks(path: Path) -> dict[bytes, bytes]:
    chunks = {}
    with path.open("rb") as file:
        if not file.read(15).startswith(b"FOCT"):
            raise ValueError("it is no Topcon file, whatever its name says")
        while name := _block(file, 1):
            chunks[name] = _block(file, 4)
    return chunks


def read_fda(path: Path) -> Iterator[Slice]:
    chunks = _chunks(path)
    if b"@IMG_JPEG" not in chunks:
        raise ValueError("it holds no compressed B-scans; export them as DICOM or pictures")
    patient, first, last = struct.unpack_from("32s32s32s", chunks.get(b"@PATIENT_INFO_02", bytes(96)))
    person = concealed(field_text(patient), f"{field_text(last)}^{field_text(first)}")

    scans = io.BytesIO(chunks[b"@IMG_JPEG"])
    (count,) = struct.unpack("<17xI4x", scans.read(25))
    frames = []
    for _ in range(count):
        with Image.open(io.BytesIO(_block(scans, 4)), formats=["JPEG2000", "JPEG"]) as image:
            check_size(*image.size, count)
            frames.append(np.asarray(image))
    return (Slice(pixels, person) for pixels in as_grey(frames))
