"""SimCLR: two views of a scan should resemble each other more than they resemble any other view."""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from retilid.config import Config
from retilid.devices import mixed_precision
from retilid.distributed import gather
from retilid.methods.base import Clock, Method, projector
from retilid.methods.encoders import Encoder


def nt_xent(z: Tensor, temperature: float) -> Tensor:
    """Eq. 10, in float32. `z` is (2N, D), and rows i and i + N are the two views of one scan."""
    z = F.normalize(z.float(), dim=1)
    logits = z @ z.T / temperature
    logits.diagonal().fill_(-torch.inf)  # only self is masked: the partner stays in the denominator
    partners = torch.arange(len(z), device=z.device).roll(len(z) // 2)
    return F.cross_entropy(logits, partners)


class SimCLR(Method):
    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__(encoder, config)
        self.projector = projector(encoder.width, config.projector_width)

    def forward(self, scans: Tensor, rng: Generator, clock: Clock) -> tuple[Tensor, Tensor]:
        x = self.two_views(scans, rng)
        with mixed_precision(x.device, self.config):
            y = self.encoder(x)  # (2N, d), Eq. 8
            z = self.projector(y)  # (2N, D), Eq. 9
        return nt_xent(gather(z), self.config.temperature), y
