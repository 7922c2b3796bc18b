"""The classifier that a run keeps: trained on every label, calibrated, and scored."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from retilid.analysis.calibration import fit_temperature, mean_confidence, temperature_for
from retilid.analysis.familiarity import Familiar
from retilid.analysis.metrics import Scorer
from retilid.classify.controls import score
from retilid.classify.folds import cross_validate
from retilid.classify.predictions import classify, tabulate
from retilid.classify.self_training import examples, fit_classifier, will_guess
from retilid.classify.task import Task, sample
from retilid.methods.encoders import Classifier

DELIVERED = "all labels"  # its name in the task


@dataclass
class Delivery:
    """Each part is None where the labels or patients did not allow it."""

    metrics: dict[str, Any] = field(default_factory=dict)
    classifier: Classifier | None = None
    familiar: Familiar | None = None
    test_predictions: pd.DataFrame | None = None
    cv_predictions: pd.DataFrame | None = None


def train_and_score(task: Task) -> Delivery:
    split = task.split
    delivered = partial(fit_classifier, task, DELIVERED, split.training, task.config)
    held_out, classifier = cross_validate(task, meanwhile=delivered)
    delivery = Delivery(classifier=classifier)
    metrics, temperature, own_temperature = delivery.metrics, 1.0, 1.0
    if len(held_out.rows):
        own_temperature = temperature = fit_temperature(held_out.logits, split.labels[held_out.rows])
        features = task.features_of(classifier, sample(split.training))
        if will_guess(task, split.training) and len(held_out.unlabelled_logits):
            # The folds were brief, so their logits have another scale. Their confidence carries over.
            metrics["expected_accuracy"] = mean_confidence(held_out.unlabelled_logits / temperature)
            own_temperature = temperature_for(
                classifier.from_features(features), metrics["expected_accuracy"]
            )
        for parameter in classifier.head.parameters():
            parameter.data /= own_temperature
        delivery.familiar = Familiar.around(features).sized_for(held_out.distances)

    def predict(rows: np.ndarray) -> pd.DataFrame:
        flags = task.flags[rows]
        return classify(classifier, split.classes, delivery.familiar, task.images, rows, flags, task.config)

    def named(rows: np.ndarray, table: pd.DataFrame) -> pd.DataFrame:
        return split.table[["file", "slice", "label"]].iloc[rows].join(table.set_axis(rows))

    probabilities = [f"p_{name}" for name in split.classes]
    taught = np.unique(examples(task, DELIVERED, split.training, task.config)[0])
    metrics["guessed_labels"] = len(taught) - len(split.train)
    metrics["calibration"] = {"temperature": own_temperature, "scans": len(held_out.rows)}
    if held_out.complete and len(held_out.rows):
        table = named(held_out.rows, tabulate(held_out.logits / temperature, split.classes))
        scorer = Scorer(split.labels[held_out.rows], split.groups[held_out.rows], split.classes)
        metrics["cross_validation"] = scorer.detailed(table[probabilities].to_numpy())
        delivery.cv_predictions = table
    if len(split.test):
        table = named(split.test, predict(split.test))
        metrics |= score(task, table[probabilities].to_numpy())
        metrics["flags"] = table["flag"][table["flag"] != ""].value_counts().to_dict()
        delivery.test_predictions = table
    if len(split.val):
        table = named(split.val, predict(split.val))
        metrics["val_accuracy"] = float(table["prediction"].eq(table["label"]).mean())
    return delivery
