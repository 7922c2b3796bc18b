"""Opening every file once, to learn which scans it holds and which are copies."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retilid.data import appearance, copies
from retilid.data.cache import SETTLED, made_once, stamp
from retilid.data.formats import read_slices
from retilid.data.formats.slices import Slice
from retilid.data.pages import without_page
from retilid.data.parallel import each_file
from retilid.errors import RetilidError, some
from retilid.files import file_digest, read_csv, write_csv

UNREADABLE = {"slice": "", "width": 0, "height": 0, "flag": "unreadable", "person": "", "series": ""}
TEXT = ["file", "slice", "flag", "person", "series", "digest", "problem"]


def _record(scan: Slice, shrink: Callable[[np.ndarray], np.ndarray]) -> dict[str, Any]:
    pixels = without_page(scan)
    stated = "not_bscan" if scan.photograph else "circular" if scan.circular else ""
    return {
        "width": pixels.shape[1],
        "height": pixels.shape[0],
        "flag": stated or appearance.screen(pixels),
        "person": scan.person,
        "series": scan.series,
        "photograph": scan.photograph,
        "page": pixels.shape != scan.pixels.shape,
        "problem": "",
        "image": shrink(pixels),
    }


def examine(path: Path, shrink: Callable[[np.ndarray], np.ndarray]) -> list[dict[str, Any]]:
    """A record of each scan in a file, with `shrink` of it as its `image`; or one with the `problem`."""
    try:
        records = [{"slice": str(n)} | _record(scan, shrink) for n, scan in enumerate(read_slices(path))]
    except RetilidError as error:
        nothing = shrink(np.zeros((8, 8), np.uint8))
        return [UNREADABLE | {"photograph": False, "page": False, "problem": str(error), "image": nothing}]
    return records if len(records) != 1 else [records[0] | {"slice": ""}]


def notes_on(files: list[str], table: pd.DataFrame) -> list[str]:
    """Lines on the files that gave no row of the table, and on pictures that are no ordinary B-scan."""
    lines = []
    if empty := sorted(set(files) - set(table["file"])):
        lines.append(f"Passed over {len(empty):,} DICOM file(s) without an image: {some(empty)}.")
    pages = table["file"][table["page"]]
    if len(pages):
        lines.append(
            f"{len(pages):,} picture(s) are a viewer's pages, such as {pages.iloc[0]}. "
            "The largest B-scan in each is used alone."
        )
    for flag, look in {"upside_down": "upside down", "circular": "like circles round the optic disc"}.items():
        odd = table["file"][table["flag"] == flag]
        if len(odd):
            lines.append(f"{len(odd):,} scan(s) look {look}: {some(odd.unique().tolist(), 3)}.")
    return lines


def check_readable(table: pd.DataFrame) -> None:
    if problems := table["problem"][table["problem"] != ""].tolist():
        raise RetilidError(f"Replace or remove {len(problems)} file(s). {' '.join(problems)}")


def _survey_file(path: Path) -> list[dict[str, Any]]:
    digest = ""
    with suppress(OSError):  # `examine` will name the failure
        digest = file_digest(path)
    return [record | {"digest": digest} for record in examine(path, copies.thumbnail)]


def _survey(folder: Path, files: list[str]) -> pd.DataFrame:
    found = each_file(_survey_file, [folder / file for file in files], "Reading scans")
    table = pd.DataFrame([{"file": file} | r for file, part in zip(files, found, strict=True) for r in part])
    if table.empty:
        raise RetilidError(f"{folder} holds no scans, only DICOM files without an image.")
    thumbnails = np.stack(table.pop("image").tolist())
    return table.assign(copy=copies.number_copies(thumbnails, table["digest"] + table["slice"]))


def catalogue(folder: Path, files: list[str], cache: Path) -> pd.DataFrame:
    """A row for each scan in these files, kept in their `cache`. Copies share their `copy` number."""
    path = cache / "catalogue.csv"
    if path.exists():
        return read_csv(path, TEXT)
    settled = max(stamp(folder / file) for file in files)[0] / 1e9 < time.time() - SETTLED
    table = _survey(folder, files)
    if settled and table["problem"].eq("").all():
        made_once(path, partial(write_csv, table))
    return table
