"""Giving a pre-trained run its classifier and scores, or replacing them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from retilid.analysis.feature_space import has_collapsed
from retilid.classify.delivery import Delivery, train_and_score
from retilid.classify.task import Task
from retilid.data.audit import size_shortcut
from retilid.data.groups import find_groups
from retilid.data.scans import Scans
from retilid.data.splits import Split
from retilid.errors import RetilidError
from retilid.files import Paths
from retilid.runs.run import Run


def fit(run: Run | str | Path, labels: Paths | None = None, data: str | Path | None = None) -> Run:
    """Train a run's classifier anew from its pre-trained encoder, and return the run as it then is.

    `labels` is a table, or a list of them: the whole set of labels. Without it, the run's own are used again.
    `data` says where the scans are, if they have moved. Until all is done, the old classifier stands.
    """
    run = run if isinstance(run, Run) else Run.open(run)
    with run.files.locked():
        run = Run.open(run.folder, run.config.device)  # as it is, now that nobody else can change it
        scans, split = run.scans(data), run.partition
        record = run.data | {"name": scans.title, "folder": scans.source}
        if labels is not None:
            given = replace(scans, table=scans.table.assign(split="")).labelled(labels)
            split = _relabel(run, scans, given)
            labelling = _with_splits(given, scans.table["split"]).labelling  # as `load_scans` has it
            record |= {"labelling": labelling, "notes": [*given.notes, *_lost_labels(run, split)]}
        if not split.classes:
            raise RetilidError("No scan has a label. Give --labels a table with the columns file and label.")
        split.check_classes()
        deliver(run, scans, split, record)
    return Run.open(run.folder, run.config.device)


def _with_splits(given: Scans, splits: pd.Series) -> Scans:
    """The scans that their tables give no split get these."""
    own = given.table["split"]
    return replace(given, table=given.table.assign(split=own.where(own != "", splits)))


def _relabel(run: Run, scans: Scans, given: Scans) -> Split:
    """The run's split under a new table, whose labels and splits alone are `given`.

    A scan that it gives no split keeps that of pre-training, and a table that names no patient leaves the
    patients that were known.
    """
    earlier = run.split["pretraining"].replace("dropped", "train")  # leaks are found afresh
    table = _with_splits(given, earlier).table.assign(pretraining=run.split["pretraining"])
    if table["patient"].tolist() == scans.table["patient"].tolist():
        table["patient"] = run.split["patient"].where(run.split["patient"] != "", table["patient"])
    return Split.draw(table.assign(group=find_groups(table)), 0, run.config.drop_leaks).check_learnable()


def _lost_labels(run: Run, split: Split) -> list[str]:
    lost = (run.partition.labelled & ~split.labelled).sum()
    if not lost:
        return []
    return [f"{lost:,} scans that had a label before have none in these tables. Add their table to use them."]


def deliver(run: Run, scans: Scans, split: Split, record: dict[str, Any]) -> None:
    """Make the run's results from this split, and put them in its folder. The caller holds the lock."""
    delivery = Delivery()
    if split.classes:
        features = {stage: run.features(stage) for stage in ("pretrained", "untrained")}
        images, flags = scans.images(run.config), scans.table["flag"].to_numpy()
        task = Task(run.encoder, features, images, flags, split, run.config, run.files.workspace(split))
        delivery = train_and_score(task)
        table = scans.listing(split)
        conflicting = table["label"].where(split.labelled).groupby(table["copy"]).transform("nunique") > 1
        delivery.metrics |= {
            "conflicting_labels": int(conflicting.sum()),
            "size_predicts_label": size_shortcut(table),
        }
    collapsed = has_collapsed(run.features()[split.pretraining])
    delivery.metrics = {
        "accuracy": None,
        "simulated": scans.simulated,
        "collapsed": collapsed,
    } | delivery.metrics
    run.files.replace_results(record, split, delivery)
