"""The batched views against torchvision's, as distributions: two-sample Kolmogorov-Smirnov tests."""

import pytest
import torch
from scipy.stats import ks_2samp, kstest
from torchvision.transforms import v2

import retilid
from retilid import augment
from retilid.augment import Policy, random_views

N = 1500


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return torch.Generator().manual_seed(1)


def assert_same_distributions(ours, theirs):
    p_values = [ks_2samp(a, b).pvalue for a, b in zip(ours, theirs, strict=True)]
    assert min(p_values) > 0.002, p_values


@pytest.mark.parametrize("scale", [0.08, 0.2, 0.5])
def test_crops(scale, rng):
    size, centre = augment.draw_crops(N, scale, rng)
    boxes = [
        v2.RandomResizedCrop.get_params(torch.empty(1, 999, 999), (scale, 1), (3 / 4, 4 / 3))
        for _ in range(N)
    ]
    top, left, height, width = torch.tensor(boxes).T / 999
    assert_same_distributions([*size.T, *((centre - size + 1) / 2).T], [width, height, left, top])


def test_jitter(rng):
    image = torch.linspace(0, 1, 64).view(1, 8, 8)
    ours = augment.jitter(image.repeat(N, 1, 1, 1), 0.4, rng)
    theirs = torch.stack([v2.ColorJitter(0.4, 0.4, 0.4, 0.2)(image.repeat(3, 1, 1))[:1] for _ in range(N)])
    assert_same_distributions(*([x.mean((1, 2, 3)), x.std((1, 2, 3)), x[:, 0, 6, 0]] for x in (ours, theirs)))


def test_blur_is_exact(rng):
    images, sigmas = torch.rand(3, 1, 20, 30), [0.1, 0.8, 2.0]
    theirs = torch.stack([v2.functional.gaussian_blur(x, 13, s) for x, s in zip(images, sigmas, strict=True)])
    torch.testing.assert_close(augment.blur(images, torch.tensor(sigmas)), theirs)


def landmarks(views):
    """Brightness, contrast, sharpness, and where the light lies."""
    x = views[:, 0]
    rows, columns = x.mean(2), x.mean(1)
    lean = x[:, :16, :16].mean((1, 2)) - x[:, :16, -16:].mean((1, 2))
    return [rows.mean(1), x.std((1, 2)), x.diff().abs().mean((1, 2)), columns[:, 5], rows[:, 5], lean]


def add_noise(x):
    return v2.functional.gaussian_noise(x, sigma=0.06 * float(torch.rand(())))


@pytest.mark.parametrize(
    ("name", "shape", "steps"),
    [
        (
            "simclr",
            (48, 48),
            [v2.ColorJitter(0.4, 0.4), v2.RandomApply([v2.GaussianBlur(13, (0.1, 2))], 0.5)],
        ),
        (
            "oct",
            (48, 48),
            [
                v2.Pad(8, padding_mode="symmetric"),
                v2.RandomRotation(5, v2.InterpolationMode.BILINEAR),
                v2.CenterCrop(48),
                v2.ColorJitter(0.4, 0.4),
                add_noise,
            ],
        ),
    ],
)
def test_whole_policies(name, shape, steps, rng):
    down, across = torch.meshgrid(*[torch.linspace(0, 1, 192)] * 2, indexing="ij")
    scan = (40 + 120 * across + 60 * down + 30 * torch.sin(20 * across) * torch.sin(14 * down)).byte()
    theirs = v2.Compose(
        [v2.RandomResizedCrop(shape, (0.2, 1), antialias=False), v2.RandomHorizontalFlip(), *steps]
    )
    policy = augment.pretraining_policy(retilid.preset("fast", augment=name, crop_scale=0.2))
    ours = random_views(scan.expand(N, -1, -1), shape, policy, rng)
    assert_same_distributions(
        landmarks(ours), landmarks(torch.stack([theirs(scan[None] / 255) for _ in range(N)]))
    )


def test_rotation_is_in_true_degrees_on_a_wide_band(rng):
    ramp = (4 * torch.arange(60)).byte()[:, None].expand(N, 60, 180)
    views = random_views(ramp, (60, 180), Policy(rotation=10), rng)[:, 0]
    slope = (views[:, 25:35, 130].mean(1) - views[:, 25:35, 50].mean(1)) * 255 / 4 / 80
    assert kstest(slope.asin().rad2deg(), "uniform", (-10, 20)).pvalue > 0.002


def test_speckle_grows_with_brightness_and_spares_a_third_of_the_views(rng):
    x = torch.tensor([0.15, 0.45]).repeat_interleave(30).expand(N, 1, 30, 60)
    dark, bright = (part.std((1, 2, 3)) for part in (augment.speckle(x, 0.1, rng) - x).chunk(2, 3))
    assert (bright == 0).float().mean() == pytest.approx(1 / 3, abs=0.05)
    assert bright.mean() / dark.mean() == pytest.approx(2, rel=0.05)
    assert bright.max() / 0.6 == pytest.approx(0.1, rel=0.3)


def test_curl_moves_the_sides_of_half_the_views_and_never_the_fovea(rng):
    ramp = torch.linspace(0, 1, 40)[:, None].expand(N, 1, 40, 101)
    moved = (augment.curl(ramp, rng) - ramp)[:, 0, 20].abs()
    assert moved[:, 50].max() < 1e-5 and moved[:, 0].mean() > 5 * moved[:, 25].mean() > 0
    assert (moved[:, 0] > 1e-5).float().mean() == pytest.approx(0.5, abs=0.05)


def test_plain_views_take_the_papers_centre_crop():
    scans = torch.randint(256, (2, 256, 256), dtype=torch.uint8)
    expected = v2.CenterCrop(224)(scans[:, None] / 255)
    torch.testing.assert_close(augment.plain_views(scans, retilid.preset("paper-tmi")), expected)
