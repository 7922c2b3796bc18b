"""Telling when a scan is unlike those that a classifier was trained on."""

from dataclasses import dataclass

import numpy as np

MARGIN = 1.3  # new patients and scanners vary more than held-out patients from the same collection


def _directions(features: np.ndarray) -> np.ndarray:
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-12)


@dataclass(frozen=True)
class Familiar:
    """An ellipsoid around the training scans' features, each scaled to unit length."""

    centre: np.ndarray
    whitening: np.ndarray

    @classmethod
    def around(cls, features: np.ndarray) -> Familiar:
        from sklearn.covariance import ledoit_wolf

        points = _directions(features.astype(np.float64))
        variances, axes = np.linalg.eigh(ledoit_wolf(points)[0])
        return cls(
            points.mean(0).astype(np.float32), (axes / np.sqrt(variances.clip(1e-10))).astype(np.float32)
        )

    def distance(self, features: np.ndarray) -> np.ndarray:
        """Mahalanobis distance. After `sized_for`, above 1 is unfamiliar."""
        return np.linalg.norm((_directions(features) - self.centre) @ self.whitening, axis=1)

    def sized_for(self, distances: np.ndarray) -> Familiar:
        """Sized to take in 99% of these distances, and a margin.

        They must be of held-out patients, as a classifier draws its own training scans closer together.
        """
        radius = MARGIN * np.percentile(distances, 99)
        return Familiar(self.centre, self.whitening / np.float32(max(radius, 1e-6)))
