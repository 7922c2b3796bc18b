"""What people would use instead of RetiLID, each written as well as we know how, on the files as they are."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from lightly.data import LightlyDataset
from lightly.loss import NTXentLoss
from lightly.models.modules import SimCLRProjectionHead
from lightly.transforms import SimCLRTransform
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from retilid.architectures import IMAGENET_TAGS
from retilid.config import Config
from retilid.devices import has_bfloat16, pick_device

SIDE = 144
DEVICE = pick_device()
NORMALISE = v2.Compose(
    [
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
    ]
)


def _read(paths: Sequence[Path], side: int) -> Tensor:
    pictures = [
        Image.open(path).convert("RGB").resize((side, side), Image.Resampling.BILINEAR) for path in paths
    ]
    return torch.from_numpy(np.stack(pictures)).permute(0, 3, 1, 2)


def _mixed(on: bool = True) -> torch.autocast:
    return torch.autocast(DEVICE.type, torch.bfloat16, on and has_bfloat16(DEVICE))


def _rate(peak: float, done: float) -> float:
    return peak * min(0.1 + done / 0.1, 1) * (1 + math.cos(math.pi * done)) / 2


@torch.no_grad()
def outputs(model: nn.Module, paths: Sequence[Path], side: int = SIDE) -> np.ndarray:
    model.eval()
    batches = (NORMALISE(_read(paths[at : at + 16], side)).to(DEVICE) for at in range(0, len(paths), 16))
    return np.concatenate([model(batch).cpu().numpy() for batch in batches])


def fine_tuned(paths: Sequence[Path], labels: np.ndarray, seed: int, seconds: float = 120) -> nn.Module:
    """An ImageNet ResNet-18, trained on scans held in memory for so many seconds, or for 60 epochs."""
    torch.manual_seed(seed)
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=labels.max() + 1)
    model.to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    view = v2.Compose(
        [v2.RandomResizedCrop(SIDE, (0.7, 1)), v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2), NORMALISE]
    )
    pictures, targets = _read(paths, SIDE + 16), torch.tensor(labels)
    order = torch.cat([torch.randperm(len(paths)) for _ in range(60)]).split(16)  # more steps in the time
    started = time.perf_counter()
    for step, rows in enumerate(order):
        if (done := max((time.perf_counter() - started) / seconds, step / len(order))) >= 1:
            break
        optimizer.param_groups[0]["lr"] = _rate(3e-4, done)
        views = torch.stack([view(picture) for picture in pictures[rows]])
        with _mixed():
            logits = model(views.to(DEVICE, memory_format=torch.channels_last))
        F.cross_entropy(logits.float(), targets[rows].to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def dinov2() -> nn.Module:
    """DINOv2-small, for views of 224 pixels."""
    return timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=224).to(DEVICE)


@dataclass
class Lightly:
    """lightly's SimCLR example with the network and rates of a Config. Its documentation has 8 workers.

    `tuned` adds channels-last memory, a fused optimiser, and bfloat16 where the hardware has it.
    """

    folder: Path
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
            LightlyDataset(str(self.folder), transform),
            self.config.batch_size,
            shuffle=True,
            drop_last=True,
            num_workers=self.workers,
            persistent_workers=self.tuned and self.workers > 0,
            pin_memory=self.tuned and DEVICE.type == "cuda",
        )
        criterion = NTXentLoss(self.config.temperature)
        for views, *_ in chain.from_iterable(repeat(loader)):
            self.model.train()
            with _mixed(self.tuned):
                first, second = (
                    self.model(x.to(DEVICE, memory_format=self.layout, non_blocking=True)) for x in views
                )
            criterion(first.float(), second.float()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            yield

    def train(self, seconds: float, look: Callable[[float], object], looks: int = 5) -> None:
        """A cosine schedule over so many seconds. The clock stops for each `look` at the time so far."""
        steps, spent = self.steps(), 0.0
        for turn in range(1, looks + 1):
            while spent < seconds * turn / looks:
                started = time.perf_counter()
                self.optimizer.param_groups[0]["lr"] = _rate(self.config.lr, spent / seconds)
                next(steps)
                spent += time.perf_counter() - started
            look(spent)
