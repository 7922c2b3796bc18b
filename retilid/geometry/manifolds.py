"""Seeded clouds of points whose dimension is known. Each is an (n, coordinates) array."""

import numpy as np


def line(n: int, seed: int = 0) -> np.ndarray:
    """Dimension 1: a helix in three coordinates."""
    t = np.random.default_rng(seed).uniform(-1, 1, n)
    return np.stack([np.cos(6 * t), np.sin(6 * t), t], axis=1)


def sphere(n: int, dimension: int = 2, seed: int = 0) -> np.ndarray:
    """The surface of the unit ball in `dimension + 1` coordinates. It has no edge to bias an estimate."""
    points = np.random.default_rng(seed).normal(size=(n, dimension + 1))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def ball(n: int, dimension: int = 3, seed: int = 0) -> np.ndarray:
    """The solid unit ball, filled evenly."""
    return sphere(n, dimension + 1, seed)[:, :dimension]


def swiss_roll(n: int, seed: int = 0) -> np.ndarray:
    """Dimension 2: a rolled sheet in three coordinates."""
    u, v = np.random.default_rng(seed).uniform(size=(2, n))
    turn = 1.5 * np.pi * np.sqrt(1 + 8 * u)  # the root spreads points evenly along the spiral
    return np.stack([turn * np.cos(turn) / 14, 2 * v - 1, turn * np.sin(turn) / 14], axis=1)


def tangle(n: int, coordinates: int = 8, seed: int = 0) -> np.ndarray:
    """Dimension 1: a closed thread that winds through every coordinate, with variance 1 in each."""
    t, column = np.random.default_rng(seed).uniform(0, 2 * np.pi, (n, 1)), np.arange(coordinates)
    frequency, phase = 1 + (column + 1) // 2, np.pi / 2 * (column % 2)  # 1, 2, 2, 3, 3 ... in pairs
    return np.sqrt(2) * np.cos(t * frequency + phase)


def mixture(n: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A line, a sphere and a ball side by side, and each point's true dimension."""
    dimensions = np.arange(n) * 3 // n + 1
    a, b, c = np.bincount(dimensions)[1:]
    points = np.concatenate([line(a, seed), sphere(b, 2, seed + 1), ball(c, 3, seed + 2)])
    points[:, 0] += 3 * (dimensions - 2)
    return points, dimensions


def embed(points: np.ndarray, coordinates: int, noise: float = 0.0, seed: int = 0) -> np.ndarray:
    """Rotate a cloud into more coordinates, and add Gaussian noise of that deviation to each."""
    rng = np.random.default_rng(seed)
    basis, _ = np.linalg.qr(rng.normal(size=(coordinates, points.shape[1])))
    return points @ basis.T + rng.normal(scale=noise, size=(len(points), coordinates))
