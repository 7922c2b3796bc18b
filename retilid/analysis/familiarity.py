"""Telling when a scan is unlike those that a classifier was trained on."""

from dataclasses import dataclass

import numpy as np

from retilid.data.splits import FOLDS, assign_folds

MOST_SCANS = 2000  # enough to describe the training set
MARGIN = 1.2  # a classifier has drawn its own training scans closer together than new ones will lie


def _directions(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Familiar:
    """An ellipsoid around the training scans' features, each scaled to unit length."""

    centre: np.ndarray
    whitening: np.ndarray

    @classmethod
    def around(cls, features: np.ndarray, groups: np.ndarray) -> "Familiar":
        """Sized to hold 99% of the scans of patients who were left out of its fitting, and a margin."""
        if len(set(groups)) < FOLDS:
            groups = np.arange(len(groups))
        folds = assign_folds(np.zeros(len(groups), int), groups)
        held_out = [cls._fit(features[folds != f]).distance(features[folds == f]) for f in np.unique(folds)]
        shape, radius = cls._fit(features), MARGIN * np.percentile(np.concatenate(held_out), 99)
        return cls(shape.centre, shape.whitening / np.float32(max(radius, 1e-6)))

    @classmethod
    def _fit(cls, features: np.ndarray) -> "Familiar":
        from sklearn.covariance import ledoit_wolf

        points = _directions(features.astype(np.float64))
        centre = points.mean(0)
        shrunk = ledoit_wolf(
            np.concatenate([points - centre] * (1 + (len(points) == 1))), assume_centered=True
        )
        variances, axes = np.linalg.eigh(shrunk[0])
        return cls(centre.astype(np.float32), (axes / np.sqrt(variances.clip(1e-10))).astype(np.float32))

    def distance(self, features: np.ndarray) -> np.ndarray:
        """Mahalanobis distance, in radii: above 1 is unfamiliar."""
        return np.linalg.norm((_directions(features) - self.centre) @ self.whitening, axis=1)
