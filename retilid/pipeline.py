"""The main job without notebooks: fill a run folder, or take up one that was begun."""

import hashlib
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retilid import __version__, runs
from retilid.analysis.evaluation import Evaluation
from retilid.config import Config, default_preset, preset
from retilid.data.scans import Scans, load_scans
from retilid.devices import pick_device
from retilid.errors import RetilidError
from retilid.files import write_array, write_csv, write_json
from retilid.runs import Run
from retilid.training.checkpoints import save_tensors
from retilid.training.feed import Feed, infer
from retilid.training.loop import train
from retilid.training.pretraining import Pretraining, pretraining_recipe

CHECKPOINT = "checkpoint.safetensors"
LIBRARIES = ("numpy", "pillow", "scikit-learn", "scipy", "timm", "torch")


def pretrain(
    scans: Scans | str | Path | None = None,
    config: Config | None = None,
    out: str | Path | None = None,
    *,
    evaluate: bool = True,
) -> Run:
    """Pre-train an encoder on the training scans; then, if there are labels, fit and score a classifier.

    A finished run in `out` is reused, an unfinished one resumes, and one with other settings or data is
    refused. Without `out`, the run goes under runs/, named after the data and the settings.
    """
    scans = scans if isinstance(scans, Scans) else load_scans(scans)
    config = config or preset(default_preset(scans.own_data))
    pick_device(config.device)
    split = _checked_split(scans, config)
    folder = Path(out).expanduser() if out else _default_folder(scans, config)
    _check_folder(folder, scans, config)

    if not (folder / runs.ENCODER).exists():
        # Unreadable scans and a failed download stop the job here, before the folder is tied to its settings.
        images, objective = scans.images(config), Pretraining(config)
        _record(folder, scans, split, config)
        _train_encoder(folder, objective, images, split, config)
    run = Run.open(folder, config.device)
    results = [runs.METRICS, runs.CLASSIFIER] if run.classes else [runs.METRICS]
    if evaluate and not all((folder / name).exists() for name in results):
        write_json(_evaluate(run, scans) | {"simulated": scans.simulated}, folder / runs.METRICS)
    return run


def _identity(config: Config) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name != "device"}


def _default_folder(scans: Scans, config: Config) -> Path:
    key = hashlib.sha256(repr((scans.fingerprint, _identity(config))).encode()).hexdigest()
    return Path("runs", f"{scans.name}-{config.method}-{config.encoder}-{key[:8]}")


def _checked_split(scans: Scans, config: Config) -> pd.DataFrame:
    if len(scans.classes) == 1:
        raise RetilidError(
            f"{scans.classes[0]!r} is the only class folder. Add another, or give it as unlabelled data."
        )
    split = scans.split(config)
    count = int(split["split"].eq("train").sum())
    if count < 2 or config.k >= 2 * count:
        raise RetilidError(
            f"{count} training scan(s) cannot supply k={config.k} neighbours. Add scans or lower k."
        )
    return split


def _check_folder(folder: Path, scans: Scans, config: Config) -> None:
    """Refuse anything but a new folder or this very run."""
    if not (folder / runs.CONFIG).exists():
        if folder.exists() and (folder.is_file() or any(p.name[0] != "." for p in folder.iterdir())):
            raise RetilidError(f"{folder} is in use and is not a run. Choose a new or empty folder.")
        return
    run = Run.open(folder)
    there, here = _identity(run.config), _identity(config)
    differences = [f"{name}={there[name]}, not {here[name]}" for name in here if here[name] != there[name]]
    if run.data["fingerprint"] != scans.fingerprint:
        differences.insert(
            0, f"other data ({len(run.split)} scans of {run.data['name']}; names or contents differ)"
        )
    if differences:
        raise RetilidError(f"{folder} holds a run with {'; '.join(differences)}. Choose another folder.")


def _record(folder: Path, scans: Scans, split: pd.DataFrame, config: Config) -> None:
    data = {
        "name": scans.title,
        "folder": str(scans.folder) if scans.own_data else None,
        "fingerprint": scans.fingerprint,
        "classes": scans.classes,
        "simulated": scans.simulated,
    }
    versions = {"retilid": __version__} | {name: version(name) for name in LIBRARIES}
    record = {"format": runs.FORMAT, "settings": _identity(config), "data": data, "versions": versions}
    write_json(record, folder / runs.CONFIG)
    columns = ["file", "slice", "label", "patient", "split", "group", "leak"]
    write_csv(split.assign(slice="")[columns], folder / runs.SPLIT)


def _train_encoder(
    folder: Path, objective: Pretraining, images: np.ndarray, split: pd.DataFrame, config: Config
) -> None:
    # Identical files are encoded once, or rounding would hide them from LID's count of duplicates.
    distinct, copy_of = np.flatnonzero(~split["digest"].duplicated()), pd.factorize(split["digest"])[0]

    def save_features(stage: str) -> None:
        if not (path := folder / runs.FEATURES.format(stage)).exists():
            write_array(infer(objective.encoder, images, distinct, config)[copy_of], path)

    save_features("untrained")
    feed = Feed(images, np.flatnonzero(split["split"] == "train"), pick_device(config.device))
    history = train(objective, feed, pretraining_recipe(config), folder / CHECKPOINT)
    write_csv(pd.DataFrame(history), folder / runs.HISTORY)
    save_features("pretrained")
    save_tensors(objective.encoder.state_dict(), folder / runs.ENCODER)  # last, as it marks the stage done
    (folder / CHECKPOINT).unlink()


def _evaluate(run: Run, scans: Scans) -> dict[str, Any]:
    """Save the classifier and its test predictions, and return the metrics."""
    metrics: dict[str, Any] = {"accuracy": None}
    if not run.classes:
        return metrics
    images, features = scans.images(run.config), {s: run.features(s) for s in ("pretrained", "untrained")}
    evaluation = Evaluation(run.encoder, features, images, run.split, run.classes, run.config)
    if not (run.folder / runs.CLASSIFIER).exists():
        save_tensors(evaluation.classifier().state_dict(), run.folder / runs.CLASSIFIER)
    if len(evaluation.test):
        table = run.tabulate(infer(run.classifier, images, evaluation.test, run.config))
        names = run.split[["file", "slice", "label"]].iloc[evaluation.test].reset_index(drop=True)
        write_csv(names.join(table), run.folder / runs.PREDICTIONS)
        metrics |= evaluation.score(table.drop(columns="prediction").to_numpy())
    if len(evaluation.val):
        guesses = infer(run.classifier, images, evaluation.val, run.config).argmax(1)
        metrics["val_accuracy"] = float(np.mean(guesses == evaluation.labels[evaluation.val]))
    return metrics
