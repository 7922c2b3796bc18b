"""The training scans as classifiers see them that never met their patient."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from retilid.analysis.familiarity import Familiar
from retilid.classify.self_training import fit_classifier
from retilid.classify.task import Task, sample
from retilid.methods.encoders import Classifier

ENOUGH = 300  # held-out scans to fit one temperature


@dataclass(frozen=True)
class HeldOut:
    """`logits` are those of the labelled `rows`. `distances`, for `Familiar`, take in unlabelled ones."""

    rows: np.ndarray
    logits: np.ndarray
    distances: np.ndarray
    complete: bool  # every fold had its turn


def familiar_region(task: Task, classifier: Classifier, rows: np.ndarray) -> Familiar:
    return Familiar.around(task.features_of(classifier, sample(rows)))


def cross_validate(task: Task) -> HeldOut:
    """Fold after fold, until there is enough to calibrate on. Without a test set, every fold is needed."""
    split = task.split
    rows, found, complete = np.empty(0, int), np.empty((0, len(split.classes) + 1)), True
    for fold, (kept, held_out) in split.folds().items():
        if split.labelled[rows].sum() >= ENOUGH and len(split.test):
            complete = False
            break
        labelled, name = split.labelled[held_out], f"fold {fold + 1}"
        held_out = np.concatenate([held_out[labelled], sample(held_out[~labelled])])
        outputs = task.cached_result(name, partial(_try_fold, task, name, kept, held_out))
        rows, found = np.concatenate([rows, held_out]), np.concatenate([found, outputs])
    labelled = split.labelled[rows]
    return HeldOut(rows[labelled], found[labelled, :-1], found[:, -1], complete)


def _try_fold(task: Task, name: str, kept: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """The held-out scans' logits, and in one more column their distance from the kept ones."""
    labelled = int(task.split.labelled[kept].sum())
    steps = task.config.finetune_steps * labelled // len(task.split.train)  # as many epochs as on all
    classifier = fit_classifier(task, name, kept, replace(task.config, finetune_steps=steps))
    features = task.features_of(classifier, held_out)
    distances = familiar_region(task, classifier, kept).distance(features)
    return np.column_stack([classifier.from_features(features), distances])
