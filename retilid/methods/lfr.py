"""Learning From Randomness (Sui et al., 2024): predict what frozen random networks make of the plain scan.

Departures: the targets are centred over the batch. Flattened scans are so alike that their mean would
otherwise answer every question. The loss's lambda is Barlow Twins' 0.005, where the official code has 0.01.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from retilid.augment import plain_views
from retilid.config import Config
from retilid.devices import mixed_precision
from retilid.distributed import gather
from retilid.methods.barlow import gap_to_identity
from retilid.methods.base import Clock, Method
from retilid.methods.encoders import MEAN, STD, Encoder

TARGETS, CANDIDATES = 6, 60


def random_cnn(width: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([1, 8, 16, 32]):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, padding=1), nn.ReLU()]
    cnn = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32 * 4, width))
    return cnn.requires_grad_(False)


def directions(cnn: nn.Module, x: Tensor) -> Tensor:
    """A random network's outputs for the whole batch, centred and of unit length."""
    outputs = gather(cnn((x - MEAN) / STD))
    return F.normalize(outputs - outputs.mean(0))


def most_diverse(outputs: Tensor, count: int) -> list[int]:
    """Of outputs (candidates, N, D), those whose ideas of which scans are alike span the greatest volume.

    This is the greedy answer to a determinantal point process: take the longest, and project it out.
    """
    rest = F.normalize((outputs @ outputs.mT).flatten(1))
    chosen: list[int] = []
    for _ in range(count):
        chosen.append(int(rest.norm(dim=1).argmax()) if chosen else 0)
        taken = F.normalize(rest[chosen[-1]], dim=0)
        rest = rest - (rest @ taken)[:, None] * taken
    return chosen


class LFR(Method):
    alternates = True  # even steps train the encoder, and odd steps the predictors

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__(encoder, config)
        self.targets = nn.ModuleList(random_cnn(config.projector_width) for _ in range(TARGETS))
        self.predictors = nn.Linear(encoder.width, TARGETS * config.projector_width)  # side by side

    def choose_targets(self, x: Tensor) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.config.seed)
            candidates = [random_cnn(self.config.projector_width).to(x.device) for _ in range(CANDIDATES)]
        chosen = most_diverse(torch.stack([directions(cnn, x) for cnn in candidates]), TARGETS)
        for target, index in zip(self.targets, chosen, strict=True):
            target.load_state_dict(candidates[index].state_dict())

    def forward(self, scans: Tensor, rng: Generator, clock: Clock) -> tuple[Tensor, Tensor]:
        x = plain_views(scans, self.config)
        encoder_s_turn = clock.steps % 2 == 0
        if clock.steps == 0:
            self.choose_targets(x)
        with mixed_precision(x.device, self.config), torch.set_grad_enabled(encoder_s_turn):
            y = self.encoder(x)
        weights = [part.detach() if encoder_s_turn else part for part in self.predictors.parameters()]
        guesses = gather(F.linear(y, *weights)).unflatten(1, (TARGETS, -1)).transpose(0, 1)  # (6, N, D)
        answers = torch.stack([directions(cnn, x) for cnn in self.targets])
        return gap_to_identity(answers @ F.normalize(guesses, dim=2).mT) / TARGETS, y  # each is (N, N)
