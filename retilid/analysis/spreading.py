"""Guessing labels for unlabelled scans from their neighbours. Labels are class numbers, and -1 is none."""

import numpy as np
from scipy.sparse import diags_array
from scipy.special import softmax
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from retilid.analysis.probes import probe_logits

NEIGHBOURS = 10
PASSED_ON = 0.9  # the share of its evidence that a scan takes from its neighbours
PASSES = 60  # 0.9 ** 60 is 0.002


def directions(features: np.ndarray) -> np.ndarray:
    """Centred and of unit length, so that a dot product is a cosine."""
    return normalize(features - features.mean(0))


def spread(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's share of the evidence for each class, (n, classes); zeros where no label reaches.

    This is label spreading (Zhou et al., 2004) over the neighbour graph. Every class sends out the same
    total, however many labels it has.
    """
    graph = kneighbors_graph(directions(features), min(NEIGHBOURS, len(features) - 1), mode="distance")
    graph.data = (1 - graph.data**2 / 2).clip(0) ** 3  # cosines, sharpened so that near neighbours count most
    graph += graph.T
    scale = diags_array(np.maximum(np.ravel(graph.sum(1)), 1e-12) ** -0.5)
    graph = scale @ graph @ scale
    evidence = sources = normalize(labels[:, None] == np.arange(labels.max() + 1), "l1", axis=0)
    for _ in range(PASSES):
        evidence = PASSED_ON * (graph @ evidence) + sources
    return evidence / np.maximum(evidence.sum(1, keepdims=True), 1e-30)


def in_proportion(shares: np.ndarray, proportions: np.ndarray) -> np.ndarray:
    """`shares`, (n, classes), with each class scaled until it holds its proportion of the whole."""
    shares = shares + 1e-9
    for _ in range(PASSES):  # Sinkhorn's method: columns and rows in turn
        shares = normalize(shares * proportions / np.maximum(shares.mean(0), 1e-12), "l1")
    return shares


def guess(features: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's probabilities, (n, classes): the mean of a probe's and of spreading's.

    Spreading alone takes the classes to be equally common, and hands a rare one the scans of a common one.
    So it is held to the proportions that the probe finds.
    """
    probed = softmax(probe_logits(features, labels), 1)
    proportions = np.bincount(probed.argmax(1), minlength=probed.shape[1]) / len(probed)
    return (probed + in_proportion(spread(features, labels), proportions)) / 2


def confident_labels(shares: np.ndarray, labels: np.ndarray, keep: float = 0.8) -> np.ndarray:
    """`labels`, and guesses for the surest `keep` of the unlabelled rows that lean to each class."""
    leaning, sureness, labels = shares.argmax(1), shares.max(1), labels.copy()
    for label in range(shares.shape[1]):
        rows = np.flatnonzero((leaning == label) & (labels < 0) & (sureness > 0))
        labels[rows[np.argsort(-sureness[rows], kind="stable")[: int(keep * len(rows))]]] = label
    return labels
