"""A folder of scans as a table of files, labels and patients."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from retilid.config import Config
from retilid.data import phantoms
from retilid.data.images import cached_images, list_scans
from retilid.data.splits import assign_splits, link_groups
from retilid.errors import RetilidError

SPLIT_FOLDERS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
UNLABELLED_FOLDERS = ("unlabelled", "unlabeled")
# Kermany: CNV-1016042-1.jpeg. OCTDL: amd_3441858_4.jpg. The number alone is the patient, whatever the class.
PATIENT = re.compile(r"(?:(?:CNV|DME|DRUSEN|NORMAL)-|(?:amd|dme|erm|no|rao|rvo|vid)_)(\d+)[-_]\d+", re.I)


@dataclass(frozen=True, eq=False)
class Scans:
    """`table` has a row a scan: `file` (relative to `folder`), `label`, `patient` and `split` as the folder
    gives them ("" where it does not), the file's `digest`, and the `group` that must not be split.
    """

    folder: Path
    table: pd.DataFrame
    simulated: bool
    own_data: bool  # false for the built-in phantoms

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"{self.title}: {len(self):,} scans"

    @property
    def name(self) -> str:
        return self.folder.name if self.own_data else "phantoms"

    @property
    def title(self) -> str:
        """The name for a figure or a result, which owns up to simulated scans."""
        return self.name + " (simulated)" * self.simulated

    @property
    def paths(self) -> list[Path]:
        return [self.folder / file for file in self.table["file"]]

    @property
    def classes(self) -> list[str]:
        return sorted(set(self.table["label"]) - {""})

    @property
    def fingerprint(self) -> str:
        """Changes with any file's name or contents, and not with the folder's location."""
        return hashlib.sha256(self.table[["file", "digest"]].to_json().encode()).hexdigest()

    def split(self, config: Config) -> pd.DataFrame:
        """The table with every scan given to train, val, test or dropped."""
        return assign_splits(self.table, config.test_share, config.drop_leaks)

    def images(self, config: Config) -> np.ndarray:
        """The prepared scans, (n, height, width) uint8 in the table's order, from the cache."""
        return cached_images(self.paths, self.fingerprint, config)


def _describe(file: Path) -> dict[str, str]:
    """What a path inside the data folder, [split/][class/.../]name, says of its scan."""
    folders = list(file.parts[:-1])
    split = SPLIT_FOLDERS[folders.pop(0).strip().lower()] if folders and _is_split(folders[0]) else ""
    if any(map(_is_split, folders)):
        raise RetilidError(
            f"{file} has a split folder below the top level. Give the folder that directly holds train, "
            "with the class folders inside each split."
        )
    label = folders[0].strip() if folders and folders[0].lower() not in UNLABELLED_FOLDERS else ""
    patient = PATIENT.match(file.name)
    return {"file": file.as_posix(), "label": label, "patient": patient[1] if patient else "", "split": split}


def _is_split(folder: str) -> bool:
    return folder.strip().lower() in SPLIT_FOLDERS


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def load_scans(folder: str | Path | None = None) -> Scans:
    """The scans under a folder, or without one the built-in, simulated phantoms."""
    own_data = folder is not None
    folder = phantoms.builtin_folder() if folder is None else Path(folder).expanduser().resolve()
    if not folder.is_dir():
        raise RetilidError(f"{folder} is not a folder. Give the folder that holds the scans.")
    paths = list_scans(folder)
    table = pd.DataFrame([_describe(path.relative_to(folder)) for path in paths])
    strays = table["file"][(table["split"] == "") & (table["label"] != "")]
    if len(strays) and table["split"].ne("").any():
        raise RetilidError(f"{strays.iloc[0]} lies outside train, val and test. Move its folder into one.")
    with ThreadPoolExecutor() as pool:
        table["digest"] = list(pool.map(_digest, paths))
    table["group"] = link_groups(table["patient"], table["digest"])
    places = {place for parent in {path.parent for path in paths} for place in [parent, *parent.parents]}
    simulated = any((place / phantoms.NOTICE).exists() for place in places)
    return Scans(folder, table, simulated, own_data)
