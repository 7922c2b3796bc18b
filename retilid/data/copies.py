"""Finding the scans that are copies of one another, even if mirrored, turned, cropped or saved again."""

import numpy as np
import pandas as pd
from PIL import Image
from scipy.cluster.hierarchy import DisjointSet
from tqdm.auto import tqdm

from retilid.data.alignment import LEAST_PIXELS, agreement
from retilid.data.filters import sliding
from retilid.data.groups import link
from retilid.data.lookalikes import SIDE, find_retina, shortlists
from retilid.data.retina import resize

LEAST_AGREEMENT = 0.7
MOST_MISSES = 2  # a scan's shortlist is dropped after this many that are no copies


def thumbnail(scan: np.ndarray) -> np.ndarray:
    """A small square of the scan, with 0 for padding: black corners, and white wedges even if dimmed."""
    small = resize(scan, (2 * SIDE, 2 * SIDE))
    darkest, brightest = sliding(np.minimum, small, 3), sliding(np.maximum, small, 3)
    white = (darkest > 0.7 * small.max()) & (brightest - darkest <= small.max() / 60)
    padding = sliding(np.maximum, white, 7) | sliding(np.maximum, brightest == 0, 3)
    padding = padding[::2] | padding[1::2]
    shrunk = np.asarray(Image.fromarray(small).resize((SIDE, SIDE), Image.Resampling.HAMMING))
    return np.where(padding[:, ::2] | padding[:, 1::2], 0, shrunk.clip(1))


def find_copies(thumbnails: np.ndarray) -> np.ndarray:
    """A number for each thumbnail, which copies share."""
    usable = [row for row, picture in enumerate(thumbnails) if np.count_nonzero(picture) >= LEAST_PIXELS]
    pictures = [thumbnails[row] for row in usable]
    retinas = [find_retina(picture) for picture in pictures]
    sets = DisjointSet(range(len(thumbnails)))
    lists = tqdm(shortlists(pictures, retinas), "Finding copies", len(usable), leave=False, delay=2)
    for this, shortlist in enumerate(lists):
        misses = 0
        for that, pose in shortlist.items():
            if sets.connected(usable[this], usable[that]):
                continue
            points = retinas[this].window(pose), retinas[that].window(0)
            if agreement(pictures[this], pictures[that], retinas[this].region(), *points) >= LEAST_AGREEMENT:
                sets.merge(usable[this], usable[that])
            else:
                misses += 1
            if misses == MOST_MISSES:
                break
    return np.array([sets[row] for row in range(len(thumbnails))])


def number_copies(thumbnails: np.ndarray, contents: pd.Series) -> np.ndarray:
    """A number for each scan, shared by those that look alike or whose `contents` have one digest."""
    empty = thumbnails.max((1, 2)) == 0  # failed exports, all of one grey, link nobody
    return link(pd.Series(find_copies(thumbnails)), contents.mask(empty, ""))
