"""SimSiam (Chen and He, 2021): one view predicts the other, with no negatives. Collapse shows as loss -1."""

import torch.nn.functional as F
from torch import Generator, Tensor, nn

from retilid.config import Config
from retilid.devices import mixed_precision
from retilid.methods.base import Clock, Method, SteadyRate, projector
from retilid.methods.encoders import Encoder


def negative_cosine(p: Tensor, z: Tensor) -> Tensor:
    """Each row of `p` against its partner's row of `z`, both (2N, D). No gradient reaches `z`."""
    return -F.cosine_similarity(p.float(), z.detach().float().roll(len(z) // 2, 0)).mean()


class SimSiam(Method):
    replayable, jobs = True, 2

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__(encoder, config)
        width, neck = config.projector_width, max(config.projector_width // 4, 2)
        self.projector = projector(encoder.width, width, nn.BatchNorm1d(width, affine=False))
        self.predictor = SteadyRate(
            nn.Linear(width, neck, bias=False), nn.BatchNorm1d(neck), nn.ReLU(), nn.Linear(neck, width)
        )

    def forward(self, scans: Tensor, rng: Generator, clock: Clock) -> tuple[Tensor, Tensor]:
        x = self.two_views(scans, rng)
        with mixed_precision(x.device, self.config):
            y = self.encode_both(x)
            z = self.projector(y)
            p = self.predictor(z)
        return negative_cosine(p, z), y
