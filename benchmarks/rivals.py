"""What people would use instead of RetiLID, each written as well as we know how, on the files as they are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from retilid.architectures import IMAGENET_TAGS
from retilid.augment import random_views
from retilid.config import Config
from retilid.devices import has_bfloat16, pick_device
from retilid.training.supervised import FINETUNE_POLICIES

SHAPE = (128, 256)  # of a view
DEVICE = pick_device()
MEAN, STD = (torch.tensor(x)[:, None, None] for x in (IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD))


def _read(paths: Sequence[Path], shape: tuple[int, int]) -> Tensor:
    pictures = [
        Image.open(path).convert("L").resize(shape[::-1], Image.Resampling.BILINEAR) for path in paths
    ]
    return torch.from_numpy(np.stack(pictures)).to(DEVICE)


def _in_colour(views: Tensor) -> Tensor:
    return ((views - MEAN.to(DEVICE)) / STD.to(DEVICE)).contiguous(memory_format=torch.channels_last)


def _mixed(on: bool = True) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, on and has_bfloat16(DEVICE))


def _rate(peak: float, done: float) -> float:
    return peak * min(0.1 + done / 0.1, 1) * (1 + math.cos(math.pi * done)) / 2


@torch.no_grad()
def outputs(model: nn.Module, paths: Sequence[Path], shape: tuple[int, int] = SHAPE) -> np.ndarray:
    model.eval()
    batches = _read(paths, shape)[:, None].split(32)
    return np.concatenate([model(_in_colour(batch / 255)).cpu().numpy() for batch in batches])


def fine_tuned(paths: Sequence[Path], labels: np.ndarray, seed: int) -> nn.Module:
    """An ImageNet ResNet-18 with the classes weighted evenly, for 20 epochs and at least 200 steps."""
    torch.manual_seed(seed)
    counts = torch.tensor(labels).bincount()
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=len(counts))
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    scans, rng = _read(paths, (146, 292)), torch.Generator(DEVICE).manual_seed(seed)
    targets, weights = torch.tensor(labels, device=DEVICE), (len(labels) / counts).to(DEVICE)
    steps = max(20 * len(paths) // 32, 200)
    order = torch.cat([torch.randperm(len(paths)) for _ in range(32 * steps // len(paths) + 1)])
    for step, rows in enumerate(order.to(DEVICE).split(32)[:steps]):
        optimizer.param_groups[0]["lr"] = _rate(3e-4, step / steps)
        views = _in_colour(random_views(scans[rows], SHAPE, FINETUNE_POLICIES["oct"], rng))
        with _mixed():
            logits = model(views)
        F.cross_entropy(logits.float(), targets[rows], weights).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def dinov2_features(paths: Sequence[Path]) -> np.ndarray:
    """Of a frozen DINOv2-small, on views of 224 pixels."""
    model = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224)
    return outputs(model.to(DEVICE), paths, (224, 224))


@dataclass
class Pictures(Dataset):
    """Files as lightly's own data set reads them."""

    paths: Sequence[Path]
    transform: SimCLRTransform

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, row: int) -> list[Tensor]:
        return self.transform(Image.open(self.paths[row]).convert("RGB"))


@dataclass
class Lightly:
    """lightly's SimCLR example with the network and rates of a Config. Its documentation has 8 workers.

    `tuned` adds channels-last memory, a fused optimiser, and bfloat16 where the hardware has it.
    """

    paths: Sequence[Path]
    config: Config
    side: int
    tuned: bool
    workers: int

    def __post_init__(self) -> None:
        config = self.config
        torch.manual_seed(config.seed)
        self.layout = torch.channels_last if self.tuned else torch.contiguous_format
        name = f"{config.encoder}.{IMAGENET_TAGS[config.encoder]}"
        self.backbone = timm.create_model(name, pretrained=config.weights == "imagenet", num_classes=0)
        head = SimCLRProjectionHead(self.backbone.num_features, config.projector_width, 128)
        self.model = nn.Sequential(self.backbone, head).to(DEVICE, memory_format=self.layout)
        options = {"weight_decay": config.weight_decay, "fused": self.tuned or None}
        self.optimizer = (
            torch.optim.AdamW(self.model.parameters(), config.lr, **options)
            if config.optimizer == "adamw"
            else torch.optim.SGD(self.model.parameters(), config.lr, 0.9, **options)
        )

    def steps(self) -> Iterator[None]:
        """Takes a step at each turn, without end."""
        transform = SimCLRTransform(self.side, min_scale=self.config.crop_scale)
        loader = DataLoader(
            Pictures(self.paths, transform),
            self.config.batch_size,
            shuffle=True,
            drop_last=True,
            num_workers=self.workers,
            persistent_workers=self.tuned and self.workers > 0,
            pin_memory=self.tuned and DEVICE.type == "cuda",
        )
        criterion = NTXentLoss(self.config.temperature)
        for views in chain.from_iterable(repeat(loader)):
            self.model.train()
            with _mixed(self.tuned):
                first, second = (
                    self.model(x.to(DEVICE, memory_format=self.layout, non_blocking=True)) for x in views
                )
            criterion(first.float(), second.float()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            yield

    def train(self, count: int) -> None:
        """So many steps, under a cosine schedule."""
        steps = self.steps()
        for step in range(count):
            self.optimizer.param_groups[0]["lr"] = _rate(self.config.lr, step / count)
            next(steps)
