"""The networks that turn a view into features, and the classifier built on one."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from retilid.config import Config
from retilid.errors import RetilidError

MEAN, STD = 0.449, 0.226  # ImageNet's, averaged over its colours; never fitted to the user's scans
IMAGENET_TAGS = {"resnet18": "tv_in1k", "resnet50": "tv_in1k", "seresnet50": "a1_in1k"}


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


class Encoder(nn.Module):
    """Views (n, 1, height, width), from 0 to 1, to float32 features (n, `width`)."""

    def __init__(self, name: str, **loading: object) -> None:
        super().__init__()
        if name == "tiny":
            self.backbone = Tiny()
        else:
            import timm

            self.backbone = timm.create_model(
                name, in_chans=1, num_classes=0, zero_init_last=False, **loading
            )
        self.width = self.backbone.num_features

    def forward(self, views: Tensor) -> Tensor:
        grid = self.backbone.forward_features(((views - MEAN) / STD).to(memory_format=torch.channels_last))
        # Averaged in float32, because bfloat16 would round away the small distances that LID reads.
        return grid.permute(0, 2, 3, 1).mean((1, 2), dtype=torch.float32)

    def gradcam_layer(self, height: int) -> nn.Module:
        """The last stage; or the one before, if the last has under six rows and so blurs the whole band."""
        if isinstance(self.backbone, Tiny):
            return self.backbone[-1]
        return self.backbone.get_submodule("layer4" if height >= 6 * 32 else "layer3")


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
        return Encoder(config.encoder)
    if config.weights == "imagenet":
        try:
            return Encoder(config.encoder, pretrained=True, pretrained_cfg=IMAGENET_TAGS[config.encoder])
        except Exception as error:  # the hub's client raises many unrelated types
            raise RetilidError(
                f"Cannot download the ImageNet weights of {config.encoder} ({type(error).__name__}). "
                "Set weights=random for a random start, or weights=FILE for a local timm .safetensors file."
            ) from error
    file = Path(config.weights).expanduser()
    if not file.is_file():
        raise RetilidError(f"weights must be imagenet, random or a file, and there is no file {file}.")
    encoder = Encoder(config.encoder)
    try:  # strictly: timm's own loader would leave missing layers random without a word
        state = {name: value for name, value in load_file(file).items() if not name.startswith("fc.")}
        state["conv1.weight"] = state["conv1.weight"].sum(1, keepdim=True)  # grey feeds every colour alike
        encoder.backbone.load_state_dict(state)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise RetilidError(f"{file} does not hold timm weights for {config.encoder}. Check both.") from error
    return encoder
