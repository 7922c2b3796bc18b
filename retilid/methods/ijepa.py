"""I-JEPA (Assran et al., 2023): from part of a scan, predict a slower network's features of hidden blocks.

Departures: it is trained as the other methods are. The official code freezes the position embedding, and
spares biases and norms from weight decay.
"""

from copy import deepcopy

import numpy as np
import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Generator, Tensor, nn

from retilid.augment import Policy, random_views
from retilid.config import Config
from retilid.devices import mixed_precision, upload
from retilid.distributed import own_rows, processes
from retilid.methods.base import Clock, Method
from retilid.methods.encoders import Encoder, pick, positions

BLOCKS = 4
MOMENTUM = 0.996  # of the target encoder at the start; it rises to 1


def _blocks(grid: tuple[int, int], share: float, aspect: float) -> np.ndarray:
    """Every place for a block of about this share of the grid, as masks (places, patches)."""
    rows, columns = grid
    height = int(np.clip(round(rows * np.sqrt(share * aspect)), 1, rows))
    width = int(np.clip(round(share * rows * columns / height), 1, columns))
    down = np.tri(rows - height + 1, rows, height - 1) - np.tri(rows - height + 1, rows, -1)
    across = np.tri(columns - width + 1, columns, width - 1) - np.tri(columns - width + 1, columns, -1)
    return np.kron(down, across) > 0


def draw_masks(count: int, grid: tuple[int, int], rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Patch numbers of the context, (count, c), and of the target blocks, (count, BLOCKS, t).

    The targets spare one patch of each scan, so there is always a context and nothing is drawn twice.
    """
    hidden = _blocks(grid, rng.uniform(0.15, 0.2), rng.uniform(0.75, 1.5))
    shown = _blocks(grid, rng.uniform(0.85, 1), 1)
    spared = rng.choice(np.flatnonzero(~hidden.all(0)), count)
    targets = hidden[(rng.random((count, BLOCKS, len(hidden))) - hidden.T[spared, None]).argmax(2)]
    context = shown[rng.integers(len(shown), size=count)] & ~targets.any(1)
    context[np.arange(count), spared] = True
    kept = (rng.random(context.shape) - context).argsort(1)[:, : context.sum(1).min()]  # as many for each
    return kept, targets.nonzero()[2].reshape(count, BLOCKS, -1)


class IJEPA(Method):
    places: Tensor

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__(encoder, config)
        self.target = deepcopy(encoder).requires_grad_(False)
        narrow, depth = encoder.width // 2, len(encoder.backbone.blocks) // 2
        self.narrowing, self.blank = nn.Linear(encoder.width, narrow), nn.Parameter(torch.zeros(narrow))
        self.predictor = nn.Sequential(*(Block(narrow, max(narrow // 32, 1)) for _ in range(depth)))
        self.widening = nn.Sequential(nn.LayerNorm(narrow), nn.Linear(narrow, encoder.width))
        self.register_buffer("places", positions(encoder.grid, narrow))

    @torch.no_grad()
    def follow(self, clock: Clock) -> None:
        """Move the target encoder a little towards what the last step made of the encoder."""
        share = (1 - MOMENTUM) * (1 - clock.epochs / self.config.epochs)
        for slow, quick in zip(self.target.parameters(), self.encoder.parameters(), strict=True):
            slow.lerp_(quick, share)

    def predict(self, seen: Tensor, context: Tensor, targets: Tensor) -> Tensor:
        """Each block on its own, from the context's features: (n, c, d) -> (n, BLOCKS, t, d)."""
        known = (self.narrowing(seen) + self.places[context]).repeat_interleave(BLOCKS, 0)
        asked = (self.blank + self.places[targets]).flatten(0, 1)
        answers = self.predictor(torch.cat([known, asked], 1))[:, known.shape[1] :]
        return self.widening(answers).unflatten(0, (-1, BLOCKS))

    def forward(self, scans: Tensor, rng: Generator, clock: Clock) -> tuple[Tensor, Tensor]:
        self.follow(clock)
        x = random_views(scans, self.shape, Policy(self.config.crop_scale), rng)
        # Drawn on the host, which has to know their sizes.
        host_rng = np.random.default_rng([self.config.seed, clock.steps])
        masks = draw_masks(len(x) * processes(), self.encoder.grid, host_rng)
        context, targets = (upload(mask[own_rows()], x.device) for mask in masks)
        with mixed_precision(x.device, self.config):
            whole = F.layer_norm(self.target.tokens(x).float(), [self.encoder.width])
            seen = self.encoder.tokens(x, keep=context)
            guesses = self.predict(seen, context, targets).flatten(1, 2)
        loss = F.smooth_l1_loss(guesses.float(), pick(whole, targets.flatten(1)))
        return loss, seen.mean(1, dtype=torch.float32)
