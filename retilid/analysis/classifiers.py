"""From a pre-trained encoder and labels to a calibrated classifier. Every step resumes after a crash."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from retilid.analysis.calibration import fit_temperature
from retilid.analysis.probes import fit_probe
from retilid.config import Config
from retilid.data.splits import assign_folds
from retilid.devices import pick_device
from retilid.files import write_array
from retilid.methods.encoders import Classifier, Encoder
from retilid.training.feed import Feed, infer
from retilid.training.supervised import train_classifier

ENOUGH = 300  # held-out scans to fit one temperature


@dataclass
class Task:
    """`images`, `split` and each array of `features` ("pretrained", "untrained") have a row a scan.

    `work` is a folder for this task's checkpoints and part results.
    """

    encoder: Encoder
    features: dict[str, np.ndarray]
    images: np.ndarray
    split: pd.DataFrame
    classes: list[str]
    config: Config
    work: Path

    def __post_init__(self) -> None:
        self.labels = pd.Index(self.classes).get_indexer(self.split["label"])  # -1 where there is none
        self.groups = self.split["group"].to_numpy()
        self.train, self.val, self.test = (
            np.flatnonzero((self.split["split"] == name) & (self.labels >= 0))
            for name in ("train", "val", "test")
        )

    def fit(self, name: str, rows: np.ndarray, config: Config, balanced: bool = True) -> Classifier:
        """A classifier by the protocol and seed of `config`, which resumes any earlier one of this name."""
        if config.classifier == "probe":
            weight, bias = fit_probe(self.features["pretrained"][rows], self.labels[rows])
            classifier = Classifier(self.encoder, len(self.classes))
            classifier.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
            return classifier
        feed = Feed(self.images, rows, pick_device(config.device))
        return train_classifier(
            self.encoder, feed, self.labels[rows], config, balanced, self._checkpoint(name)
        )

    def logits(
        self, name: str, rows: np.ndarray, queries: np.ndarray, config: Config, balanced: bool = True
    ) -> np.ndarray:
        """What a classifier fitted on `rows` makes of `queries`. Only that is kept."""
        if not (path := self.work / f"{name}.npy").exists():
            write_array(infer(self.fit(name, rows, config, balanced), self.images, queries, config), path)
            self._checkpoint(name).unlink(missing_ok=True)
        return np.load(path)

    def _checkpoint(self, name: str) -> Path:
        return self.work / f"{name}.checkpoint"


@dataclass(frozen=True)
class HeldOut:
    """Logits of training scans, each from a classifier that saw no label of its patient."""

    rows: np.ndarray
    logits: np.ndarray
    complete: bool  # every fold had its turn


def cross_validate(task: Task) -> HeldOut:
    """Fold after fold, until there is enough to calibrate on. Without a test set, every fold is needed."""
    folds = assign_folds(task.labels[task.train], task.groups[task.train])
    rows, logits = np.empty(0, int), np.empty((0, len(task.classes)))
    for fold in np.unique(folds[folds >= 0]):
        if len(rows) >= ENOUGH and len(task.test):
            return HeldOut(rows, logits, complete=False)
        kept, held_out = task.train[folds != fold], task.train[folds == fold]
        steps = task.config.finetune_steps * len(kept) // len(task.train)  # as many epochs as on all of them
        found = task.logits(f"fold {fold + 1}", kept, held_out, replace(task.config, finetune_steps=steps))
        rows, logits = np.concatenate([rows, held_out]), np.concatenate([logits, found])
    return HeldOut(rows, logits, complete=True)


def calibrated_classifier(task: Task, held_out: HeldOut) -> tuple[Classifier, float]:
    """The classifier on every training label, and the temperature that its last layer was divided by."""
    temperature = fit_temperature(held_out.logits, task.labels[held_out.rows]) if len(held_out.rows) else 1.0
    classifier = task.fit("all labels", task.train, task.config)
    for parameter in classifier.head.parameters():
        parameter.data /= temperature
    return classifier, temperature
