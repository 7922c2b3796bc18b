"""Shortlisting the thumbnails that may be copies, without laying every one over every other.

Straightening the retina undoes most of a turn or a vertical crop. What is left is tried by force: each scan's
retina is described in many poses, and looked up among the plain descriptions of the others.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import ndimage

SIDE = 64  # of a thumbnail, in which 0 means padding
COLUMNS = np.arange(SIDE)
MIDDLE = (SIDE - 1) / 2
DEPTHS = np.linspace(-0.75, 0.75, 16)[:, None]  # from the retina's middle, in thicknesses

# A pose is a window on the straightened retina. A negative `up` or `width` flips it.
SLANTS, UPS, SHIFTS = (0, -0.13, 0.13), (1, -1), (0, -2.5, 2.5, -5, 5, -7.5, 7.5)
WIDTHS = (42, 38, 34.5, 31, -42, -38, -34.5, -31)
POSES = list(product(SLANTS, UPS, SHIFTS, WIDTHS))  # the first is the plain one
WAVES = 10  # in a description, both down and across

CELL, HOMES = 300, 3  # descriptions are filed in cells of about CELL, each in its HOMES nearest
ROUNDS = 5  # of k-means, to place the cells
BLOCK = 256  # scans looked up at once
LEAST_LIKENESS = 0.62  # below this correlation, a pair is seldom worth aligning


@dataclass(frozen=True)
class Retina:
    """Where the bright band lies in a thumbnail: its middle row in each column, and its thickness."""

    middle: np.ndarray
    thickness: float

    def points(self, depths: np.ndarray, columns: np.ndarray, slant: float) -> np.ndarray:
        """The thumbnail's rows and columns, (2, depths, columns), for a grid on the straightened retina."""
        # A turn tilts the columns too, but less in a wide scan that has been squeezed into a square.
        slant += 0.5 * (self.middle[40:56] - self.middle[8:24]).mean() / 32
        down = depths * self.thickness
        return np.stack([np.interp(columns, COLUMNS, self.middle) + down, columns - slant * down])

    def region(self) -> np.ndarray:
        """Which pixels lie in or beside it."""
        return np.abs(np.arange(SIDE)[:, None] - self.middle) < self.thickness + 4

    def window(self, pose: int) -> np.ndarray:
        """A few points of this pose, (2, n). In a copy, the same points of the matching pose lie on them."""
        slant, up, shift, width = POSES[pose]
        columns = MIDDLE + shift + width * np.linspace(-0.5, 0.5, 12)
        return self.points(up * DEPTHS[::5], columns, slant).reshape(2, -1)


