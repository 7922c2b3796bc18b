"""Decoding a file of any supported format into its scans."""

from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np

from retilid.data.formats import arrays, dicom, heidelberg, pictures, topcon
from retilid.data.formats.slices import Slice
from retilid.errors import RetilidError

READERS: dict[str, Callable[[Path], Iterator[Slice]]] = {
    **dict.fromkeys(pictures.SUFFIXES, pictures.read),
    **dict.fromkeys([".dcm", ".dicom"], dicom.read),
    **dict.fromkeys([".nii", ".nii.gz"], arrays.read_nifti),
    ".npy": arrays.read_npy,
    ".vol": heidelberg.read_vol,
    ".e2e": heidelberg.read_e2e,
    ".fda": topcon.read_fda,
}
ADVICE = {
    ".fds": "Topcon's raw .fds files cannot be read: export the B-scans as .fda, DICOM or pictures.",
    ".img": "Zeiss Cirrus's raw .img cubes cannot be read: export the B-scans from its viewer as pictures.",
    ".oct": "Optovue's and Bioptigen's raw .oct files cannot be read: export the B-scans as pictures.",
    ".npy": "A .npy file is read only if it is whole and holds a B-scan or a volume, not features, labels, "
    "masks or Python objects.",
}


def _suffix(name: str) -> str:
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else Path(name).suffix


def is_scan(folder: str, name: str) -> bool:
    """By its suffix. Other files are looked into, as DICOM goes by any name and .npy holds anything."""
    suffix = _suffix(name)
    if suffix in READERS and suffix != ".npy":
        return True
    path = Path(folder, name)
    try:
        return path.is_file() and (dicom.is_dicom(path) or (suffix == ".npy" and arrays.holds_scans(path)))
    except PermissionError:  # it is counted with the other files that were passed over
        return False


def advice(name: str) -> str:
    """For a file that `is_scan` refuses: a sentence on what it is and how to export it, or nothing."""
    return ADVICE.get(_suffix(name), "")


def read_slices(path: Path) -> Iterator[Slice]:
    try:
        if dicom.is_dicom(path):
            yield from dicom.read(path)
        elif advice(path.name) and not is_scan(str(path.parent), path.name):
            raise ValueError(advice(path.name))
        else:
            yield from READERS.get(_suffix(path.name), pictures.read)(path)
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
