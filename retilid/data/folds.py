"""Dealing groups of scans into folds, for cross-validation."""

import numpy as np
import pandas as pd

FOLDS = 3


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The fold in which each scan is held out, with whole groups dealt out class by class.

    Every fold leaves each class something to learn from, so a class's only group is never held out (-1).
    """
    groups = pd.factorize(groups)[0]
    pairs = pd.DataFrame({"label": labels, "group": groups}).drop_duplicates()
    pairs["rarity"] = pairs.groupby("label")["group"].transform("size")
    dealt = pairs.sample(frac=1, random_state=0).sort_values(["rarity", "label"], kind="stable")["group"]
    folds = np.empty(groups.max() + 1, int)
    folds[dealt.unique()] = np.arange(len(folds)) % FOLDS
    for _, members in pairs.groupby("label")["group"]:
        if len(set(folds[members])) == 1:
            folds[members.iloc[0]] = -1
    return folds[groups]
