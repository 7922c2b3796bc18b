"""The default classifier's forward pass in NumPy, for when importing torch would take longer than the work.

It must agree with `plain_views`, `Encoder` and timm's RegNetY. A grid is (n, rows, columns, channels).
"""

from itertools import count, takewhile

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage
from scipy.special import expit

from retilid.architectures import MEAN, STD
from retilid.config import Config

MOST_SCANS = 512  # NumPy takes twice as long a scan, so beyond these torch begins to repay its import


def can_replace_torch(config: Config) -> bool:
    return config.encoder == "regnety_002" and config.device in ("auto", "cpu")


class NumpyClassifier:
    """From the state dict of a `Classifier`."""

    def __init__(self, state: dict[str, np.ndarray]) -> None:
        self.head = state["head.weight"], state["head.bias"]
        self.state = {name.removeprefix("encoder.backbone."): value for name, value in state.items()}

    def features(self, scans: np.ndarray, config: Config) -> np.ndarray:
        """Of prepared scans, (n, height, width) uint8, a few at a time to stay in the processor's cache."""
        parts = np.split(scans, range(8, len(scans), 8))
        return np.concatenate([self._encode(_plain_views(part, config)) for part in parts])

    def from_features(self, features: np.ndarray) -> np.ndarray:
        return features @ self.head[0].T + self.head[1]

    def _encode(self, views: np.ndarray) -> np.ndarray:
        x = self._layer("stem", (views[..., None] - MEAN) / STD, stride=2).clip(0)
        for stage in range(1, 5):
            blocks = (f"s{stage}.b{number}" for number in count(1))
            for block in takewhile(lambda name: f"{name}.se.fc1.bias" in self.state, blocks):
                x = self._block(block, x)
        return x.mean((1, 2))

    def _block(self, name: str, x: np.ndarray) -> np.ndarray:
        halves = name.endswith(".b1")  # the first of each stage
        y = self._layer(f"{name}.conv1", x).clip(0)
        y = self._layer(f"{name}.conv2", y, stride=2 if halves else 1).clip(0)
        squeezed = self._linear(f"{name}.se.fc1", y.mean((1, 2))).clip(0)
        y = self._layer(f"{name}.conv3", y * expit(self._linear(f"{name}.se.fc2", squeezed))[:, None, None])
        shortcut = self._layer(f"{name}.downsample", x, stride=2) if halves else x
        return (y + shortcut).clip(0)

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.state[f"{name}.weight"][:, :, 0, 0].T + self.state[f"{name}.bias"]

    def _layer(self, name: str, x: np.ndarray, stride: int = 1) -> np.ndarray:
        """A convolution and its BatchNorm."""
        parts = "weight", "bias", "running_mean", "running_var"
        gain, bias, mean, variance = (self.state[f"{name}.bn.{part}"] for part in parts)
        gain = gain / np.sqrt(variance + 1e-5)
        return _convolve(x, self.state[f"{name}.conv.weight"], stride) * gain + (bias - mean * gain)


def _plain_views(scans: np.ndarray, config: Config) -> np.ndarray:
    top, left = (int(side * (1 - config.centre_crop) / 2) for side in scans.shape[1:])
    centres = scans[:, top : scans.shape[1] - top, left : scans.shape[2] - left] / np.float32(255)
    zoom = config.height / centres.shape[1], config.width / centres.shape[2]
    return np.stack([ndimage.zoom(scan, zoom, order=1, mode="nearest", grid_mode=True) for scan in centres])


def _convolve(x: np.ndarray, weight: np.ndarray, stride: int) -> np.ndarray:
    """One product of matrices for each group of channels. `weight` is (outputs, a group's inputs, k, k)."""
    outputs, inputs, k, _ = weight.shape
    groups = x.shape[3] // inputs
    if k > 1:
        x = np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = sliding_window_view(x, (k, k), (1, 2))[
        :, ::stride, ::stride
    ]  # (n, rows, columns, channels, k, k)
    patches = windows.reshape(-1, groups, inputs * k * k).swapaxes(0, 1)
    products = patches @ weight.reshape(groups, outputs // groups, -1).mT
    return products.swapaxes(0, 1).reshape(*windows.shape[:3], outputs)
