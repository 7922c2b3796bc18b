"""Pre-training: a self-supervised method's loss, less beta times the LID term (Eq. 11)."""

import torch
from torch import Generator, Tensor

from retilid.config import Config
from retilid.distributed import gather
from retilid.geometry.estimators import effective_rank
from retilid.geometry.regularizer import LIDRegularizer
from retilid.methods.encoders import Encoder
from retilid.methods.loading import build_method
from retilid.methods.weights import starting_encoder
from retilid.training.loop import Objective, Recipe

RANK_ROWS = 512  # an epoch's effective rank is that of its last so many features
HISTORY_COLUMNS = [
    "epoch",
    "ssl_loss",
    "lid_term",
    "loss",
    "lid",
    "lid_below_1",
    "effective_rank",
    "lr",
    "seconds",
]


class Pretraining(Objective):
    """The encoder at its start, the method around it, and the LID term. `config.seed` sets all weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            self.method = build_method(starting_encoder(config), config)
        options = {"normalize": config.lid_normalize, "skip_partner": config.lid_skip_partner}
        self.regularizer = LIDRegularizer(config.k, config.form, config.queue_size, **options)
        self.config, self.jobs = config, self.method.jobs

    @property
    def encoder(self) -> Encoder:
        return self.method.encoder

    def forward(self, scans: Tensor, positions: Tensor, rng: Generator) -> dict[str, Tensor]:
        ssl_loss, y = self.method(scans, rng, self.clock)
        y = gather(y)
        beta = self.config.beta if self.clock.epochs >= self.config.lid_delay else 0.0
        lid_term = self.regularizer(y if beta else y.detach())  # at beta 0 it only keeps the record
        self.features = y.detach()
        return {"ssl_loss": ssl_loss, "lid_term": lid_term, "loss": ssl_loss - beta * lid_term}

    @property
    def steady(self) -> bool:
        full = len(self.regularizer.queue) == self.config.queue_size
        return self.method.replayable and full and self.clock.epochs >= self.config.lid_delay

    def observe(self) -> None:
        y, lids, seen = self.features, self.regularizer.lids, self.observed
        sums = torch.stack([lids.log().sum(), (lids < 1).sum(), torch.ones_like(lids).sum()])
        seen["lid_sums"] = seen.get("lid_sums", 0) + sums
        seen["recent"] = torch.cat([y, seen.get("recent", y.new_empty(0))])[:RANK_ROWS]

    def summarise_epoch(self) -> dict[str, float]:
        mean_log, below_1, _ = self.observed["lid_sums"] / self.observed["lid_sums"][2]
        return {
            "lid": float(mean_log.exp()),
            "lid_below_1": float(below_1),
            "effective_rank": effective_rank(self.observed["recent"]),
        }


def pretraining_recipe(config: Config) -> Recipe:
    return Recipe(
        name="Pre-training",
        epochs=config.epochs,
        epoch_scans=config.epoch_scans,
        batch_size=config.batch_size,
        optimizer=config.optimizer,
        lr=config.lr,
        weight_decay=config.weight_decay,
        warmup=config.warmup,
        seed=config.seed,
        remedy="a lower base_lr or beta",
        cuda_graph=config.cuda_graph,
    )
