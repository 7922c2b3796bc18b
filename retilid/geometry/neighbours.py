"""Exact distances to the nearest neighbours."""

import torch
from torch import Tensor

BLOCK_ELEMENTS = 2**22  # the largest temporary of a blocked search: 32 MB in float64
TREE_DIMENSIONS = 8  # up to here a k-d tree beats matrix products


def neighbour_distances(points: Tensor, k: int, extra: Tensor | None = None) -> Tensor:
    """Sorted distances from each row to its k nearest others: (n, d) -> (n, k), in the dtype of `points`.

    The rows of `extra`, (m, d), can be neighbours but are not queried. Gradient reaches the query alone.
    A matrix product picks the neighbours, but cancels badly, so their distances are taken again by
    subtraction. The search works in blocks of rows, and ignores autocast.
    """
    with torch.autocast(points.device.type, enabled=False):
        pool = (points if extra is None else torch.cat([points, extra])).detach()
        centred = pool - pool.mean(0)
        norms = centred.square().sum(1)
        rows = max(64, BLOCK_ELEMENTS // max(len(pool), k * pool.shape[1]))
        distances = points.new_empty(len(points), k)
        for start in range(0, len(points), rows):
            block = slice(start, min(start + rows, len(points)))
            ranks = torch.addmm(norms, centred[block], centred.T, alpha=-2)  # |x - y|^2 less |x|^2
            ranks.diagonal(start).fill_(torch.inf)  # self goes by index, so a duplicate still counts
            nearest = ranks.topk(k, largest=False, sorted=False).indices
            distances[block] = torch.linalg.vector_norm(points[block, None] - pool[nearest], dim=2)
        return distances.sort(1).values


def tree_distances(points: Tensor, k: int) -> Tensor:
    """The same distances through a k-d tree, for few dimensions, on the CPU and without gradient."""
    from scipy.spatial import KDTree

    array = points.numpy()
    distances, _ = KDTree(array).query(array, k + 1, workers=torch.get_num_threads())
    return torch.from_numpy(distances[:, 1:])
