"""Scores on held-out scans, with 95% intervals that resample whole patients."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score, roc_curve

from retilid.analysis.calibration import calibration_error

RESAMPLES, FEW_PATIENTS = 1000, 10


def scores(confusion: np.ndarray) -> dict[str, np.ndarray]:
    """From confusion matrices (..., true class, predicted class). Undefined ratios are NaN.

    Sensitivity and specificity are macro averages of one-against-rest over the classes that occur, which
    makes sensitivity and balanced accuracy one number.
    """
    hits = np.diagonal(confusion, axis1=-2, axis2=-1)
    actual, called = confusion.sum(-1), confusion.sum(-2)
    others = actual.sum(-1, keepdims=True) - actual
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        sensitivity = hits / actual
        specificity = np.where(actual > 0, 1 - (called - hits) / others, np.nan)
        return {
            "accuracy": hits.sum(-1) / actual.sum(-1),
            "balanced_accuracy": np.nanmean(sensitivity, -1),
            "sensitivity": np.nanmean(sensitivity, -1),
            "specificity": np.nanmean(specificity, -1),
            "class_sensitivity": sensitivity,
            "class_specificity": specificity,
            "class_precision": hits / called,
        }


def _number(value: Any) -> float | None:
    return float(value) if np.isfinite(value) else None


def _interval(resampled: np.ndarray, patients: int) -> list[float] | None:
    if np.isnan(resampled).all():
        return None
    low, middle, high = np.nanpercentile(resampled, [2.5, 50, 97.5])
    # A few patients, or ones who all score alike, show too little spread: add Clopper and Pearson's interval.
    if patients < FEW_PATIENTS or high - low < 1e-6:
        right, wrong = middle * patients, (1 - middle) * patients
        low = min(low, betaincinv(right, wrong + 1, 0.025) if right else 0)
        high = max(high, betaincinv(right + 1, wrong, 0.975) if wrong else 1)
    return [float(low), float(high)]


class Scorer:
    """Scores predictions of one test set. All of them face the same resamples of its patients."""

    def __init__(self, truth: np.ndarray, patients: np.ndarray, classes: list[str]) -> None:
        self.truth, self.classes = truth, classes
        self.patients = pd.factorize(patients)[0]
        self.count = count = int(self.patients.max()) + 1
        rng, self.draws = np.random.default_rng(0), np.empty((RESAMPLES, count), np.float32)
        for draw in self.draws:
            draw[:] = rng.multinomial(count, np.full(count, 1 / count))

    def _confusions(self, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The confusion matrix and its resamples. Predictions (seeds, n) are pooled."""
        by_patient = np.zeros((self.count, len(self.classes), len(self.classes)), np.float32)
        np.add.at(by_patient, (self.patients, self.truth, predictions), 1)
        return by_patient.sum(0, dtype=np.float64), np.tensordot(self.draws, by_patient, 1)

    def overall(self, predictions: np.ndarray) -> dict[str, Any]:
        """The four headline scores, each with its interval."""
        score, resampled = map(scores, self._confusions(predictions))
        result: dict[str, Any] = {}
        for name in ("accuracy", "balanced_accuracy", "sensitivity", "specificity"):
            result |= {name: _number(score[name]), f"{name}_interval": _interval(resampled[name], self.count)}
        return result

    def detailed(self, probabilities: np.ndarray) -> dict[str, Any]:
        """The headline scores, the figures of each class and the confusion matrix."""
        predictions = probabilities.argmax(1)
        confusion, resamples = self._confusions(predictions)
        score, resampled = scores(confusion), scores(resamples)
        per_class = {}
        for index, name in enumerate(self.classes):
            actual, p = self.truth == index, probabilities[:, index]
            patients, ranked = len(set(self.patients[actual])), 0 < actual.mean() < 1
            per_class[name] = {
                "scans": int(actual.sum()),
                "sensitivity": _number(score["class_sensitivity"][index]),
                "sensitivity_interval": _interval(resampled["class_sensitivity"][:, index], patients),
                "specificity": _number(score["class_specificity"][index]),
                "precision": _number(score["class_precision"][index]),
                "roc_auc": float(roc_auc_score(actual, p)) if ranked else None,
                "average_precision": float(average_precision_score(actual, p)) if ranked else None,
            }
        return self.overall(predictions) | {
            "calibration_error": calibration_error(probabilities.max(1), predictions == self.truth),
            "per_class": per_class,
            "confusion": confusion.astype(int).tolist(),
        }


def curves(predictions: pd.DataFrame, classes: list[str]) -> pd.DataFrame:
    """One-against-rest ROC and precision-recall points, from columns `label` and `p_<CLASS>`."""
    rows = []
    for name in classes:
        actual, p = predictions["label"] == name, predictions[f"p_{name}"]
        if 0 < actual.mean() < 1:
            false_positives, sensitivity, _ = roc_curve(actual, p)
            precision, recall, _ = precision_recall_curve(actual, p, drop_intermediate=True)
            rows += [(name, "ROC", x, y) for x, y in zip(false_positives, sensitivity, strict=True)]
            rows += [(name, "PR", x, y) for x, y in zip(recall, precision, strict=True)]
    points = pd.DataFrame(rows, columns=["label", "curve", "x", "y"])
    return points.round(3).drop_duplicates()  # at most 2,000 or so a curve, however many scans
