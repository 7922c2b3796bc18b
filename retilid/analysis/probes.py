"""Quick classifiers on cached features. Labels are class numbers, and every class has at least one."""

import numpy as np
from sklearn import config_context
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from threadpoolctl import ThreadpoolController

MOST_VOTERS = 10_000  # beyond this k-NN takes a sample, or its time would grow with the square of the scans
FEW_VALUES = 10**7  # below this, the thread pools of NumPy and SciPy mostly get in each other's way
POOLS = ThreadpoolController()


def draw_labels(labels: np.ndarray, share: float, seed: int) -> np.ndarray:
    """Sorted positions of a random share of each class's labels, and of one at least."""
    order = np.random.default_rng(seed).permutation(len(labels))
    by_class = [order[labels[order] == label] for label in np.unique(labels)]
    return np.sort(np.concatenate([rows[: max(round(share * len(rows)), 1)] for rows in by_class]))


def fit_probe(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Logistic regression on standardised features, with the classes weighted evenly.

    Returns the weight (classes, d) and bias (classes,) of one linear layer that takes the raw features.
    """
    scaler = StandardScaler()
    for start in range(0, len(features), 4096):  # all at once, it would make two copies in float64
        scaler.partial_fit(features[start : start + 4096])
    model = LogisticRegression(alpha=10, class_weight="balanced", max_iter=1000)
    with POOLS.limit(limits=1 if features.size < FEW_VALUES else None, user_api="blas"):
        model.fit(scaler.transform(features), labels)
    weight = model.coef_ / scaler.scale_
    bias = model.intercept_ - weight @ scaler.mean_
    if len(weight) == 1:  # for two classes, scikit-learn keeps only the difference of the logits
        return np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return weight, bias


def probe(features: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    weight, bias = fit_probe(features, labels)
    return (queries @ weight.T + bias).argmax(1)


def probe_logits(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """For every row, from a probe fitted to those that have a label. -1 is none."""
    weight, bias = fit_probe(features[labels >= 0], labels[labels >= 0])
    return features @ weight.T + bias


def knn(features: np.ndarray, labels: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """A distance-weighted vote of the 20 nearest by cosine, or of as many as the rarest class has labels."""
    if len(labels) > MOST_VOTERS:
        chosen = draw_labels(labels, MOST_VOTERS / len(labels), seed=0)
        features, labels = features[chosen], labels[chosen]
    voters = min(20, np.bincount(labels).min())
    model = KNeighborsClassifier(voters, weights="distance", metric="cosine")
    centre = features.mean(0)
    with config_context(working_memory=128):
        return model.fit(features - centre, labels).predict(queries - centre)
