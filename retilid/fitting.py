"""Giving a pre-trained run its classifier and scores, or replacing them."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from retilid import records, runs
from retilid.analysis.classifiers import DELIVERED, Task, calibrated, cross_validate
from retilid.analysis.evaluation import score
from retilid.analysis.feature_space import has_collapsed
from retilid.analysis.metrics import Scorer
from retilid.analysis.predictions import classify, tabulate
from retilid.data.audit import size_shortcut
from retilid.data.groups import find_groups
from retilid.data.scans import Scans, digest
from retilid.data.splits import assign_splits, check_split
from retilid.errors import RetilidError
from retilid.files import Paths, remove, write_csv, write_json
from retilid.runs import Run
from retilid.training.checkpoints import save_tensors

UNFINISHED = "unfinished"
MOST_CLASSES = 100
# In the order in which they are put in place. The last marks the run as finished.
RESULTS = [runs.PREDICTIONS, runs.CV_PREDICTIONS, runs.FAMILIAR, runs.CLASSIFIER, runs.METRICS]


def check_classes(split: pd.DataFrame) -> None:
    classes = sorted(set(split["label"]) - {""})
    if len(classes) == 1:
        raise RetilidError(f"{classes[0]!r} is the only class. Add another, or give it as unlabelled data.")
    if len(classes) > MOST_CLASSES:
        raise RetilidError(
            f"There are {len(classes):,} classes, such as {classes[0]!r}, and the limit is {MOST_CLASSES}. "
            "If those folders are patients, put them inside one named unlabelled."
        )


def fit(run: Run | str | Path, labels: Paths | None = None, data: str | Path | None = None) -> Run:
    """Train a run's classifier anew from its pre-trained encoder, and return the run as it then is.

    `labels` is a table, or a list of them: the whole set of labels. Without it, the run's own are used again.
    `data` says where the scans are, if they have moved. Until all is done, the old classifier stands.
    """
    run = run if isinstance(run, Run) else Run.open(run)
    with records.locked(run.folder):
        run = Run.open(run.folder, run.config.device)
        scans = run.scans(data)
        split = run.joined(scans)
        record = run.data | {"name": scans.title, "folder": scans.source}
        if labels is not None:
            labelled, split = scans.labelled(labels), _relabel(run, scans, split, labels)
            record |= {"labelling": labelled.labelling, "notes": [*labelled.notes, *_lost_labels(run, split)]}
        if split["label"].eq("").all():
            raise RetilidError("No scan has a label. Give --labels a table with the columns file and label.")
        check_classes(split)
        deliver(run, scans, split, record)
    return Run.open(run.folder, run.config.device)


def _relabel(run: Run, scans: Scans, split: pd.DataFrame, labels: Paths) -> pd.DataFrame:
    """The run's `split` under a new table.

    A scan that it gives no split keeps that of pre-training, and a table that names no patient leaves the
    patients that were known.
    """
    table = replace(scans, table=scans.table.assign(split="")).labelled(labels).table
    earlier = split["pretraining"].replace("dropped", "train")  # leaks are found afresh
    table = table.assign(
        split=table["split"].where(table["split"] != "", earlier), pretraining=split["pretraining"]
    )
    if table["patient"].tolist() == scans.table["patient"].tolist():
        table["patient"] = split["patient"]
    return check_split(assign_splits(table.assign(group=find_groups(table)), 0, run.config.drop_leaks))


def _lost_labels(run: Run, split: pd.DataFrame) -> Iterator[str]:
    if lost := int((run.split["label"].ne("") & split["label"].eq("")).sum()):
        yield (
            f"{lost:,} scans that had a label before have none in these tables. "
            "To use them too, give their table as well."
        )


def deliver(run: Run, scans: Scans, split: pd.DataFrame, record: dict[str, Any]) -> None:
    """Work in a folder aside, where a repeated command finds it, and then move the results into the run."""
    work = run.folder / UNFINISHED / digest(split[records.SPLIT_COLUMNS])[:16]
    metrics: dict[str, Any] = {"accuracy": None, "simulated": scans.simulated}
    metrics["collapsed"] = has_collapsed(run.features()[split["pretraining"] == "train"])
    if classes := sorted(set(split["label"]) - {""}):
        features = {stage: run.features(stage) for stage in ("pretrained", "untrained")}
        task = Task(run.encoder, features, scans.images(run.config), split, classes, run.config, work)
        for part in _train_and_score(task):
            metrics |= part
    records.write_record(work, record, split, run.config)
    write_json(metrics, work / runs.METRICS)

    notebooks = [
        f"{runs.NOTEBOOKS}/{path.name}" for path in run.folder.glob(f"{runs.NOTEBOOKS}/0[2-6]_*.ipynb")
    ]
    outdated = [runs.REPORT, *notebooks, *RESULTS[::-1]]
    if split["split"].tolist() != run.split["split"].tolist():
        outdated.append(runs.FEATURE_SPACE)
    for name in outdated:
        remove(run.folder / name)
    for name in [runs.SPLIT, runs.CONFIG, *RESULTS]:
        if (work / name).exists():
            (work / name).replace(run.folder / name)
    remove(run.folder / UNFINISHED)


def _train_and_score(task: Task) -> Iterator[dict[str, Any]]:
    """Save the classifier and its predictions in the task's folder, and yield the metrics part by part."""
    split = task.split

    def save_predictions(rows: np.ndarray, table: pd.DataFrame, name: str) -> np.ndarray:
        write_csv(split[["file", "slice", "label"]].iloc[rows].join(table.set_axis(rows)), task.work / name)
        return table[[f"p_{label}" for label in task.classes]].to_numpy()

    held_out = cross_validate(task)
    classifier, temperature, familiar = calibrated(task, held_out)
    save_tensors(classifier.state_dict(), task.work / runs.CLASSIFIER)
    if familiar:
        save_tensors({k: torch.tensor(v) for k, v in asdict(familiar).items()}, task.work / runs.FAMILIAR)
    taught = np.unique(task.examples(DELIVERED, task.training, task.config)[0])
    yield {"guessed_labels": len(taught) - len(task.train)}
    yield {"calibration": {"temperature": temperature, "scans": len(held_out.rows)}}

    def predict(rows: np.ndarray) -> pd.DataFrame:
        flags = split["flag"].to_numpy()[rows]
        return classify(classifier, task.classes, familiar, task.images, rows, flags, task.config)

    if held_out.complete and len(rows := held_out.rows):
        table = tabulate(held_out.logits / temperature, task.classes)
        probabilities = save_predictions(rows, table, runs.CV_PREDICTIONS)
        yield {
            "cross_validation": Scorer(task.labels[rows], task.groups[rows], task.classes).detailed(
                probabilities
            )
        }
    if len(task.test):
        table = predict(task.test)
        yield score(task, save_predictions(task.test, table, runs.PREDICTIONS))
        yield {"flags": table["flag"][table["flag"] != ""].value_counts().to_dict()}
    if len(task.val):
        guesses = predict(task.val)["prediction"].to_numpy()
        yield {"val_accuracy": float(np.mean(guesses == split["label"].to_numpy()[task.val]))}
    conflicting = split["label"].where(split["label"] != "").groupby(split["copy"]).transform("nunique") > 1
    yield {"conflicting_labels": int(conflicting.sum()), "size_predicts_label": size_shortcut(split)}
