"""What the trained models of several arms show, side by side. `runs` is from `Study.first_runs`."""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd

from retilid.analysis.feature_space import MOST_SCANS
from retilid.analysis.gradcam import Explanation, explain
from retilid.analysis.metrics import curves
from retilid.data.scans import Scans
from retilid.geometry.estimators import lid
from retilid.runs import Run

SURVEY_K = 32  # one yardstick for the LID of every run, whatever k it trained with


def training_features(run: Run, stage: str = "pretrained") -> np.ndarray:
    """Of the training scans, or of the same sample of them in every run."""
    rows = np.random.default_rng(0).permutation(run.partition.training)
    return run.features(stage)[rows[:MOST_SCANS]]


def training_lids(run: Run, stage: str = "pretrained") -> np.ndarray:
    """The LID (Eq. 2) among those features, without duplicates."""
    features = training_features(run, stage)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        lids = lid(features, min(SURVEY_K, len(features) - 1))
    return lids[np.isfinite(lids)]


def pooled_curves(runs: dict[str, Run]) -> pd.DataFrame:
    """One ROC and one precision-recall curve an arm, over every pair of a test scan and a class."""
    parts = []
    for name, run in runs.items():
        tested = run.test_predictions
        actual = np.concatenate([tested["label"] == label for label in run.classes])
        probabilities = np.concatenate([tested[f"p_{label}"] for label in run.classes])
        parts.append(
            curves(pd.DataFrame({"label": np.where(actual, name, ""), f"p_{name}": probabilities}), [name])
        )
    return pd.concat(parts)


def explanations(runs: dict[str, Run], scans: Scans) -> Iterator[tuple[str, Explanation]]:
    """Each arm's Grad-CAM of the true class, for the first test scan of each class: none is picked by eye."""
    split = next(iter(runs.values())).partition
    for row, label in split.table["label"].iloc[split.test].drop_duplicates().items():
        for name, run in runs.items():
            yield name, explain(run.classifier, run.classes, scans.read(row), run.config, label)
