"""From a pre-trained encoder to the delivered classifier, and the table that sets it beside its controls."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

from retilid.analysis.metrics import Scorer
from retilid.analysis.probes import draw_labels, fit_probe, knn, probe
from retilid.config import PAPER_SEEDS, Config
from retilid.devices import pick_device
from retilid.methods.encoders import Classifier, Encoder
from retilid.training.feed import Feed, infer
from retilid.training.supervised import train_classifier

LABEL_SHARES = (1.0, 0.1, 0.01)
PIXEL_FEATURES = 2048  # the raw-pixel control sees the same views, averaged down to at most so many values

Predictor = Callable[[np.ndarray, int], np.ndarray]  # (labelled rows, seed) -> the test scans' classes


@dataclass
class Evaluation:
    """`images`, `split` and each array of `features` ("pretrained", "untrained") have a row a scan."""

    encoder: Encoder
    features: dict[str, np.ndarray]
    images: np.ndarray
    split: pd.DataFrame
    classes: list[str]
    config: Config

    def __post_init__(self) -> None:
        self.labels = pd.Index(self.classes).get_indexer(self.split["label"])  # -1 where there is none
        self.train, self.val, self.test = (
            np.flatnonzero((self.split["split"] == name) & (self.labels >= 0))
            for name in ("train", "val", "test")
        )

    def classifier(self) -> Classifier:
        """The classifier to deliver: trained on every training label, with the classes weighted evenly."""
        if self.config.classifier != "probe":
            return self._train(self.config.classifier, self.train, self.config.seed, balanced=True)
        weight, bias = fit_probe(self.features["pretrained"][self.train], self.labels[self.train])
        classifier = Classifier(self.encoder, len(self.classes))
        classifier.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        return classifier

    def score(self, probabilities: np.ndarray) -> dict[str, Any]:
        """The delivered classifier's test scores, and the `table` of every protocol and control."""
        truth = self.labels[self.test]
        scorer = Scorer(truth, self.split["group"].to_numpy()[self.test], self.classes)

        def row(
            features: str, protocol: str, share: float, labels: int, guesses: np.ndarray
        ) -> dict[str, Any]:
            named = {"features": features, "protocol": protocol, "label_share": share, "labels": labels}
            return named | scorer.overall(guesses) | {"accuracy_by_seed": (guesses == truth).mean(1).tolist()}

        table = [row("pretrained", "delivered", 1.0, len(self.train), probabilities.argmax(1)[None])]
        predictors = list(self._predictors())
        for share in LABEL_SHARES:
            draws = {
                seed: self.train[draw_labels(self.labels[self.train], share, seed)] for seed in PAPER_SEEDS
            }
            for features, protocol, predict in predictors:
                # With every label, only the protocols that train a network depend on the seed.
                seeds = PAPER_SEEDS if share < 1 or protocol in ("linear", "finetune") else PAPER_SEEDS[:1]
                guesses = np.stack([predict(draws[seed], seed) for seed in seeds])
                table.append(row(features, protocol, share, len(draws[seeds[0]]), guesses))
        commonest = np.bincount(self.labels[self.train]).argmax()
        table.append(row("none", "chance", 1.0, len(self.train), np.full((1, len(truth)), commonest)))
        return scorer.detailed(probabilities) | {"table": table}

    def _predictors(self) -> Iterator[tuple[str, str, Predictor]]:
        if self.config.evaluation == "paper":
            yield "pretrained", "linear", partial(self._by_network, "linear")
            yield "pretrained", "finetune", partial(self._by_network, "finetune")
        for name, features in (self.features | {"pixels": self._pixels()}).items():
            yield name, "probe", partial(self._by_features, probe, features)
            yield name, "knn", partial(self._by_features, knn, features)

    def _pixels(self) -> np.ndarray:
        block = math.ceil(math.sqrt(self.config.height * self.config.width / PIXEL_FEATURES))
        every = np.arange(len(self.images))
        return infer(lambda x: F.avg_pool2d(x, block).flatten(1), self.images, every, self.config)

    def _by_features(
        self, rule: Callable[..., np.ndarray], features: np.ndarray, rows: np.ndarray, _: int
    ) -> np.ndarray:
        return rule(features[rows], self.labels[rows], features[self.test])

    def _by_network(self, protocol: str, rows: np.ndarray, seed: int) -> np.ndarray:
        classifier = self._train(protocol, rows, seed, balanced=False)  # the paper weights no class
        return infer(classifier, self.images, self.test, self.config).argmax(1)

    def _train(self, protocol: str, rows: np.ndarray, seed: int, balanced: bool) -> Classifier:
        feed = Feed(self.images, rows, pick_device(self.config.device))
        return train_classifier(self.encoder, feed, self.labels[rows], self.config, protocol, seed, balanced)
