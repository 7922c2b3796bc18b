"""Finding the scans that are copies of one another."""

import math
from functools import cache

import numpy as np
import pandas as pd

from retilid.data.groups import connect, link
from retilid.data.retina import resize

SIDE = 32  # of the thumbnail behind a signature
BITS = 1024
MOST_DIFFERING_BITS = 180  # a correlation of 0.85; scans of different eyes reach about 0.55
WINDOW = 8  # neighbours compared in each sorted order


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


def number_copies(thumbnails: np.ndarray, contents: pd.Series) -> np.ndarray:
    """A number for each scan, shared by those that look alike or whose `contents` have one digest."""
    empty = (thumbnails.max((1, 2)) == 0) | (thumbnails.min((1, 2)) == 255)  # failed exports link nobody
    return link(pd.Series(find_copies(thumbnails)), contents.mask(empty, ""))
