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


def _nearest_by_block(
    queries: Tensor, pool: Tensor, k: int, barred: Tensor | None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """For each block of queries: the block, and its neighbours' indices in the pool, squared distances and
    scale (the squared norm that rounding errors are relative to).

    `barred` (queries, any) names the rows of the pool that each may not take. A query is barred from itself
    by index, so that a duplicate still counts.
    """
    centre = pool.mean(0)
    pool = pool - centre
    norms = torch.linalg.vector_norm(pool, dim=1).square()
    rows = max(128, BLOCK_ELEMENTS // len(pool))
    for start in range(0, len(queries), rows):
        block = slice(start, start + rows)
        x = queries[block] - centre
        ranks = torch.addmm(norms, x, pool.T, alpha=-2)  # |x - y|^2 less |x|^2
        if barred is not None:
            ranks.scatter_(1, barred[block], torch.inf)
        nearest = ranks.topk(k, largest=False, sorted=False)
        scale = torch.linalg.vector_norm(x, dim=1, keepdim=True).square()
        yield block, nearest.indices, nearest.values + scale, scale


def _distances(queries: Tensor, neighbours: Tensor) -> Tensor:
    return torch.linalg.vector_norm(queries - neighbours, dim=-1)


def training_distances(points: Tensor, k: int, queue: Tensor, skip_partner: bool = False) -> Tensor:
    """With gradient for the query alone, outside autocast, and with no wait for the device.

    The rows of `queue` can be neighbours but are not queried. Rows i and i + n / 2 are partners.
    """
    with torch.autocast(points.device.type, enabled=False):
        pool = torch.cat([points.detach(), queue])
        barred = torch.arange(len(points), device=points.device)[:, None]
        if skip_partner:
            barred = torch.cat([barred, barred.roll(len(points) // 2, 0)], dim=1)
        blocks = _nearest_by_block(points.detach(), pool, k, barred)
        parts = [_distances(points[block, None], pool[nearest]) for block, nearest, _, _ in blocks]
        return torch.cat(parts).sort(1).values


def exact_distances(points: Tensor, k: int) -> Tensor:
    """For analysis, on float64 points without gradient. Duplicates are at a distance of exactly 0."""
    if _suits_a_tree(points):
        return _tree_distances(points, points, k + 1)[:, 1:]
    itself = torch.arange(len(points), device=points.device)[:, None]
    if not points.is_cpu:
        return _product_distances(points, points, k, itself)
    distances, sure = map(torch.from_numpy, shortlisted_distances(points.numpy(), k, torch.get_num_threads()))
    if not sure.all():
        distances[~sure] = _product_distances(points[~sure], points, k, itself[~sure])
    return distances


def reference_distances(points: Tensor, reference: Tensor, k: int) -> Tensor:
    """As `exact_distances`, but to the k nearest rows of `reference`, of which none is left out."""
    if _suits_a_tree(reference):
        return _tree_distances(points, reference, k)
    return _product_distances(points, reference, k, None)


def _suits_a_tree(points: Tensor) -> bool:
    return points.is_cpu and points.shape[1] <= TREE_DIMENSIONS


def _tree_distances(queries: Tensor, pool: Tensor, k: int) -> Tensor:
    from scipy.spatial import KDTree

    distances, _ = KDTree(pool.numpy()).query(queries.numpy(), k, workers=torch.get_num_threads())
    return torch.from_numpy(distances)


def _product_distances(queries: Tensor, pool: Tensor, k: int, barred: Tensor | None) -> Tensor:
    """In float64 throughout."""
    distances = queries.new_empty(len(queries), k)
    for block, nearest, squared, scale in _nearest_by_block(queries, pool, k, barred):
        distances[block] = squared.sqrt()
        rows, columns = (squared <= CANCELS * scale).nonzero().T
        distances[block][rows, columns] = _distances(queries[block][rows], pool[nearest[rows, columns]])
    return distances.sort(1).values
