"""Joining the scans that must stay on one side of a split."""

import numpy as np
import pandas as pd
from scipy import sparse

from retilid.data.names import MOMENT, has_id, id_key

LEAST_FOLDERS = 5  # fewer inside a class folder are more likely "left" and "right" than patients
FEW_LEFT = 0.2  # of a class


def link(*keys: pd.Series) -> np.ndarray:
    """A group number for each scan. Sharing any key but "" joins scans, transitively."""
    rows = np.arange(len(keys[0]))
    firsts = []
    for key in keys:
        _, first, same = np.unique(pd.factorize(key)[0], return_index=True, return_inverse=True)
        firsts.append(np.where(key == "", rows, first[same]))
    ends = np.tile(rows, len(keys)), np.concatenate(firsts)  # each scan, and the first that shares its key
    links = sparse.coo_array((np.ones(len(ends[0])), ends), shape=(len(rows), len(rows)))
    return pd.factorize(sparse.csgraph.connected_components(links, directed=False)[1])[0]


def id_keys(patients: pd.Series) -> pd.Series:
    return patients.map({patient: id_key(patient) for patient in patients.unique()})


def is_inferred(table: pd.DataFrame) -> pd.Series:
    """Which scans' patient was inferred from names."""
    return (table["patient"] != "") & (table["patient"] == table["inferred"])


def _likely_folders(table: pd.DataFrame) -> pd.Series:
    """A class's subfolder is probably one patient, unless a given split divides it or patients are known.

    An inferred patient counts as known only in folders that cannot be people, such as dates.
    """
    folder = table["subfolder"]
    siblings = folder.groupby(folder.str.rpartition("/")[0]).transform("nunique")
    undivided = table["split"].groupby(folder).transform("nunique") == 1
    personal = folder.map({name: has_id(name.rpartition("/")[2]) for name in folder.unique()})
    unsure = (table["patient"] == "") | (is_inferred(table) & personal)
    return folder.where(unsure & (siblings >= LEAST_FOLDERS) & undivided, "")


def _same_moment(table: pd.DataFrame) -> pd.Series:
    """Scans of unknown patients that bear one time stamp are one volume, unless it dates a whole export."""
    moment = table["file"][table["patient"] == ""].str.extract(MOMENT)[0].reindex(table.index)
    many = moment.groupby(table["label"]).transform("nunique") >= LEAST_FOLDERS
    return moment.where(many).fillna("")


def _left_over(table: pd.DataFrame) -> pd.Series:
    """The few scans that inference passed over stay together: a surname may read as an eye, or as a month."""
    few = is_inferred(table).groupby(table["label"]).transform("mean") >= 1 - FEW_LEFT
    return ("left over in " + table["split"]).where(few & (table["patient"] == ""), "")


def find_groups(table: pd.DataFrame) -> np.ndarray:
    """The groups that the files themselves show (`linked`), joined by patient.

    A `person` from names or headers stands unless a table makes more of them than two eyes would explain.
    An `inferred` patient stands unless a table divides them at all.
    """
    renamed = id_keys(table["patient"]).where(table["patient"] != table["own_patient"])
    person, inferred = table["person"].astype(str), id_keys(table["inferred"])
    person = person.where(renamed.groupby(person).transform("nunique") <= 2, "")
    inferred = inferred.where(renamed.groupby(inferred).transform("nunique") <= 1, "")
    likely = [_likely_folders(table), _same_moment(table), _left_over(table)]
    return link(table["linked"], id_keys(table["patient"]), person, inferred, *likely)
