"""One job of a study: a run or the supervised control, scored at each label budget."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retilid.analysis.probes import draw_labels, probe
from retilid.classify import controls
from retilid.classify.task import Task
from retilid.config import PAPER_SEEDS, Config
from retilid.data.scans import Scans
from retilid.devices import hardware
from retilid.errors import RetilidError
from retilid.files import write_csv
from retilid.geometry.estimators import effective_rank
from retilid.methods.encoders import Encoder
from retilid.recipes import own_method
from retilid.runs import Run
from retilid.runs.folder import RunFolder
from retilid.runs.identity import folder_in
from retilid.runs.pretrain import pretrain
from retilid.studies.models import training_features, training_lids
from retilid.training.pretraining import Pretraining, pretraining_recipe

SCORES = "scores.csv"
KEPT = ["protocol", "label_share", "labels", "accuracy", "sensitivity", "specificity"]
ABOUT = ["control", "cv_accuracy", "lid", "effective_rank", "parameters", "steps", "views", "seconds"]


@dataclass(frozen=True)
class Job:
    """Its folder is named after its data and settings, so studies that need the same job share it."""

    config: Config
    supervised: bool
    folder: Path

    @classmethod
    def of(cls, scans: Scans, config: Config, control: str, runs: Path, digests: dict[str, str]) -> Job:
        supervised = control == "supervised"
        folder = folder_in(runs, scans, config, digests)
        return cls(config, supervised, Path(f"{folder}-supervised") if supervised else folder)

    @property
    def done(self) -> bool:
        return (self.folder / SCORES).exists()

    def do(self, scans: Scans) -> pd.DataFrame:
        """Train, or resume, and save the scores. A run's scores take in those of its untrained start."""
        if not self.folder.name.startswith(folder_in(self.folder.parent, scans, self.config).name):
            raise RetilidError(
                "The scans, labels, weights or code changed during the study. Restore them, or start anew."
            )
        rows = _score_supervised(self, scans) if self.supervised else _score_run(self, scans)
        table = pd.DataFrame(rows, columns=KEPT + ABOUT).assign(hardware=hardware(self.config.device))
        write_csv(table, self.folder / SCORES)
        return table


def cv_accuracy(run: Run, stage: str, share: float) -> float:
    """The probe's accuracy on training patients held out in turn: the score to choose settings by."""
    split, features = run.partition, run.features(stage)
    labels, right = split.labels, []
    draws = PAPER_SEEDS if share < 1 else PAPER_SEEDS[:1]
    for fold in split.folds().values():
        kept, held_out = (rows[split.labelled[rows]] for rows in fold)
        for seed in draws:
            rows = kept[draw_labels(labels[kept], share, seed)]
            right += list(probe(features[rows], labels[rows], features[held_out]) == labels[held_out])
    return float(np.mean(right)) if right else np.nan


def _count_weights(encoder: Encoder) -> int:
    return sum(weight.numel() for weight in encoder.parameters())


def _score_run(job: Job, scans: Scans) -> list[dict[str, Any]]:
    run, config = pretrain(scans, job.config, job.folder), job.config
    run.require_score()
    count = len(run.partition.pretraining)
    steps = config.epochs * pretraining_recipe(config).steps_per_epoch(count)
    views: float = steps * min(config.batch_size, count) * config.views
    if own_method(config.method):
        views = np.nan  # only its code knows how many it takes
    compute = {"steps": steps, "views": views, "seconds": run.history["seconds"].sum()}
    protocol = "linear" if config.evaluation == "paper" else "probe"

    rows = []
    for stage, wanted, control in (("pretrained", protocol, ""), ("untrained", "probe", "untrained")):
        rank = effective_rank(training_features(run, stage))
        about = {"lid": training_lids(run, stage).mean(), "effective_rank": rank}
        about |= {"control": control, "parameters": _count_weights(run.encoder)}
        if stage == "pretrained":
            about |= compute
        for row in run.metrics["table"]:
            if (row["features"], row["protocol"]) == (stage, wanted):
                cv = cv_accuracy(run, stage, row["label_share"])
                rows.append({name: row[name] for name in KEPT} | {"cv_accuracy": cv} | about)
    return rows


def _score_supervised(job: Job, scans: Scans) -> list[dict[str, Any]]:
    """The same encoder from the same start, trained on the labels alone, for as many epochs or more."""
    config = replace(job.config, finetune_epochs=job.config.epochs or job.config.finetune_epochs)
    encoder, split, folder = Pretraining(config).encoder, scans.split(config), RunFolder(job.folder)
    flags = scans.table["flag"].to_numpy()
    task = Task(encoder, {}, scans.images(config), flags, split, config, folder.workspace(split))
    with folder.locked():
        predictor = ("untrained", "finetune", partial(controls.by_network, task, "finetune"))
        table = controls.budgets(task, controls.scorer_of_tests(task), [predictor])
        folder.clear_workspaces()
    about = {"control": "supervised", "parameters": _count_weights(encoder)}
    return [{name: row[name] for name in KEPT} | about for row in table]
