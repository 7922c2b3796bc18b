"""Weights and training state on disk: safetensors, written atomically, with nothing pickled."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.optim import Optimizer

from retilid.errors import RetilidError
from retilid.files import atomic

History = list[dict[str, float]]


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    with atomic(path) as partial:
        partial.write_bytes(
            save({name: value.cpu().contiguous() for name, value in tensors.items()}, metadata)
        )


def save_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer, history: History) -> None:
    """Random state is not saved, because each epoch seeds its own."""
    tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    save_tensors(tensors, path, {"history": json.dumps(history)})


def load_checkpoint(path: Path, model: nn.Module, optimizer: Optimizer) -> History:
    """Restore both in place, and return the history of the finished epochs."""
    parts: dict[str, dict[str, Tensor]] = {}
    try:
        tensors = load_file(path)
    except SafetensorError as error:
        raise RetilidError(f"{path} is damaged. Delete it, and training starts again.") from error
    for key, value in tensors.items():
        owner, name = key.split("/", 1)
        parts.setdefault(owner, {})[name] = value.clone()  # lets go of the file, which will be replaced
    model.load_state_dict(parts.pop("model"))
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {int(i): part for i, part in parts.items()}})
    for parameter, state in optimizer.state.items():
        for name in state.keys() - {"step"}:  # fused kernels assume the parameter's own memory layout
            state[name] = torch.empty_like(parameter).copy_(state[name])
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["history"])
