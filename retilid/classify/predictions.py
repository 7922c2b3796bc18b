"""Tables of predictions, with a row a scan."""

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

HEADER = rb'(file,slice|\w+,file,scans),prediction(,[pn]_[^,]*|,"[pn]_([^"]|"")*")+,flag\n'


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
    photographs: np.ndarray | bool = False,
) -> pd.DataFrame:
    """`tabulate` of these rows, and their `flag`: the one given, or else "unfamiliar" where that applies.

    Unreadable files, and those that call themselves `photographs`, get no prediction.
    """
    features = infer(classifier.encoder, images, rows, config)
    table = tabulate(classifier.from_features(features), classes)
    table[(flags == "unreadable") | photographs] = ["", *[np.nan] * len(classes)]
    unfamiliar = familiar.distance(features) > 1 if familiar else False
    return table.assign(flag=np.where(unfamiliar & (flags == ""), "unfamiliar", flags))
