"""Finding the B-scan in a page that a viewer exported, beside a fundus panel or among captions.

A picture counts as a page only if it shows a panel or lettering on a plain strip. Any other is left whole.
"""

from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from retilid.data.appearance import is_layered
from retilid.data.filters import sliding, smoothed
from retilid.data.formats.slices import Slice

SEARCH_SIDE = 240  # a page is searched with between this many and twice as many pixels on its shorter side
PLAIN = 4  # grey levels by which JPEG ruffles a plain background
LEAST_SEAM = 8  # grey levels, on average along the line where two pictures meet
LEAST_DARKNESS = 0.55  # of a B-scan; see `_darkness`
SURELY_PANEL = 0.33  # darkness; infrared pictures have about 0.25
LEAST_PANEL = 0.15  # of the page's shorter side
LEAST_LETTERS = 6


class Box(NamedTuple):
    """A part of a picture, which `picture[box]` cuts out."""

    rows: slice
    columns: slice

    @classmethod
    def around(cls, picture: np.ndarray) -> Box:
        return cls(slice(0, picture.shape[0]), slice(0, picture.shape[1]))


def _runs(marked: np.ndarray) -> list[slice]:
    """The unbroken stretches of True, the longest first."""
    edges = np.flatnonzero(np.append(marked, False) != np.append(False, marked)).reshape(-1, 2).tolist()
    return [slice(start, stop) for start, stop in sorted(edges, key=lambda edge: edge[0] - edge[1])]


def _plain_rows(picture: np.ndarray) -> np.ndarray:
    threes, odd = sliding(np.add, picture, 3, (1,)), picture.shape[1] // 50
    low, high = np.sort(np.ascontiguousarray(threes))[:, [odd, -1 - odd]].T
    return high - low <= 3 * 2 * PLAIN


def _largest_picture(page: np.ndarray, box: Box) -> Box:
    """The largest part of the box that no plain row or column divides."""
    for _ in range(2):  # a frame at the sides hides plain rows until it is gone
        before = box
        for axis in (0, 1):
            part = page[box].T if axis else page[box]
            if runs := _runs(~_plain_rows(part)):
                span = slice(box[axis].start + runs[0].start, box[axis].start + runs[0].stop)
                box = Box(box.rows, span) if axis else Box(span, box.columns)
        if box.columns == before.columns:
            break
    return box


def _darkness(picture: np.ndarray) -> float:
    """How far a typical column's dim parts lie below its bright ones: near 1 in a B-scan, low in a fundus.

    Pure white and black do not count, as wedges and the surround of a round photograph have them.
    """
    coarse = smoothed(picture, 5, axis=0)
    counted = (picture > 1) & (picture < 250)
    ordered = np.sort(np.where(counted, coarse, np.inf), 0)[:, counted.any(0)]
    if not ordered.size:
        return 0.0
    places = np.outer([0.15, 0.97], np.isfinite(ordered).sum(0)).astype(int)
    dim, bright = np.take_along_axis(ordered, places, 0)
    return float(np.median(1 - dim / bright))


def _seams(page: np.ndarray) -> list[int]:
    """The columns at which the page changes abruptly, down much of its height."""
    smooth = smoothed(page, 7, axis=0)
    step = np.abs(smooth[:, 2:] - smooth[:, :-2]).mean(0)
    rise = step - ndimage.median_filter(step, 15)
    return (np.flatnonzero((rise > LEAST_SEAM) & (step == ndimage.maximum_filter1d(step, 5))) + 1).tolist()


def _is_bscan(page: np.ndarray, box: Box) -> bool:
    picture = page[_largest_picture(page, box)]
    return min(picture.shape) >= 16 and _darkness(picture) >= LEAST_DARKNESS


def _is_panel(page: np.ndarray, box: Box, narrowest: float) -> bool:
    """Lit throughout. So is a strip of noisy vitreous, but that is long for its height."""
    picture = page[_largest_picture(page, box)]
    shaped = min(picture.shape) >= max(narrowest * max(picture.shape), LEAST_PANEL * min(page.shape))
    if not shaped or not 30 < np.median(picture) < 245:
        return False
    darkness, square = _darkness(picture), min(picture.shape) > 0.9 * max(picture.shape)
    if darkness < SURELY_PANEL:
        return True
    # Part of a pale B-scan is as well lit as a dim panel, and a panel's scan lines can look like layers.
    return darkness < LEAST_DARKNESS and (square or not is_layered(picture.astype(np.float32)))


