"""A saved run: what it holds, and its models applied to new scans."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retilid.analysis.familiarity import Familiar
from retilid.analysis.feature_space import survey
from retilid.analysis.gradcam import Explanation, explain
from retilid.classify.pooling import POOLS, pool
from retilid.classify.predictions import classify
from retilid.config import Config
from retilid.data.catalogue import check_readable, notes_on
from retilid.data.finding import list_scans
from retilid.data.formats import read_scan
from retilid.data.images import new_scans
from retilid.data.patients import identify
from retilid.data.scans import Scans, load_scans
from retilid.data.splits import Split
from retilid.devices import pick_device, place
from retilid.errors import RetilidError, check_choice
from retilid.files import Paths
from retilid.methods.encoders import Classifier, Encoder
from retilid.runs.export import export_classifier, export_encoder
from retilid.runs.folder import Busy, RunFolder
from retilid.runs.migrations import as_first_read
from retilid.training.feed import infer
from retilid.training.pretraining import HISTORY_COLUMNS


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`data` describes what the run was made from: the scans' name, folder, fingerprint and classes, whether
    they are simulated, the `notes` on reading them, and the digest of any file of `weights`.
    """

    folder: Path
    config: Config
    data: dict[str, Any]

    @classmethod
    def open(cls, folder: str | Path, device: str = "auto") -> Run:
        folder = Path(folder).expanduser()
        settings, data = RunFolder(folder).read_record()
        return cls(folder, Config(**settings, device=device), data)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def files(self) -> RunFolder:
        return RunFolder(self.folder)

    @property
    def classes(self) -> list[str]:
        return self.data["classes"]

    @cached_property
    def partition(self) -> Split:
        return self.files.read_split()

    @property
    def split(self) -> pd.DataFrame:
        """The `partition` as a table."""
        return self.partition.table

    @property
    def finished(self) -> bool:
        return self.files.finished(with_classifier=bool(self.classes))

    @property
    def history(self) -> pd.DataFrame:
        if not self.config.epochs:
            return pd.DataFrame(columns=HISTORY_COLUMNS, dtype=float)
        return self.files.read_history()

    @property
    def metrics(self) -> dict[str, Any]:
        return self.files.read_metrics()

    @property
    def test_predictions(self) -> pd.DataFrame:
        if self.finished and not self.files.has_predictions("test"):
            raise RetilidError(f"{self.folder} is finished, and had no labelled test scans to predict.")
        return self.files.read_predictions("test")

    @property
    def cv_predictions(self) -> pd.DataFrame:
        if self.finished and not self.files.has_predictions("cv"):
            raise RetilidError(
                f"{self.folder} is finished, and has no cross-validated estimate. A run makes one only if it "
                "has labels of several patients, and few of them or no test set. See test_predictions."
            )
        return self.files.read_predictions("cv")

    @cached_property
    def encoder(self) -> Encoder:
        """As pre-training left it. Fine-tuning works on a copy."""
        encoder = self.files.load_encoder(Encoder(self.config))
        return place(encoder, pick_device(self.config.device)).eval()

    @cached_property
    def classifier(self) -> Classifier:
        if not self.classes:
            raise RetilidError(
                f"{self.folder} has no classifier, as its scans had no labels. Give some to `retilid fit`."
            )
        classifier = self.files.load_classifier(Classifier(Encoder(self.config), len(self.classes)))
        return place(classifier, pick_device(self.config.device)).eval()

    @cached_property
    def familiar(self) -> Familiar | None:
        """The region of the training scans; None if no patient could be held out."""
        return self.files.read_familiar()

    def require_score(self) -> None:
        if self.metrics["accuracy"] is None:
            raise RetilidError(
                "This needs labelled test scans. Give class folders with several patients each."
            )

    def features(self, stage: str = "pretrained") -> np.ndarray:
        """A row for each row of `split`, from the "pretrained" encoder or from its "untrained" start."""
        check_choice("stage", stage, ["pretrained", "untrained"])
        return self.files.read_features(stage)

    def feature_space(self) -> pd.DataFrame:
        """Training scans, indexed by their row of `split`, with LID and UMAP coordinates. Computed once."""
        table = self.files.read_feature_space()
        if table is None:
            try:
                with self.files.locked():
                    table = self.save_feature_space()
            except Busy:
                table = self._survey(self.partition)
        return table.set_index("row").join(self.split[["file", "label", "patient"]])

    def save_feature_space(self) -> pd.DataFrame:
        """The caller holds the lock."""
        table = self.files.read_feature_space()
        if table is None:
            table = self._survey(self.files.read_split())  # `fit` may have changed it since
            self.files.write_feature_space(table)
        return table

    def scans(self, data: str | Path | None = None) -> Scans:
        """The scans that the run was made from. `data` says where they are, if they have moved."""
        source = data or self.data["folder"]
        if not data and source and Path(source).is_absolute() and not Path(source).exists():
            raise RetilidError(f"The run's scans are no longer in {source}. Say where they are with --data.")
        scans = self.own_part(load_scans(source))
        if scans.fingerprint != self.data["fingerprint"]:
            raise RetilidError(
                f"{scans.source or scans.name} does not hold the run's scans ({self.difference(scans)}). "
                "Say where they are with --data."
            )
        return scans

    def own_part(self, scans: Scans) -> Scans:
        """The scans as this run read them."""
        return as_first_read(scans, self.data, self.split)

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
        call = partial(classify, self.classifier, self.classes, self.familiar)
        listed, parts = list_scans(paths), []
        for found, images in new_scans(listed.files, self.config):
            rows, flags = np.arange(len(found)), found.pop("flag").to_numpy()
            called = call(images, rows, flags, self.config, found["photograph"].to_numpy())
            parts.append(found.join(called))
        scans = pd.concat(parts, ignore_index=True)
        notes = [*listed.notes, *notes_on(listed.files, scans)]
        if by == "scan":
            table = scans[["file", "slice", *called.columns]].copy()
        else:
            scans = identify(scans)
            table = pool(scans, by, self.classes)
            if by != "folder" and scans[by].eq("").any():
                notes.append(f"{scans[by].eq('').sum():,} scan(s) of no known {by} were not pooled by one.")
        table.attrs["problems"] = scans["problem"][scans["problem"] != ""].tolist()
        table.attrs["notes"] = notes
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
        path = Path(path).expanduser()
        if path.exists():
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

    def _survey(self, split: Split) -> pd.DataFrame:
        features = self.features("pretrained"), self.features("untrained")
        return survey(split.training, *features, self.config.k, self.config.seed)
