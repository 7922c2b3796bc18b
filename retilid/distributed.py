"""Pre-training across processes, as torchrun starts them. With one process, nothing here does anything.

The processes divide one batch by rows: process r of w has rows r, r + w, r + 2w and so on.
"""

import atexit
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn

PATIENCE = timedelta(days=1)  # the others wait while the first process reads and prepares every scan

_processes = ContextVar("processes", default=1)


def launched() -> int:
    """How many processes were started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def is_leader() -> bool:
    """The first process alone writes to the run folder, evaluates and prints."""
    return launched() == 1 or int(os.environ["RANK"]) == 0


def processes() -> int:
    """How many share the current batch."""
    return _processes.get()


@contextmanager
def together(device: torch.device) -> Iterator[None]:
    """Wait for the other processes, and share every batch with them inside this context."""
    if launched() > 1:
        if not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
            atexit.register(dist.destroy_process_group)
        dist.barrier()
    token = _processes.set(launched())
    try:
        yield
    finally:
        _processes.reset(token)


def own_rows() -> slice:
    return slice(dist.get_rank(), None, processes()) if processes() > 1 else slice(None)


def gather(rows: Tensor) -> Tensor:
    """The whole batch from this process's rows, with gradient for those alone."""
    if (count := processes()) == 1:
        return rows
    own = rows.float().clone(memory_format=torch.contiguous_format)
    parts = [torch.empty_like(own) for _ in range(count)]
    dist.all_gather(parts, own.detach())
    if own.requires_grad:  # each process finds one part of the gradient, and DDP averages where a sum is due
        own.register_hook(lambda gradient: gradient * count)
    parts[dist.get_rank()] = own
    return torch.stack(parts, 1).flatten(0, 1)


def with_sync_batchnorm(model: nn.Module) -> nn.Module:
    """By timm's converter. torch's own drops the ReLU that timm keeps inside a RegNet's BatchNorm layers."""
    from timm.layers import convert_sync_batchnorm

    return convert_sync_batchnorm(model)


def replicated(model: nn.Module, device: torch.device) -> nn.Module:
    """The model with its gradients averaged across processes and, on CUDA, its BatchNorm synchronised."""
    if processes() == 1:
        return model
    if device.type == "cuda":
        model = with_sync_batchnorm(model)
    resting = any(getattr(part, "alternates", False) for part in model.modules())
    return nn.parallel.DistributedDataParallel(model, find_unused_parameters=resting)
