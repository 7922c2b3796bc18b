"""The two views of a batch through an encoder at the same time, each on a CPU thread of its own."""

from collections.abc import Callable
from copy import deepcopy
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from retilid.threads import sharing, side_by_side


class InHalves:
    """Called as the encoder is. Inside `sharing_threads`, BatchNorm sees each half of the batch alone."""

    def __init__(self, encoder: nn.Module) -> None:
        self.encoder = encoder

    @cached_property
    def twin(self) -> nn.Module:
        """It shares the encoder's weights, and has running statistics of its own that nobody reads."""
        return deepcopy(self.encoder, {id(weight): weight for weight in self.encoder.parameters()})

    def __call__(self, views: Tensor) -> Tensor:
        if not sharing():
            return self.encoder(views)
        mixed = torch.is_autocast_enabled("cpu")  # which holds for this thread alone

        def encode(network: nn.Module, half: Tensor) -> Tensor:
            with torch.autocast("cpu", torch.bfloat16, mixed):
                return network(half)

        first, second = views.chunk(2)
        jobs = [partial(encode, self.encoder, first), partial(encode, self.twin, second)]
        return _Joined.apply(jobs, *(weight for weight in self.encoder.parameters() if weight.requires_grad))


class _Joined(torch.autograd.Function):
    """The jobs' features as one tensor. Autograd alone would go back through one job after the other."""

    @staticmethod
    def forward(context: Any, jobs: list[Callable[[], Tensor]], *weights: Tensor) -> Tensor:
        context.halves, context.weights = side_by_side(jobs), weights
        return torch.cat(context.halves)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        jobs = [
            partial(torch.autograd.grad, half, context.weights, part, allow_unused=True)
            for half, part in zip(context.halves, gradient.chunk(2), strict=True)
        ]
        return None, *(None if a is None else a + b for a, b in zip(*side_by_side(jobs), strict=True))
