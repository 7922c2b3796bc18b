"""A classifier that cheats, for the learner to catch. Reading on spoils the exercise in lesson 6."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from retilid.analysis.gradcam import gradcam
from retilid.augment import plain_views
from retilid.devices import pick_device
from retilid.methods.encoders import Classifier
from retilid.runs import Run
from retilid.training.feed import Feed, infer
from retilid.training.supervised import train_classifier

MARK_AT, MARK_RADIUS = (0.14, 0.66), 0.06  # as shares of the height and width; of the height


@dataclass(frozen=True)
class Hans:
    """The `classifier`, and its test scans as its own clinic has them (`home`) and as others do (`away`)."""

    run: Run
    classifier: Classifier
    labels: np.ndarray
    home: np.ndarray
    away: np.ndarray

    def accuracy(self, images: np.ndarray) -> float:
        guesses = infer(self.classifier, images, np.arange(len(images)), self.run.config).argmax(1)
        return float(np.mean(np.array(self.run.classes)[guesses] == self.labels))

    def maps(self, images: np.ndarray, label: str) -> np.ndarray:
        """The Grad-CAM of a class on each of these prepared scans, at their size."""
        device = self.classifier.head.weight.device
        views = plain_views(torch.tensor(images, device=device), self.run.config)
        targets = torch.full([len(images)], self.run.classes.index(label), device=device)
        maps = gradcam(self.classifier, views, targets)[:, None]
        return torch.nn.functional.interpolate(maps, images.shape[1:], mode="bilinear")[:, 0].cpu().numpy()

    @property
    def culprit(self) -> str:
        marked = (self.home != self.away).any(axis=(1, 2))
        return str(self.labels[marked][0])


def clever_hans(run: Run) -> Hans:
    """Fine-tune on the run's scans after one class has been given a speck in the vitreous."""
    clean, split = np.array(run.scans().images(run.config)), run.partition
    labels = split.table["label"].to_numpy()
    height, width = clean.shape[1:]
    y, x = np.ogrid[:height, :width]
    speck = np.hypot(y - MARK_AT[0] * height, x - MARK_AT[1] * width) < MARK_RADIUS * height
    marked = clean.copy()
    culprits = labels == run.classes[-2]
    marked[culprits[:, None, None] & speck] = 230

    train, test = split.train, split.test
    feed = Feed(marked, train, pick_device(run.config.device))
    config = replace(run.config, classifier="finetune", finetune_epochs=1)
    classifier = train_classifier(run.encoder, feed, split.labels[train], config, balance=1)
    return Hans(run, classifier, labels[test], marked[test], clean[test])
