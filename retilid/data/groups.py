"""Joining the scans that must stay on one side of a split."""

import numpy as np
import pandas as pd
from scipy import sparse

LEAST_FOLDERS = 5  # fewer inside a class folder are more likely "left" and "right" than patients


def connect(these: np.ndarray, those: np.ndarray, count: int) -> np.ndarray:
    """The connected component of each of `count` nodes, given the two ends of every link."""
    links = sparse.coo_array((np.ones(len(these)), (these, those)), shape=(count, count))
    return sparse.csgraph.connected_components(links, directed=False)[1]


def link(*keys: pd.Series) -> np.ndarray:
    """A group number for each scan. Sharing any key but "" joins scans, transitively."""
    rows = np.arange(len(keys[0]))
    firsts = []
    for key in keys:
        _, first, same = np.unique(pd.factorize(key)[0], return_index=True, return_inverse=True)
        firsts.append(np.where(key == "", rows, first[same]))
    return pd.factorize(connect(np.tile(rows, len(keys)), np.concatenate(firsts), len(rows)))[0]


def find_groups(table: pd.DataFrame) -> np.ndarray:
    """The groups that the files themselves show (`linked`), joined by patient.

    Where the patient is unknown, a subfolder of a class is probably one, and is kept whole unless the given
    split already divides it. A `person` from names or headers stands unless a table makes more of them than
    two eyes would explain.
    """
    folder = table["subfolder"]
    siblings = folder.groupby(folder.str.rpartition("/")[0]).transform("nunique")
    undivided = table["split"].groupby(folder).transform("nunique") == 1
    likely = folder.where((table["patient"] == "") & (siblings >= LEAST_FOLDERS) & undivided, "")
    renamed = table["patient"].where(table["patient"] != table["own_patient"])
    believed = (
        table["person"].astype(str).where(renamed.groupby(table["person"]).transform("nunique") <= 2, "")
    )
    return link(table["linked"], table["patient"].str.casefold(), believed, likely)
