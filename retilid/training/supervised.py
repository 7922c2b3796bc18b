"""Training with labels, from a pre-trained encoder: fine-tuning, and the paper's linear protocol."""

import math
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from retilid.augment import POLICIES, Policy, random_views
from retilid.config import Config
from retilid.devices import mixed_precision
from retilid.methods.encoders import Classifier, Encoder
from retilid.training.feed import Feed
from retilid.training.loop import Objective, Recipe, train

FINETUNE_POLICIES = {  # a smaller crop could lose the lesion
    "oct": replace(POLICIES["oct"], crop_scale=0.7),
    "scanners": replace(POLICIES["oct"], crop_scale=0.55, curl=True, gamma=0.4, speckle=0.4),
}
LINEAR_POLICY = Policy(crop_scale=0.08)  # section 4.2.3, with RandomResizedCrop's default scale


class Supervised(Objective):
    """Cross-entropy on a copy of the encoder. A `balance` of 1 gives each class the same total weight,
    and one of 0 each scan.
    """

    labels: Tensor
    class_weights: Tensor

    def __init__(
        self, encoder: Encoder, labels: np.ndarray, config: Config, *, frozen: bool, balance: float
    ) -> None:
        super().__init__()
        counts = np.bincount(labels)
        self.classifier = Classifier(deepcopy(encoder).requires_grad_(not frozen), len(counts))
        self.config, self.frozen = config, frozen
        self.register_buffer("labels", torch.tensor(labels, dtype=torch.long))
        weights = (counts.mean() / counts) ** balance
        self.register_buffer("class_weights", torch.tensor(weights, dtype=torch.float32))

    @property
    def steady(self) -> bool:
        return True

    def forward(self, scans: Tensor, positions: Tensor, rng: Generator) -> dict[str, Tensor]:
        encoder = self.classifier.encoder.train(not self.frozen)  # frozen includes BatchNorm's statistics
        policy = LINEAR_POLICY if self.frozen else FINETUNE_POLICIES[self.config.finetune_augment]
        shape = self.config.height, self.config.width
        features = []
        for part in scans.split(128):  # bounds the memory of Table 3's batch of 1,024
            views = random_views(part, shape, policy, rng)
            with mixed_precision(scans.device, self.config):
                features.append(encoder(views))
        labels = self.labels[positions]
        losses = F.cross_entropy(self.classifier.head(torch.cat(features)), labels, reduction="none")
        return {"loss": (losses * self.class_weights[labels]).mean()}


def linear_recipe(config: Config) -> Recipe:
    """Table 3 and section 4.2.3."""
    return Recipe(
        name="Linear evaluation",
        epochs=config.linear_epochs,
        batch_size=1024,
        optimizer="nesterov",
        lr=0.3,
        weight_decay=1e-4,
        seed=config.seed,
        remedy="more epochs of pre-training",
    )


def finetune_recipe(config: Config, scans: int) -> Recipe:
    """`finetune_epochs`, or more where a small set would get fewer than `finetune_steps` steps."""
    recipe = Recipe(
        name="Fine-tuning",
        epochs=config.finetune_epochs,
        batch_size=32,
        optimizer="adamw",
        lr=config.finetune_lr,
        weight_decay=0.05,
        warmup=0.1,
        seed=config.seed,
        remedy="a lower finetune_lr",
        cuda_graph=config.cuda_graph,
    )
    needed = math.ceil(config.finetune_steps / recipe.steps_per_epoch(scans))
    return replace(recipe, epochs=max(recipe.epochs, needed))


def train_classifier(
    encoder: Encoder,
    feed: Feed,
    labels: np.ndarray,
    config: Config,
    balance: float,
    checkpoint: Path | None = None,
) -> Classifier:
    """Run `config.classifier`, "linear" or "finetune", on class numbers. `encoder` is left as it is."""
    frozen = config.classifier == "linear"
    objective = Supervised(encoder, labels, config, frozen=frozen, balance=balance)
    recipe = linear_recipe(config) if frozen else finetune_recipe(config, len(feed))
    name = f"{recipe.name} ({checkpoint.stem})" if checkpoint else recipe.name
    train(objective, feed, replace(recipe, name=name), checkpoint)
    return objective.classifier
