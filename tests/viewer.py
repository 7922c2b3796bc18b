"""Simulated pages of a scanner's viewer: a B-scan, a fundus panel and captions."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from samples import fundus
from scipy import ndimage


def infrared(rng):
    """A simulated infrared view, which fills its square."""
    disc = np.asarray(Image.fromarray(fundus()).convert("L"))[70:330, 70:330]
    mottling = ndimage.gaussian_filter(rng.normal(0, 60, disc.shape), 3) + rng.normal(0, 3, disc.shape)
    return (disc + mottling).clip(0, 255).astype(np.uint8)


def page(scan, panel, side="left", size=1.0, gap=0, paper=0, footer=0.2, header=0.0, lines=1):
    """The page, and the scan's (left, top, right, bottom) in it. Sizes are shares of the scan's height."""
    height, width = scan.shape
    edge = round(size * height) if side else 0
    top, reach = round(header * height), edge + gap
    x, y = reach if side == "left" else 0, top + (reach if side == "top" else 0)
    if side in ("top", "bottom"):
        shape, corner = (max(width, edge), height + reach), (0, top if side == "top" else y + height + gap)
    else:
        shape, corner = (width + reach, max(height, edge)), (0 if side == "left" else width + gap, top)
    sheet = Image.new("RGB", (shape[0], top + shape[1] + round(footer * height)), (paper,) * 3)
    sheet.paste(Image.fromarray(scan), (x, y))
    if side:
        picture = Image.fromarray(panel).convert("RGB").resize((edge, edge))
        for level in np.linspace(0.15, 0.85, lines + 2)[1:-1] * edge:
            ImageDraw.Draw(picture).line([0.15 * edge, level, 0.85 * edge, level], "lime", 1 + (lines == 1))
        sheet.paste(picture, corner)
    pen, ink = ImageDraw.Draw(sheet), "black" if paper > 127 else "white"
    small, large = (ImageFont.load_default(max(height // share, 8)) for share in (30, 20))
    if footer:
        level = top + shape[1] + 0.2 * footer * height
        pen.text((10, level), "01/02/2020, OS\nIR&OCT 30 ART (9) Q: 31", ink, small)
        pen.text((shape[0] - 0.4 * height, level), "SIMULATED\nVIEWER", ink, large)
    if header:
        pen.text((10, 0.2 * top), "Patient: simulated    Examination: macula", ink, small)
    return sheet, (x, y, x + width, y + height)


def random_page(scan, rng, panels=()):
    panel = [infrared(rng), fundus(), *panels][rng.integers(2 + len(panels))]
    side = rng.choice(["left", "right", "top", "bottom", ""], p=[0.45, 0.35, 0.06, 0.06, 0.08])
    return page(
        scan,
        (panel * rng.uniform(0.6, 1.2)).clip(0, 255).astype(np.uint8),
        side,
        size=rng.choice([1, 1, 1, 0.4, 0.7, 1.5]),
        gap=int(rng.choice([0, 0, 4, 20])),
        paper=int(rng.choice([0, 0, 255, 255, 60, 210])),
        footer=rng.choice([0, 0.2, 0.2, 0.3]) if side else 0.2,
        header=rng.choice([0, 0, 0, 0.08]),
        lines=rng.choice([0, 1, 1, 25]),
    )
