"""The one training loop: pre-training, fine-tuning and the linear protocol, on CUDA, MPS or the CPU."""

import math
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from retilid.devices import cudnn_settings, reusing_memory
from retilid.errors import RetilidError
from retilid.training.checkpoints import History, load_checkpoint, save_checkpoint
from retilid.training.feed import Feed, place

CHECK_EVERY = 50  # steps between looks at the loss; each look makes the host wait for the device


class Objective(nn.Module):
    """What the loop trains. `forward(scans, positions, rng)` returns scalars by name, "loss" among them."""

    def summarise_epoch(self) -> dict[str, float]:
        """Figures for the history that are too costly to take at every step."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    epochs: int
    batch_size: int
    optimizer: str  # "adamw", "sgd" or "nesterov"
    lr: float
    weight_decay: float
    warmup: float = 0.0  # share of the steps
    seed: int
    remedy: str  # the settings to change if it diverges

    def steps_per_epoch(self, scans: int) -> int:
        """Batches are all one size, so an epoch leaves out a different remainder each time."""
        return max(scans // self.batch_size, 1)

    def rate(self, step: int, steps_per_epoch: int) -> float:
        """A linear warm-up, under a cosine that moves once an epoch, as CosineAnnealingLR in Table 2."""
        warm = min((step + 1) / max(self.warmup * self.epochs * steps_per_epoch, 1), 1)
        return self.lr * warm * (1 + math.cos(math.pi * (step // steps_per_epoch) / self.epochs)) / 2

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
        if self.optimizer == "adamw":
            return torch.optim.AdamW(weights, self.lr, weight_decay=self.weight_decay, fused=True)
        nesterov = self.optimizer == "nesterov"
        return torch.optim.SGD(weights, self.lr, 0.9, 0, self.weight_decay, nesterov, fused=True)


def train(objective: Objective, feed: Feed, recipe: Recipe, checkpoint: Path | None = None) -> History:
    """Train in place, and return a row of history an epoch. A checkpoint that exists is resumed."""
    place(objective, feed.device).train()
    optimizer = recipe.make_optimizer(objective)
    history = load_checkpoint(checkpoint, objective, optimizer) if checkpoint and checkpoint.exists() else []
    steps, batch_size = recipe.steps_per_epoch(len(feed)), min(recipe.batch_size, len(feed))
    rng = torch.Generator(feed.device)

    bar = tqdm(None, recipe.name, recipe.epochs * steps, initial=len(history) * steps, mininterval=0.5)
    with bar, cudnn_settings(autotune=True), reusing_memory(feed.device):
        for epoch in range(len(history), recipe.epochs):
            started = time.perf_counter()
            shuffle = np.random.default_rng([recipe.seed, epoch])
            order = shuffle.permutation(len(feed))[: steps * batch_size].reshape(steps, batch_size)
            rng.manual_seed(int(shuffle.integers(2**32)))
            totals: dict[str, Tensor] = {}

            for step, (scans, positions) in enumerate(feed.batches(order), 1):
                optimizer.param_groups[0]["lr"] = rate = recipe.rate(epoch * steps + step - 1, steps)
                terms = objective(scans, positions, rng)
                terms["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                totals = {name: totals.get(name, 0) + value.detach() for name, value in terms.items()}
                if step % CHECK_EVERY == 0 or step == steps:
                    _check_finite(totals, objective, recipe, epoch, checkpoint)
                    bar.set_postfix(epoch=epoch + 1, loss=float(totals["loss"]) / step, refresh=False)
                bar.update()

            means = {name: float(total) / steps for name, total in totals.items()}
            timing = {"lr": rate, "seconds": time.perf_counter() - started}
            history.append({"epoch": epoch + 1} | means | objective.summarise_epoch() | timing)
            if checkpoint:
                save_checkpoint(checkpoint, objective, optimizer, history)
    return history


def _check_finite(
    totals: dict[str, Tensor], model: nn.Module, recipe: Recipe, epoch: int, checkpoint: Path | None
) -> None:
    """Stop before a bad state can replace a good checkpoint. The last step can spoil the weights unseen."""
    weights = torch.stack([value.sum().float() for value in model.state_dict().values() if value.numel()])
    if bad := [name for name, value in (totals | {"weights": weights}).items() if not value.isfinite().all()]:
        kept = (
            f" The checkpoint of epoch {epoch} is intact in {checkpoint.parent}."
            if checkpoint and epoch
            else ""
        )
        raise RetilidError(
            f"{recipe.name} stopped in epoch {epoch + 1}, with non-finite {', '.join(bad)}.{kept} "
            f"Start a new run with {recipe.remedy}, or with precision=float32."
        )
