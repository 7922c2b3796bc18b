"""The shape of a set of features: LID around each scan, a UMAP of them all, and signs of collapse."""

import warnings

import numpy as np
import pandas as pd

from retilid.geometry.estimators import effective_rank, lid

MOST_SCANS = 5000  # more would add time and page weight, and nothing to see
LEAST_SPREAD = 0.02  # of the features about their mean, over its length; healthy encoders have 0.06 to 1.1
LEAST_RANK = 5  # effective; healthy encoders have 15 to 200 on a large set


def has_collapsed(features: np.ndarray) -> bool:
    """Whether the scans get nearly the same features, or ones that differ in only a few directions."""
    sample = features[np.random.default_rng(0).permutation(len(features))[:MOST_SCANS]].astype(float)
    alike = np.linalg.norm(sample.std(0)) <= LEAST_SPREAD * np.linalg.norm(sample.mean(0))
    least_rank = min(LEAST_RANK, len(sample) / 5)  # few scans cannot show many directions
    return bool(alike or effective_rank(sample) < least_rank)


def survey(
    rows: np.ndarray, pretrained: np.ndarray, untrained: np.ndarray, k: int, seed: int
) -> pd.DataFrame:
    """For these rows, or a sample of them: `lid` and `untrained_lid` (Eq. 2), `umap_x` and `umap_y`.

    Duplicates have no LID, and with k rows or fewer nothing has.
    """
    rows = np.sort(np.random.default_rng(seed).permutation(rows)[:MOST_SCANS])
    table = pd.DataFrame({"row": rows}).assign(lid=np.nan, untrained_lid=np.nan, umap_x=np.nan, umap_y=np.nan)
    if len(rows) > max(k, 3):
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # the table holds the count
            table["lid"], table["untrained_lid"] = lid(pretrained[rows], k), lid(untrained[rows], k)
        table[["umap_x", "umap_y"]] = umap_layout(pretrained[rows], seed)
    return table


def umap_layout(features: np.ndarray, seed: int) -> np.ndarray:
    """Two coordinates a row, with neighbours judged by Euclidean distance as LID judges them."""
    from sklearn.metrics import pairwise_distances
    from umap import UMAP  # slow to import, and absent from many GPU servers

    model = UMAP(min(15, len(features) - 1), metric="precomputed", random_state=seed, n_jobs=1)
    with warnings.catch_warnings(action="ignore"):  # it warns about options that are not used here
        return model.fit_transform(pairwise_distances(features))
