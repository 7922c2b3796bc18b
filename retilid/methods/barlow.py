"""Barlow Twins (Zbontar et al., 2021): a feature should agree across views, and repeat no other feature."""

import torch.nn.functional as F
from torch import Tensor

from retilid.methods.base import TwoViews

OFF_DIAGONAL = 0.005


def gap_to_identity(c: Tensor) -> Tensor:
    """The summed squared error of matrices (..., n, n), in which the off-diagonal counts for less."""
    diagonal = c.diagonal(dim1=-2, dim2=-1)
    return (1 - diagonal).square().sum() + OFF_DIAGONAL * (c.square().sum() - diagonal.square().sum())


def barlow_loss(z: Tensor) -> Tensor:
    """In float32. `z` is (2N, D), and rows i and i + N are the two views of one scan."""
    a, b = (F.batch_norm(view, None, None, training=True) for view in z.float().chunk(2))
    return gap_to_identity(a.T @ b / len(a))  # (D, D)


class BarlowTwins(TwoViews):
    def loss(self, z: Tensor) -> Tensor:
        return barlow_loss(z)
