"""The table that sets the delivered classifier beside other protocols, label budgets and controls."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch.nn.functional as F

from retilid.analysis.metrics import Scorer
from retilid.analysis.probes import draw_labels, knn, probe
from retilid.classify.task import Task
from retilid.config import PAPER_SEEDS
from retilid.training.feed import infer

LABEL_SHARES = (1.0, 0.1, 0.01)
PIXEL_FEATURES = 2048  # the raw-pixel control sees the same views, averaged down to at most so many values

Predictor = Callable[[np.ndarray, int], np.ndarray]  # (labelled rows, seed) -> the test scans' classes


def scorer_of_tests(task: Task) -> Scorer:
    split = task.split
    return Scorer(split.labels[split.test], split.groups[split.test], split.classes)


def score(task: Task, probabilities: np.ndarray) -> dict[str, Any]:
    """The delivered classifier's test scores, and the `table` of every protocol and control."""
    scorer = scorer_of_tests(task)
    commonest = np.full((1, len(task.split.test)), np.bincount(task.split.labels[task.split.train]).argmax())
    table = [
        _row(scorer, "pretrained", "delivered", 1.0, len(task.split.train), probabilities.argmax(1)[None]),
        *budgets(task, scorer, list(_predictors(task))),
        _row(scorer, "none", "chance", 1.0, len(task.split.train), commonest),
    ]
    return scorer.detailed(probabilities) | {"table": table}


def budgets(task: Task, scorer: Scorer, predictors: list[tuple[str, str, Predictor]]) -> list[dict[str, Any]]:
    """A row for each label share and each (features, protocol, predictor), over the same draws of labels."""
    table = []
    for share in LABEL_SHARES:
        draws = {
            seed: task.split.train[draw_labels(task.split.labels[task.split.train], share, seed)]
            for seed in PAPER_SEEDS
        }
        for features, protocol, predict in predictors:
            # With every label, only the protocols that train a network depend on the seed.
            seeds = PAPER_SEEDS if share < 1 or protocol in ("linear", "finetune") else PAPER_SEEDS[:1]
            guesses = np.stack([predict(draws[seed], seed) for seed in seeds])
            table.append(_row(scorer, features, protocol, share, len(draws[seeds[0]]), guesses))
    return table


def _row(
    scorer: Scorer, features: str, protocol: str, share: float, labels: int, guesses: np.ndarray
) -> dict[str, Any]:
    named = {"features": features, "protocol": protocol, "label_share": share, "labels": labels}
    return named | scorer.overall(guesses) | {"accuracy_by_seed": (guesses == scorer.truth).mean(1).tolist()}


def _predictors(task: Task) -> Iterator[tuple[str, str, Predictor]]:
    if task.config.evaluation == "paper":
        for protocol in ("linear", "finetune"):
            yield "pretrained", protocol, partial(by_network, task, protocol)
    for name, features in (task.features | {"pixels": _pixels(task)}).items():
        yield name, "probe", partial(_by_features, task, probe, features)
        yield name, "knn", partial(_by_features, task, knn, features)


def _pixels(task: Task) -> np.ndarray:
    block = math.ceil(math.sqrt(task.config.height * task.config.width / PIXEL_FEATURES))
    every = np.arange(len(task.images))
    return infer(lambda x: F.avg_pool2d(x, block).flatten(1), task.images, every, task.config)


def _by_features(
    task: Task, rule: Callable[..., np.ndarray], features: np.ndarray, rows: np.ndarray, _: int
) -> np.ndarray:
    return rule(features[rows], task.split.labels[rows], features[task.split.test])


def by_network(task: Task, protocol: Any, rows: np.ndarray, seed: int) -> np.ndarray:
    config = replace(task.config, classifier=protocol, seed=seed)
    name = f"{protocol} with {len(rows)} labels, seed {seed}"
    labels = task.split.labels[rows]
    fit = partial(task.train, name, rows, labels, config, balance=0)  # the paper weights no class
    return task.cached_result(name, lambda: infer(fit(), task.images, task.split.test, config)).argmax(1)
