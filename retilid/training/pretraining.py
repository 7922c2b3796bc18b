"""Pre-training: a self-supervised method's loss, less beta times the LID term (Eq. 11)."""

import math
from collections import deque

import torch
from torch import Generator, Tensor

from retilid.config import Config
from retilid.geometry.estimators import effective_rank
from retilid.geometry.regularizer import LIDRegularizer
from retilid.methods import METHODS
from retilid.methods.encoders import Encoder, starting_encoder
from retilid.training.loop import Objective, Recipe

RANK_ROWS = 512  # an epoch's effective rank is that of its last so many features


class Pretraining(Objective):
    """The encoder at its start, the method around it, and the LID term. `config.seed` sets all weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.method = METHODS[config.method](starting_encoder(config), config)
        self.regularizer, self.beta = LIDRegularizer(config.k, config.form, config.queue_size), config.beta
        self.recent: deque[Tensor] = deque(maxlen=math.ceil(RANK_ROWS / (2 * config.batch_size)))
        self.lids: list[Tensor] = []

    @property
    def encoder(self) -> Encoder:
        return self.method.encoder

    def forward(self, scans: Tensor, positions: Tensor, rng: Generator) -> dict[str, Tensor]:
        ssl_loss, y = self.method(scans, rng)
        lid_term = self.regularizer(y if self.beta else y.detach())  # at beta 0 it only keeps the record
        self.recent.append(y.detach())
        self.lids.append(self.regularizer.lids)
        return {"ssl_loss": ssl_loss, "lid_term": lid_term, "loss": ssl_loss - self.beta * lid_term}

    def summarise_epoch(self) -> dict[str, float]:
        lids, features = torch.cat(self.lids), torch.cat(list(self.recent))
        self.lids.clear()
        self.recent.clear()
        return {
            "lid": float(lids.log().mean().exp()),
            "lid_below_1": float((lids < 1).float().mean()),
            "effective_rank": effective_rank(features),
        }


def pretraining_recipe(config: Config) -> Recipe:
    return Recipe(
        name="Pre-training",
        epochs=config.epochs,
        batch_size=config.batch_size,
        optimizer=config.optimizer,
        lr=config.lr,
        weight_decay=config.weight_decay,
        warmup=config.warmup,
        seed=config.seed,
        remedy="a lower base_lr or beta",
    )
