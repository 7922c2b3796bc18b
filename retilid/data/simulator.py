"""A simulator of macular B-scans: layers of tissue, lesions that displace them, and a scanner's noise.

Depths are in pixels and `x` runs from -1 to 1 across the scan. The sizes and brightnesses were set by eye,
beside real scans. It is a teaching aid, not a physical model.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage

HEIGHT, WIDTH = 224, 288
X = np.linspace(-1, 1, WIDTH, dtype=np.float32)
DEPTH = np.arange(HEIGHT, dtype=np.float32)[:, None]

# From the vitreous down: thickness, brightness, and the share of the thickness that the foveal pit removes.
LAYERS = {
    "nerve fibres": (3.0, 0.80, 1.0),
    "ganglion cells": (6.0, 0.40, 0.95),
    "inner plexiform": (5.0, 0.54, 0.95),
    "inner nuclear": (5.0, 0.29, 0.95),
    "outer plexiform": (4.0, 0.50, 0.85),
    "outer nuclear": (10.0, 0.22, -0.5),
    "limiting membrane": (1.2, 0.42, 0.0),
    "inner segments": (2.0, 0.28, 0.0),
    "ellipsoid zone": (2.0, 0.85, 0.0),
    "outer segments": (2.2, 0.45, -0.4),
    "pigment epithelium": (4.0, 0.95, 0.0),
}
INNER_NUCLEAR, OUTER_NUCLEAR, OUTER_SEGMENTS, RPE = 3, 5, 9, 10


def _bell(x: np.ndarray, power: float = 2) -> np.ndarray:
    """1 at 0, falling to nearly 0. The tails stop at e^-30, as a CPU is very slow with far smaller floats."""
    return np.exp(-np.minimum(np.abs(x) ** power, 30))


def _bump(centre: float, width: float, power: float = 2) -> np.ndarray:
    return _bell((X - centre) / width, power)


def _texture(rng: Generator, grain: tuple[float, ...], shape: tuple[int, ...] = (WIDTH,)) -> np.ndarray:
    """Smooth noise of unit deviation, whose features are about `grain` pixels."""
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), grain, truncate=2.5)
    return noise / noise.std()


def _below(boundary: np.ndarray) -> np.ndarray:
    """1 under a boundary and 0 over it, with a soft edge."""
    return np.clip(DEPTH - boundary.astype(np.float32) + 0.5, 0, 1)


@dataclass(frozen=True)
class Eye:
    """What the scans of one simulated patient share."""

    label: str
    thickness: np.ndarray  # of each layer
    brightness: np.ndarray
    pit_width: float
    bowl: float
    choroid: float
    severity: float  # from 0, barely visible, to 1
    lesion_at: float

    @classmethod
    def draw(cls, label: str, rng: Generator) -> Eye:
        thickness, brightness, _ = np.array(list(LAYERS.values())).T
        return cls(
            label,
            thickness * rng.uniform(0.85, 1.2) * rng.uniform(0.8, 1.2, len(LAYERS)),
            brightness * rng.uniform(0.92, 1.08, len(LAYERS)),
            pit_width=rng.uniform(0.13, 0.22),
            bowl=rng.uniform(-4, 26),
            choroid=rng.uniform(16, 34),
            severity=rng.uniform() ** 1.5,
            lesion_at=rng.uniform(-0.65, 0.65),
        )


class _Section:
    """The tissue under one scan line, stacked upwards from Bruch's membrane."""

    def __init__(self, eye: Eye, rng: Generator) -> None:
        self.eye, self.rng = eye, rng
        fovea = rng.uniform(-0.35, 0.35)
        pit = _bump(fovea, eye.pit_width) * rng.uniform(0.3, 1) ** 0.5  # some lines miss its centre
        rim = 0.9 + rng.uniform(0.1, 0.4) * _bump(fovea, 0.6) + rng.uniform(0.02, 0.13) * _texture(rng, (18,))
        self.layers = eye.thickness[:, None] * (1 - np.outer([layer[2] for layer in LAYERS.values()], pit))
        self.layers[: OUTER_NUCLEAR + 1] *= rim
        self.layers[0] *= 1 + 2.2 * np.maximum(rng.choice([-1, 1]) * (X - fovea), 0)  # towards the disc
        self.bruch = rng.uniform(115, 155) + rng.uniform(-22, 22) * X - eye.bowl * X**2
        self.bruch += rng.uniform(0.5, 3.5) * _texture(rng, (22,))
        self.deposit = np.zeros(WIDTH)  # under the RPE
        self.fluid = np.zeros(WIDTH)  # between the RPE and the photoreceptors
        self.cysts: list[tuple[float, float, float, int]] = []  # centre, half-width, half-height, layer
        self.centre = eye.lesion_at + rng.normal(0, 0.1)
        self.size = float(np.clip(eye.severity + rng.normal(0, 0.12), 0, 1))

    def add_drusen(self) -> None:
        """Small, smooth deposits that lift the RPE and thin the layer above."""
        for _ in range(1 + round(5 * self.size)):
            at, width = (
                np.clip(self.centre + self.rng.normal(0, 0.3), -0.9, 0.9),
                self.rng.uniform(0.03, 0.06),
            )
            height = self.rng.uniform(3, 6 + 6 * self.size)
            self.deposit = np.maximum(self.deposit, height * _bump(at, width, 2.5))
        self.layers[OUTER_NUCLEAR] = np.maximum(self.layers[OUTER_NUCLEAR] - 0.75 * self.deposit, 1.5)
        self.layers[INNER_NUCLEAR] = np.maximum(self.layers[INNER_NUCLEAR] - 0.15 * self.deposit, 0.3)

    def add_membrane(self) -> None:
        """CNV: a wide, ragged mass under the RPE, with fluid at its side."""
        width = 0.09 + 0.16 * self.size
        ragged = np.clip(1 + 0.16 * _texture(self.rng, (4,)), 0.3, None)
        self.deposit = (5 + 14 * self.size) * _bump(self.centre, width, 2.5) * ragged
        side = self.centre + self.rng.choice([-1, 1]) * width
        self.fluid = self.rng.uniform(1.5, 6 + 8 * self.size) * _bump(side, 0.8 * width)
        relief = self.deposit - ndimage.gaussian_filter1d(self.deposit, 12)
        self.layers[OUTER_NUCLEAR] = np.maximum(self.layers[OUTER_NUCLEAR] - relief, 1.5)

    def add_oedema(self) -> None:
        """DME: swollen nuclear layers that hold dark cysts."""
        width = 0.08 + 0.22 * self.size
        swelling = (2 + 18 * self.size) * _bump(self.centre, width)
        self.layers[OUTER_NUCLEAR] += 0.6 * swelling
        self.layers[INNER_NUCLEAR] += 0.4 * swelling
        for layer, step in ((OUTER_NUCLEAR, 0.085), (INNER_NUCLEAR, 0.06)):
            for at in np.arange(self.centre - width, self.centre + width, step):
                if not self.cysts or self.rng.uniform() < 0.7:
                    room = np.interp(at, X, self.layers[layer]) * self.rng.uniform(0.3, 0.55)
                    half_width = step * self.rng.uniform(0.3, 0.5)
                    self.cysts.append((at + self.rng.normal(0, 0.01), half_width, room, layer))

    def reflect(self) -> tuple[np.ndarray, np.ndarray]:
        """How much light each pixel returns, and which pixels are lesion."""
        eye, rng, shape = self.eye, self.rng, (HEIGHT, WIDTH)
        thickness = np.insert(self.layers, RPE, self.fluid, axis=0)
        thickness = np.vstack([thickness, self.deposit])
        brightness = [*np.insert(eye.brightness, RPE, 0.06), 0.42]
        tops = self.bruch - np.cumsum(thickness[::-1], 0)[::-1]
        light = np.zeros(shape, np.float32)
        for top, step in zip(tops, np.diff(brightness, prepend=0), strict=True):
            light += np.float32(step) * _below(top)

        under = (DEPTH - self.bruch).astype(np.float32)
        vessels = np.clip(_texture(rng, (2.2, 3.2), shape) + 0.3, -1.2, 0.8)
        choroid = 0.46 + 0.13 * vessels * np.clip(under / 7, 0, 1) * _bell(under / eye.choroid, 4)
        choroid *= np.exp(-np.maximum(under, 0) / (1.15 * eye.choroid))
        light += _below(self.bruch) * (choroid - light) + 0.12 * _bell(under)

        mask = (tops[-1] < DEPTH) & (under < 0) & (self.deposit > 1.5)
        mask |= (tops[RPE] < DEPTH) & (tops[RPE + 1] > DEPTH) & (self.fluid > 1.5)
        for at, half_width, half_height, layer in self.cysts:
            middle = np.interp(at, X, (tops[layer] + tops[layer + 1]) / 2)
            cyst = ((X - at) / half_width) ** 2 + ((DEPTH - middle) / half_height) ** 2 < 1
            mask |= cyst
            light[cyst] = 0.04

        shade = 0.012 * self.deposit * _below(self.bruch)
        glint, shadow = _bell((DEPTH - tops[1] - 1) / 2.5), _below(tops[2])
        for at in rng.uniform(-1, 1, rng.integers(1, 6)):  # blood vessels glint, and shadow what is beneath
            across = _bump(at, rng.uniform(0.008, 0.018))
            light += 0.3 * across * glint
            shade += rng.uniform(0.2, 0.5) * across * shadow
        return light * (1 - shade), mask


