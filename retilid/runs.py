"""A run folder: what it holds, and its models applied to new scans."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from safetensors import SafetensorError
from safetensors.torch import load_file
from scipy.special import softmax
from torch import nn

from retilid.analysis.feature_space import survey
from retilid.analysis.gradcam import Explanation, explain
from retilid.config import Config
from retilid.data.images import check_readable, list_scans, prepare_into, read_scan, stored_shape
from retilid.errors import RetilidError, check_choice
from retilid.files import read_csv, write_csv
from retilid.methods.encoders import Classifier, Encoder
from retilid.training.feed import infer

FORMAT = 1
CONFIG, SPLIT, HISTORY, METRICS = "config.json", "split.csv", "history.csv", "metrics.json"
ENCODER, CLASSIFIER = "encoder.safetensors", "classifier.safetensors"
PREDICTIONS, FEATURES, FEATURE_SPACE = "test_predictions.csv", "features/{}.npy", "feature_space.csv"
CHUNK = 2048  # new scans held in memory at once

Paths = str | Path | Iterable[str | Path]
Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`data` describes the training data: its name, folder, fingerprint, classes, and whether simulated."""

    folder: Path
    config: Config
    data: dict[str, Any]

    @classmethod
    def open(cls, folder: str | Path, device: str = "auto") -> "Run":
        folder = Path(folder).expanduser()
        try:
            record = json.loads((folder / CONFIG).read_bytes())
            version, settings, data = record["format"], record["settings"], record["data"]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise RetilidError(f"{folder} is not a run folder. Give one that `retilid run` made.") from error
        if version != FORMAT:
            raise RetilidError(f"{folder} has run format {version}, newer than {FORMAT}. Upgrade RetiLID.")
        return cls(folder, Config(**settings, device=device), data)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def classes(self) -> list[str]:
        return self.data["classes"]

    @cached_property
    def split(self) -> pd.DataFrame:
        return read_csv(self._file(SPLIT), ["file", "slice", "label", "patient", "split"])

    @property
    def history(self) -> pd.DataFrame:
        return pd.read_csv(self._file(HISTORY))

    @property
    def metrics(self) -> dict[str, Any]:
        return json.loads(self._file(METRICS).read_bytes())

    @property
    def test_predictions(self) -> pd.DataFrame:
        return read_csv(self._file(PREDICTIONS), ["file", "slice", "label", "prediction"])

    @cached_property
    def encoder(self) -> Encoder:
        """As pre-training left it. Fine-tuning works on a copy."""
        return self._load(Encoder(self.config.encoder), ENCODER)

    @cached_property
    def classifier(self) -> Classifier:
        if not self.classes:
            raise RetilidError(
                f"{self.folder} has no classifier, as its scans had no labels. Run on class folders."
            )
        return self._load(Classifier(Encoder(self.config.encoder), len(self.classes)), CLASSIFIER)

    def require_score(self) -> None:
        if self.metrics["accuracy"] is None:
            raise RetilidError(
                "This needs labelled test scans. Give class folders with several patients each."
            )

    def features(self, stage: str = "pretrained") -> np.ndarray:
        """A row for each row of `split`, from the "pretrained" encoder or from its "untrained" start."""
        check_choice("stage", stage, ["pretrained", "untrained"])
        return np.load(self._file(FEATURES.format(stage)), mmap_mode="r")

    def feature_space(self) -> pd.DataFrame:
        """Training scans, indexed by their row of `split`, with LID and UMAP coordinates. Computed once."""
        if not (path := self.folder / FEATURE_SPACE).exists():
            rows = np.flatnonzero(self.split["split"] == "train")
            features = self.features("pretrained"), self.features("untrained")
            write_csv(survey(rows, *features, self.config.k, self.config.seed), path)
        return pd.read_csv(path, index_col="row").join(self.split[["file", "label", "patient"]])

    def embed(self, paths: Paths) -> np.ndarray:
        """The pre-trained encoder's features, (n, d). A folder stands for its scans, sorted by path."""
        features = []
        for images, failures in self._prepared(list_scans(paths)):
            check_readable(failures)
            features.append(infer(self.encoder, images, np.arange(len(images)), self.config))
        return np.concatenate(features)

    def predict(self, paths: Paths) -> pd.DataFrame:
        """Columns file, slice, prediction, p_<CLASS>... and flag: "unreadable", "blank" or empty."""
        classifier, files = self.classifier, list_scans(paths)
        parts = []
        for images, failures in self._prepared(files):
            rows = np.arange(len(images))
            part = self.tabulate(infer(classifier, images, rows, self.config))
            unreadable, blank = np.isin(rows, list(failures)), np.ptp(images, axis=(1, 2)) == 0
            part[unreadable] = ["", *[np.nan] * len(self.classes)]
            parts.append(part.assign(flag=np.select([unreadable, blank], ["unreadable", "blank"], "")))
        names = pd.DataFrame({"file": map(str, files), "slice": ""})
        return names.join(pd.concat(parts, ignore_index=True))

    def explain(self, path: str | Path, label: str | None = None) -> Explanation:
        """The Grad-CAM of one scan for a class, by default the predicted one."""
        classifier = self.classifier
        if label is not None:
            check_choice("class", label, self.classes)
        return explain(classifier, self.classes, read_scan(path), self.config, label)

    def tabulate(self, logits: np.ndarray) -> pd.DataFrame:
        """The classifier's outputs as columns prediction and p_<CLASS>..."""
        table = pd.DataFrame(softmax(logits.astype(float), axis=1), columns=[f"p_{c}" for c in self.classes])
        table.insert(0, "prediction", np.array(self.classes)[logits.argmax(1)])
        return table

    def _prepared(self, files: list[Path]) -> Iterator[tuple[np.ndarray, dict[int, str]]]:
        for start in range(0, len(files), CHUNK):
            chunk = files[start : start + CHUNK]
            images = np.zeros((len(chunk), *stored_shape(self.config)), np.uint8)
            yield images, prepare_into(images, chunk, self.config)

    def _file(self, name: str) -> Path:
        if not (path := self.folder / name).exists():
            raise RetilidError(
                f"{self.folder} has no {name}. If it is unfinished, repeat the command that made it."
            )
        return path

    def _load(self, model: Model, name: str) -> Model:
        try:
            model.load_state_dict(load_file(self._file(name)))
        except (SafetensorError, RuntimeError) as error:
            raise RetilidError(f"{self.folder / name} is damaged. Copy the run folder again.") from error
        return model.eval()
