"""Tables of predictions: a row a scan, or pooled into a row a volume, patient or folder."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from retilid.analysis.familiarity import Familiar
from retilid.config import Config
from retilid.errors import RetilidError
from retilid.methods.encoders import Classifier
from retilid.training.feed import infer

POOLS = ("volume", "patient", "folder")
HEADER = rb'(file,slice|\w+,file,scans),prediction(,[pn]_[^,]*|,"[pn]_([^"]|"")*")+,flag\n'
UNUSABLE = ("unreadable", "blank", "not_bscan", "upside_down", "circular")


def check_replaceable(path: Path) -> None:
    """Refuse a file unless it is new, or has the columns of a table of predictions and no others."""
    if not path.exists():
        return
    with path.open("rb") as file:
        header = file.readline(2**16)
    if header and not re.fullmatch(HEADER, header):
        raise RetilidError(f"{path} exists and is not a table of predictions. Give --out a new name.")


def tabulate(logits: np.ndarray, classes: list[str]) -> pd.DataFrame:
    """A classifier's outputs as columns prediction and p_<CLASS>..."""
    table = pd.DataFrame(softmax(logits.astype(float), axis=1), columns=[f"p_{name}" for name in classes])
    table.insert(0, "prediction", np.array(classes)[logits.argmax(1)])
    return table


def classify(
    classifier: Classifier,
    classes: list[str],
    familiar: Familiar | None,
    images: np.ndarray,
    rows: np.ndarray,
    flags: np.ndarray,
    config: Config,
) -> pd.DataFrame:
    """`tabulate` of these rows, and their `flag`: the one given, or else "unfamiliar" where that applies."""
    features = infer(classifier.encoder, images, rows, config)
    table = tabulate(classifier.from_features(features), classes)
    table[flags == "unreadable"] = ["", *[np.nan] * len(classes)]
    unfamiliar = familiar.distance(features) > 1 if familiar else False
    return table.assign(flag=np.where(unfamiliar & (flags == ""), "unfamiliar", flags))


def pool(scans: pd.DataFrame, by: str, classes: list[str]) -> pd.DataFrame:
    """Mean probabilities over the scans of each volume, patient or folder, and how many were called what.

    A scan of no known patient or volume goes by its volume, or else alone. Images that are no ordinary B-scan
    have no say. A row takes a flag that half of its scans share.
    """
    alone = scans["volume"].where(scans["volume"] != "", scans["file"])
    folders = scans["file"].str.replace(r"[\\/]?[^\\/]*$", "", regex=True).replace("", ".")
    keys = folders if by == "folder" else scans[by].where(scans[by] != "", alone)
    unusable = scans["flag"].isin(UNUSABLE)
    counted = (~unusable | unusable.groupby(keys).transform("all")) & (scans["prediction"] != "")

    table = scans.groupby(keys.rename(by), sort=False).agg(file=("file", "first"), scans=("file", "size"))
    means = scans[[f"p_{name}" for name in classes]][counted].groupby(keys).mean()
    table["prediction"] = means.idxmax(axis=1).str.removeprefix("p_").reindex(table.index, fill_value="")
    calls = {f"n_{name}": (counted & scans["prediction"].eq(name)).groupby(keys).sum() for name in classes}
    flags = pd.Series("", table.index)
    for flag in ("unfamiliar", *UNUSABLE[::-1]):
        flags = flags.mask(scans["flag"].eq(flag).groupby(keys).mean() >= 0.5, flag)
    return table.join(means).assign(**calls, flag=flags).reset_index()