def landmarks(eye: Eye, rng: Generator, column: int) -> dict[str, float]:
    """The depth of the main layers in one column of the scan that `simulate` makes of a normal eye.

    `rng` must be in the state in which `simulate` gets it.
    """
    section = _Section(eye, rng)
    layers, bruch = section.layers[:, column], section.bruch[column]
    middles = dict(zip(LAYERS, bruch - np.cumsum(layers[::-1])[::-1] + layers / 2, strict=True))
    named = ("nerve fibres", "inner nuclear", "outer nuclear", "ellipsoid zone", "pigment epithelium")
    inside = {name: middles[name] for name in named}
    return {"vitreous": middles["nerve fibres"] - 30} | inside | {"choroid": bruch + eye.choroid / 2}


def simulate(eye: Eye, rng: Generator, scanner: Generator | None = None) -> tuple[np.ndarray, np.ndarray]:
    """One simulated B-scan of this eye, (HEIGHT, WIDTH) uint8, and its boolean lesion mask.

    `rng` places the scan line, and also draws the noise unless `scanner` does.
    """
    section = _Section(eye, rng)
    if eye.label != "NORMAL":
        {"DRUSEN": section.add_drusen, "CNV": section.add_membrane, "DME": section.add_oedema}[eye.label]()
    light, mask = section.reflect()

    rng = scanner or rng
    light = ndimage.gaussian_filter(light, (0.6, 0.7))
    light *= rng.uniform(0.65, 1) * (1 + rng.uniform(-0.2, 0.2) * X + 0.05 * _texture(rng, (10,)))
    speckle = 1 + rng.uniform(0.08, 0.16) * _texture(rng, (0.45, 0.6), light.shape)
    floor = rng.uniform(0.03, 0.13) * rng.rayleigh(0.8, light.shape)
    scan = np.hypot(light * speckle, floor) + 0.3 * floor
    if rng.uniform() < 0.5:  # the white wedge that registration leaves
        wedge = rng.uniform(0, 12) + rng.uniform(-14, 14) * X > DEPTH
        scan[wedge[:: rng.choice([-1, 1])]] = 1
    return (scan.clip(0, 1) * 255).round().astype(np.uint8), mask
