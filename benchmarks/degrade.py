"""Simulate a worse scanner: copies of real scans, cropped tightly, stretched, faded and speckled.

python benchmarks/degrade.py SCANS NEW_FOLDER
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

import retilid
from retilid.data import retina


def degrade(scan: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    scan = retina.remove_wedges(scan)
    band, (rows, columns) = retina.find_band(scan), scan.shape
    margin = round(columns * rng.uniform(0, 0.2))
    tops, height = band.top(columns)[margin : columns - margin] * rows, band.height * rows
    top, bottom = tops.min() + rng.uniform(0, 0.2) * height, tops.max() + rng.uniform(0.9, 1) * height
    scan = scan[max(int(top), 0) : int(bottom), margin : columns - margin]
    x = retina.resize(scan, (int(len(scan) * rng.uniform(0.6, 1.5)), int(rng.uniform(300, 900)))) / 255

    floor = rng.uniform(0, 0.25)
    x = floor + (1 - floor) * rng.uniform(0.6, 1.1) * x ** rng.uniform(0.6, 1.4)
    grain = ndimage.gaussian_filter(rng.normal(size=x.shape), rng.uniform(0.4, 1.2))
    x *= np.exp(grain / grain.std() * rng.uniform(0.15, 0.4))
    return (255 * (x + rng.normal(0, rng.uniform(0.02, 0.08), x.shape)).clip(0, 1)).astype(np.uint8)


def main(source: str, target: str) -> None:
    scans, rng = retilid.load_scans(source), np.random.default_rng(0)
    Path(target).mkdir(parents=True)
    for row, label in enumerate(scans.table["label"]):
        (folder := Path(target, label)).mkdir(exist_ok=True)
        Image.fromarray(degrade(scans.read(row), rng)).save(folder / f"{row}.png", compress_level=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