def find_retina(thumbnail: np.ndarray) -> Retina:
    """Unlike `find_band`, this may be anatomically wrong, but is quick and moves little in a copy."""
    solid = ndimage.grey_opening(thumbnail, (3, 1))  # without slivers of white wedges
    greys = np.sort(thumbnail[thumbnail > 0])
    dark, bright = float(greys[len(greys) // 6]), np.median(solid.max(0))
    tissue = ((solid - dark) / max(bright - dark, 1) - 0.25).clip(0, 0.75)
    pieces = ndimage.label(ndimage.maximum_filter1d(tissue > 0, 3, axis=0))[0]
    masses = np.bincount(pieces.ravel(), tissue.ravel())
    tissue = tissue * (masses >= 0.4 * masses.max())[pieces] + 1e-6

    passed = np.cumsum(tissue, 0)
    mass = passed[-1]
    top, bottom = (((share * mass - passed) / tissue + 1).clip(0, 1).sum(0) for share in (0.15, 0.85))
    total, weight = ndimage.gaussian_filter1d([(top + bottom - 1) / 2 * mass**2, mass**2], 5)
    return Retina(total / weight, max(np.median((bottom - top)[10:-10]), 2))


def _waves(places: np.ndarray) -> np.ndarray:
    """Sine waves, (places, WAVES), that span the places from -0.5 to 0.5."""
    waves = np.sin(np.pi * (places[:, None] + 0.5) * np.arange(1, WAVES + 1))
    return (waves * (np.abs(places[:, None]) < 0.5)).astype(np.float32)


DOWN = np.stack([_waves(up * DEPTHS[:, 0] / 1.6).T for up in UPS])
ACROSS = np.stack(  # a mirror changes the sign of the detail, and so does dividing by its width
    [_waves((COLUMNS - MIDDLE - shift) / width) / width for shift, width in product(SHIFTS, WIDTHS)]
)
# Gaussian filters as matrices: a blur down the band, and the slope along it.
BLUR = ndimage.gaussian_filter1d(np.eye(len(DEPTHS), dtype=np.float32), 0.7, axis=0)
SLOPE = ndimage.gaussian_filter1d(np.eye(SIDE, dtype=np.float32), 1, axis=1, order=1)


def _detail(thumbnail: np.ndarray, retina: Retina, slant: float) -> np.ndarray:
    """All B-scans share their layers, so only what changes along them is kept."""
    points = retina.points(DEPTHS, COLUMNS, slant)
    band = ndimage.map_coordinates(thumbnail, points, np.float32, order=1, mode="nearest")
    detail = BLUR @ band @ SLOPE
    return np.tanh(2 * detail / (np.abs(detail).mean() + 1e-6))  # so that no one lesion outweighs the rest


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.sqrt(np.vecdot(vectors, vectors) + 1e-12)[..., None]


def _parts(rows: np.ndarray) -> list[np.ndarray]:
    """Few enough rows at a time that their scores stay in the processor's cache."""
    return [rows[start : start + 256] for start in range(0, len(rows), 256)]


def _describe(thumbnail: np.ndarray, retina: Retina) -> np.ndarray:
    """A unit vector for the plain pose."""
    return _unit((DOWN[0] @ _detail(thumbnail, retina, SLANTS[0]) @ ACROSS[0]).ravel())


def _describe_poses(thumbnail: np.ndarray, retina: Retina) -> np.ndarray:
    """A unit vector for each pose, (poses, WAVES ** 2)."""
    details = np.stack([DOWN @ _detail(thumbnail, retina, slant) for slant in SLANTS])
    vectors = np.tensordot(details, ACROSS, (3, 1))  # (slant, up, wave down, shift and width, wave across)
    return _unit(vectors.swapaxes(2, 3).reshape(len(POSES), -1))


class Index:
    """Finds nearly the nearest of many unit vectors, by searching only the cell that a query falls in."""

    def __init__(self, vectors: np.ndarray) -> None:
        self.vectors, self.centres = vectors, vectors[::CELL]
        for _ in range(ROUNDS):
            sums = self.centres.copy()
            np.add.at(sums, self.cells(vectors), vectors)
            self.centres = _unit(sums)
        homes = np.array([np.argsort(self.centres @ vector)[-HOMES:].tolist() for vector in vectors])
        self.members = [np.flatnonzero((homes == cell).any(1)) for cell in range(len(self.centres))]

    def cells(self, vectors: np.ndarray) -> np.ndarray:
        return np.concatenate([(part @ self.centres.T).argmax(1) for part in _parts(vectors)])

    def nearest(self, queries: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each query, the nearest vector other than its owner's, and their correlation."""
        nearest, likeness = np.zeros(len(queries), int), np.zeros(len(queries))
        cells = self.cells(queries)
        for cell, members in enumerate(self.members):
            if len(members) == 0:
                continue
            vectors = self.vectors[members]
            for rows in _parts(np.flatnonzero(cells == cell)):
                scores = queries[rows] @ vectors.T
                at_home = np.flatnonzero(np.isin(owners[rows], members))
                scores[at_home, np.searchsorted(members, owners[rows[at_home]])] = 0
                best = scores.argmax(1)
                nearest[rows], likeness[rows] = members[best], scores[np.arange(len(rows)), best]
        return nearest, likeness


def shortlists(thumbnails: list[np.ndarray], retinas: list[Retina]) -> Iterator[dict[int, int]]:
    """For each thumbnail in turn, the others that look most like it, best first, with the pose that fits."""
    scans = list(zip(thumbnails, retinas, strict=True))
    if not scans:
        return
    index = Index(np.stack([_describe(*scan) for scan in scans]))
    for start in range(0, len(scans), BLOCK):
        block = scans[start : start + BLOCK]
        queries = np.concatenate([_describe_poses(*scan) for scan in block])
        nearest, likeness = index.nearest(queries, start + np.arange(len(queries)) // len(POSES))
        for others, scores in zip(np.split(nearest, len(block)), np.split(likeness, len(block)), strict=True):
            shortlist: dict[int, int] = {}
            for pose in np.argsort(-scores)[: (scores >= LEAST_LIKENESS).sum()]:
                shortlist.setdefault(others[pose], pose)
            yield shortlist
