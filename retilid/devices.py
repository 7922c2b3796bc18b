"""Choosing a device, moving models and arrays to it, and the precision and memory handling that suit it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from retilid.config import Config
from retilid.distributed import launched
from retilid.errors import RetilidError
from retilid.threads import in_a_job


def pick_device(name: str = "auto") -> torch.device:
    """The named device; "auto" takes CUDA, or else the CPU. MPS is untried, and must be asked for."""
    present = []
    if torch.cuda.is_available():  # an old driver counts its GPUs but cannot run them
        present += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    present.append("cpu")
    if torch.backends.mps.is_available():
        present.append("mps")
    if name != "auto" and name not in present:
        raise RetilidError(
            f"This machine has no device {name!r}. Set device to auto or {', '.join(present)}."
        )
    device = torch.device(present[0] if name == "auto" else name)
    if device.type == "cuda" and launched() > 1:  # under torchrun, each process takes a GPU of its own
        device = _own_gpu(present)
    return device


def _own_gpu(present: list[str]) -> torch.device:
    if (name := f"cuda:{os.environ.get('LOCAL_RANK', 0)}") not in present:
        raise RetilidError(f"This machine has no {name}. Start one process a GPU, or set device=cpu.")
    torch.cuda.set_device(name)
    return torch.device(name)


def memory_layout(device: torch.device) -> torch.memory_format:
    """Channels last, as convolution kernels want; but on MPS that spoils BatchNorm (pytorch#175189)."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def place[Model: nn.Module](model: Model, device: torch.device) -> Model:
    """Move a model to the device, in the layout that suits it."""
    return model.to(device, memory_format=memory_layout(device))  # type: ignore[call-overload]


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy on the device. Pinned memory lets a CUDA GPU fetch it without making the host wait."""
    tensor = torch.from_numpy(np.array(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16 itself. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def hardware(name: str) -> str:
    """A device in words, to keep beside a timing."""
    if (device := pick_device(name)).type == "cuda":
        return torch.cuda.get_device_name(device)
    processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    kind = "with" if has_bfloat16(device) else "no"
    return f"{processor}, {device.type}, {torch.get_num_threads()} thread(s), {kind} bfloat16"


def mixed_precision(device: torch.device, config: Config) -> torch.autocast:
    """The context for a network's forward pass in training. Views and losses stay outside it."""
    return torch.autocast(device.type, torch.bfloat16, config.precision == "auto" and has_bfloat16(device))


def cudnn_settings(autotune: bool) -> AbstractContextManager[None]:
    """Make float32 convolutions true float32, not TF32. Autotuning pays when one shape repeats many times."""
    return torch.backends.cudnn.flags(enabled=True, benchmark=autotune, allow_tf32=False)


@contextmanager
def reusing_memory(device: torch.device) -> Iterator[None]:
    """Keep freed memory for the next step, and hand it back at the end.

    glibc returns every large tensor to the kernel, and faulting the pages in again takes a third of a
    training step on the CPU. The setting is the whole process's, so jobs leave it to whoever started them.
    """
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or in_a_job():
        yield
        return
    libc = ctypes.CDLL(None)

    def keep(size: int) -> None:
        libc.mallopt(-3, size // 2)  # M_MMAP_THRESHOLD
        libc.mallopt(-1, size)  # M_TRIM_THRESHOLD

    keep(2**31 - 1)
    try:
        yield
    finally:
        keep(2**26)  # where glibc's own tuning settles
        libc.malloc_trim(0)
