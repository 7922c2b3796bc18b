"""Fitting a classifier to the given labels and, where most scans lack one, to its own guesses."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import softmax

from retilid.analysis.spreading import confident_labels, guess
from retilid.classify.task import Task, sample
from retilid.config import Config
from retilid.methods.encoders import Classifier
from retilid.training.supervised import finetune_recipe

TEACHER_SHARE = 0.25  # of the steps, for the network that helps to guess
MOST_REPEATS = 12  # of a given label, on the way to as many given labels as guesses
GUESS_BALANCE = 0.5  # weighting the classes evenly would magnify the wrong guesses of a rare one


def fit_classifier(task: Task, name: str, rows: np.ndarray, config: Config) -> Classifier:
    """A classifier that learns from these rows alone, whether they have a label or not."""
    chosen, labels = examples(task, name, rows, config)
    if not will_guess(task, rows):
        return task.train(name, chosen, labels, config)
    config = _share_of_steps(config, 1 - TEACHER_SHARE, task.split.labelled[rows].sum())
    return task.train(name, chosen, labels, config, GUESS_BALANCE)


def will_guess(task: Task, rows: np.ndarray) -> bool:
    wanted = task.config.self_training and task.config.classifier == "finetune"
    return wanted and len(_unlabelled(task, rows)) > task.split.labelled[rows].sum()


def _share_of_steps(config: Config, share: float, labels: int) -> Config:
    """Settings that take this share of the steps that fine-tuning on so many labels alone would."""
    recipe = finetune_recipe(config, labels)
    steps = int(share * recipe.epochs * recipe.steps_per_epoch(labels))
    return replace(config, finetune_epochs=1, finetune_steps=steps)


def _unlabelled(task: Task, rows: np.ndarray) -> np.ndarray:
    return sample(rows[~task.split.labelled[rows] & (task.flags[rows] == "")])


def examples(task: Task, name: str, rows: np.ndarray, config: Config) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and their classes: the labelled ones, and any guesses."""
    given, free = rows[task.split.labelled[rows]], _unlabelled(task, rows)
    if not will_guess(task, rows):
        return given, task.split.labels[given]
    pool, teacher = np.concatenate([given, free]), f"guesses for {name}"
    labels = task.cached_result(teacher, partial(_guess, task, teacher, pool, config))
    guessed = np.flatnonzero(labels[len(given) :] >= 0) + len(given)
    repeats = np.clip(round(len(guessed) / len(given)), 1, MOST_REPEATS)
    chosen = np.concatenate([np.arange(len(given)).repeat(repeats), guessed])
    return pool[chosen], labels[chosen]


def _guess(task: Task, name: str, pool: np.ndarray, config: Config) -> np.ndarray:
    """Three votes: a network tuned briefly on the labels, and the `guess` from its features and from the
    pre-trained ones. The last is best after good pre-training, and alone would mislead after poor.
    """
    labels = task.split.labels[pool]
    brief = replace(_share_of_steps(config, TEACHER_SHARE, (labels >= 0).sum()), finetune_augment="oct")
    teacher = task.train(name, pool[labels >= 0], labels[labels >= 0], brief)
    tuned = task.features_of(teacher, pool)
    guesses = guess(tuned, labels) + guess(task.features["pretrained"][pool], labels)
    return confident_labels(softmax(teacher.from_features(tuned), 1) + guesses, labels)
