"""What the self-supervised methods share."""

from typing import NamedTuple

from torch import Generator, Tensor, nn

from retilid.augment import pretraining_policy, random_views
from retilid.config import Config
from retilid.devices import mixed_precision
from retilid.distributed import gather
from retilid.methods.encoders import Encoder
from retilid.methods.halves import InHalves


class Clock(NamedTuple):
    """How much training is done."""

    steps: int = 0
    epochs: float = 0.0


class Method(nn.Module):
    """`forward(scans, rng, clock)` gives the loss, and the encoder's features for the LID term to act on."""

    replayable = False  # `forward` ignores the clock and changes no Python value, so a CUDA graph can hold it
    jobs = 1  # or 2, if `forward` calls `encode_both`

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__()
        self.encoder, self.config, self.shape = encoder, config, (config.height, config.width)
        self.encode_both = InHalves(encoder)  # the encoder, for two views; quicker on a CPU

    def two_views(self, scans: Tensor, rng: Generator) -> Tensor:
        """(2N, 1, height, width), in which rows i and i + N show one scan."""
        return random_views(scans.repeat(2, 1, 1), self.shape, pretraining_policy(self.config), rng)


class SteadyRate(nn.Sequential):
    """Layers that keep the peak learning rate throughout."""


def projector(inputs: int, width: int, *last: nn.Module) -> nn.Sequential:
    """Table 2's three layers."""
    return nn.Sequential(
        *(nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()),
        *(nn.Linear(width, width, bias=False), nn.BatchNorm1d(width), nn.ReLU()),
        nn.Linear(width, width),
        *last,
    )


class TwoViews(Method):
    """A method that is only a `loss` on the projections of two views of the whole batch."""

    replayable, jobs = True, 2

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__(encoder, config)
        self.projector = projector(encoder.width, config.projector_width)

    def loss(self, z: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, scans: Tensor, rng: Generator, clock: Clock) -> tuple[Tensor, Tensor]:
        x = self.two_views(scans, rng)
        with mixed_precision(x.device, self.config):
            y = self.encode_both(x)  # (2N, d), Eq. 8
            z = self.projector(y)  # (2N, D), Eq. 9
        return self.loss(gather(z)), y
