"""How many altered copies of scans are found, which patients are linked, and at what cost.

    python benchmarks/copies.py FOLDER [--copies 100]

Each kind of copy is made of other scans, and all are searched for at once among all the originals.
Patients are taken from the names; where these hold none, every scan counts as a patient.
"""

import argparse
import io
import time
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps

import retilid
from retilid.data.copies import number_copies, thumbnail
from retilid.data.formats import read_scan

COMBINED = "square, mirror, rotate, crop, brighten"
KINDS = ["square", "brighten", "mirror", "upend", "rotate", "crop", "crop, crop", "rotate, square", COMBINED]


def alter(scan: np.ndarray, changes: str, rng: np.random.Generator) -> np.ndarray:
    """A copy as an augmentation script would save it, always as a JPEG."""
    image = Image.fromarray(scan)
    for change in changes.split(", "):
        if change == "square":
            image = image.resize([rng.choice([224, 416, 640])] * 2)
        elif change == "brighten":
            image = ImageEnhance.Brightness(image).enhance(rng.uniform(0.75, 1.25))
        elif change == "mirror":
            image = ImageOps.mirror(image)
        elif change == "upend":
            image = ImageOps.flip(image)
        elif change == "rotate":
            image = image.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
        elif change == "crop":
            lost = rng.uniform(0, 0.2, 2) * image.size
            corner = rng.uniform(0, lost)
            image = image.crop((*corner, *(corner + image.size - lost)))
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(rng.integers(60, 96)))
    return np.asarray(Image.open(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--copies", type=int, default=100, help="of each kind, if there are enough scans")
    options = parser.parse_args()

    scans, rng = retilid.load_scans(options.folder), np.random.default_rng(1)
    table, paths = scans.table, list(scans.paths)
    thumbnails, seconds = [], 0.0
    for scan in map(read_scan, paths):
        started = time.process_time()
        thumbnails.append(thumbnail(scan))
        seconds += time.process_time() - started

    kinds = [*KINDS, "two such copies, with no original"]
    sources = rng.permutation(len(paths))[: options.copies * len(kinds)]
    kinds = np.resize(kinds, len(sources))
    for kind, source in zip(kinds, sources, strict=True):
        scan, changes = read_scan(paths[source]), kind
        if kind not in KINDS:
            changes = COMBINED
            thumbnails[source] = thumbnail(alter(scan, COMBINED.replace("mirror, ", ""), rng))
        thumbnails.append(thumbnail(alter(scan, changes, rng)))

    started = time.process_time()
    numbers = number_copies(np.stack(thumbnails), pd.Series("", range(len(thumbnails))))
    search = (time.process_time() - started) / len(numbers)
    print(
        f"CPU time a scan: {1000 * seconds / len(paths):.1f} ms to shrink, {1000 * search:.1f} ms to search"
    )
    found = pd.Series(numbers[sources] == numbers[len(paths) :])
    print(found.groupby(kinds, sort=False).agg(found="sum", of="size").to_markdown())

    table = table.assign(patient=table["patient"].where(table["patient"] != "", table["file"]))
    for _, linked in table.iloc[[*range(len(paths)), *sources]].groupby(numbers):
        if linked["patient"].nunique() > 1:
            same = "one file" if linked["digest"].nunique() == 1 else "look at these"
            print(f"Different patients ({same}):", *linked["file"].unique())


if __name__ == "__main__":
    main()
