"""Weights and training state on disk: safetensors, written atomically, with nothing pickled."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Generator, Tensor, nn
from torch.optim import Optimizer

from retilid.distributed import is_leader
from retilid.errors import RetilidError
from retilid.files import atomic

SAVE_EVERY = 60.0  # seconds, inside an epoch
WORK_PER_SAVE = 20  # so saving takes a twentieth of the time at most, however short an epoch or slow the disk

History = list[dict[str, float]]


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    # Copies, as safetensors refuses tensors that share memory, and some networks use a layer twice.
    copies = {
        name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    with atomic(path) as partial:
        partial.write_bytes(save(copies, metadata))


@dataclass
class Progress:
    """The finished epochs, and the current one's steps, seconds, summed terms and `Objective.observed`."""

    history: History = field(default_factory=list)
    step: int = 0
    seconds: float = 0.0
    totals: dict[str, Tensor] = field(default_factory=dict)
    observed: dict[str, Tensor] = field(default_factory=dict)


class Checkpoint:
    """Everything that a training needs to go on exactly as it would have. Without a path, nothing is kept."""

    def __init__(self, path: Path | None, model: nn.Module, optimizer: Optimizer, rng: Generator) -> None:
        self.path, self.model, self.optimizer, self.rng = path, model, optimizer, rng
        self.saved_at, self.cost = time.monotonic(), 0.0

    def due(self, epoch_ended: bool) -> bool:
        wait = max(WORK_PER_SAVE * self.cost, 0 if epoch_ended else SAVE_EVERY)
        return self.path is not None and time.monotonic() - self.saved_at >= wait

    def save(self, progress: Progress) -> None:
        started = time.monotonic()
        if self.path and is_leader():
            parts = self.optimizer.state_dict()["state"] | {
                "model": self.model.state_dict(),
                "totals": progress.totals,
                "observed": progress.observed,
                "rng": {self.rng.device.type: self.rng.get_state()},
            }
            tensors = {f"{owner}/{name}": value for owner in parts for name, value in parts[owner].items()}
            notes = {name: json.dumps(getattr(progress, name)) for name in ("history", "step", "seconds")}
            save_tensors(tensors, self.path, notes)
        self.saved_at = time.monotonic()
        self.cost = self.saved_at - started

    def load(self) -> Progress:
        """Restore the model, the optimiser and the random state in place, if there is anything saved."""
        if not self.path or not self.path.exists():
            return Progress()
        parts: dict[str, dict[str, Tensor]] = {"totals": {}, "observed": {}, "rng": {}}
        try:
            tensors = load_file(self.path)
        except SafetensorError as error:
            raise RetilidError(f"{self.path} is damaged. Delete it, and training starts again.") from error
        for key, value in tensors.items():
            owner, name = key.split("/", 1)
            parts.setdefault(owner, {})[name] = value.clone()  # lets go of the file, which will be replaced
        self.model.load_state_dict(parts["model"])
        moments = {int(owner): part for owner, part in parts.items() if owner.isdigit()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})
        for parameter, state in self.optimizer.state.items():
            for name in state.keys() - {"step"}:  # fused kernels assume the parameter's own memory layout
                state[name] = torch.empty_like(parameter).copy_(state[name])
        device = self.rng.device
        if device.type in parts["rng"]:  # another kind of device has another kind of generator
            self.rng.set_state(parts["rng"][device.type])
        with safe_open(self.path, "pt") as file:
            notes = {name: json.loads(value) for name, value in file.metadata().items()}
        for owner in ("totals", "observed"):
            notes[owner] = {name: value.to(device) for name, value in parts[owner].items()}
        return Progress(**notes)
