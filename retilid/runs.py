"""A run folder: what it holds, and its models applied to new scans."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from retilid.analysis.familiarity import Familiar
from retilid.analysis.feature_space import survey
from retilid.analysis.gradcam import Explanation, explain
from retilid.analysis.predictions import POOLS, classify, pool
from retilid.config import LATER, Config
from retilid.data.catalogue import check_readable, notes_on
from retilid.data.finding import list_scans
from retilid.data.formats import read_scan
from retilid.data.images import new_scans
from retilid.data.patients import identify
from retilid.data.scans import Scans, load_scans
from retilid.devices import pick_device, place
from retilid.errors import RetilidError, check_choice
from retilid.export import export_classifier, export_encoder
from retilid.files import Paths, read_csv, write_csv
from retilid.methods.encoders import Classifier, Encoder
from retilid.migrations import FORMAT, as_read_by_format_3, upgraded
from retilid.training.feed import infer

CONFIG, SPLIT, HISTORY, METRICS = "config.json", "split.csv", "history.csv", "metrics.json"
ENCODER, CLASSIFIER, FAMILIAR = "encoder.safetensors", "classifier.safetensors", "familiar.safetensors"
PREDICTIONS, CV_PREDICTIONS = "test_predictions.csv", "cv_predictions.csv"
FEATURES, FEATURE_SPACE, NOTEBOOKS, REPORT = (
    "features/{}.npy",
    "feature_space.csv",
    "notebooks",
    "report.html",
)
TABLES = (SPLIT, HISTORY, PREDICTIONS, CV_PREDICTIONS, FEATURE_SPACE)

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`data` describes what the run was made from: the scans' name, folder, fingerprint and classes, whether
    they are simulated, the `notes` on reading them, and the digest of any file of `weights`.
    """

    folder: Path
    config: Config
    data: dict[str, Any]

    @classmethod
    def open(cls, folder: str | Path, device: str = "auto") -> "Run":
        folder = Path(folder).expanduser()
        try:
            record = json.loads((folder / CONFIG).read_bytes())
            version, settings, data = record["format"], record["settings"], upgraded(record)["data"]
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
            raise RetilidError(f"{folder} is not a run folder. Give one that `retilid run` made.") from error
        if version not in range(1, FORMAT + 1):
            raise RetilidError(f"{folder} has run format {version}, newer than {FORMAT}. Upgrade RetiLID.")
        return cls(folder, Config(**LATER | settings, device=device), data)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def classes(self) -> list[str]:
        return self.data["classes"]

    @cached_property
    def split(self) -> pd.DataFrame:
        text = ["file", "slice", "label", "patient", "split", "pretraining", "inferred"]
        table = read_csv(self._file(SPLIT), text)
        return table if "pretraining" in table else table.assign(pretraining=table["split"])  # format 1

    @property
    def finished(self) -> bool:
        return all((self.folder / name).exists() for name in [METRICS, *[CLASSIFIER] * bool(self.classes)])

    @property
    def history(self) -> pd.DataFrame:
        return pd.read_csv(self._file(HISTORY))

    @property
    def metrics(self) -> dict[str, Any]:
        with self._reading(METRICS) as path:
            return json.loads(path.read_bytes())

    @property
    def test_predictions(self) -> pd.DataFrame:
        if self.finished and not (self.folder / PREDICTIONS).exists():
            raise RetilidError(f"{self.folder} is finished, and had no labelled test scans to predict.")
        return read_csv(self._file(PREDICTIONS), ["file", "slice", "label", "prediction", "flag"])

    @property
    def cv_predictions(self) -> pd.DataFrame:
        if self.finished and not (self.folder / CV_PREDICTIONS).exists():
            raise RetilidError(
                f"{self.folder} is finished, and has no cross-validated estimate. A run makes one only if it "
                "has labels of several patients, and few of them or no test set. See test_predictions."
            )
        return read_csv(self._file(CV_PREDICTIONS), ["file", "slice", "label", "prediction"])

    @cached_property
    def encoder(self) -> Encoder:
        """As pre-training left it. Fine-tuning works on a copy."""
        return self._load(Encoder(self.config), ENCODER)

    @cached_property
    def classifier(self) -> Classifier:
        if not self.classes:
            raise RetilidError(
                f"{self.folder} has no classifier, as its scans had no labels. Give some to `retilid fit`."
            )
        return self._load(Classifier(Encoder(self.config), len(self.classes)), CLASSIFIER)

    @cached_property
    def familiar(self) -> Familiar | None:
        """The region of the training scans; None in format 1, or if no patient could be held out."""
        if not (self.folder / FAMILIAR).exists():
            return None
        with self._reading(FAMILIAR) as path:
            return Familiar(**{name: value.numpy().copy() for name, value in load_file(path).items()})

    def require_score(self) -> None:
        if self.metrics["accuracy"] is None:
            raise RetilidError(
                "This needs labelled test scans. Give class folders with several patients each."
            )

    def features(self, stage: str = "pretrained") -> np.ndarray:
        """A row for each row of `split`, from the "pretrained" encoder or from its "untrained" start."""
        check_choice("stage", stage, ["pretrained", "untrained"])
        with self._reading(FEATURES.format(stage)) as path:
            return np.load(path, mmap_mode="r")

    def feature_space(self) -> pd.DataFrame:
        """Training scans, indexed by their row of `split`, with LID and UMAP coordinates. Computed once."""
        if not (path := self.folder / FEATURE_SPACE).exists():
            rows = np.flatnonzero(self.split["split"] == "train")
            features = self.features("pretrained"), self.features("untrained")
            write_csv(survey(rows, *features, self.config.k, self.config.seed), path)
        return pd.read_csv(path, index_col="row").join(self.split[["file", "label", "patient"]])

    def scans(self, data: str | Path | None = None) -> Scans:
        """The scans that the run was made from. `data` says where they are, if they have moved."""
        source = data or self.data["folder"]
        if not data and source and Path(source).is_absolute() and not Path(source).exists():
            raise RetilidError(f"The run's scans are no longer in {source}. Say where they are with --data.")
        scans = self.align(load_scans(source))
        if scans.fingerprint != self.data["fingerprint"]:
            raise RetilidError(
                f"{scans.source or scans.name} does not hold the run's scans ({self.difference(scans)}). "
                "Say where they are with --data."
            )
        return scans

    def align(self, scans: Scans) -> Scans:
        """The scans as this run read them, and in its order."""
        if self.data.get("read_by_format") == 3:
            scans = as_read_by_format_3(scans, self.split)
        return scans.in_order(self.split["file"])

    def joined(self, scans: Scans) -> pd.DataFrame:
        """The table of the run's own scans, with the run's labels, patients and split."""
        return scans.table.assign(**self.split.drop(columns=["file", "slice"]))

    def difference(self, scans: Scans) -> str:
        """How other scans differ from the run's own."""
        own, other = set(self.split["file"]), set(scans.table["file"])
        for files, fate in ((own - other, "missing"), (other - own, "new")):
            if files:
                return f"{len(files):,} file(s) are {fate}, such as {min(files)}"
        return "a file's contents have changed"

    def prepare(self, paths: Paths) -> np.ndarray:
        """The scans as the models take them, (n, height, width) uint8, in the order of `predict`."""
        return np.concatenate(list(self._readable(paths)))

    def embed(self, paths: Paths) -> np.ndarray:
        """The pre-trained encoder's features, (n, d), in the order of `predict`."""
        chunks = self._readable(paths)
        return np.concatenate([infer(self.encoder, x, np.arange(len(x)), self.config) for x in chunks])

    def predict(self, paths: Paths, by: str = "scan") -> pd.DataFrame:
        """Columns file, slice, prediction, p_<CLASS>... and flag; or a row a "volume", "patient" or "folder".

        `attrs["problems"]` says why files were unreadable, and `attrs["notes"]` what was passed over.
        """
        check_choice("unit", by, ["scan", *POOLS])
        classifier, listed, parts = self.classifier, list_scans(paths), []
        for found, images in new_scans(listed.files, self.config):
            rows, flags = np.arange(len(found)), found.pop("flag").to_numpy()
            parts.append(
                found.join(
                    classify(classifier, self.classes, self.familiar, images, rows, flags, self.config)
                )
            )
        scans = pd.concat(parts, ignore_index=True)
        answers = ["prediction", *(f"p_{name}" for name in self.classes)]
        scans.loc[scans["photograph"], answers] = ["", *[np.nan] * len(self.classes)]
        columns = ["file", "slice", *answers, "flag"]
        table = scans[columns].copy() if by == "scan" else pool(identify(scans), by, self.classes)
        table.attrs["problems"] = scans["problem"][scans["problem"] != ""].tolist()
        table.attrs["notes"] = [*listed.notes, *notes_on(listed.files, scans)]
        return table

    def explain(
        self, path: str | Path, label: str | None = None, slice: int | str | None = None
    ) -> Explanation:
        """The Grad-CAM of one scan for a class, by default the predicted one. A volume needs its `slice`."""
        classifier = self.classifier
        if label is not None:
            check_choice("class", label, self.classes)
        return explain(classifier, self.classes, read_scan(path, slice), self.config, label)

    def export(self, path: str | Path) -> Path:
        """Write the encoder to a new .safetensors file for timm, or the classifier to a new .onnx file."""
        if (path := Path(path).expanduser()).exists():
            raise RetilidError(f"{path} exists already. Name a new file.")
        if path.suffix == ".safetensors":
            export_encoder(self.encoder, self.config, path)
        elif path.suffix == ".onnx":
            export_classifier(self.classifier, self.classes, self.config, path)
        else:
            raise RetilidError(
                f"Name a .safetensors file for the encoder or .onnx for the classifier, not {path}."
            )
        return path

    def _readable(self, paths: Paths) -> Iterator[np.ndarray]:
        for found, images in new_scans(list_scans(paths).files, self.config):
            check_readable(found)
            yield images

    def _file(self, name: str) -> Path:
        if not (path := self.folder / name).exists():
            raise RetilidError(
                f"{self.folder} has no {name}. If it is unfinished, repeat the command that made it."
            )
        return path

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        """The path of one of the run's files. Whatever goes wrong in reading it is put down to damage."""
        path = self._file(name)
        try:
            yield path
        except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
            raise RetilidError(f"{path} is damaged. Copy the run folder again.") from error

    def _load(self, model: Model, name: str) -> Model:
        with self._reading(name) as path:
            model.load_state_dict(load_file(path))
        return place(model, pick_device(self.config.device)).eval()
