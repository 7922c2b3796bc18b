"""The networks that turn a view into features, and the classifier built on one."""

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from retilid.config import Config
from retilid.devices import memory_layout
from retilid.errors import RetilidError
from retilid.recipes import IMAGENET_TAGS, VITS, method_entry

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
    grey = {"in_chans": 1, "num_classes": 0}
    if config.encoder not in VITS:
        return {"model_name": config.encoder, "zero_init_last": False} | grey
    name, shape = method_entry(config.method).vit or "vit_base_patch16_224", [config.height, config.width]
    size = dict(zip(["patch_size", "embed_dim", "depth", "num_heads"], VITS[config.encoder], strict=True))
    pooling = {"class_token": False, "global_pool": "avg", "fc_norm": False}
    return {"model_name": name, "img_size": shape} | grey | size | pooling


def positions(grid: tuple[int, int], width: int) -> Tensor:
    """Sines and cosines that tell the patches of a grid apart, (patches, width)."""
    from timm.layers import build_sincos2d_pos_embed

    return build_sincos2d_pos_embed(list(grid), width)


def pick(tokens: Tensor, numbers: Tensor) -> Tensor:
    """Each scan's tokens of these numbers: (n, patches, d) and (n, m) -> (n, m, d)."""
    return tokens.take_along_dim(numbers[:, :, None], 1)


class AsGrid(nn.Module):
    """Tokens (n, patches, d) as a convolutional network would give them, (n, d, rows, columns)."""

    def __init__(self, grid: tuple[int, int]) -> None:
        super().__init__()
        self.grid = grid

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mT.unflatten(2, self.grid)


class Encoder(nn.Module):
    """Views (n, 1, height, width), from 0 to 1, to float32 features (n, `width`)."""

    backbone: Any

    def __init__(self, config: Config, **loading: object) -> None:
        super().__init__()
        if config.encoder == "tiny":
            self.backbone = Tiny()
        else:
            import timm

            self.backbone = timm.create_model(**timm_arguments(config), **loading)
        self.width: int = self.backbone.num_features
        self.as_grid: nn.Module = nn.Identity()
        if config.encoder in VITS:
            self.grid: tuple[int, int] = self.backbone.patch_embed.grid_size
            self.as_grid = AsGrid(self.grid)
            self.backbone.pos_embed.data[0] = positions(self.grid, self.width)

    def forward(self, views: Tensor) -> Tensor:
        x = ((views - MEAN) / STD).to(memory_format=memory_layout(views.device))
        grid = self.as_grid(self.backbone.forward_features(x))
        # Averaged in float32, because bfloat16 would round away the small distances that LID reads.
        return grid.permute(0, 2, 3, 1).mean((1, 2), dtype=torch.float32)

    def tokens(self, views: Tensor, keep: Tensor | None = None, mask: Tensor | None = None) -> Tensor:
        """A ViT's features of every patch, or of those in `keep` alone. `mask` is added to its attention."""
        x = self.backbone.patch_embed((views - MEAN) / STD) + self.backbone.pos_embed
        x = x if keep is None else pick(x, keep)
        for block in self.backbone.blocks:
            x = block(x, attn_mask=mask)
        return self.backbone.norm(x)

    def gradcam_layer(self, height: int) -> nn.Module:
        """The last stage; or a deep network's one before, if the last has too few rows to show the band."""
        if isinstance(self.as_grid, AsGrid):
            return self.as_grid
        if isinstance(self.backbone, Tiny):
            return self.backbone[-1]
        return self.backbone.get_submodule(
            self.backbone.feature_info[-1 if height >= 6 * 32 else -2]["module"]
        )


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


def starting_encoder(config: Config) -> Encoder:
    """The encoder before pre-training. Random weights come from torch's global generator."""
    if config.weights == "random":
        return Encoder(config)
    if config.weights == "imagenet":
        try:
            return Encoder(config, pretrained=True, pretrained_cfg=IMAGENET_TAGS[config.encoder])
        except Exception as error:  # the hub's client raises many unrelated types
            raise RetilidError(
                f"Cannot download the ImageNet weights of {config.encoder} ({type(error).__name__}). "
                "Set weights=random for a random start, or weights=FILE for a local timm .safetensors file."
            ) from error
    file = Path(config.weights).expanduser()
    if not file.is_file():
        raise RetilidError(f"weights must be imagenet, random or a file, and there is no file {file}.")
    encoder = Encoder(config)
    try:  # strictly: timm's own loader would leave missing layers random without a word
        first, head = (encoder.backbone.pretrained_cfg[name] for name in ("first_conv", "classifier"))
        state = {name: value for name, value in load_file(file).items() if not name.startswith(f"{head}.")}
        state[f"{first}.weight"] = state[f"{first}.weight"].sum(1, keepdim=True)  # grey feeds every colour
        encoder.backbone.load_state_dict(state)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise RetilidError(f"{file} does not hold timm weights for {config.encoder}. Check both.") from error
    return encoder
