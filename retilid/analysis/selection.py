"""Choosing the scans most worth labelling. Labels are class numbers, and -1 is none."""

import numpy as np
from scipy.special import softmax
from sklearn.preprocessing import normalize, scale
from sklearn.utils.extmath import randomized_svd

from retilid.analysis.calibration import fit_temperature, mean_confidence
from retilid.analysis.probes import probe_logits
from retilid.data.folds import FOLDS, assign_folds

AXES = 128  # of the features, that count in choosing
LEAST_LABELS = 12  # for an estimate


def evened(features: np.ndarray) -> np.ndarray:
    """Rows of unit length, halfway to whitened, so that the faint axes on which rare scans differ count."""
    scores, spreads, _ = randomized_svd(scale(features.astype(float)), AXES, n_iter=2, random_state=0)
    return normalize(scores * np.sqrt(spreads)).astype(np.float32)


def worth(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """What each row has to teach: much if a probe is in doubt, and more if it may be of a rare class."""
    if labels.max() < 1:
        return np.ones(len(labels))
    probabilities = softmax(probe_logits(features, labels), 1)
    second, first = np.sort(probabilities)[:, -2:].T
    rarity = probabilities @ (1 / np.maximum(probabilities.sum(0), 10))  # no class counts as under ten scans
    return ((1 - first + second) ** 2 + 0.02) * rarity  # a settled row still counts a little


def choose(features: np.ndarray, labels: np.ndarray, count: int) -> list[int]:
    """Unlabelled rows, the most useful first, so that every doubtful row has a labelled one much like it.

    Each pick is the row that most raises the sum, over all rows, of the cosine to their closest pick or
    label: greedy k-medoids. A row counts by its `worth`.
    """
    points, weights = evened(features), worth(features, labels).astype(np.float32)
    free = np.flatnonzero(labels < 0)
    similarity = points[free] @ points[free].T
    closest = (points[free] @ points[labels >= 0].T).max(1, initial=-1)
    weights, chosen = weights[free], list[int]()

    gains = np.full(len(free), np.inf)  # a gain can only fall, so an old one is an upper bound
    for _ in range(count):
        fresh = set()
        while (best := int(gains.argmax())) not in fresh:
            gains[best] = (similarity[best] - closest).clip(0) @ weights
            fresh.add(best)
        closest, gains[best] = np.maximum(closest, similarity[best]), -np.inf
        chosen.append(int(free[best]))
    return chosen


def expected_accuracy(features: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> float | None:
    """A probe's confidence in the unlabelled rows, once calibrated on groups held out in turn.

    Its accuracy on the held-out labels would read far too low, as they were chosen for being hard.
    None while too few can be held out.
    """
    known = np.flatnonzero(labels >= 0)
    if labels.max() < 1 or len(known) == len(labels):
        return None
    folds = assign_folds(labels[known], groups[known])
    if (folds >= 0).sum() < LEAST_LABELS:
        return None
    logits = np.empty((len(known), labels.max() + 1))
    for fold in range(FOLDS):
        held_out = folds == fold
        logits[held_out] = probe_logits(features[known], np.where(held_out, -1, labels[known]))[held_out]
    temperature = fit_temperature(logits[folds >= 0], labels[known][folds >= 0])
    return mean_confidence(probe_logits(features, labels)[labels < 0] / temperature)
