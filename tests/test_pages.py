"""Viewers' pages, and scans that are upside down or run round a circle."""

import numpy as np
import pytest
from PIL import Image
from samples import fundus
from viewer import infrared, page, random_page

import retilid
from retilid import summary
from retilid.data.appearance import screen
from retilid.data.pages import bscan, find_bscan
from retilid.data.retina import remove_wedges


def grey(picture):
    return np.asarray(picture.convert("L"))


@pytest.mark.parametrize("side", ["left", "right", "top", "bottom", ""])
@pytest.mark.parametrize("size", [0.5, 1, 1.5])
@pytest.mark.parametrize("paper", [0, 255])
def test_the_scan_is_found_where_it_was_pasted(scans, side, size, paper):
    sheet, corners = page(scans.read(0), infrared(np.random.default_rng(0)), side, size, paper=paper)
    rows, columns = find_bscan(grey(sheet))
    left, top, right, bottom = corners
    np.testing.assert_allclose([columns.start, columns.stop], [left, right], atol=6)
    # Black paper above and below cannot be told from a scan's own dark rows, and does no harm.
    assert rows.start <= top + 12 and rows.stop >= bottom - 12
    outside = grey(sheet).copy()
    outside[top:bottom, left:right] = 0
    assert outside[rows, columns].max() == 0


@pytest.mark.parametrize("paper", [0, 210])
def test_white_wedges_neither_hide_the_panel_nor_stay_in_the_scan(scans, paper):
    scan = np.pad(scans.read(0), ((0, 30), (0, 7)), constant_values=255)
    scan[-40:, 100:200] = 255  # an arc, which reaches a corner only through the rows below it
    sheet, _ = page(scan, infrared(np.random.default_rng(0)), "right", 0.4, paper=paper)
    found = bscan(grey(sheet))
    assert found.shape[1] <= scan.shape[1] and remove_wedges(found)[-45:].max() < 240


def test_clean_scans_and_photographs_stay_whole(scans):
    pictures = [*map(scans.read, range(len(scans))), grey(Image.fromarray(fundus()))]
    pictures += [np.pad(pictures[0], 40), np.pad(pictures[1], ((0, 0), (80, 80)), constant_values=255)]
    pictures += [np.ascontiguousarray(picture.T) for picture in pictures[:10]]
    assert not scans.table["page"].any()
    assert all(bscan(picture).shape == picture.shape for picture in pictures)


def test_pages_are_trained_on_and_predicted_as_their_scans(run, scans, tmp_path):
    rows = np.arange(0, len(scans), 3)
    for row in rows:
        random_page(scans.read(row), np.random.default_rng(row))[0].save(tmp_path / f"{row:02}.png")
    bare, paged = scans.images(run.config)[rows], retilid.load_scans(tmp_path)
    likeness = [
        np.corrcoef(a.ravel(), b.ravel())[0, 1] for a, b in zip(bare, paged.images(run.config), strict=True)
    ]
    assert np.median(likeness) > 0.9 and min(likeness) > 0.7
    np.testing.assert_array_equal(run.prepare(tmp_path), paged.images(run.config))
    assert "24 picture(s) are a viewer's pages" in repr(paged)
    assert "viewer's pages" in " ".join(summary.predicted(run, run.predict(tmp_path), "scan"))


def test_a_heat_map_lies_over_the_scan_in_its_page(run, scans, tmp_path):
    sheet, (left, top, right, bottom) = page(scans.read(0), infrared(np.random.default_rng(0)), paper=255)
    sheet.save(tmp_path / "page.png")
    bare = run.explain(scans.paths[0])
    paged = run.explain(tmp_path / "page.png", bare.label)
    assert paged.heat.shape == paged.scan.shape == grey(sheet).shape
    assert not paged.heat[:, :left].any() and not paged.heat[bottom:].any()
    assert np.corrcoef(paged.heat[top:bottom, left:right].ravel(), bare.heat.ravel())[0, 1] > 0.9


def circle(scan):
    """One A-scan swept round a tilted circle, under a dozen vessels."""
    turn = np.linspace(0, 2 * np.pi, 768, endpoint=False)
    profile = scan[:, 40:50].mean(1)
    swept = np.stack([np.roll(profile, round(20 * np.cos(angle))) for angle in turn], 1)
    return (swept * np.where((np.arange(768) + 30) % 64 < 6, 0.6, 1)).astype(np.uint8)


def test_turned_and_circular_scans_are_flagged(scans):
    assert scans.table["flag"].eq("").all()
    flags = [screen(scans.read(row)[::-1]) for row in range(len(scans))]
    assert flags.count("upside_down") >= 0.95 * len(flags)
    assert screen(circle(scans.read(0))) == "circular"
    assert screen(circle(scans.read(0))[:, :400]) == ""


def test_such_scans_have_no_say_in_a_folder_s_answer(run, scans, tmp_path):
    for name, picture in {"a": scans.read(0), "b": scans.read(30)[::-1], "c": circle(scans.read(60))}.items():
        Image.fromarray(picture).save(tmp_path / f"{name}.png")
    each, pooled = run.predict(tmp_path), run.predict(tmp_path, "folder")
    assert each["flag"].tolist() == ["", "upside_down", "circular"]
    np.testing.assert_allclose(pooled.filter(regex="^p_"), each.filter(regex="^p_")[:1])
