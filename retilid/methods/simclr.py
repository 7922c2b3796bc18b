"""SimCLR: two views of a scan should resemble each other more than they resemble any other view."""

import torch
import torch.nn.functional as F
from torch import Tensor

from retilid.methods.base import TwoViews


def nt_xent(z: Tensor, temperature: float) -> Tensor:
    """Eq. 10, in float32. `z` is (2N, D), and rows i and i + N are the two views of one scan."""
    z = F.normalize(z.float(), dim=1)
    logits = z @ z.T / temperature
    logits.diagonal().fill_(-torch.inf)  # only self is masked: the partner stays in the denominator
    partners = torch.arange(len(z), device=z.device).roll(len(z) // 2)
    return F.cross_entropy(logits, partners)


class SimCLR(TwoViews):
    def loss(self, z: Tensor) -> Tensor:
        return nt_xent(z, self.config.temperature)
