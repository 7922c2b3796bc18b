import numpy as np
import pytest
from scipy import ndimage

from retilid.data.filters import sliding, smoothed


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (3, 3), (40, 31)])
@pytest.mark.parametrize("size", [3, 7])
def test_box_filters_are_scipy_s(shape, size):
    picture = np.random.default_rng(0).integers(0, 256, shape, np.int16)
    np.testing.assert_array_equal(sliding(np.minimum, picture, size), ndimage.minimum_filter(picture, size))
    for axis in (0, 1):
        expected = ndimage.uniform_filter1d(picture.astype(float), size, axis)
        np.testing.assert_allclose(smoothed(picture, size, axis), expected, 1e-6)
