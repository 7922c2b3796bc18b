"""Random views of a whole batch at once, on the batch's device, with each view's parameters its own.

Scans come in as (n, H, W) uint8 and views leave as (n, 1, height, width) floats from 0 to 1.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from retilid.config import Config
from retilid.distributed import own_rows, processes

BLUR_RADIUS = 6  # three times the largest sigma


@dataclass(frozen=True)
class Policy:
    """Every policy also flips half of its views from left to right."""

    crop_scale: float = 1.0  # the least share of the area that a crop keeps
    rotation: float = 0.0  # degrees, either way
    jitter: float = 0.0  # brightness and contrast factors lie within this of 1
    blur: float = 0.0  # the chance of a Gaussian blur, with sigma from 0.1 to 2
    noise: float = 0.0  # the largest deviation of Gaussian noise
    curl: bool = False
    gamma: float = 0.0  # the logarithm of the grey curve's exponent lies within this of 0
    speckle: float = 0.0  # the largest deviation of speckle, as a share of the brightness


POLICIES = {
    "simclr": Policy(jitter=0.4, blur=0.5),  # Table 2; hue, saturation and random grey leave grey as it is
    "oct": Policy(rotation=5, jitter=0.4, noise=0.06),  # section 3.2, which gives no strengths
}


def pretraining_policy(config: Config) -> Policy:
    return replace(POLICIES[config.augment], crop_scale=config.crop_scale)


def _draw(sampler: Callable[..., Tensor], shape: tuple[int, ...], rng: Generator) -> Tensor:
    """Drawn for the whole batch, so that a scan's views do not depend on how many processes share it."""
    return sampler((shape[0] * processes(), *shape[1:]), generator=rng, device=rng.device)[own_rows()]


def uniform(low: float, high: float, shape: tuple[int, ...], rng: Generator) -> Tensor:
    return _draw(torch.rand, shape, rng) * (high - low) + low


def draw_crops(n: int, scale: float, rng: Generator) -> tuple[Tensor, Tensor]:
    """Sizes and centres, each (n, 2) as (x, y), in a scan that spans -1 to 1.

    As torchvision's RandomResizedCrop: the first of ten tries that fits, or else the whole scan. The
    aspect ratio, 3/4 to 4/3, is relative to the scan's own, so that it suits a wide band too.
    """
    area = uniform(scale, 1, (n, 10), rng)
    ratio = uniform(math.log(3 / 4), math.log(4 / 3), (n, 10), rng).exp()
    tries = F.pad(torch.stack([area * ratio, area / ratio], 2).sqrt(), (0, 0, 0, 1), value=1)  # (n, 11, 2)
    first = (tries <= 1).all(2).int().argmax(1)
    size = tries.take_along_dim(first[:, None, None], 1)[:, 0]
    return size, (1 - size) * uniform(-1, 1, (n, 2), rng)


def _centres(pixels: int, device: torch.device) -> Tensor:
    return torch.linspace(1 / pixels - 1, 1 - 1 / pixels, pixels, device=device)


def _warp(x: Tensor, shape: tuple[int, int], policy: Policy, rng: Generator) -> Tensor:
    """Crop, flip, rotate and resize in one resampling."""
    n, (height, width) = len(x), shape
    size, centre = draw_crops(n, policy.crop_scale, rng)
    flip = torch.where(uniform(0, 1, (n,), rng) < 0.5, -1.0, 1.0)
    angle = uniform(-policy.rotation, policy.rotation, (n,), rng).deg2rad()
    cos, sin = angle.cos(), angle.sin()
    turn = torch.stack([flip * cos, -sin * height / width, flip * sin * width / height, cos], 1)
    turn = (size[:, :, None] * turn.view(n, 2, 2))[:, None, None]  # (n, 1, 1, 2, 2)
    across, down = _centres(width, x.device)[:, None], _centres(height, x.device)[:, None, None]
    grid = (turn[..., 0] * across + centre[:, None, None]) + turn[..., 1] * down  # (n, height, width, 2)
    return F.grid_sample(x, grid, padding_mode="reflection", align_corners=False)


