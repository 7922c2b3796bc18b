import numpy as np
import pytest

import retilid
from retilid.data.formats import read_scan
from retilid.data.phantoms import lesion_mask
from retilid.data.retina import Band, prepare, remove_wedges, resize

SHAPE = (110, 256)


def drawn(tilt=0, bowl=0, bump=0):
    """A retina 70 pixels thick, whose bright floor is a known curve with a bump in its middle."""
    x, depth = np.linspace(-1, 1, 512), np.arange(496)[:, None]
    floor = 290 + tilt * x - bowl * x**2 - bump * np.exp(-((x / 0.15) ** 2))
    scan = 15 + 90 * ((depth > floor - 70) & (depth < floor)) + 110 * (abs(depth - floor + 4) < 4)
    return (scan + np.random.default_rng(0).integers(20, size=scan.shape)).astype(np.uint8)


@pytest.mark.parametrize(("tilt", "bowl"), [(0, 0), (80, 0), (-50, 70), (0, 120)])
def test_tilt_and_curve_are_removed(tilt, bowl):
    floor = prepare(drawn(tilt, bowl), SHAPE, True)[0].argmax(0)
    assert np.ptp(np.percentile(floor, [2, 98])) <= 5 and 75 < np.median(floor) < 90


def test_a_lesion_keeps_its_height():
    flat, band = prepare(drawn(40, 40, bump=35), SHAPE, True)
    floor = flat.argmax(0)
    lift = (np.median(floor) - np.median(floor[124:132])) / SHAPE[0] * band.height * 496
    assert lift == pytest.approx(35, abs=5)


def test_a_dim_floor_under_a_bright_swollen_roof_stays_in_the_band():
    x, depth = np.linspace(-1, 1, 512), np.arange(496)[:, None]
    roof = 240 - 90 * np.exp(-((x / 0.7) ** 2))
    scan = 15 + 30 * ((depth > roof) & (depth < 300)) + 120 * (abs(depth - roof - 12) < 12)
    scan = (scan + 70 * (abs(depth - 296) < 4)).astype(np.uint8)
    inside = prepare(scan, SHAPE, True)[1].paste(np.ones(SHAPE), scan.shape) > 0.5
    assert inside[scan > 15].all()


def test_close_crops_sizes_and_wedges_give_the_same_band():
    scan = drawn(20, 20, bump=20)
    wedged = np.where(np.arange(496)[:, None] < np.linspace(90, -20, 512), 255, scan).astype(np.uint8)
    rows = []
    for variant in (scan, scan[150:340], resize(scan[150:340], (320, 1100)), wedged, scan // 2):
        flat, _ = prepare(variant, SHAPE, True)
        rows.append([np.median((flat > 60).argmax(0)), np.median(flat.argmax(0))])  # surface and floor
    assert np.ptp(rows, axis=0).max() <= 3


def test_saturated_tissue_is_no_wedge():
    scan = drawn()
    scan[280:290] = scan[:20, :200] = 255
    cleaned = remove_wedges(scan)
    assert not cleaned[:20, :200].any() and np.array_equal(cleaned[30:], scan[30:])


def test_the_band_holds_the_phantoms_lesions(scans):
    for path in scans.paths:
        _, band = prepare(scan := read_scan(path), SHAPE, True)
        assert (band.paste(np.ones(SHAPE), scan.shape)[lesion_mask(path)] > 0.5).all(), path.name


def test_paste_undoes_cut():
    band, scan = Band((0.3, 0.15, -0.1), 0.4), np.zeros((300, 400), np.uint8)
    scan[150:160, 320:330] = 255
    back = band.paste(band.cut(scan, SHAPE), scan.shape)
    assert np.argwhere(back > 128).mean(0) == pytest.approx([154.5, 324.5], abs=0.6)


@pytest.mark.parametrize("shape", [(1, 1), (28, 28), (3, 900), (600, 2)])
@pytest.mark.parametrize("fill", [0, 90, 255, None])
def test_scans_without_a_retina_do_not_crash(shape, fill):
    scan = np.random.default_rng(0).integers(256, size=shape) if fill is None else np.full(shape, fill)
    with np.errstate(invalid="raise", divide="raise"):
        flat, _ = prepare(scan.astype(np.uint8), SHAPE, True)
    assert (flat.shape, flat.dtype) == (SHAPE, np.uint8)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_bright_line_at_the_lower_edge_is_not_the_retina(rows):
    clean = drawn(0, 0) // 3
    ruled = np.pad(clean[:-rows], ((0, rows), (0, 0)), constant_values=235)
    flat, expected = (prepare(scan, SHAPE, True, retilid.Config().frame)[0] for scan in (ruled, clean))
    np.testing.assert_allclose(flat, expected, atol=12)
    assert np.abs(prepare(ruled, SHAPE, True, 0)[0] - expected.astype(float)).mean() > 10  # as in format 3
