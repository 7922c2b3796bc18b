"""Dividing scans into train, val and test, with each group on one side."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from retilid.data.folds import FOLDS, assign_folds
from retilid.data.groups import id_keys, is_inferred
from retilid.errors import RetilidError

COLUMNS = [
    "file",
    "slice",  # within the file
    "label",
    "patient",
    "split",  # train, val, test or dropped
    "group",  # a number; a group stays on one side
    "leak",  # whether the scan's group is also in a part that is held out further
    "pretraining",  # the split as pre-training had it
    "inferred",  # the patient that names suggest
    "volume",
]
TEXT = [name for name in COLUMNS if name not in ("group", "leak")]  # "" where the data do not say
MOST_CLASSES = 100


def classes_of(labels: pd.Series) -> list[str]:
    return sorted(set(labels) - {""})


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


@dataclass(frozen=True, eq=False)
class Split:
    """Every scan's class, patient and part in a run. `table` has a row a scan, and the `COLUMNS`.

    The properties that name a part give row numbers.
    """

    table: pd.DataFrame

    @classmethod
    def draw(cls, scans: pd.DataFrame, test_share: float, drop_leaks: bool) -> Split:
        """From the table of `Scans`, keeping any parts that it gives."""
        table = assign_splits(scans, test_share, drop_leaks)
        return cls(table.assign(pretraining=table.get("pretraining", table["split"]))[COLUMNS])

    @cached_property
    def classes(self) -> list[str]:
        return classes_of(self.table["label"])

    @cached_property
    def labels(self) -> np.ndarray:
        """Each scan's place in `classes`, or -1."""
        return pd.Index(self.classes).get_indexer(self.table["label"])

    @cached_property
    def labelled(self) -> np.ndarray:
        return self.labels >= 0

    @property
    def groups(self) -> np.ndarray:
        """A number that the scans of one patient, volume or original share."""
        return self.table["group"].to_numpy()

    @property
    def pretraining(self) -> np.ndarray:
        return np.flatnonzero(self.table["pretraining"] == "train")

    @property
    def training(self) -> np.ndarray:
        """With a label or without. `train`, `val` and `test` have one."""
        return np.flatnonzero(self.table["split"] == "train")

    @cached_property
    def train(self) -> np.ndarray:
        return self._labelled_in("train")

    @cached_property
    def val(self) -> np.ndarray:
        return self._labelled_in("val")

    @cached_property
    def test(self) -> np.ndarray:
        return self._labelled_in("test")

    def count_patients(self, rows: np.ndarray) -> int | None:
        """None if the patient of any of these scans is unknown."""
        patients = self.table["patient"].iloc[rows]
        return None if patients.eq("").any() else id_keys(patients).nunique()

    def folds(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """For each fold that holds out a label: the `training` rows that it keeps, and those it holds out."""
        train, training = self.train, self.training
        of_group = np.arange(self.groups.max() + 1) % FOLDS  # for the groups that have no label
        of_group[self.groups[train]] = assign_folds(self.labels[train], self.groups[train])
        folds = of_group[self.groups]
        used = sorted(set(folds[train].tolist()) - {-1})
        return {fold: (training[folds[training] != fold], training[folds[training] == fold]) for fold in used}

    def check_learnable(self) -> Split:
        """The split, if every class has a training scan."""
        trained = set(self.table["label"].iloc[self.training])
        untrained = sorted(set(self.classes) - trained)
        guessed, doubt = self.table[self.table["leak"] & is_inferred(self.table)], ""
        if len(guessed):
            doubt = (
                f" If {guessed['patient'].iloc[0]} is not the patient of {guessed['file'].iloc[0]}, give a "
                "label table with a patient column."
            )
        if not trained:
            raise RetilidError(
                f"No training scans are left. Add a train folder whose patients are not held out.{doubt}"
            )
        if untrained:
            raise RetilidError(
                f"No training scan has the label {untrained[0]!r}. Add some from patients who are not held "
                f"out, or remove that class.{doubt}"
            )
        return self

    def check_classes(self) -> None:
        classes = self.classes
        if len(classes) == 1:
            raise RetilidError(
                f"{classes[0]!r} is the only class. Add another, or give it as unlabelled data."
            )
        if len(classes) > MOST_CLASSES:
            raise RetilidError(
                f"There are {len(classes):,} classes, such as {classes[0]!r}, and the limit is "
                f"{MOST_CLASSES}. If those folders are patients, put them inside one named unlabelled."
            )

    def _labelled_in(self, part: str) -> np.ndarray:
        return np.flatnonzero((self.table["split"] == part) & self.labelled)
