"""The networks that turn a view into features, and the classifier built on one."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from retilid.architectures import BUILT_IN, VITS, architecture, check_fit, timm_record
from retilid.config import Config
from retilid.devices import memory_layout
from retilid.errors import RetilidError
from retilid.methods.grids import AsGrid, find_tap, gradcam_stage, output_shapes
from retilid.recipes import method_entry

MEAN, STD = 0.449, 0.226  # ImageNet's, averaged over its colours; never fitted to the user's scans


class Tiny(nn.Sequential):
    """Five convolutions that pre-train in a minute on a laptop. It answers to timm's names."""

    num_features = 128

    def __init__(self) -> None:
        super().__init__()
        for (inputs, outputs), stride in zip(
            pairwise([1, 16, 32, 64, 64, 128]), [2, 2, 1, 2, 1], strict=True
        ):
            convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
            self.append(nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)))

    def forward_features(self, x: Tensor) -> Tensor:
        return self(x)


def timm_arguments(config: Config) -> dict[str, Any]:
    """What `timm.create_model` needs to build the encoder's backbone."""
    shape, patch_vit = [config.height, config.width], method_entry(config.method).vit
    mean_of_patches = {"global_pool": "avg", "fc_norm": False}
    if config.encoder not in BUILT_IN:
        arguments: dict[str, Any] = {"model_name": config.encoder, "num_classes": 0}
        if timm_record(config.encoder).fixed_input_size and not architecture(config.encoder).only_size:
            arguments["img_size"] = shape
        if patch_vit:  # such a method does not train the class token to sum up a scan
            arguments |= mean_of_patches
        return arguments
    grey = {"in_chans": 1, "num_classes": 0}
    if config.encoder not in VITS:
        return {"model_name": config.encoder, "zero_init_last": False} | grey
    size = dict(zip(["patch_size", "embed_dim", "depth", "num_heads"], VITS[config.encoder], strict=True))
    vit = {"model_name": patch_vit or "vit_base_patch16_224", "img_size": shape, "class_token": False}
    return vit | grey | size | mean_of_patches


def positions(grid: tuple[int, int], width: int) -> Tensor:
    """Sines and cosines that tell the patches of a grid apart, (patches, width)."""
    from timm.layers import build_sincos2d_pos_embed

    return build_sincos2d_pos_embed(list(grid), width)


def pick(tokens: Tensor, numbers: Tensor) -> Tensor:
    """Each scan's tokens of these numbers: (n, patches, d) and (n, m) -> (n, m, d)."""
    return tokens.take_along_dim(numbers[:, :, None], 1)


class Encoder(nn.Module):
    """Views (n, 1, height, width), from 0 to 1, to float32 features (n, `width`).

    A built-in network takes grey, and its features are the mean of its last grid. Any other is used as timm
    has it, with its own colours, normalisation and pooling.
    """

    backbone: Any
    mean: Any
    std: Any
    width: int

    def __init__(self, config: Config, **loading: object) -> None:
        super().__init__()
        check_fit(config.encoder, config.height, config.width, config.patch_method)
        if config.encoder == "tiny":
            self.backbone = Tiny()
        else:
            import timm

            self.backbone = timm.create_model(**timm_arguments(config), **loading)
            for layer in self.backbone.modules():  # autocast would hand it bfloat16, at which torch warns
                if isinstance(layer, timm.layers.RmsNorm):
                    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        self.built_in = config.encoder in BUILT_IN
        if self.built_in:
            self._set_up_built_in(config)
        else:
            self._set_up_timm(config)

    def _set_up_built_in(self, config: Config) -> None:
        self.mean, self.std, self.width = MEAN, STD, self.backbone.num_features
        self.as_grid: nn.Module = nn.Identity()
        if config.encoder in VITS:
            self.as_grid = AsGrid(self.grid)
            self.backbone.pos_embed.data[0] = positions(self.grid, self.width)

    def _set_up_timm(self, config: Config) -> None:
        from timm.layers import DropPath

        for name in ("mean", "std"):  # saved with the weights, which they belong to
            by_colour = torch.tensor(self.backbone.pretrained_cfg[name], dtype=torch.float32)
            self.register_buffer(name, by_colour[:, None, None])
        for layer in self.backbone.modules():  # they draw from a generator that no checkpoint holds
            if isinstance(layer, DropPath):
                layer.drop_prob = 0.0
            elif isinstance(layer, nn.Dropout):
                layer.p = 0.0
        if getattr(self.backbone, "drop_rate", 0):
            self.backbone.drop_rate = 0.0
        try:
            shapes = output_shapes(self.backbone, torch.zeros(1, len(self.mean), config.height, config.width))
        except (AssertionError, RuntimeError, ValueError) as error:
            height, width = timm_record(config.encoder).input_size[1:]
            raise RetilidError(
                f"{config.encoder} cannot take views of {config.height} x {config.width}. "
                f"It was made for height={height} and width={width}."
            ) from error
        self.width = shapes[""][1]  # the backbone itself has the empty name
        self.tap = find_tap(self.backbone, shapes, config.height, config.width)

    @property
    def grid(self) -> tuple[int, int]:
        """A ViT's rows and columns of patches."""
        return self.backbone.patch_embed.grid_size

    def forward(self, views: Tensor) -> Tensor:
        x = ((views - self.mean) / self.std).to(memory_format=memory_layout(views.device))
        found = self.backbone.forward_features(x)
        # Pooled in float32, because bfloat16 would round away the small distances that LID reads.
        if self.built_in:
            return self.as_grid(found).permute(0, 2, 3, 1).mean((1, 2), dtype=torch.float32)
        found = found.float() if isinstance(found, Tensor) else [branch.float() for branch in found]
        with torch.autocast(views.device.type, enabled=False):
            return self.backbone.forward_head(found)

    def tokens(self, views: Tensor, keep: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """A ViT's features of every patch, or of those in `keep` alone. `mask` is added to its attention.

        Class and register tokens take part, and are left out of the answer.
        """
        vit, extra = self.backbone, self.backbone.num_prefix_tokens
        x = vit.norm_pre(vit._pos_embed(vit.patch_embed((views - self.mean) / self.std)))
        if keep is not None:
            x = torch.cat([x[:, :extra], pick(x[:, extra:], keep)], 1)
        if mask is not None:  # they may read no patch, or hidden ones would show through them
            mask = F.pad(F.pad(mask, (0, 0, extra, 0), value=-torch.inf), (extra, 0))
        for block in vit.blocks:
            x = block(x, attn_mask=mask)
        return vit.norm(x[:, extra:])

    def gradcam_layer(self, height: int) -> nn.Module:
        """The layer that Grad-CAM reads. It gives (n, channels, rows, columns)."""
        if not self.built_in:
            return self.tap.grid
        if isinstance(self.as_grid, AsGrid):
            return self.as_grid
        if isinstance(self.backbone, Tiny):
            return self.backbone[-1]
        return self.backbone.get_submodule(gradcam_stage(self.backbone, height)["module"])


class Classifier(nn.Module):
    """Views to one logit a class."""

    def __init__(self, encoder: Encoder, classes: int) -> None:
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(encoder.width, classes)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, views: Tensor) -> Tensor:
        return self.head(self.encoder(views))

    def from_features(self, features: np.ndarray) -> np.ndarray:
        """The logits of features that its own encoder gave."""
        weight, bias = (parameter.detach().cpu().numpy() for parameter in self.head.parameters())
        return features @ weight.T + bias
