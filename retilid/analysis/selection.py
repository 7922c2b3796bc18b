"""Choosing the scans most worth labelling. Labels are class numbers, and -1 is none."""

import numpy as np

from retilid.analysis.spreading import directions, spread


def doubt(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """From 0, where the labels given leave one class in question, to 1, where two tie or none is near."""
    if labels.max() < 1:
        return np.ones(len(labels))
    second, first = np.sort(spread(features, labels))[:, -2:].T
    return np.where(labels < 0, 1 - first + second, 0)


def choose(features: np.ndarray, labels: np.ndarray, count: int) -> list[int]:
    """Unlabelled rows, the most useful first, so that every doubtful row has a labelled one much like it.

    Each pick is the row that most raises the sum, over all rows, of the cosine to their closest pick or
    label: greedy k-medoids. A row counts for more where the labels given leave it in doubt.
    """
    points, weights = directions(features), (0.5 + doubt(features, labels) / 2).astype(np.float32) ** 2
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
