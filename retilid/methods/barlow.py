"""Barlow Twins (Zbontar et al., 2021): a feature should agree across views, and repeat no other feature."""

import torch.nn.functional as F
from torch import Generator, Tensor

from retilid.config import Config
from retilid.devices import mixed_precision
from retilid.distributed import gather
from retilid.methods.base import Clock, Method, projector
from retilid.methods.encoders import Encoder

OFF_DIAGONAL = 0.005


def gap_to_identity(c: Tensor) -> Tensor:
    """The summed squared error of matrices (..., n, n), in which the off-diagonal counts for less."""
    diagonal = c.diagonal(dim1=-2, dim2=-1)
    return (1 - diagonal).square().sum() + OFF_DIAGONAL * (c.square().sum() - diagonal.square().sum())


def barlow_loss(z: Tensor) -> Tensor:
    """In float32. `z` is (2N, D), and rows i and i + N are the two views of one scan."""
    a, b = (F.batch_norm(view, None, None, training=True) for view in z.float().chunk(2))
    return gap_to_identity(a.T @ b / len(a))  # (D, D)


class BarlowTwins(Method):
    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__(encoder, config)
        self.projector = projector(encoder.width, config.projector_width)

    def forward(self, scans: Tensor, rng: Generator, clock: Clock) -> tuple[Tensor, Tensor]:
        x = self.two_views(scans, rng)
        with mixed_precision(x.device, self.config):
            y = self.encoder(x)
            z = self.projector(y)
        return barlow_loss(gather(z)), y
