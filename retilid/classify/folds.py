"""The training scans as classifiers see them that never met their patient."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from retilid.analysis.familiarity import Familiar
from retilid.classify.self_training import fit_classifier, will_guess
from retilid.classify.task import Task, sample
from retilid.data.folds import FOLDS
from retilid.data.splits import Split
from retilid.methods.encoders import Classifier

ENOUGH = 300  # held-out scans to fit one temperature


@dataclass(frozen=True)
class HeldOut:
    """`logits` are those of the labelled `rows`. `distances`, for `Familiar`, take in unlabelled ones."""

    rows: np.ndarray
    logits: np.ndarray
    unlabelled_logits: np.ndarray
    distances: np.ndarray
    complete: bool  # every fold had its turn


def familiar_region(task: Task, classifier: Classifier, rows: np.ndarray) -> Familiar:
    return Familiar.around(task.features_of(classifier, sample(rows)))


def cross_validate(task: Task, meanwhile: Callable[[], Classifier]) -> tuple[HeldOut, Classifier]:
    """What the folds find, and the classifier that `meanwhile` trains beside them."""
    split = task.split
    folds, complete = _needed_folds(split)
    jobs: list[Callable[[], Any]] = [meanwhile]
    for name, (kept, held_out) in folds.items():
        jobs.append(partial(task.cached_result, name, partial(_try_fold, task, name, kept, held_out)))
    classifier, *outputs = task.side_by_side(jobs)

    rows = np.concatenate([np.empty(0, int), *(held_out for _, held_out in folds.values())])
    found = np.concatenate([np.empty((0, len(split.classes) + 1)), *outputs])
    labelled, logits = split.labelled[rows], found[:, :-1]
    return HeldOut(rows[labelled], logits[labelled], logits[~labelled], found[:, -1], complete), classifier


def _needed_folds(split: Split) -> tuple[dict[str, tuple[np.ndarray, np.ndarray]], bool]:
    """The kept and held-out rows of enough folds to calibrate on, and whether that is all of them.

    Without a test set, all are needed.
    """
    folds: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    count = 0
    for fold, (kept, held_out) in split.folds().items():
        if count >= ENOUGH and len(split.test):
            return folds, False
        labelled = split.labelled[held_out]
        folds[f"fold {fold + 1}"] = kept, np.concatenate([held_out[labelled], sample(held_out[~labelled])])
        count += labelled.sum()
    return folds, True


def _try_fold(task: Task, name: str, kept: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The held-out scans' logits, and in one more column their distance from the kept ones."""
    config = task.config
    if will_guess(task, task.split.training):  # so few labels do not repay folds of full length
        epochs, steps = max(config.finetune_epochs // FOLDS, 1), config.finetune_steps // FOLDS
    else:  # as many epochs as on all labels
        labelled = int(task.split.labelled[kept].sum())
        epochs, steps = config.finetune_epochs, config.finetune_steps * labelled // len(task.split.train)
    classifier = fit_classifier(
        task, name, kept, replace(config, finetune_epochs=epochs, finetune_steps=steps)
    )
    features = task.features_of(classifier, held_out)
    distances = familiar_region(task, classifier, kept).distance(features)
    return np.column_stack([classifier.from_features(features), distances])