def jitter(x: Tensor, strength: float, rng: Generator) -> Tensor:
    """Brightness and contrast in a random order, clamped after each as in torchvision's ColorJitter."""
    brightness, contrast = (uniform(1 - strength, 1 + strength, (len(x), 1, 1, 1), rng) for _ in range(2))
    brightness_first = uniform(0, 1, (len(x), 1, 1, 1), rng) < 0.5
    x = (x * torch.where(brightness_first, brightness, 1)).clamp_(0, 1)
    x = x.mean((2, 3), keepdim=True).lerp(x, contrast).clamp_(0, 1)
    return x.mul_(torch.where(brightness_first, 1, brightness)).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur with one sigma a view: each view is a group of a separable convolution."""
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=x.device)
    kernels = (-0.5 * (offsets / sigma[:, None]) ** 2).softmax(1)
    kernels = F.threshold(kernels, 1e-9, 0)  # denormal weights slow a CPU many times over
    x = F.pad(x.transpose(0, 1), [BLUR_RADIUS] * 4, mode="reflect")
    x = F.conv2d(x, kernels[:, None, None, :], groups=len(sigma))
    return F.conv2d(x, kernels[:, None, :, None], groups=len(sigma)).transpose(0, 1)


def curl(x: Tensor, rng: Generator) -> Tensor:
    """Slide the columns of half of the views, most at the sides, where a wide scan defeats flattening."""
    n, _, height, width = x.shape
    across, down = _centres(width, x.device), _centres(height, x.device)[:, None]
    bowl, left, right, toss = uniform(-1, 1, (n, 4, 1, 1), rng).unbind(1)
    slide = (0.15 * bowl * across**2 + 0.6 * torch.where(across < 0, left, right) * across**8) * (toss > 0)
    return F.grid_sample(
        x, torch.stack([across.expand(n, height, width), down + slide], 3), align_corners=False
    )


def speckle(x: Tensor, strength: float, rng: Generator) -> Tensor:
    """Noise that grows with brightness, of a random grain and strength, in two views of three."""
    n, _, height, width = x.shape
    coarse, fine = (_draw(torch.randn, (n, 1, height * k // 3, width * k // 3), rng) for k in (2, 3))
    grain = F.interpolate(coarse, (height, width), mode="bilinear").lerp_(
        fine, uniform(0, 0.7, (n, 1, 1, 1), rng)
    )
    grain *= 1.6 * strength * uniform(-0.5, 1, (n, 1, 1, 1), rng).relu()  # 1.6 undoes the averaging above
    return x.addcmul(grain, x + 0.15).clamp_(0, 1)  # the dark vitreous has some too


def random_views(scans: Tensor, shape: tuple[int, int], policy: Policy, rng: Generator) -> Tensor:
    """One random view of each scan. `rng` lives on the scans' device."""
    n = len(scans)
    x = _warp(scans[:, None] / 255, shape, policy, rng)
    if policy.jitter:
        x = jitter(x, policy.jitter, rng)
    if policy.blur:
        x = blur(x, torch.where(uniform(0, 1, (n,), rng) < policy.blur, uniform(0.1, 2, (n,), rng), 1e-3))
    if policy.noise:
        noise = _draw(torch.randn, x.shape, rng)
        x = x.addcmul_(noise, uniform(0, policy.noise, (n, 1, 1, 1), rng)).clamp_(0, 1)
    if policy.curl:
        x = curl(x, rng)
    if policy.gamma:
        x = x.clamp_min(1e-4) ** uniform(-policy.gamma, policy.gamma, (n, 1, 1, 1), rng).exp()
    return speckle(x, policy.speckle, rng) if policy.speckle else x


def margins(shape: tuple[int, ...], config: Config) -> tuple[int, int]:
    """The rows and columns that `plain_views` cuts from each side of a scan of this shape."""
    share = (1 - config.centre_crop) / 2
    return int(shape[-2] * share), int(shape[-1] * share)


def plain_views(scans: Tensor, config: Config) -> Tensor:
    """The fixed view for evaluation: the scan's centre (section 4.2.3), by default all of it."""
    top, left = margins(scans.shape, config)
    centre = scans[:, None, top : scans.shape[1] - top, left : scans.shape[2] - left]
    return F.interpolate(centre / 255, (config.height, config.width), mode="bilinear")
