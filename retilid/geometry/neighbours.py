"""Sorted distances from each row to its k nearest others, (n, d) -> (n, k), in bounded memory.

A matrix product finds neighbours quickly, but cancels badly when they are near each other and far from the
origin. Wherever that matters, their distances are taken again by subtraction.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from retilid.geometry.shortlist import CANCELS, shortlisted_distances

BLOCK_ELEMENTS = 2**21  # a block of the distance matrix: 16 MB in float64, and 128 rows at least
TREE_DIMENSIONS = 8  # up to here a k-d tree beats matrix products


def _search(
    pool: Tensor, queries: int, k: int, barred: Tensor | None = None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each block of the first `queries` rows: the block, and its neighbours' indices, squared
    distances and scale (the squared norm that rounding errors are relative to). `barred` (queries, 1)
    names one more row that each may not take.
    """
    centred = pool - pool.mean(0)
    norms = torch.linalg.vector_norm(centred, dim=1).square()
    rows = max(128, BLOCK_ELEMENTS // len(pool))
    for start in range(0, queries, rows):
        block = slice(start, min(start + rows, queries))
        ranks = torch.addmm(norms, centred[block], centred.T, alpha=-2)  # |x - y|^2 less |x|^2
        ranks.diagonal(start).fill_(torch.inf)  # self goes by index, so a duplicate still counts
        if barred is not None:
            ranks.scatter_(1, barred[block], torch.inf)
        nearest = ranks.topk(k, largest=False, sorted=False)
        yield block, nearest.indices, nearest.values + norms[block, None], norms[block, None]


def _subtract(queries: Tensor, neighbours: Tensor) -> Tensor:
    return torch.linalg.vector_norm(queries - neighbours, dim=-1)


def training_distances(points: Tensor, k: int, queue: Tensor, skip_partner: bool = False) -> Tensor:
    """With gradient for the query alone, outside autocast, and with no wait for the device.

    The rows of `queue` can be neighbours but are not queried. Rows i and i + n / 2 are partners.
    """
    with torch.autocast(points.device.type, enabled=False):
        pool = torch.cat([points.detach(), queue])
        n = len(points)
        partners = torch.arange(n, device=points.device).roll(n // 2)[:, None] if skip_partner else None
        blocks = _search(pool, n, k, partners)
        parts = [_subtract(points[block, None], pool[nearest]) for block, nearest, _, _ in blocks]
        return torch.cat(parts).sort(1).values


def exact_distances(points: Tensor, k: int) -> Tensor:
    """For analysis, on float64 points without gradient. Duplicates are at a distance of exactly 0."""
    if points.is_cpu and points.shape[1] <= TREE_DIMENSIONS:
        from scipy.spatial import KDTree

        found, _ = KDTree(points.numpy()).query(points.numpy(), k + 1, workers=torch.get_num_threads())
        return torch.from_numpy(found[:, 1:])
    if not points.is_cpu:
        return _first_distances(points, len(points), k)
    distances, sure = map(torch.from_numpy, shortlisted_distances(points.numpy(), k, torch.get_num_threads()))
    if not sure.all():
        distances[~sure] = _first_distances(points[sure.argsort(stable=True)], int((~sure).sum()), k)
    return distances


def _first_distances(points: Tensor, queries: int, k: int) -> Tensor:
    """Those of the first `queries` rows, in float64 throughout."""
    distances = points.new_empty(queries, k)
    for block, nearest, squared, scale in _search(points, queries, k):
        distances[block] = squared.sqrt()
        rows, columns = (squared <= CANCELS * scale).nonzero().T
        distances[block][rows, columns] = _subtract(points[block][rows], points[nearest[rows, columns]])
    return distances.sort(1).values