def _beside_panel(page: np.ndarray, seams: list[int]) -> list[Box]:
    """The strips of B-scan that have a fundus panel to their left or right."""
    height, width = page.shape

    def strip(start: int, stop: int) -> Box:
        return Box(slice(0, height), slice(start, stop))

    if all(min(seam, width - seam) < LEAST_PANEL * min(page.shape) for seam in seams):
        return []  # a frame, or the edge of a wedge
    # The slivers between close seams are borders, or vessels' shadows inside the B-scan.
    pieces = [
        (start, stop) for start, stop in pairwise([0, *seams, width]) if stop - start > max(0.03 * width, 4)
    ]
    found = []
    for layered, group in groupby(pieces, lambda ends: _is_bscan(page, strip(*ends))):
        run = list(group)
        start, stop = run[0][0], run[-1][1]
        sides = [strip(*ends) for ends in [(0, start), (stop, width)] if ends[0] < ends[1]]
        # A white wedge can lie between the scan and its panel, and hide the panel's shape from `sides`.
        others = [strip(left + 2, right - 2) for left, right in pieces if (left, right) not in run]
        if layered and (
            any(_is_panel(page, side, 0.25) for side in sides)
            or any(_is_panel(page, other, 0.85) for other in others)
        ):
            found.append(strip(start, stop))
    return found


def _under_panel(page: np.ndarray) -> list[Box]:
    """The strips of B-scan that have a fundus panel above or below them.

    The retina's own layers look like seams, so the page is only ever cut in two.
    """
    height, width = page.shape
    found = []
    for seam in _seams(page.T):
        upper = Box(slice(0, max(seam - 2, 1)), slice(0, width))
        lower = Box(slice(min(seam + 2, height - 1), height), slice(0, width))
        for panel, rest in (upper, lower), (lower, upper):
            if _is_panel(page, panel, 0.85) and _is_bscan(page, rest):
                found.append(rest)
    return found


def _has_lettering(strip: np.ndarray) -> bool:
    contrast = np.abs(strip - np.median(strip))
    return np.mean(contrast <= PLAIN) > 0.6 and ndimage.label(contrast > 100)[1] >= LEAST_LETTERS


def find_bscan(picture: np.ndarray) -> Box:
    """Where the B-scan lies in a grey picture: all of it, unless that is a viewer's page."""
    if min(picture.shape) < 64:
        return Box.around(picture)
    step = max(min(picture.shape) // SEARCH_SIDE, 1)
    page = np.asarray(Image.fromarray(picture).reduce(step), np.int16)
    seams, blocks = _seams(page), _runs(~_plain_rows(page))
    # A panel above or below makes the page tall, or else is narrower than it and leaves a seam.
    stacked = _under_panel(page) if seams or len(page) > page.shape[1] else []
    strips = stacked or _beside_panel(page, seams)
    if strips:
        rows, columns = max(
            (_largest_picture(page, strip) for strip in strips), key=lambda box: page[box].size
        )
    elif any(_has_lettering(page[line]) for line in blocks[1:]) and _is_bscan(page, Box.around(page)):
        rows, columns = _largest_picture(page, Box.around(page))
    else:
        return Box.around(picture)

    rows = _with_margins(page[:, columns], rows)
    box = Box(_enlarged(rows, step, len(picture)), _enlarged(columns, step, picture.shape[1]))
    return box if is_layered(picture[box]) else Box.around(picture)


def _with_margins(strip: np.ndarray, rows: slice) -> slice:
    """With the plain rows that may be the scan's own: black vitreous and sclera, or the rest of a wedge."""
    black, white = strip.max(1) < 60, np.mean(strip >= 225, 1) > 0.95
    own = np.ones(len(strip), bool)
    for beyond, edge in (slice(rows.start), strip[rows][:3]), (slice(rows.stop, None), strip[rows][-3:]):
        own[beyond] = white[beyond] if np.mean(edge >= 240) > 0.02 else black[beyond]
    return next(run for run in _runs(own) if run.start <= rows.start < run.stop)


def _enlarged(span: slice, step: int, length: int) -> slice:
    """From the reduced page to the picture. A cut moves in a little, lest a line of the panel stay and
    part a white wedge from its corner.
    """
    start = step * (span.start + 2) if span.start else 0
    return slice(start, step * (span.stop - 2) if step * span.stop < length else length)


def bscan(picture: np.ndarray) -> np.ndarray:
    """The B-scan alone."""
    return picture[find_bscan(picture)]


def without_page(scan: Slice) -> np.ndarray:
    """What is used of a scan. One that its file calls a photograph holds no B-scan to look for."""
    return scan.pixels if scan.photograph else bscan(scan.pixels)
