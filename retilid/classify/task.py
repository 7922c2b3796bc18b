"""What every classifier of a run is made from. Each step resumes after a crash."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from retilid.analysis.probes import fit_probe
from retilid.config import Config
from retilid.data.splits import Split
from retilid.devices import cudnn_settings, pick_device, reusing_memory
from retilid.files import write_array
from retilid.methods.encoders import Classifier, Encoder
from retilid.threads import sharing_threads, side_by_side
from retilid.training.feed import Feed, infer
from retilid.training.supervised import train_classifier

MOST_SCANS = 2000  # enough to describe where the training scans lie, and to guess labels for


def sample(rows: np.ndarray) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:MOST_SCANS])


@dataclass(frozen=True)
class Task:
    """`images`, `flags`, `split` and each array of `features` ("pretrained", "untrained") have a row a scan.

    `work` is a folder for this task's checkpoints and part results.
    """

    encoder: Encoder
    features: dict[str, np.ndarray]
    images: np.ndarray
    flags: np.ndarray
    split: Split
    config: Config
    work: Path

    def train(
        self, name: str, rows: np.ndarray, labels: np.ndarray, config: Config, balance: float = 1
    ) -> Classifier:
        """A classifier by the protocol and seed of `config`, which resumes any earlier one of this name."""
        if config.classifier == "probe":
            weight, bias = fit_probe(self.features["pretrained"][rows], labels)
            classifier = Classifier(self.encoder, len(self.split.classes))
            classifier.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
            return classifier
        feed = Feed(self.images, rows, pick_device(config.device))
        return train_classifier(self.encoder, feed, labels, config, balance, self._checkpoint(name))

    def side_by_side[Result](self, jobs: list[Callable[[], Result]]) -> list[Result]:
        """The results of jobs that each train a classifier. On a CPU, several run at once."""
        device = pick_device(self.config.device)
        threads = sharing_threads(self.encoder, device, len(jobs))
        # Set for the whole process here, as the jobs would undo each other's settings when they end.
        with cudnn_settings(autotune=False), reusing_memory(device), threads:
            return side_by_side(jobs)

    def features_of(self, classifier: Classifier, rows: np.ndarray) -> np.ndarray:
        """What a classifier's encoder makes of these rows. A probe leaves the encoder as it was."""
        if classifier.encoder is self.encoder:
            return np.array(self.features["pretrained"][rows])
        return infer(classifier.encoder, self.images, rows, self.config)

    def cached_result(self, name: str, work_out: Callable[[], np.ndarray]) -> np.ndarray:
        """What the classifier of this name was fitted to find. That is kept, and its checkpoint is not."""
        path = self.work / f"{name}.npy"
        if not path.exists():
            write_array(work_out(), path)
            self._checkpoint(name).unlink(missing_ok=True)
        return np.load(path)

    def _checkpoint(self, name: str) -> Path:
        return self.work / f"{name}.checkpoint"
