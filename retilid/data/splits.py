"""Dividing scans into train, val and test, or into folds, with each group on one side."""

import numpy as np
import pandas as pd

from retilid.data.groups import is_inferred
from retilid.errors import RetilidError

FOLDS = 3


def _draw_test_groups(labelled: pd.DataFrame, share: float) -> set[int]:
    """About `share` of each class's groups, and never a class's last one."""
    rng = np.random.default_rng(0)  # not the run's seed: runs that differ in seed share one test set
    test: set[int] = set()
    settled: set[int] = set()
    for _, scans in sorted(labelled.groupby("label"), key=lambda item: item[1]["group"].nunique()):
        groups = set(scans["group"])  # rare classes choose first, as a patient can be in several
        wanted = min(max(round(share * len(groups)), int(share > 0)), len(groups) - 1)
        test.update(rng.permutation(sorted(groups - settled))[: max(wanted - len(groups & test), 0)])
        if groups <= test:
            test.remove(min(groups))
        settled |= groups
    return test


def assign_splits(table: pd.DataFrame, test_share: float, drop_leaks: bool) -> pd.DataFrame:
    """Fill in `split` (train, val, test or dropped), and mark the scans that `leak` a held-out group."""
    split = table["split"].replace("", "train")
    if not split.eq("test").any():
        split = split.replace("val", "test")  # as in the paper, a lone val folder is the test set
    if not split.eq("test").any():
        test_groups = _draw_test_groups(table[(table["label"] != "") & ~table["stray"]], test_share)
        split = split.mask(table["group"].isin(test_groups), "test")
    rank = split.map({"train": 0, "val": 1, "test": 2})
    leak = rank < rank.groupby(table["group"]).transform("max")  # a group belongs to its most held-out split
    return table.assign(split=split.mask((leak & drop_leaks) | table["stray"], "dropped"), leak=leak)


def check_split(table: pd.DataFrame) -> pd.DataFrame:
    """The table, if every class can be learnt from it."""
    trained = set(table["label"][table["split"] == "train"])
    guessed = table[table["leak"] & is_inferred(table)]
    doubt = ""
    if len(guessed):
        doubt = (
            f" If {guessed['patient'].iloc[0]} is not the patient of {guessed['file'].iloc[0]}, give a label "
            "table with a patient column."
        )
    if not trained:
        raise RetilidError(
            f"No training scans are left. Add a train folder whose patients are not held out.{doubt}"
        )
    if untrained := sorted(set(table["label"]) - trained - {""}):
        raise RetilidError(
            f"No training scan has the label {untrained[0]!r}. Add some from patients who are not held out, "
            f"or remove that class.{doubt}"
        )
    return table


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
