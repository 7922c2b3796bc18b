"""The main job without notebooks: fill a run folder, or take up one that was begun."""

from pathlib import Path

import numpy as np
import pandas as pd

from retilid import distributed
from retilid.config import Config, default_preset, preset
from retilid.data.catalogue import check_readable
from retilid.data.scans import Scans, load_scans
from retilid.data.splits import Split
from retilid.devices import pick_device
from retilid.errors import RetilidError
from retilid.runs.fit import deliver
from retilid.runs.folder import RunFolder
from retilid.runs.identity import describe, folder_in, matching_run, saved_settings
from retilid.runs.run import Run
from retilid.training.checkpoints import History
from retilid.training.feed import Feed, infer
from retilid.training.loop import OnEpoch, train
from retilid.training.pretraining import Pretraining, pretraining_recipe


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
    scans = scans if isinstance(scans, Scans) else load_scans(scans)
    config = config or preset(default_preset(scans.own_data))
    device = pick_device(config.device)
    folder = RunFolder(Path(out).expanduser() if out else folder_in(Path("runs"), scans, config))

    # Whatever can fail does so before the folder is tied to its settings: the split, the scans, a download.
    run = matching_run(folder, scans, config)
    scans = run.own_part(scans) if run else scans
    check_readable(scans.table)
    if run and folder.pretrained and (run.finished or not evaluate or not distributed.is_leader()):
        return run
    split = run.partition if run else scans.split(config)
    _check_task(split, config)
    images = scans.images(config)
    objective = None if folder.pretrained else Pretraining(config)

    if objective and not distributed.is_leader():
        with distributed.together(device):
            _train(folder, objective, images, split)
        return Run.open(folder.path, config.device)

    with folder.locked():
        if not matching_run(folder, scans, config):  # again, as another command may have come between
            folder.write_record(saved_settings(config), describe(scans, config), split)
        run = Run.open(folder.path, config.device)
        if objective and not folder.pretrained:
            _pretrain_encoder(run, scans, objective, on_epoch)
        if evaluate and not run.finished:
            deliver(run, scans, run.partition, run.data)
    return Run.open(folder.path, config.device)


def _check_task(split: Split, config: Config) -> None:
    split.check_classes()
    if not config.epochs:
        return
    count, processes = len(split.pretraining), distributed.launched()
    if config.k + config.lid_skip_partner >= config.views * (count - count % processes):
        raise RetilidError(
            f"{count} training scan(s) cannot supply k={config.k} neighbours. Add scans or lower k."
        )
    if config.batch_size % processes:
        raise RetilidError(
            f"{processes} processes cannot share batch_size={config.batch_size} evenly. Change one of them."
        )


def _train(
    folder: RunFolder, objective: Pretraining, images: np.ndarray, split: Split, on_epoch: OnEpoch = None
) -> History:
    feed = Feed(images, split.pretraining, pick_device(objective.config.device))
    return train(objective, feed, pretraining_recipe(objective.config), folder.checkpoint, on_epoch)


def _pretrain_encoder(run: Run, scans: Scans, objective: Pretraining, on_epoch: OnEpoch) -> None:
    """Train, and save the encoder with its features before and after."""
    config, images = objective.config, scans.images(run.config)
    # Identical files are encoded once, or rounding would hide them from LID's count of duplicates.
    contents = scans.table["digest"] + scans.table["slice"]
    distinct, copy_of = np.flatnonzero(~contents.duplicated()), pd.factorize(contents)[0]

    def save_features(stage: str) -> None:
        new_start = stage == "untrained" and not run.files.checkpoint.exists()  # its code may be mended
        if new_start or not run.files.has_features(stage):
            run.files.write_features(stage, infer(objective.encoder, images, distinct, config)[copy_of])

    save_features("untrained")
    if not config.epochs:  # the encoder stays as it started
        run.files.write_features("pretrained", run.features("untrained"))
    with distributed.together(pick_device(config.device)):
        history = _train(run.files, objective, images, run.partition, on_epoch)
    save_features("pretrained")
    run.files.end_pretraining(history, objective.encoder)
