"""Scans as the encoder takes them, and the cache that makes preparing them a one-off."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retilid.config import Config
from retilid.data import retina
from retilid.data.cache import key, made_once
from retilid.data.catalogue import examine
from retilid.data.formats import read_slices
from retilid.data.pages import without_page
from retilid.data.parallel import each_file
from retilid.errors import RetilidError
from retilid.files import save_rows

CHUNK = 2048  # new scans held in memory at once


def stored_shape(config: Config) -> tuple[int, int]:
    """A little above the training resolution, in the paper's ratio of 256 to 224, so crops stay sharp."""
    return round(config.height * 8 / 7), round(config.width * 8 / 7)


def _prepare(scan: np.ndarray, config: Config) -> np.ndarray:
    return retina.prepare(scan, stored_shape(config), config.flatten, config.frame)[0]


def _prepare_file(path: Path, config: Config, has_pages: bool) -> list[np.ndarray]:
    return [_prepare(without_page(scan) if has_pages else scan.pixels, config) for scan in read_slices(path)]


def cached_images(
    folder: Path, table: pd.DataFrame, fingerprint: str, cache: Path, config: Config
) -> np.ndarray:
    """The prepared scans as a read-only, memory-mapped (n, height, width) uint8 array."""
    shape, files = stored_shape(config), table["file"]
    prepare = partial(_prepare_file, config=config, has_pages=table["page"].any())

    def make(target: Path) -> None:
        counts = files.value_counts(sort=False)
        paths = [folder / str(file) for file in counts.index]
        parts = each_file(prepare, paths, "Preparing scans")
        images = (image for part, count in zip(parts, counts, strict=True) for image in part[:count])
        save_rows(images, (len(files), *shape), np.uint8, target)

    return np.load(
        made_once(cache / f"{key(fingerprint, shape, config.flatten, config.frame)}.npy", make), "r"
    )


def new_scans(files: list[str], config: Config) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
    """Chunk by chunk and with no cache: what `examine` finds in these files, and the prepared scans."""
    paths = [Path(file) for file in files]
    found = each_file(partial(examine, shrink=partial(_prepare, config=config)), paths, "Preparing scans")
    records: list[dict[str, Any]] = []
    seen = False
    for number, (file, part) in enumerate(zip(files, found, strict=True), 1):
        records += [{"file": file} | record for record in part]
        if records and (len(records) >= CHUNK or number == len(files)):
            table, records, seen = pd.DataFrame(records), [], True
            yield table.drop(columns="image"), np.stack(table["image"].tolist())
    if not seen:
        raise RetilidError("These DICOM files hold no image. Give files or folders of scans.")
