"""AIMv2 (Fini et al., 2024), adapted to scans without captions: predict each patch from those before it."""

import torch
import torch.nn.functional as F
from timm.layers import RmsNorm, SwiGLU
from timm.models.vision_transformer import Block
from torch import Generator, Tensor, nn

from retilid.augment import Policy, random_views, uniform
from retilid.config import Config
from retilid.devices import mixed_precision
from retilid.methods.base import Clock, Method
from retilid.methods.encoders import Encoder, positions

LEAST_VARIANCE = 0.05**2  # the vitreous is nearly flat, and standardising would make a target of its noise


def standardised_patches(x: Tensor, side: int) -> Tensor:
    """(n, 1, height, width) -> (n, patches, side * side), in reading order."""
    patches = F.unfold(x, side, stride=side).mT
    variance, mean = torch.var_mean(patches, 2, keepdim=True)
    return (patches - mean) / variance.clamp_min(LEAST_VARIANCE).sqrt()


class AIM(Method):
    places: Tensor

    def __init__(self, encoder: Encoder, config: Config) -> None:
        super().__init__(encoder, config)
        heads, depth = encoder.width // 48, len(encoder.backbone.blocks) // 2
        width = 32 * heads  # two thirds of the encoder's
        self.side = encoder.backbone.patch_embed.patch_size[0]
        self.narrowing = nn.Linear(encoder.width, width)
        parts = {"act_layer": nn.SiLU, "norm_layer": RmsNorm, "mlp_layer": SwiGLU}
        self.decoder = nn.ModuleList(Block(width, heads, 2.75, **parts) for _ in range(depth))
        self.pixels = nn.Sequential(RmsNorm(width), nn.Linear(width, self.side**2))
        self.register_buffer("places", positions(encoder.grid, width))

    def predict(self, x: Tensor, prefix: Tensor) -> tuple[Tensor, Tensor]:
        """Guesses, of which number t is for patch t + 1, and the encoder's tokens.

        `prefix` (n, patches) marks the opening patches, which the encoder may read in any order.
        """
        causal = x.new_full((len(self.places), len(self.places)), -torch.inf).triu(1)
        with mixed_precision(x.device, self.config):
            tokens = self.encoder.tokens(x, mask=torch.where(prefix[:, None, None], 0, causal))
            hidden = self.narrowing(tokens) + self.places
            for block in self.decoder:
                hidden = block(hidden, attn_mask=causal)
            return self.pixels(hidden).float(), tokens

    def forward(self, scans: Tensor, rng: Generator, clock: Clock) -> tuple[Tensor, Tensor]:
        x = random_views(scans, self.shape, Policy(self.config.crop_scale), rng)
        count = len(self.places)
        lengths = uniform(1, count, (len(x), 1), rng).floor().clamp_max(count - 1)
        prefix = torch.arange(count, device=x.device) < lengths
        guesses, tokens = self.predict(x, prefix)
        errors = (guesses[:, :-1] - standardised_patches(x, self.side)[:, 1:]).square().mean(2)
        loss = (errors * ~prefix[:, 1:]).sum(1, keepdim=True) / (count - lengths)
        return loss.mean(), tokens.mean(1, dtype=torch.float32)
