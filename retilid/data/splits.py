"""Keeping each patient, and each identical file, on one side of the split."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from retilid.errors import RetilidError


def link_groups(patients: pd.Series, digests: pd.Series) -> np.ndarray:
    """A group number for each scan. Sharing a patient or a file's contents joins scans, transitively."""
    count = len(digests)
    files = pd.factorize(digests)[0]
    people = np.where(patients == "", files, count + pd.factorize(patients)[0])
    links = coo_array((np.ones(count), (files, people)), shape=(2 * count, 2 * count))
    return pd.factorize(connected_components(links, directed=False)[1][files])[0]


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
        test_groups = _draw_test_groups(table[table["label"] != ""], test_share)
        split = split.mask(table["group"].isin(test_groups), "test")
    rank = split.map({"train": 0, "val": 1, "test": 2})
    leak = rank < rank.groupby(table["group"]).transform("max")  # a group belongs to its most held-out split
    table = table.assign(split=split.mask(leak & drop_leaks, "dropped"), leak=leak)

    trained = set(table["label"][table["split"] == "train"])
    if not trained:
        raise RetilidError("No training scans are left. Add a train folder whose patients are not held out.")
    if untrained := sorted(set(table["label"]) - trained - {""}):
        raise RetilidError(
            f"No training scan has the label {untrained[0]!r}. Add some from patients who are not held out, "
            "or remove that class."
        )
    return table
