"""Short cuts that save time must give the answers of the long way round."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from scipy import ndimage

import retilid
from retilid import RetilidError
from retilid.data.filters import sliding, smoothed
from retilid.methods.encoders import Classifier, Encoder
from retilid.runs.folder import RunFolder
from retilid.runs.identity import saved_settings


@pytest.fixture(params=[{}, {"height": 70, "width": 90, "centre_crop": 1.0}])
def regnet_run(request, run, tmp_path):
    """An untrained RegNet, in which every weight and statistic counts."""
    torch.manual_seed(0)
    config = retilid.preset("fast", weights="random", **request.param)
    classifier = Classifier(Encoder(config), len(run.classes))
    with torch.no_grad():
        for parameter in classifier.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
        for _ in range(3):
            classifier(torch.rand(4, 1, config.height, config.width))
    RunFolder(tmp_path).write_record(saved_settings(config), run.data, run.partition)
    save_file(classifier.state_dict(), tmp_path / "classifier.safetensors")
    return retilid.Run.open(tmp_path, "cpu")


def test_few_scans_are_predicted_without_torch_as_torch_would(regnet_run, folder, monkeypatch, tmp_path):
    script = "import sys; sys.modules.update(torch=None, sklearn=None); import retilid.__main__"
    words = ["predict", regnet_run.folder, folder / "CNV", "--out", tmp_path / "p.csv"]
    subprocess.run([sys.executable, "-c", script, *words], check=True)
    monkeypatch.setattr("retilid.runs.run.MOST_SCANS", 0)
    expected = regnet_run.predict(folder / "CNV").filter(like="p_")
    assert "classifier" in vars(regnet_run) and expected.std().max() > 1e-3
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "p.csv").filter(like="p_"), expected, atol=1e-5)


@pytest.mark.parametrize("regnet_run", [{}], indirect=True)
def test_a_damaged_classifier_is_named_without_torch_too(regnet_run, folder):
    file = regnet_run.folder / "classifier.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(RetilidError, match=r"classifier\.safetensors is damaged"):
        regnet_run.predict(folder / "CNV")


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (3, 3), (40, 31)])
@pytest.mark.parametrize("size", [3, 7])
def test_box_filters_are_scipy_s(shape, size):
    picture = np.random.default_rng(0).integers(0, 256, shape, np.int16)
    np.testing.assert_array_equal(sliding(np.minimum, picture, size), ndimage.minimum_filter(picture, size))
    for axis in (0, 1):
        expected = ndimage.uniform_filter1d(picture.astype(float), size, axis)
        np.testing.assert_allclose(smoothed(picture, size, axis), expected, 1e-6)
