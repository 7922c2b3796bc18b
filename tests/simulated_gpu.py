"""A GPU for machines that have none: it computes on the CPU, and refuses what a real one refuses.

Memory that was sent to it is remembered, and so is whatever is computed from that memory. Such a tensor
reports the GPU as its device, so the code under test takes its GPU branches, backward passes included.
"""

import inspect
from contextlib import contextmanager
from unittest.mock import patch
from weakref import WeakSet

import torch
import torch._dynamo  # optimisers import it late, and it must not take note of the stand-ins below
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
MAY_CROSS = {"copy_", "_has_compatible_shallow_copy_type", "__set__"}  # the last is `parameter.data = ...`


def tensors_in(values):
    """Plain ones. Those that torch traces an export with hold no memory."""
    return [leaf for leaf in tree_leaves(values) if type(leaf) in (Tensor, nn.Parameter)]


class Generator(torch.Generator):
    device = CPU

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.device = torch.device(device)
        return generator

    def __init__(self, device="cpu"):
        super().__init__()


class SimulatedGPU(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.device, self.memory, self.pinned = torch.device(kind), WeakSet(), WeakSet()
        self.used = set()  # the names of the operations that ran on it

    def holds(self, tensor):
        return tensor.untyped_storage() in self.memory

    def is_named(self, device):
        return device is not None and torch.device(device).type == self.device.type

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            name = function.__self__.__name__
        inputs = tensors_in((args, kwargs))
        on_gpu = any(self.holds(tensor) for tensor in inputs)

        if on_gpu and name in ("device", "is_cpu", "is_cuda"):
            return {"device": self.device, "is_cpu": False, "is_cuda": self.device.type == "cuda"}[name]
        if on_gpu and name in ("numpy", "__array__"):
            raise TypeError("A tensor on the GPU cannot become an array.")
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name == "pin_memory":
            copy = args[0].clone()
            self.pinned.add(copy.untyped_storage())
            return copy
        if name in ("to", "cpu") and tensors_in(args[0]):
            return self.move(args[0], *([CPU] if name == "cpu" else args[1:]), **kwargs)

        self.check_together(name, args, inputs)
        if kwargs.get("device") is not None:
            on_gpu = self.is_named(kwargs["device"])
            kwargs["device"] = CPU if on_gpu else kwargs["device"]
        if kwargs.get("generator") and self.is_named(kwargs["generator"].device) != on_gpu:
            raise RuntimeError(f"{name} mixes devices: its generator is on another.")
        result = function(*args, **kwargs)
        if on_gpu and name != "copy_":
            self.used.add(name)
            self.memory.update(tensor.untyped_storage() for tensor in tensors_in(result))
        return result

    def check_together(self, name, args, inputs):
        """As in torch, a scalar on the CPU goes with anything, and the CPU may index the GPU's tensors."""
        if name in MAY_CROSS or (name in ("__getitem__", "__setitem__") and inputs and self.holds(inputs[0])):
            return
        if len({self.holds(tensor) for tensor in inputs if tensor.ndim or self.holds(tensor)}) > 1:
            raise RuntimeError(f"{name} mixes devices.")

    def move(self, tensor, *args, **kwargs):
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        if args and isinstance(args[0], Tensor):
            to_gpu = self.holds(args[0])
        else:
            to_gpu = self.is_named(device) if device else self.holds(tensor)
        crosses = to_gpu != self.holds(tensor)
        if crosses and non_blocking and tensor.untyped_storage() not in self.pinned:
            raise RuntimeError("Memory that is not pinned may be gone before it is copied.")
        moved = tensor.to(dtype or tensor.dtype, copy=crosses, memory_format=layout or torch.preserve_format)
        if to_gpu:
            self.memory.add(moved.untyped_storage())
        return moved


@contextmanager
def simulated_gpu(kind="cuda"):
    """A machine whose one GPU is of this kind, "cuda" or "mps", and has no bfloat16."""

    def is_available(asked):
        """torch itself is told the truth, or it would look for a driver."""
        return lambda: (
            asked == kind and inspect.currentframe().f_back.f_globals["__name__"].startswith("retilid")
        )

    with (
        patch("torch.backends.mps.is_available", is_available("mps")),
        patch("torch.Generator", Generator),
        patch.multiple(
            torch.cuda,
            is_available=is_available("cuda"),
            device_count=lambda: 1,
            get_device_capability=lambda *_: (7, 0),
            mem_get_info=lambda *_: (2**30, 2**30),
        ),
        SimulatedGPU(kind) as gpu,
    ):
        yield gpu
