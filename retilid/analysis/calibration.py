"""Making probabilities mean what they say, and checking that they do."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import betaincinv, log_softmax, softmax

BIN_EDGES = np.array([0, 0.4, 0.6, 0.8, 0.9, 0.97, 1])  # finer where a good classifier puts most scans


def fit_temperature(logits: np.ndarray, labels: np.ndarray) -> float:
    """The divisor of the logits that makes held-out labels likeliest. It changes no prediction.

    As in Platt's method, the targets allow for one more mistake than was seen: a few scans that are all
    right would otherwise call for certainty.
    """
    count, classes = logits.shape
    doubt = 1 / (count + 2)
    targets = np.where(np.eye(classes, dtype=bool)[labels], 1 - doubt, doubt / (classes - 1))
    return _best_temperature(lambda temperature: -(targets * log_softmax(logits / temperature, 1)).sum())


def mean_confidence(logits: np.ndarray) -> float:
    """The accuracy to expect of calibrated logits. It needs no labels."""
    return float(softmax(logits, 1).max(1).mean())


def temperature_for(logits: np.ndarray, confidence: float) -> float:
    """The divisor of the logits that gives them this `mean_confidence`."""
    return _best_temperature(lambda temperature: abs(mean_confidence(logits / temperature) - confidence))


def _best_temperature(loss: Callable[[float], float]) -> float:
    best = minimize_scalar(lambda log: loss(np.exp(log)), bounds=np.log([0.2, 20]), method="bounded")
    return float(np.exp(best.x))


def reliability(confidence: np.ndarray, right: np.ndarray) -> pd.DataFrame:
    """By band of confidence: `scans`, mean `confidence`, `accuracy`, and its 95% `low` and `high`."""
    scans = pd.DataFrame({"confidence": confidence, "right": right})
    table = scans.groupby(np.digitize(confidence, BIN_EDGES[1:-1])).agg(
        scans=("right", "size"), confidence=("confidence", "mean"), accuracy=("right", "mean")
    )
    hits = table["accuracy"] * table["scans"]
    low, high = (betaincinv(hits + 0.5, table["scans"] - hits + 0.5, level) for level in (0.025, 0.975))
    return table.assign(low=np.minimum(low, table["accuracy"]), high=np.maximum(high, table["accuracy"]))


def reliability_of(predictions: pd.DataFrame) -> pd.DataFrame:
    """`reliability` from columns `label`, `prediction` and `p_<CLASS>`."""
    right = predictions["label"] == predictions["prediction"]
    return reliability(predictions.filter(regex="^p_").max(axis=1).to_numpy(), right.to_numpy())


def calibration_error(confidence: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy over those bands, weighted by their scans."""
    table = reliability(confidence, right)
    return float(np.average((table["confidence"] - table["accuracy"]).abs(), weights=table["scans"]))
