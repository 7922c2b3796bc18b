"""From a pre-trained encoder and labels to a calibrated classifier. Every step resumes after a crash."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from retilid.analysis.calibration import fit_temperature
from retilid.analysis.familiarity import Familiar
from retilid.analysis.probes import fit_probe
from retilid.analysis.spreading import spread, surest
from retilid.config import Config
from retilid.data.splits import FOLDS, assign_folds
from retilid.devices import pick_device
from retilid.files import write_array
from retilid.methods.encoders import Classifier, Encoder
from retilid.training.feed import Feed, infer
from retilid.training.supervised import train_classifier

DELIVERED = "all labels"  # the name of the classifier that a run keeps
ENOUGH = 300  # held-out scans to fit one temperature
MOST_SCANS = 2000  # enough to describe where the training scans lie, and to guess labels for
GUESSES_A_LABEL = 3  # given labels are repeated until they make a quarter of what is trained on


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
        self.training = np.flatnonzero(self.split["split"] == "train")  # with a label or without
        self.train, self.val, self.test = (
            np.flatnonzero((self.split["split"] == name) & (self.labels >= 0))
            for name in ("train", "val", "test")
        )

    def fit(self, name: str, rows: np.ndarray, config: Config, balanced: bool = True) -> Classifier:
        """A classifier by the protocol and seed of `config`, which resumes any earlier one of this name."""
        rows, labels = self.examples(name, rows, config)
        if config.classifier == "probe":
            weight, bias = fit_probe(self.features["pretrained"][rows], labels)
            classifier = Classifier(self.encoder, len(self.classes))
            classifier.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
            return classifier
        if (self.labels[rows] < 0).any():  # guessing had the first third
            config = replace(config, finetune_epochs=max(2 * config.finetune_epochs // 3, 1))
        feed = Feed(self.images, rows, pick_device(config.device))
        return train_classifier(self.encoder, feed, labels, config, balanced, self._checkpoint(name))

    def examples(self, name: str, rows: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
        """The rows to train on, and their classes: the labelled ones, and any guesses of self-training."""
        given, free = rows[self.labels[rows] >= 0], rows[self.labels[rows] < 0]
        free = _sample(free[self.split["flag"].to_numpy()[free] == ""])
        if not (config.self_training and config.classifier == "finetune" and len(free) > len(given)):
            return given, self.labels[given]
        pool = np.concatenate([given, free])
        labels = self.once(teacher := f"guesses for {name}", partial(self._guess, teacher, pool, config))
        guessed = np.flatnonzero(labels[len(given) :] >= 0) + len(given)
        repeats = max(round(len(guessed) / GUESSES_A_LABEL / len(given)), 1)
        chosen = np.concatenate([np.arange(len(given)).repeat(repeats), guessed])
        return pool[chosen], labels[chosen]

    def _guess(self, name: str, pool: np.ndarray, config: Config) -> np.ndarray:
        """Three votes: a network tuned briefly on the labels, and their spread in its features and in the
        pre-trained ones. The last is best after good pre-training, and alone would mislead after poor.
        """
        labels = self.labels[pool]
        epochs, steps = max(config.finetune_epochs // 3, 1), config.finetune_steps // 3
        brief = replace(config, finetune_epochs=epochs, finetune_steps=steps, finetune_augment="oct")
        teacher = self.fit(name, pool[labels >= 0], brief)
        tuned = infer(teacher.encoder, self.images, pool, config)
        spreads = spread(tuned, labels) + spread(self.features["pretrained"][pool], labels)
        return surest(softmax(teacher.from_features(tuned), 1) + spreads, labels)

    def once(self, name: str, work_out: Callable[[], np.ndarray]) -> np.ndarray:
        """What the classifier of this name was fitted to find. That is kept, and its checkpoint is not."""
        if not (path := self.work / f"{name}.npy").exists():
            write_array(work_out(), path)
            self._checkpoint(name).unlink(missing_ok=True)
        return np.load(path)

    def familiar(self, classifier: Classifier, rows: np.ndarray) -> Familiar:
        return Familiar.around(infer(classifier.encoder, self.images, _sample(rows), self.config))

    def _checkpoint(self, name: str) -> Path:
        return self.work / f"{name}.checkpoint"


def _sample(rows: np.ndarray) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:MOST_SCANS])


@dataclass(frozen=True)
class HeldOut:
    """Training scans as classifiers see them that had no label of their patient.

    `logits` are those of the labelled `rows`. `distances`, for `Familiar`, take in unlabelled scans too.
    """

    rows: np.ndarray
    logits: np.ndarray
    distances: np.ndarray
    complete: bool  # every fold had its turn


def cross_validate(task: Task) -> HeldOut:
    """Fold after fold, until there is enough to calibrate on. Without a test set, every fold is needed."""
    training = task.training
    of_group = np.arange(task.groups.max() + 1) % FOLDS  # for the groups that have no label
    of_group[task.groups[task.train]] = assign_folds(task.labels[task.train], task.groups[task.train])
    folds = of_group[task.groups]

    rows, found, complete = np.empty(0, int), np.empty((0, len(task.classes) + 1)), True
    for fold in sorted(set(folds[task.train]) - {-1}):
        if np.sum(task.labels[rows] >= 0) >= ENOUGH and len(task.test):
            complete = False
            break
        kept, held_out = training[folds[training] != fold], training[folds[training] == fold]
        labelled = task.labels[held_out] >= 0
        held_out, name = (
            np.concatenate([held_out[labelled], _sample(held_out[~labelled])]),
            f"fold {fold + 1}",
        )
        outputs = task.once(name, partial(_try_fold, task, name, kept, held_out))
        rows, found = np.concatenate([rows, held_out]), np.concatenate([found, outputs])
    labelled = task.labels[rows] >= 0
    return HeldOut(rows[labelled], found[labelled, :-1], found[:, -1], complete)


def _try_fold(task: Task, name: str, kept: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The held-out scans' logits, and in one more column their distance from the kept ones."""
    labelled = int(np.sum(task.labels[kept] >= 0))
    steps = task.config.finetune_steps * labelled // len(task.train)  # as many epochs as on all of them
    classifier = task.fit(name, kept, replace(task.config, finetune_steps=steps))
    features = infer(classifier.encoder, task.images, held_out, task.config)
    return np.column_stack(
        [classifier.from_features(features), task.familiar(classifier, kept).distance(features)]
    )


def calibrated(task: Task, held_out: HeldOut) -> tuple[Classifier, float, Familiar | None]:
    """The classifier on every training label, the temperature that its last layer was divided by, and the
    region that it knows. With nothing held out, there is no telling either.
    """
    classifier = task.fit(DELIVERED, task.training, task.config)
    if not len(held_out.rows):
        return classifier, 1.0, None
    temperature = fit_temperature(held_out.logits, task.labels[held_out.rows])
    for parameter in classifier.head.parameters():
        parameter.data /= temperature
    familiar = task.familiar(classifier, task.training)
    return classifier, temperature, familiar.holding(held_out.distances)
