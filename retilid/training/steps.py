"""One step of training: launched operation by operation, or replayed as a CUDA graph."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

WARM_STEPS = 3  # before a capture, so that cuDNN has chosen its kernels and the optimiser has its state

Terms = dict[str, Tensor]


class Step:
    """Forward, backward and update. It returns the model's terms, without gradient."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, rng: Generator) -> None:
        self.model, self.optimizer, self.rng = model, optimizer, rng

    def __call__(self, scans: Tensor, positions: Tensor, rate: float) -> Terms:
        self.optimizer.param_groups[0]["lr"] = rate
        return self.take(scans, positions)

    def take(self, scans: Tensor, positions: Tensor) -> Terms:
        terms = self.model(scans, positions, self.rng)
        terms["loss"].backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {name: term.detach() for name, term in terms.items()}


class Replayed(Step):
    """A step that is captured once the model is `steady`, and is then one launch in place of thousands.

    A replay runs no Python, so whatever changes between steps is written into tensors that the graph reads.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer, rng: Generator) -> None:
        super().__init__(model, optimizer, rng)
        for group in optimizer.param_groups:
            group.update(lr=torch.tensor(group["lr"], device=rng.device), capturable=True)
        self.warmed = 0
        self.replay: Callable[[], Terms] | None = None

    def __call__(self, scans: Tensor, positions: Tensor, rate: float) -> Terms:
        self.optimizer.param_groups[0]["lr"].fill_(rate)
        if self.warmed < WARM_STEPS:
            if self.model.steady:
                self.warmed += 1
            return self.warm_up(scans, positions)
        if self.replay is None:
            self.inputs = scans.clone(), positions.clone()
            self.replay = self.capture()
        for fixed, new in zip(self.inputs, (scans, positions), strict=True):
            fixed.copy_(new)
        return self.replay()

    def warm_up(self, scans: Tensor, positions: Tensor) -> Terms:
        """On a stream of its own, as CUDA asks of the steps before a capture."""
        main, side = torch.cuda.current_stream(self.rng.device), self.stream
        side.wait_stream(main)
        with torch.cuda.stream(side):
            terms = self.take(scans, positions)
        main.wait_stream(side)
        return terms

    def capture(self) -> Callable[[], Terms]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.rng.device):
            if torch.__version__ < "2.14":  # later releases find the generator themselves
                graph.register_generator_state(self.rng)
            with torch.cuda.graph(graph, stream=self.stream):
                terms = self.take(*self.inputs)

        def replay() -> Terms:
            graph.replay()
            return terms

        return replay

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.rng.device)
