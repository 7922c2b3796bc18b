"""Opening every file once, to learn which scans it holds and which are copies."""

import hashlib
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retilid.data import appearance, copies
from retilid.data.cache import cache_entry
from retilid.data.formats import read_slices
from retilid.data.parallel import each_file
from retilid.errors import RetilidError
from retilid.files import read_csv, write_csv

UNREADABLE = {"slice": "", "width": 0, "height": 0, "flag": "unreadable", "person": "", "series": ""}
TEXT = ["file", "slice", "flag", "person", "series", "digest", "problem"]
SETTLED = 2  # seconds; a younger file could change again without its time stamps showing it


def examine(path: Path, shrink: Callable[[np.ndarray], np.ndarray]) -> list[dict[str, Any]]:
    """A record of each scan in a file, with `shrink` of it as its `image`; or one with the `problem`."""
    try:
        records = [
            {
                "slice": str(number),
                "width": scan.pixels.shape[1],
                "height": scan.pixels.shape[0],
                "flag": "not_bscan" if scan.photograph else appearance.screen(scan.pixels),
                "person": scan.person,
                "series": scan.series,
                "photograph": scan.photograph,
                "problem": "",
                "image": shrink(scan.pixels),
            }
            for number, scan in enumerate(read_slices(path))
        ]
    except RetilidError as error:
        nothing = shrink(np.zeros((8, 8), np.uint8))
        return [UNREADABLE | {"photograph": False, "problem": str(error), "image": nothing}]
    return records if len(records) != 1 else [records[0] | {"slice": ""}]


def check_readable(table: pd.DataFrame) -> None:
    if problems := table["problem"][table["problem"] != ""].tolist():
        raise RetilidError(f"Replace or remove {len(problems)} file(s). {' '.join(problems)}")


def _survey_file(path: Path) -> list[dict[str, Any]]:
    digest = ""
    with suppress(OSError), path.open("rb") as file:  # `examine` will name the failure
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return [record | {"digest": digest} for record in examine(path, copies.thumbnail)]


def _survey(folder: Path, files: list[str]) -> pd.DataFrame:
    found = each_file(_survey_file, [folder / file for file in files], "Reading scans")
    table = pd.DataFrame([{"file": file} | r for file, part in zip(files, found, strict=True) for r in part])
    if table.empty:
        raise RetilidError(f"{folder} holds no scans, only DICOM files without an image.")
    thumbnails = np.stack(table.pop("image").tolist())
    return table.assign(copy=copies.number_copies(thumbnails, table["digest"] + table["slice"]))


def _stamp(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
    return (0,)


def catalogue(folder: Path, files: list[str]) -> pd.DataFrame:
    """A row for each scan in these files. Near-identical scans share their `copy` number.

    It is cached until a file's size or time stamps change.
    """
    stamps = [_stamp(folder / file) for file in files]
    path = cache_entry("catalogue.csv", str(folder), files, stamps)
    if path.exists():
        return read_csv(path, TEXT)
    settled = max(stamps)[0] / 1e9 < time.time() - SETTLED
    table = _survey(folder, files)
    if settled and table["problem"].eq("").all():
        write_csv(table, path)
    return table
