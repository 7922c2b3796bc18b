"""Simulate a worse scanner: copies of real scans, cropped tightly, stretched, faded and speckled."""

from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

from retilid.data import retina
from retilid.data.formats import read_scan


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


def degraded_copies(paths: list[Path], folder: Path) -> list[Path]:
    rng, copies = np.random.default_rng(0), [folder / f"{number}.png" for number in range(len(paths))]
    for path, copy in zip(paths, copies, strict=True):
        Image.fromarray(degrade(read_scan(path, None), rng)).save(copy, compress_level=1)
    return copies
