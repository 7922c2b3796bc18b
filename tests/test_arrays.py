"""NIfTI and .npy volumes, and the other arrays that lie beside them."""

from itertools import permutations

import nibabel
import numpy as np
import pytest
from samples import noise

from retilid import RetilidError
from retilid.data.formats import is_scan, read_slices


@pytest.fixture(scope="module")
def volume(scans):
    return np.stack([scans.read(row)[::2, ::2] for row in range(5)])


def saved_and_read(path, array):
    if path.suffix == ".npy":
        np.save(path, array)
    else:
        nibabel.save(nibabel.Nifti1Image(array, np.eye(4)), path)
    assert is_scan(str(path.parent), path.name)
    return list(read_slices(path))


@pytest.mark.parametrize("name", ["a.npy", "a.nii", "a.nii.gz"])
def test_axes_may_come_in_any_order(volume, tmp_path, name):
    forms = [volume.transpose(order) for order in permutations(range(3))]
    forms += [volume / 255, volume.astype(np.int16) * 16, volume[:, None], np.stack([volume] * 3, 3)]
    for array in forms:
        assert np.array_equal([scan.pixels for scan in saved_and_read(tmp_path / name, array)], volume)


def test_single_scans_piles_and_cubes(scans, volume, tmp_path):
    pile = np.stack([scans.read(row)[::5, ::8] for row in range(72)])
    cube = np.stack([volume[0, :, :112]] * 112)
    rgb = np.stack([volume[0]] * 3, 2)
    three_slices = np.stack(volume[:3], 2)
    for array, expected in [
        (volume[0] / 255, volume[:1]),
        (rgb, volume[:1]),
        (three_slices, volume[:3]),
        (pile, pile),
        (cube, cube),
    ]:
        assert np.array_equal([scan.pixels for scan in saved_and_read(tmp_path / "a.npy", array)], expected)


def test_a_white_border_does_not_turn_a_scan(volume, tmp_path):
    scan = volume[0] // 3
    scan[:, 0] = 255
    assert np.array_equal(saved_and_read(tmp_path / "a.npy", scan)[0].pixels, scan)


def test_what_is_ambiguous_is_refused(volume, tmp_path):
    with pytest.raises(RetilidError, match="which axis is depth"):
        saved_and_read(tmp_path / "a.nii", np.stack([noise(0), noise(1)], 2))
    with pytest.raises(RetilidError, match="before normalising"):
        saved_and_read(tmp_path / "a.npy", (volume - volume.mean()) / volume.std())


def test_other_arrays_are_no_scans(volume, tmp_path):
    random = np.random.default_rng(0)
    others = {
        "features": random.normal(size=(300, 512)),
        "positive features": random.gamma(2, size=512) * random.gamma(9, size=(300, 512)),
        "tokens": random.normal(size=(30, 49, 64)),
        "labels": random.integers(4, size=300),
        "probabilities": random.random((300, 4)),
        "mask": volume // 64,
        "names": np.full((40, 40), "CNV"),
        "objects": np.array([{"a": 1}]),
        "number": np.array(1.0),
        "empty": np.zeros((0, 40, 40)),
    }
    for name, array in others.items():
        np.save(tmp_path / name, array)
    assert [path.name for path in tmp_path.iterdir() if is_scan(str(tmp_path), path.name)] == []
    with pytest.raises(RetilidError, match="not features"):
        list(read_slices(tmp_path / "objects.npy"))
    assert [scan.photograph for scan in saved_and_read(tmp_path / "mask.nii", volume // 64)] == [True]
