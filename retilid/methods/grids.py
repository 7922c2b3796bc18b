"""The grid of features inside a network, which Grad-CAM reads, whatever layout the network keeps it in."""

import math
from collections import defaultdict
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

LEAST_ROWS = 6  # fewer cannot show where in the retina's band the evidence lies


class AsGrid(nn.Module):
    """Tokens (n, patches, d) as a convolutional network would give them, (n, d, rows, columns)."""

    def __init__(self, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mT.unflatten(2, self.grid)


class Tap(nn.Module):
    """Sends a layer's output through `grid` as (n, d, rows, columns), and back into the network unchanged."""

    def __init__(self, layer: nn.Module, cells: tuple[int, int], channels_last: bool) -> None:
        super().__init__()
        self.cells, self.channels_last, self.grid = cells, channels_last, nn.Identity()
        layer.register_forward_hook(self.reroute)

    def reroute(self, layer: nn.Module, inputs: object, x: Tensor) -> Tensor:
        if x.ndim == 3:  # class and register tokens come first
            count = math.prod(self.cells)
            if x.shape[1] < count:  # I-JEPA shows the network some patches only
                return x
            others, patches = x[:, :-count], x[:, -count:]
            return torch.cat([others, self.grid(patches.mT.unflatten(2, self.cells)).flatten(2).mT], 1)
        if self.channels_last:
            return self.grid(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.grid(x)


def gradcam_stage(backbone: Any, height: int) -> dict[str, Any]:
    """timm's note on the last stage, or on the one before it.

    That is for a last stage with too few rows, and for a ViT, whose last block's patches never reach its
    class token.
    """
    before, last = backbone.feature_info[-2], backbone.feature_info[-1]
    enough_rows = height >= LEAST_ROWS * last["reduction"]
    return last if enough_rows and last["reduction"] > before["reduction"] else before


def output_shapes(backbone: nn.Module, x: Tensor) -> dict[str, torch.Size]:
    """What each layer gives for `x`, in the order of work. Layers that are used twice are left out."""
    shapes = defaultdict(list)
    names = {layer: name for name, layer in backbone.named_modules()}

    def note(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            shapes[names[layer]].append(output.shape)

    with ExitStack() as hooks, torch.no_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(note))
        backbone.eval()(x)
    backbone.train()
    return {name: found[0] for name, found in shapes.items() if len(found) == 1}


def find_tap(backbone: Any, shapes: dict[str, torch.Size], height: int, width: int) -> Tap:
    """On the stage for Grad-CAM. Not every stage gives a grid, or has the name that timm says.

    Then it is on the last layer with an output of the stage's shape, inside the stage if there is one. A
    network that has none is tapped at its first grid.
    """
    stage = gradcam_stage(backbone, height)
    channels = stage["num_chs"]
    cells = math.ceil(height / stage["reduction"]), math.ceil(width / stage["reduction"])
    counts = math.prod(cells), math.prod(cells) + getattr(backbone, "num_prefix_tokens", 0)
    inside = [name for name in shapes if name.startswith(f"{stage['module']}.")]
    for name in [stage["module"], *reversed(inside), *reversed(shapes)]:
        shape, named = shapes.get(name, ())[1:], name == stage["module"]
        if len(shape) == 2 and shape[0] in counts and shape[1] == channels:
            return Tap(backbone.get_submodule(name), cells, channels_last=True)
        if len(shape) == 3 and shape[0] == channels and (named or shape[1:] == cells):
            return Tap(backbone.get_submodule(name), cells, channels_last=False)
        if len(shape) == 3 and shape[2] == channels and (named or shape[:2] == cells):
            return Tap(backbone.get_submodule(name), cells, channels_last=True)
    first = next(name for name, shape in shapes.items() if len(shape) == 4)
    return Tap(backbone.get_submodule(first), cells, channels_last=False)
