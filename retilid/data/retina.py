"""Finding the retina in a B-scan, and mapping between the scan and a flat band around it.

Every step looks at one scan alone, so nothing is fitted to a data set. Lengths are fractions of the scan's
height, and the band is sized by the retina's own thickness, so close and loose crops give the same band.
"""

from dataclasses import dataclass

import numpy as np
from numpy.polynomial import polynomial
from PIL import Image
from scipy import ndimage

SEARCH_SHAPE = (248, 64)  # layers are thin but change slowly from side to side
ABOVE, BELOW = 1.75, 0.55  # the band's reach from the baseline, in retinal thicknesses


def resize(image: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    return np.asarray(Image.fromarray(image).resize(shape[::-1], Image.Resampling.BILINEAR))


def _across(columns: int) -> np.ndarray:
    """Column centres, from -1 at the left edge to 1 at the right."""
    return (np.arange(columns) + 0.5) / columns * 2 - 1


def _sample_rows(image: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each column of `image` at its own fractional `rows`, and 0 beyond the image."""
    padded = np.pad(image.astype(np.float32), ((1, 2), (0, 0)))
    rows = np.clip(rows + 1, 0, len(image) + 1).astype(np.float32)
    lower = rows.astype(np.intp)
    a, b = np.take_along_axis(padded, lower, 0), np.take_along_axis(padded, lower + 1, 0)
    return a + (b - a) * (rows % 1)


@dataclass(frozen=True)
class Band:
    """A strip of constant height whose upper edge is a polynomial. The default is the whole scan."""

    edge: tuple[float, ...] = (0.0,)
    height: float = 1.0

    def top(self, columns: int) -> np.ndarray:
        return polynomial.polyval(_across(columns), self.edge)

    def cut(self, scan: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """The band as a flat float image of this shape. Columns only slide, so lesions keep their form."""
        height, width = shape
        scaled = resize(scan, (round(height / self.height), width))
        depth = self.top(width) + (np.arange(height)[:, None] + 0.5) / height * self.height
        return _sample_rows(scaled, depth * len(scaled) - 0.5)

    def paste(self, flat: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
        """Undo `cut`: a map over the band, laid over a scan of this shape, and 0 elsewhere."""
        height, width = shape
        scaled = resize(flat.astype(np.float32), (max(1, round(height * self.height)), width))
        depth = ((np.arange(height)[:, None] + 0.5) / height - self.top(width)) / self.height
        return _sample_rows(scaled, depth * len(scaled) - 0.5)


def remove_wedges(scan: np.ndarray) -> np.ndarray:
    """Blacken the white margins left by registration. Unlike saturated tissue, they reach a corner."""
    corners = np.ix_([0, -1], [0, -1])
    white = scan >= 240
    if not white[corners].any():
        return scan
    regions, count = ndimage.label(white)
    is_wedge = np.zeros(count + 1, bool)
    is_wedge[regions[corners]] = True
    is_wedge[0] = False
    wedges = is_wedge[regions]
    for _ in range(3):  # take the grey fringe too; shifts are far quicker than a general dilation
        wedges[1:] |= wedges[:-1]
        wedges[:-1] |= wedges[1:]
        wedges[:, 1:] |= wedges[:, :-1]
        wedges[:, :-1] |= wedges[:, 1:]
    return scan * ~wedges


def remove_frame(scan: np.ndarray, share: float) -> np.ndarray:
    """Paint over this share of the rows at the top and the bottom, where a bright line passes for tissue."""
    rows = int(share * len(scan))
    return np.pad(scan[rows : len(scan) - rows], ((rows, rows), (0, 0)), "edge")


def _baseline(tissue: np.ndarray) -> np.ndarray:
    """Coefficients of a smooth curve, in rows, along the bright pigment epithelium (RPE) under the retina.

    A cubic is too stiff to follow a lesion, and lesions only lift the RPE, so points above count for little.
    """
    rows, columns = tissue.shape
    x, column = _across(columns), np.arange(columns)
    mass = np.cumsum(tissue, 0)
    passed = mass / (mass[-1] + 1e-6)
    # Under swelling the RPE is dimmer than the inner layers, but still a thin line with most light above it.
    ridge = np.maximum(tissue - ndimage.uniform_filter1d(tissue, 15, axis=0), 0)
    score = (tissue + 2 * ridge) * np.minimum(passed / 0.5, 1) ** 2
    peaks, strength = score.argmax(0), score.max(0)

    # Of the parabolas through a left, a middle and a right peak, start from one that is bright and
    # has the retina above it. Eyes are bowls, so a dome is probably a lesion's roof.
    thirds = np.array_split(column[1::3], 3)
    triples = np.stack(np.meshgrid(*thirds), -1).reshape(-1, 3)
    parabolas = np.linalg.solve(polynomial.polyvander(x[triples], 2), peaks[triples, None])[..., 0]
    paths = parabolas @ polynomial.polyvander(x, 2).T
    fit = (score + np.minimum(passed, 0.7))[paths.round().clip(0, rows - 1).astype(int), column].mean(1)
    curve = paths[(fit - 2 * np.maximum(parabolas[:, 2] / rows, 0)).argmax()]

    powers, stiffness = polynomial.polyvander(x, 3), np.diag([1e-6, 1e-6, 1e-6, 0.2])
    for _ in range(3):
        lift = curve - peaks
        weighted = powers.T * strength / (1 + (lift / np.where(lift > 0, 0.012, 0.05) / rows) ** 2)
        coefficients = np.linalg.solve(weighted @ powers + stiffness, weighted @ peaks)
        curve = powers @ coefficients
    return coefficients


def find_band(scan: np.ndarray) -> Band:
    """The band that holds the retina of a scan without wedges; the whole scan if none shows."""
    rows, columns = SEARCH_SHAPE
    small = ndimage.gaussian_filter(resize(scan, SEARCH_SHAPE).astype(np.float32), (1.2, 0.6))
    if not (small > 0).any():
        return Band()
    dark, bright = np.percentile(small[small > 0], [30, 99])
    coefficients = _baseline(np.maximum(small - dark, 0) / max(bright - dark, 1))
    curve = polynomial.polyval(_across(columns), coefficients)

    # Going up from the baseline, tissue scores and darkness costs, and the surface is where the sum peaks.
    # Darkness costs little, so the search crosses a cyst but not the long gap to a floater.
    overhead = np.arange(rows)[:, None] < curve
    vitreous = np.percentile(np.append(small[overhead & (small > 0)], dark), 30).clip(dark)
    is_tissue = small > vitreous + 0.25 * (bright - vitreous)
    gain = np.where(is_tissue, 1, -0.22) * overhead
    heights = (curve - np.cumsum(gain[::-1], 0)[::-1].argmax(0))[(gain > 0).any(0)]
    heights = ndimage.median_filter(heights[heights > 0.02 * rows], 3)
    if len(heights) < columns / 4:
        return Band()
    thickness = np.percentile(heights, 30)  # swelling is local, so the thinner part sets the scale
    above = max(ABOVE * thickness, heights[len(heights) // 8 : -len(heights) // 8].max() + 0.25 * thickness)
    coefficients[0] += 0.5 - above
    return Band(tuple(coefficients / rows), float(above + BELOW * thickness) / rows)


def prepare(
    scan: np.ndarray, shape: tuple[int, int], flatten: bool, frame: float = 0.0
) -> tuple[np.ndarray, Band]:
    """A scan as the encoder's cache holds it, uint8 of this shape, and the band that it shows."""
    if not flatten:
        return resize(scan, shape), Band()
    scan = remove_frame(remove_wedges(scan), frame)
    band = find_band(scan)
    flat = band.cut(scan, shape)
    dark, bright = np.percentile(flat[flat > 0], [10, 99.8]) if flat.any() else (0, 1)
    return ((flat - dark) * (255 / max(bright - dark, 1))).clip(0, 255).round().astype(np.uint8), band
