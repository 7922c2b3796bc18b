"""The table of a run's scans that are most worth labelling next."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from retilid.analysis.selection import choose
from retilid.data.scans import Scans
from retilid.errors import RetilidError
from retilid.files import Paths, write_csv
from retilid.runs.run import Run

COLUMNS = ["file", "slice", "label"]
MOST_SCANS = 8000  # unlabelled ones to choose among, and labelled ones to heed; a sample stands for more


def suggest(
    run: Run | str | Path,
    count: int = 20,
    labels: Paths | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
) -> pd.DataFrame:
    """Unlabelled training scans, the most useful first, with the columns file, slice and an empty label.

    The labels that count are the run's own, and those of any `labels` tables. `data` says where the scans
    are, if they have moved. `out` is a CSV file to write; one that holds anyone's work is refused.
    """
    run = run if isinstance(run, Run) else Run.open(run)
    target = _check_target(Path(out).expanduser()) if out else None
    scans = run.scans(data)
    rows, numbers = candidates(run, scans, labels)
    free = int((numbers < 0).sum())
    if not free:
        raise RetilidError(
            "Every training scan has a label already, or a copy of it has. There is nothing to suggest."
        )
    if not 1 <= count <= free:
        raise RetilidError(
            f"count must be from 1 to {free:,}, not {count}: so many distinct scans are on offer."
        )
    chosen = rows[choose(run.features()[rows], numbers, count)]
    table = run.split[COLUMNS].iloc[chosen].reset_index(drop=True)
    if target:
        write_csv(table, _check_target(target))  # again, as someone may have begun to label it meanwhile
    return table


def candidates(run: Run, scans: Scans, labels: Paths | None) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the training scans that have a label or may be suggested, and their class numbers or -1."""
    split = scans.listing(run.partition)
    known, training = split["label"], split["split"].eq("train")
    if labels is not None:
        given = scans.labelled(labels).table
        known = given["label"].where(given["label"] != "", known)
        training &= ~given["group"].isin(given["group"][given["split"].isin(["val", "test"])])

    labelled = training & known.ne("")
    free = training & split["flag"].eq("") & ~split["copy"].isin(split["copy"][known != ""])
    free &= ~split["copy"].where(free).duplicated()
    rng = np.random.default_rng(run.config.seed)
    rows = np.sort(
        np.concatenate([rng.permutation(np.flatnonzero(x))[:MOST_SCANS] for x in (labelled, free)])
    )
    return rows, pd.factorize(known.where(labelled).iloc[rows])[0]


def _check_target(path: Path) -> Path:
    """Only an earlier table of suggestions that nobody has touched may be replaced."""
    if path.suffix.lower() != ".csv":
        raise RetilidError(f"The suggestions go to a .csv file, not {path}.")
    if path.exists() and not re.fullmatch(
        rb'file,slice,label\n(("([^"]|"")*"|[^,\n]*),\d*,\n)*', path.read_bytes()
    ):
        raise RetilidError(
            f"{path} exists and may hold your labels. Name a new file, and give that one as --labels."
        )
    return path
