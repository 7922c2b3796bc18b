"""The main job without notebooks: fill a run folder, or take up one that was begun."""

from pathlib import Path

import numpy as np
import pandas as pd

from retilid import distributed, fitting, records, runs
from retilid.config import Config, default_preset, preset
from retilid.data.catalogue import check_readable
from retilid.data.scans import Scans, load_scans
from retilid.devices import pick_device
from retilid.errors import RetilidError
from retilid.files import write_array, write_csv
from retilid.runs import Run
from retilid.training.checkpoints import History, save_tensors
from retilid.training.feed import Feed, infer
from retilid.training.loop import OnEpoch, train
from retilid.training.pretraining import Pretraining, pretraining_recipe

CHECKPOINT = "checkpoint.safetensors"


def pretrain(
    scans: Scans | str | Path | None = None,
    config: Config | None = None,
    out: str | Path | None = None,
    *,
    evaluate: bool = True,
    on_epoch: OnEpoch = None,
) -> Run:
    """Pre-train an encoder on the training scans; then, if there are labels, fit and score a classifier.

    A finished run in `out` is reused, an unfinished one resumes, and one with other settings or data is
    refused. Without `out`, the run goes under runs/, named after the data and the settings. Under torchrun,
    every process pre-trains and the first does the rest. `on_epoch` is given the history as it grows.
    """
    scans = records.aligned(scans if isinstance(scans, Scans) else load_scans(scans), out)
    config = config or preset(default_preset(scans.own_data))
    device = pick_device(config.device)
    check_readable(scans.table)
    folder = records.run_folder(scans, config, out)
    _check_task(records.current_split(scans, config, folder), config)

    if not (folder / runs.ENCODER).exists():
        # A failed download stops the job here, before the folder is tied to its settings.
        images, objective = scans.images(config), Pretraining(config)
        if distributed.is_leader():
            with records.locked(folder):
                _lead(folder, scans, objective, images, config, on_epoch)
        else:
            with distributed.together(device):
                _train(Run.open(folder, config.device), objective, images)
    if evaluate and distributed.is_leader() and not Run.open(folder).finished:
        with records.locked(folder):
            if not (run := Run.open(folder, config.device)).finished:
                split = records.current_split(scans, config, folder)
                fitting.deliver(run, scans, split, run.data)
    return Run.open(folder, config.device)


def _check_task(split: pd.DataFrame, config: Config) -> None:
    fitting.check_classes(split)
    count, processes = int(split["pretraining"].eq("train").sum()), distributed.launched()
    if config.k + config.lid_skip_partner >= config.views * (count - count % processes):
        raise RetilidError(
            f"{count} training scan(s) cannot supply k={config.k} neighbours. Add scans or lower k."
        )
    if config.batch_size % processes:
        raise RetilidError(
            f"{processes} processes cannot share batch_size={config.batch_size} evenly. Change one of them."
        )


def _train(run: Run, objective: Pretraining, images: np.ndarray, on_epoch: OnEpoch = None) -> History:
    rows = np.flatnonzero(run.split["pretraining"] == "train")
    feed = Feed(images, rows, pick_device(run.config.device))
    return train(objective, feed, pretraining_recipe(objective.config), run.folder / CHECKPOINT, on_epoch)


def _lead(
    folder: Path, scans: Scans, objective: Pretraining, images: np.ndarray, config: Config, on_epoch: OnEpoch
) -> None:
    """Pre-train, and write all that belongs to that stage."""
    split = records.current_split(scans, config, folder)  # again, as the folder was not locked the first time
    if (folder / runs.ENCODER).exists():
        return
    if not (folder / runs.SPLIT).exists():
        records.write_record(folder, records.describe(scans, config), split, config)
    # Identical files are encoded once, or rounding would hide them from LID's count of duplicates.
    contents = split["digest"] + split["slice"]
    distinct, copy_of = np.flatnonzero(~contents.duplicated()), pd.factorize(contents)[0]

    def save_features(stage: str) -> None:
        if not (path := folder / runs.FEATURES.format(stage)).exists():
            write_array(infer(objective.encoder, images, distinct, config)[copy_of], path)

    save_features("untrained")
    with distributed.together(pick_device(config.device)):
        history = _train(Run.open(folder, config.device), objective, images, on_epoch)
    write_csv(pd.DataFrame(history), folder / runs.HISTORY)
    save_features("pretrained")
    save_tensors(objective.encoder.state_dict(), folder / runs.ENCODER)  # last, as it marks the stage done
    (folder / CHECKPOINT).unlink()
