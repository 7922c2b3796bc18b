"""The files of a run folder. No other module knows their names, and all writing holds the lock."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from retilid import __version__
from retilid.analysis.familiarity import Familiar
from retilid.data.scans import digest
from retilid.data.splits import TEXT, Split
from retilid.errors import RetilidError
from retilid.files import read_csv, remove, remove_partials, write_array, write_csv, write_json
from retilid.runs import migrations
from retilid.training.checkpoints import History, save_tensors

if TYPE_CHECKING:  # it brings scikit-learn, which predicting can do without
    from retilid.classify.delivery import Delivery

CONFIG, SPLIT, HISTORY, METRICS = "config.json", "split.csv", "history.csv", "metrics.json"
ENCODER, CLASSIFIER, FAMILIAR = "encoder.safetensors", "classifier.safetensors", "familiar.safetensors"
PREDICTIONS = {"test": "test_predictions.csv", "cv": "cv_predictions.csv"}
FEATURES, FEATURE_SPACE = "features", "feature_space.csv"
CHECKPOINT, UNFINISHED = "checkpoint.safetensors", "unfinished"
NOTEBOOKS, REPORT = "notebooks", "report.html"
# In the order in which they are put in place. The last marks the run as finished.
RESULTS = [*PREDICTIONS.values(), FAMILIAR, CLASSIFIER, METRICS]
LIBRARIES = ("numpy", "pillow", "scikit-learn", "scipy", "timm", "torch")
NO_RECORD = (json.JSONDecodeError, UnicodeError, KeyError, TypeError)  # from another program's config.json


class Busy(RetilidError):
    """Another command holds the lock."""


def is_run_s_own(path: Path) -> bool:
    """Whether a table of this name would be taken for one of a run's."""
    tables = (SPLIT, HISTORY, FEATURE_SPACE, *PREDICTIONS.values())
    return path.name in tables and (path.parent / CONFIG).exists()


