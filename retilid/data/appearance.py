"""What a picture looks like, without a model: whether it is a B-scan, and which others are its copies."""

import math
from functools import cache

import numpy as np

from retilid.data.groups import connect
from retilid.data.retina import resize

SIDE = 32  # of the thumbnail behind a signature
BITS = 1024
MOST_DIFFERING_BITS = 180  # a correlation of 0.85; scans of different eyes reach about 0.55
WINDOW = 8  # neighbours compared in each sorted order
LEAST_BSCAN_SCORE = 0.74


def screen(scan: np.ndarray) -> str:
    """The flag "blank" or "not_bscan", or "" for what could be a B-scan.

    A B-scan has layers, so it bends more from top to bottom than from side to side, and most of its columns
    are partly dark. A fundus photograph has no such direction and is lit throughout.
    """
    stretch = min(max(math.sqrt(scan.shape[1] / scan.shape[0]), 0.25), 4)
    small = resize(scan, (round(SIDE / stretch), round(SIDE * stretch))).astype(np.float32)
    if np.ptp(small) <= 2:
        return "blank"
    down, across = (np.abs(np.diff(small, 2, axis)).mean() for axis in (0, 1))
    columns = np.sort(small, 0)
    darkness = np.sort(1 - columns[len(columns) * 3 // 10] / (columns[-1] + 1))[columns.shape[1] // 2]
    return "" if down / (down + across + 1e-6) + darkness / 4 >= LEAST_BSCAN_SCORE else "not_bscan"


@cache
def _directions() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(((SIDE - 1) ** 2, BITS), np.float32)


def thumbnail(scan: np.ndarray) -> np.ndarray:
    return resize(scan, (SIDE, SIDE))


def _signatures(thumbnails: np.ndarray) -> np.ndarray:
    """Bits that survive resizing and compression, (n, BITS / 64) uint64; all 0 for a featureless picture.

    All B-scans share a bright band, so the mixed difference keeps only what changes along it. tanh stops a
    white wedge from outweighing the retina.
    """
    detail = np.tanh(np.diff(np.diff(thumbnails.astype(np.float32), axis=1), axis=2) / 8)
    detail = detail.reshape(len(detail), -1)
    detail[np.linalg.norm(detail, axis=1) < 1] = 0
    return np.packbits(detail @ _directions() > 0, axis=1).view(np.uint64)


def find_copies(thumbnails: np.ndarray) -> np.ndarray:
    """A number for each picture, which near-identical ones share. It takes n log n time.

    Copies agree in most bits, so sorting by each 16 of them in turn soon puts two copies side by side.
    """
    blocks = np.array_split(thumbnails, math.ceil(len(thumbnails) / 4096))
    signatures = np.concatenate([_signatures(block) for block in blocks])
    detailed, copies = np.flatnonzero(signatures.any(1)), np.arange(len(signatures))
    distinct, same = np.unique(signatures[detailed], return_inverse=True, axis=0)
    sets = np.arange(len(distinct))
    for word in distinct.view(np.uint16).T:
        order = np.argsort(word, kind="stable")
        ordered, links = distinct[order], []
        for gap in range(1, WINDOW + 1):
            differing = np.bitwise_count(ordered[gap:] ^ ordered[:-gap]).sum(1, dtype=np.uint16)
            close = np.flatnonzero(differing <= MOST_DIFFERING_BITS)
            links.append(sets[order[np.stack([close, close + gap])]])
        these, those = np.concatenate(links, 1)
        sets = connect(these, those, len(sets))[sets]
    copies[detailed] = len(copies) + sets[same]
    return copies
