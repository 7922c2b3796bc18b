"""NIfTI and .npy files. People save their axes in every order, so the pixels must tell which is which."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from retilid.data.formats.grey import as_grey
from retilid.data.formats.slices import Slice, check_size, stand_in

SMALLEST_SIDE = 24
MOST_MASK_VALUES = 16
CLEARLY = 2  # times as much along one axis as along another
GRID = 48  # pixels sampled along an axis, at most


def _is_grey_rgb(array: np.ndarray) -> bool:
    """One scan in three channels that nearly agree, as three slices never do."""
    if array.ndim != 3 or array.shape[2] != 3 or array.dtype.kind not in "uif":
        return False
    return bool(np.ptp(array, axis=2).mean() < 0.1 * array.mean())


def _with_channels(array: np.ndarray, rows_first: bool) -> np.ndarray:
    """The array with three axes of space and a last one of 1 or 3 channels, if its shape allows."""
    array = array.squeeze()
    if array.ndim == 4 and array.shape[1] == 3:  # PyTorch's order
        array = np.moveaxis(array, 1, -1)
    colour = (array.ndim == 4 and array.shape[3] == 3) or (rows_first and _is_grey_rgb(array))
    if not colour:
        array = array[..., None]
    return array[None] if array.ndim == 3 else array


def _sample(volume: np.ndarray, shifted: int | None = None) -> np.ndarray:
    """A coarse grid of pixels clear of the borders, or their next neighbours along the `shifted` axis."""
    grid = [np.arange(side // GRID, max(side - 1, 1), math.ceil(side / GRID)) for side in volume.shape[:3]]
    if shifted is not None:
        grid[shifted] += 1
    return np.nan_to_num(volume[..., 0][np.ix_(*grid)].astype(float), posinf=0, neginf=0)


def _without_strays(sample: np.ndarray) -> np.ndarray:
    return sample.clip(*np.quantile(sample, [0.01, 0.99]))


def _roughness(volume: np.ndarray, axis: int) -> float:
    """How much neighbours along an axis differ: 0 if they are equal, and 1 if they are unrelated."""
    here, beside = _without_strays(_sample(volume)), _without_strays(_sample(volume, axis))
    return float(np.mean((here - beside) ** 2) / (2 * here.var() or 1))


def _layering(volume: np.ndarray) -> np.ndarray:
    """For each axis, how much the mean brightness varies along it. In a retina it is most along depth."""
    sample, sides = _without_strays(_sample(volume)), np.array(volume.shape[:3])
    spreads = [sample.mean(others).var() for others in [(1, 2), (0, 2), (0, 1)]]
    return np.where(sides >= min(64, np.median(sides) / 2), spreads, 0)  # a short axis is not depth


def _is_picture(volume: np.ndarray) -> bool:
    """Not a mask, which has few values, nor a table of features, whose columns come in no order."""
    if volume.ndim != 4 or volume.dtype.kind not in "uif" or np.median(volume.shape[:3]) < SMALLEST_SIDE:
        return False
    if not volume.size or len(np.unique(_sample(volume))) <= MOST_MASK_VALUES:
        return False
    smooth = [axis for axis in range(3) if volume.shape[axis] > 1 and _roughness(volume, axis) < 0.7]
    return volume.dtype == np.uint8 or (len(smooth) >= 2 and _layering(volume).argmax() in smooth)


def _slice_axis(volume: np.ndarray, rows_first: bool) -> int:
    """The shortest axis that is not depth. Only a pile of unrelated scans has more slices than columns."""
    sides, layering = volume.shape[:3], _layering(volume)
    roughness = [_roughness(volume, axis) if sides[axis] > 1 else 0 for axis in range(3)]
    if min(sides) >= SMALLEST_SIDE and max(roughness) > max(0.4, 1.5 * np.median(roughness)):
        return int(np.argmax(roughness))
    usual = (0, 2, 1) if rows_first else (2, 0, 1)  # this order settles ties
    shallow = [axis for axis in usual if layering[axis] <= CLEARLY * np.median(layering)]
    return min(shallow, key=lambda axis: sides[axis])


def _axes(volume: np.ndarray, rows_first: bool) -> tuple[int, int, int]:
    """Which axes are slices, depth and width. NumPy's images have their `rows_first`; NIfTI's may not."""
    slices, layering = _slice_axis(volume, rows_first), _layering(volume)
    first, second = (axis for axis in range(3) if axis != slices)
    if layering[second] > CLEARLY * layering[first]:
        return slices, second, first
    if layering[first] > CLEARLY * layering[second] or (rows_first and slices != 1):
        return slices, first, second
    raise ValueError("its pixels do not show which axis is depth; save its B-scans as the pages of a TIFF")


def _slices(volume: np.ndarray, rows_first: bool) -> Iterator[Slice]:
    if np.mean(_sample(volume) < -0.1 * _sample(volume).max()) > 0.05:
        raise ValueError("its values go far below 0; save the scans as they were before normalising")
    volume = volume.transpose(*_axes(volume, rows_first), 3)
    check_size(volume.shape[2], volume.shape[1], len(volume))
    frames = [np.array(frame if frame.shape[2] == 3 else frame[..., 0], order="C") for frame in volume]
    return map(Slice, as_grey(frames))


def _open_npy(path: Path) -> np.ndarray:
    return _with_channels(np.lib.format.open_memmap(path, "r"), rows_first=True)  # this never unpickles


def holds_scans(path: Path) -> bool:
    try:
        return _is_picture(_open_npy(path))
    except ValueError:  # Python objects, or a damaged file
        return False


def read_npy(path: Path) -> Iterator[Slice]:
    return _slices(_open_npy(path), rows_first=True)


def read_nifti(path: Path) -> Iterator[Slice]:
    import nibabel

    image = nibabel.load(path)
    *others, width, height = sorted((1, *image.shape))
    check_size(width, height, math.prod(others))
    volume = _with_channels(np.asarray(image.dataobj), rows_first=False)
    if volume.ndim != 4 or volume.dtype.names:
        raise ValueError("it is not one grey volume; save each volume in a file of its own, as grey")
    if not _is_picture(volume):  # segmentations often lie beside their volumes
        return iter([stand_in()])
    return _slices(volume, rows_first=False)