def runs_in(parents: Iterable[Path]) -> list[Path]:
    """The runs in these folders. The one that was last given labels comes first."""
    splits = {path for parent in parents for path in parent.glob(f"*/{SPLIT}")}
    return [path.parent for path in sorted(splits, key=lambda path: path.stat().st_mtime, reverse=True)]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The sole right to write here. The system releases it however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout as error:
            raise Busy(
                f"Another command is working on {self.path}. Wait for it to end, or stop it."
            ) from error
        with held:
            remove_partials(self.path)
            remove_partials(self.path / FEATURES)
            yield

    # How far the run has come

    @property
    def claimed(self) -> bool:
        """It is tied to its settings and data."""
        return self._has(CONFIG)

    @property
    def begun(self) -> bool:
        return self._has(CONFIG) and self._has(SPLIT)

    @property
    def pretrained(self) -> bool:
        return self._has(ENCODER)

    def finished(self, with_classifier: bool) -> bool:
        return self._has(METRICS) and (self._has(CLASSIFIER) or not with_classifier)

    def has_features(self, stage: str) -> bool:
        return self._has(f"{FEATURES}/{stage}.npy")

    def has_predictions(self, kind: str) -> bool:
        return self._has(PREDICTIONS[kind])

    # Reading

    def read_record(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings, and the description of the data."""
        try:
            record = json.loads((self.path / CONFIG).read_bytes())
            record = migrations.upgraded_record(record, self.path)
            return record["settings"], record["data"]
        except (FileNotFoundError, NotADirectoryError, *NO_RECORD) as error:
            raise RetilidError(
                f"{self.path} is not a run folder. Give one that `retilid run` made."
            ) from error

    def read_split(self) -> Split:
        return Split(migrations.upgraded_split(read_csv(self._existing(SPLIT), TEXT)))

    def read_history(self) -> pd.DataFrame:
        return pd.read_csv(self._existing(HISTORY))

    def read_metrics(self) -> dict[str, Any]:
        with self._reading(METRICS) as path:
            return json.loads(path.read_bytes())

    def read_predictions(self, kind: str) -> pd.DataFrame:
        return read_csv(self._existing(PREDICTIONS[kind]), ["file", "slice", "label", "prediction", "flag"])

    def read_features(self, stage: str) -> np.ndarray:
        with self._reading(f"{FEATURES}/{stage}.npy") as path:
            return np.load(path, mmap_mode="r")

    def read_feature_space(self) -> pd.DataFrame | None:
        return pd.read_csv(self.path / FEATURE_SPACE) if self._has(FEATURE_SPACE) else None

    def read_familiar(self) -> Familiar | None:
        if not self._has(FAMILIAR):
            return None
        with self._reading(FAMILIAR) as path:
            return Familiar(**{name: value.numpy().copy() for name, value in load_file(path).items()})

    def load_encoder[Model: nn.Module](self, model: Model) -> Model:
        return self._load(model, ENCODER)

    def load_classifier[Model: nn.Module](self, model: Model) -> Model:
        return self._load(model, CLASSIFIER)

    # Writing

    @property
    def checkpoint(self) -> Path:
        return self.path / CHECKPOINT

    @property
    def notebooks(self) -> Path:
        return self.path / NOTEBOOKS

    @property
    def report(self) -> Path:
        return self.path / REPORT

    def write_record(self, settings: dict[str, Any], data: dict[str, Any], split: Split) -> None:
        record = {
            "format": migrations.FORMAT,
            "settings": settings,
            "data": data | {"classes": split.classes},
        }
        versions = {"retilid": __version__} | {name: version(name) for name in LIBRARIES}
        write_json(record | {"versions": versions}, self.path / CONFIG)
        write_csv(split.table, self.path / SPLIT)

    def write_features(self, stage: str, features: np.ndarray) -> None:
        write_array(features, self.path / FEATURES / f"{stage}.npy")

    def write_feature_space(self, table: pd.DataFrame) -> None:
        write_csv(table, self.path / FEATURE_SPACE)

    def end_pretraining(self, history: History, encoder: nn.Module) -> None:
        write_csv(pd.DataFrame(history), self.path / HISTORY)
        save_tensors(encoder.state_dict(), self.path / ENCODER)  # last, as it marks the stage done
        self.checkpoint.unlink(missing_ok=True)

    def workspace(self, split: Split) -> Path:
        """A folder aside for the work on this split, where a repeated command finds it."""
        return self.path / UNFINISHED / digest(split.table)[:16]

    def clear_workspaces(self) -> None:
        remove(self.path / UNFINISHED)

    def replace_results(self, data: dict[str, Any], split: Split, delivery: Delivery) -> None:
        """Everything is written aside first, so that the old classifier stands until the last moment."""
        new = RunFolder(self.workspace(split))
        new._write_delivery(delivery)
        new.write_record(self.read_record()[0], data, split)

        outdated = [self.report, *self.notebooks.glob("0[2-6]_*.ipynb")]
        outdated += [self.path / name for name in reversed(RESULTS)]
        if split.table["split"].tolist() != self.read_split().table["split"].tolist():
            outdated.append(self.path / FEATURE_SPACE)
        for path in outdated:
            remove(path)
        for name in filter(new._has, [SPLIT, CONFIG, *RESULTS]):
            (new.path / name).replace(self.path / name)
        self.clear_workspaces()

    def _write_delivery(self, delivery: Delivery) -> None:
        if delivery.classifier:
            save_tensors(delivery.classifier.state_dict(), self.path / CLASSIFIER)
        if delivery.familiar:
            arrays = asdict(delivery.familiar)
            save_tensors({name: torch.tensor(arrays[name]) for name in arrays}, self.path / FAMILIAR)
        for kind, table in {"test": delivery.test_predictions, "cv": delivery.cv_predictions}.items():
            if table is not None:
                write_csv(table, self.path / PREDICTIONS[kind])
        write_json(delivery.metrics, self.path / METRICS)

    def _has(self, name: str) -> bool:
        return (self.path / name).exists()

    def _existing(self, name: str) -> Path:
        if not self._has(name):
            raise RetilidError(
                f"{self.path} has no {name}. If it is unfinished, repeat the command that made it."
            )
        return self.path / name

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        """The path of one of the run's files. Whatever goes wrong in reading it is put down to damage."""
        path = self._existing(name)
        try:
            yield path
        except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
            raise RetilidError(f"{path} is damaged. Copy the run folder again.") from error

    def _load[Model: nn.Module](self, model: Model, name: str) -> Model:
        with self._reading(name) as path:
            model.load_state_dict(load_file(path))
        return model
