"""The one training loop: pre-training, fine-tuning and the linear protocol, on CUDA, MPS or the CPU."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from retilid.devices import cudnn_settings, place, reusing_memory
from retilid.distributed import is_leader, own_rows, processes, replicated
from retilid.errors import RetilidError
from retilid.methods.base import Clock, SteadyRate
from retilid.threads import check_stop, sharing_threads
from retilid.training.checkpoints import Checkpoint, History, Progress
from retilid.training.feed import Feed
from retilid.training.steps import Replayed, Step

CHECK_EVERY = 50  # steps between looks at the loss; each look makes the host wait for the device

OnEpoch = Callable[[History], object] | None


class Objective(nn.Module):
    """What the loop trains. `forward(scans, positions, rng)` returns scalars by name, "loss" among them."""

    jobs = 1  # into which a step divides, to run side by side on a CPU

    def __init__(self) -> None:
        super().__init__()
        self.clock = Clock()  # the loop sets it before each step
        self.observed: dict[str, Tensor] = {}  # for `summarise_epoch`; the loop checkpoints and empties it

    @property
    def steady(self) -> bool:
        """From now on every step is the same operations on the same memory, so that one can be replayed."""
        return False

    def observe(self) -> None:
        """Add the last step to `observed`."""

    def summarise_epoch(self) -> dict[str, float]:
        """Figures for the history that are too costly to take at every step."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    epochs: int
    epoch_scans: int = 0  # a smaller set is repeated within an epoch
    batch_size: int
    optimizer: str  # "adamw", "sgd" or "nesterov"
    lr: float
    weight_decay: float
    warmup: float = 0.0  # share of the steps
    seed: int
    remedy: str  # the settings to change if it diverges
    cuda_graph: bool = False

    def steps_per_epoch(self, scans: int) -> int:
        """Batches are all one size, so an epoch leaves out a different remainder each time."""
        return max(max(scans, self.epoch_scans) // self.batch_size, 1)

    def rate(self, step: int, steps_per_epoch: int) -> float:
        """A linear warm-up, under a cosine that moves once an epoch, as CosineAnnealingLR in Table 2."""
        warm = min((step + 1) / max(self.warmup * self.epochs * steps_per_epoch, 1), 1)
        return self.lr * warm * (1 + math.cos(math.pi * (step // steps_per_epoch) / self.epochs)) / 2

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Its first group of weights follows the schedule, and any second keeps the peak rate."""
        steady = [p for part in model.modules() if isinstance(part, SteadyRate) for p in part.parameters()]
        apart = set(steady)
        scheduled = [p for p in model.parameters() if p.requires_grad and p not in apart]
        weights = [{"params": group} for group in (scheduled, steady) if group]
        if self.optimizer == "adamw":
            return torch.optim.AdamW(weights, self.lr, weight_decay=self.weight_decay, fused=True)
        nesterov = self.optimizer == "nesterov"
        return torch.optim.SGD(weights, self.lr, 0.9, 0, self.weight_decay, nesterov, fused=True)


def train(
    objective: Objective, feed: Feed, recipe: Recipe, path: Path | None = None, on_epoch: OnEpoch = None
) -> History:
    """Train in place, and return a row of history an epoch. A checkpoint at `path` is kept, and resumed."""
    place(objective, feed.device).train()
    optimizer, rng = recipe.make_optimizer(objective), torch.Generator(feed.device)
    checkpoint = Checkpoint(path, objective, optimizer, rng)
    progress = checkpoint.load()
    step = _kind_of_step(recipe, feed.device)(replicated(objective, feed.device), optimizer, rng)
    steps = recipe.steps_per_epoch(len(feed))
    batch_size = min(recipe.batch_size, len(feed) - len(feed) % processes())

    done = len(progress.history) * steps + progress.step
    quiet = {} if is_leader() else {"disable": True}
    bar = tqdm(None, recipe.name, recipe.epochs * steps, initial=done, mininterval=0.5, **quiet)
    threads = sharing_threads(objective, feed.device, objective.jobs if processes() == 1 else 1)
    with bar, threads, cudnn_settings(autotune=True), reusing_memory(feed.device):
        for epoch in range(len(progress.history), recipe.epochs):
            started = time.perf_counter() - progress.seconds
            shuffle = np.random.default_rng([recipe.seed, epoch])
            order = _batches(len(feed), steps, batch_size, shuffle)
            if progress.step == 0:
                rng.manual_seed(int(shuffle.integers(2**32)))
            objective.observed = progress.observed

            for scans, positions in feed.batches(order[progress.step :, own_rows()]):
                check_stop()
                objective.clock = Clock(epoch * steps + progress.step, epoch + progress.step / steps)
                rate = recipe.rate(objective.clock.steps, steps)
                terms = step(scans, positions, rate)
                objective.observe()
                progress.totals = {name: progress.totals.get(name, 0) + term for name, term in terms.items()}
                progress.step, progress.seconds = progress.step + 1, time.perf_counter() - started
                save = progress.step < steps and checkpoint.due(epoch_ended=False)
                if save or progress.step % CHECK_EVERY == 0 or progress.step == steps:
                    _check_finite(progress, objective, recipe, path)
                    loss = float(progress.totals["loss"]) / progress.step
                    bar.set_postfix(epoch=epoch + 1, loss=loss, refresh=False)
                if save:
                    checkpoint.save(progress)
                bar.update()

            means = {name: float(total) / steps for name, total in progress.totals.items()}
            timing = {"lr": rate, "seconds": time.perf_counter() - started}
            row = {"epoch": epoch + 1} | means | objective.summarise_epoch() | timing
            progress = Progress([*progress.history, row])
            if epoch + 1 == recipe.epochs or checkpoint.due(epoch_ended=True):
                checkpoint.save(progress)
            if on_epoch:
                on_epoch(progress.history)
    return progress.history


def _batches(scans: int, steps: int, size: int, shuffle: np.random.Generator) -> np.ndarray:
    """(steps, size) positions, from as many passes over the scans as that takes. No batch repeats a scan."""
    per_pass = scans // size
    passes = [shuffle.permutation(scans)[: per_pass * size] for _ in range(math.ceil(steps / per_pass))]
    return np.concatenate(passes).reshape(-1, size)[:steps]


def _kind_of_step(recipe: Recipe, device: torch.device) -> type[Step]:
    return Replayed if recipe.cuda_graph and device.type == "cuda" and processes() == 1 else Step


def _check_finite(progress: Progress, model: nn.Module, recipe: Recipe, path: Path | None) -> None:
    """Stop before a bad state can replace a good checkpoint. The last step can spoil the weights unseen."""
    weights = torch.stack([value.sum().float() for value in model.state_dict().values() if value.numel()])
    watched = progress.totals | {"weights": weights}
    bad = [name for name, values in watched.items() if not values.isfinite().all()]
    if bad:
        kept = f" The last checkpoint is intact in {path.parent}." if path and path.exists() else ""
        raise RetilidError(
            f"{recipe.name} stopped in epoch {len(progress.history) + 1}, with non-finite {', '.join(bad)}."
            f"{kept} Start a new run with {recipe.remedy}, or with precision=float32."
        )
