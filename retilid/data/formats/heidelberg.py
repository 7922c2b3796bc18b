"""Heidelberg's .vol and .e2e files, through eyepy.

eyepy's own volumes refuse radial and circular patterns and keep one series of an .e2e file, so the B-scans
are taken from its readers.
"""

import struct
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from retilid.data.formats.slices import Slice, check_size, concealed


def _require_eyepy() -> None:
    if not find_spec("eyepy"):
        raise ValueError('Heidelberg files need the eyepy extra: pip install "retilid[eyepy]"')


def read_vol(path: Path) -> Iterator[Slice]:
    _require_eyepy()
    from eyepy.core.utils import from_vol_intensity
    from eyepy.io.he import HeVolReader

    with path.open("rb") as file:
        width, slices, height = struct.unpack("<12x3I", file.read(24))
    check_size(width, height, slices)
    volume = HeVolReader(path).parsed_file
    person = concealed(volume.patient_id, volume.pid and f"HEYEX {volume.pid}")
    for bscan in volume.bscans:
        yield Slice(from_vol_intensity(bscan.data.copy()), person)


def read_e2e(path: Path) -> Iterator[Slice]:
    """Every series in turn: one file often holds both eyes, or several visits."""
    _require_eyepy()
    from eyepy.core.utils import from_e2e_intensity
    from eyepy.io.he import HeE2eReader
    from eyepy.io.he.e2e_format import TypesEnum

    with HeE2eReader(path) as reader:
        if not reader.series:
            raise ValueError("it holds no series of scans")
        for number, series in enumerate(reader.series):
            person = ""
            for folder in series.patient.folders.get(TypesEnum.patient, []):
                person = concealed(folder.data.patient_id, f"{folder.data.surname}^{folder.data.firstname}")
            for _, part in sorted(series.slices.items()):
                for folder in part.folders.get(TypesEnum.image, []):
                    width, height = folder.data.width, folder.data.height
                    if folder.data.data.dtype.kind == "f":  # the infrared view beside a B-scan has 8 bits
                        check_size(width, height, len(series.slices))
                        yield Slice(from_e2e_intensity(folder.data.data.copy()), person, str(number))
