"""Fitting a classifier to the given labels and, where most scans lack one, to its own guesses."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import softmax

from retilid.analysis.spreading import confident_labels, spread
from retilid.classify.task import Task, sample
from retilid.config import Config
from retilid.methods.encoders import Classifier
from retilid.training.feed import infer

GUESSES_A_LABEL = 3  # given labels are repeated until they make a quarter of what is trained on


def fit_classifier(task: Task, name: str, rows: np.ndarray, config: Config) -> Classifier:
    """A classifier that learns from these rows alone, whether they have a label or not."""
    rows, labels = examples(task, name, rows, config)
    if not task.split.labelled[rows].all():  # guessing had the first third
        config = replace(config, finetune_epochs=max(2 * config.finetune_epochs // 3, 1))
    return task.train(name, rows, labels, config)


def examples(task: Task, name: str, rows: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and their classes: the labelled ones, and any guesses."""
    labelled = task.split.labelled[rows]
    given, free = rows[labelled], sample(rows[~labelled & (task.flags[rows] == "")])
    if not (config.self_training and config.classifier == "finetune" and len(free) > len(given)):
        return given, task.split.labels[given]
    pool, teacher = np.concatenate([given, free]), f"guesses for {name}"
    labels = task.cached_result(teacher, partial(_guess, task, teacher, pool, config))
    guessed = np.flatnonzero(labels[len(given) :] >= 0) + len(given)
    repeats = max(round(len(guessed) / GUESSES_A_LABEL / len(given)), 1)
    chosen = np.concatenate([np.arange(len(given)).repeat(repeats), guessed])
    return pool[chosen], labels[chosen]


def _guess(task: Task, name: str, pool: np.ndarray, config: Config) -> np.ndarray:
    """Three votes: a network tuned briefly on the labels, and their spread in its features and in the
    pre-trained ones. The last is best after good pre-training, and alone would mislead after poor.
    """
    labels = task.split.labels[pool]
    epochs, steps = max(config.finetune_epochs // 3, 1), config.finetune_steps // 3
    brief = replace(config, finetune_epochs=epochs, finetune_steps=steps, finetune_augment="oct")
    teacher = task.train(name, pool[labels >= 0], labels[labels >= 0], brief)
    tuned = infer(teacher.encoder, task.images, pool, config)
    spreads = spread(tuned, labels) + spread(task.features["pretrained"][pool], labels)
    return confident_labels(softmax(teacher.from_features(tuned), 1) + spreads, labels)
