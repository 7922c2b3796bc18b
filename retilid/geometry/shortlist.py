"""Exact distances to the k nearest rows on a CPU, at the speed of float32.

A float32 matrix product draws up a shortlist, whose distances are then taken in float64. A bound on the
product's rounding shows whether the shortlist can have missed a neighbour. Such rows, and those with a
neighbour so near that float64 cancels too, are left to the caller.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import ThreadpoolController

SPARE = 4  # places on the shortlist beyond k
BLOCK_ELEMENTS = 2**20  # of the product at once, and 256 rows at least
CACHED_ELEMENTS = 2**15  # of the shortlisted rows at once
CANCELS = 1e-6  # a squared distance below this share of the squared norm is not good to nine digits
POOLS = ThreadpoolController()


def _smallest_columns(ranks: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's `count` smallest values, given (rows, layers, stacks). The largest is last.

    Those values lie in the `count` stacks with the smallest minima, and minima are far quicker than sorting.
    """
    rows, layers, stacks = ranks.shape
    best = np.argpartition(ranks.min(1), count - 1)[:, None, :count]
    columns = (best + stacks * np.arange(layers)[:, None]).reshape(rows, -1)
    values = ranks.ravel().take(columns + layers * stacks * np.arange(rows)[:, None])
    return np.take_along_axis(columns, np.argpartition(values, count - 1)[:, :count], 1)


def _products(points: np.ndarray, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The dot product of each of these rows with its own `others`, a few rows at a time."""
    step = max(CACHED_ELEMENTS // (others.shape[1] * points.shape[1]), 1)
    parts = (slice(at, at + step) for at in range(0, len(rows), step))
    products = [points.take(others[part], 0) @ points[rows[part], :, None] for part in parts]
    return np.concatenate(products).squeeze(2)


def shortlisted_distances(points: np.ndarray, k: int, threads: int) -> tuple[np.ndarray, np.ndarray]:
    """Sorted distances (n, k) between float64 points, and which rows are sure to be right."""
    (n, d), count = points.shape, min(k + SPARE, len(points) - 1)
    layers = max(math.isqrt(n // (2 * count)), 1)
    centred = points - points.mean(0)
    norms = np.einsum("ij,ij->i", centred, centred)
    scale = norms.max() or 1  # so that float32 cannot overflow

    # (x, 1) . (y, -|y|^2 / 2) is greatest for the nearest y. Rows past n fill the last stacks, far away.
    pool = np.zeros((math.ceil(n / layers) * layers, d + 1), np.float32)
    np.divide(centred, math.sqrt(scale), out=pool[:n, :d], casting="same_kind")
    pool[:n, d], pool[n:, d] = norms / scale / 2, 1e30
    distances, sure = np.empty((n, k)), np.empty(n, bool)

    def fill_block(start: int) -> None:
        own = np.arange(start, min(start + rows, n))
        queries = -pool[own]
        queries[:, d] = 1
        ranks = queries @ pool.T  # (|x - y|^2 - |x|^2) / 2, over the scale
        ranks[own - start, own] = np.inf  # self goes by index, so a duplicate still counts
        nearest = _smallest_columns(ranks.reshape(len(own), layers, -1), count)

        squared = norms[own, None] + norms[nearest] - 2 * _products(centred, own, nearest)
        squared = np.sort(squared)[:, :k].clip(0)
        distances[own] = np.sqrt(squared)

        # A missed neighbour y would have |y| <= |x| + r_k, which bounds the rounding of its rank.
        x = np.sqrt(norms[own])
        y = np.minimum(x + distances[own, -1], math.sqrt(scale))
        rounding = (d + 8) * 2**-24 * y * (2 * x + y) + 1e-30 * scale
        cut = 2 * scale * ranks[own - start, nearest[:, -1]].astype(float) + norms[own]
        sure[own] = (squared[:, -1] + rounding < cut) & (squared[:, 0] > CANCELS * norms[own])

    rows = max(BLOCK_ELEMENTS // n, 256)
    with POOLS.limit(limits=1, user_api="blas"), ThreadPoolExecutor(threads) as workers:
        list(workers.map(fill_block, range(0, n, rows)))
    return distances, sure
