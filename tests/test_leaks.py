import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from samples import noise, tree
from typer.testing import CliRunner

import retilid
from retilid import summary
from retilid.cli import app
from retilid.data import catalogue
from retilid.data.folds import assign_folds
from retilid.data.groups import find_groups, link
from retilid.data.layouts import places
from retilid.data.patients import identify
from retilid.data.splits import assign_splits

pairs = st.lists(st.tuples(st.sampled_from(["", *"abcd"]), st.sampled_from(["", *"vwxyz"])), min_size=1)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(pairs)
def test_links_are_the_transitive_closure(rows):
    keys = np.array(rows)
    shares = ((keys[:, None] == keys) & (keys != "")).any(2) | np.eye(len(keys), dtype=bool)
    groups = link(*(pd.Series(key) for key in keys.T))
    assert np.array_equal(groups[:, None] == groups, np.linalg.matrix_power(shares, len(keys)))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(pairs)
def test_folds_keep_groups_whole_and_every_class_learnable(rows):
    labels, groups = np.array(rows).T
    folds = assign_folds(labels, groups)
    assert pd.Series(folds).groupby(groups).nunique().max() == 1
    assert all(set(labels[folds != fold]) == set(labels) for fold in range(3))
    assert len(set(labels)) > 1 or len(set(groups)) == 1 or folds.min() == 0


@pytest.fixture
def leaky(scans, tmp_path):
    """A given split in which one patient, and one resized copy under another name and class, cross over."""
    for path, patient in zip(scans.paths, scans.table["patient"].astype(int), strict=True):
        split = "test" if patient <= 4 and path.name != "CNV-1-3.png" else "train"
        (folder := tmp_path / "data" / split / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder)
    Image.open(tmp_path / "data/test/DME/DME-2-1.png").resize((200, 150)).save(
        tmp_path / "data/train/CNV/x.jpg"
    )
    return tmp_path / "data"


@pytest.mark.parametrize(("drop", "fate"), [(True, "left out"), (False, "kept")])
def test_leaks_are_dropped_or_kept_and_always_stated(leaky, quick, tmp_path, drop, fate):
    run = retilid.pretrain(leaky, quick(drop_leaks=drop), tmp_path / "run")
    assert run.split["split"].eq("test").sum() == 11 and run.split["split"].eq("dropped").sum() == 2 * drop
    notes = " ".join(summary.cautions(run))
    assert (
        f"2 training or val scans share a patient, volume or copy with held-out ones, and were {fate}"
        in notes
    )
    assert "unknown for 1 labelled" in notes and "2 scans are copies of each other with different" in notes


def inspect(*words):
    result = CliRunner().invoke(app, ["inspect", *map(str, words)], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in words else result.stdout


def test_inspect_reports_every_finding(leaky):
    (leaky / "train/DME/broken.png").write_text("")
    found = inspect(leaky, "--json")
    assert (found["scans"], found["patients"]) == (74, 24)
    assert found["classes"] == {"CNV": 19, "DME": 19, "DRUSEN": 18, "NORMAL": 18}
    assert found["splits"]["test"]["CNV"] == 2 and found["splits"]["test"]["known patients"] == 4
    assert found["duplicates"] == found["conflicts"] == [["test/DME/DME-2-1.png", "train/CNV/x.jpg"]]
    assert found["leaks"] == ["train/CNV/CNV-1-3.png", "train/CNV/x.jpg"] and len(found["unreadable"]) == 1
    assert (
        found["sizes"] == {"288 x 224": 72, "200 x 150": 1} and not found["size_predicts_label"]["predicts"]
    )
    assert "conflicting labels: 1, such as test/DME/DME-2-1.png and train/CNV/x.jpg" in inspect(leaky)


@pytest.mark.parametrize("telling", [True, False])
def test_inspect_sees_when_size_gives_the_label_away(tmp_path, telling):
    sizes = np.random.default_rng(0).permutation(
        np.arange(80) + 20
    )  # all different, so none can be memorised
    for number, size in enumerate(np.sort(sizes) if telling else sizes):
        (folder := tmp_path / "AB"[number // 40]).mkdir(exist_ok=True)
        Image.fromarray(noise(number, size)).save(folder / f"{number}.png")
    assert inspect(tmp_path, "--json")["size_predicts_label"]["predicts"] == telling


def test_the_catalogue_is_reused_until_a_file_changes_even_in_disguise(tmp_path, monkeypatch):
    tree(tmp_path, "007.bmp", "b.bmp")
    for seed, path in enumerate(sorted(tmp_path.iterdir())):
        Image.fromarray(noise(seed)).save(path)
    monkeypatch.setattr(catalogue, "SETTLED", -1)
    first = retilid.load_scans(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(catalogue, "_survey", None)
        pd.testing.assert_frame_equal(retilid.load_scans(tmp_path).table, first.table)
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        Image.fromarray(noise(9)).save(path)  # the same size, and then the same modification time
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert retilid.load_scans(tmp_path).fingerprint != first.fingerprint


def test_worker_processes_find_what_threads_do(scans, monkeypatch):
    monkeypatch.setattr("retilid.data.parallel.BATCH_BYTES", 2**22)
    monkeypatch.setattr("retilid.data.scans.scans_entry", lambda *_: scans.folder / "none")
    monkeypatch.setattr(catalogue, "SETTLED", 10**9)
    pd.testing.assert_frame_equal(retilid.load_scans(scans.folder).table, scans.table)


def test_failed_exports_link_nobody(tmp_path):
    for patient in (1, 2):
        Image.new("L", (40, 40)).save(tmp_path / f"CNV-{patient}-1.png")
    assert retilid.load_scans(tmp_path).table["group"].tolist() == [0, 1]


def test_a_hundred_thousand_kermany_names_split_by_patient():
    """As in release v3, one patient in seven has scans under two classes."""
    classes, patients = ["CNV", "DME", "DRUSEN", "NORMAL"], np.arange(109_309) % 5420
    labels = [classes[(p + (p % 7 == 0) * (i // 5420 % 2)) % 4] for i, p in enumerate(patients)]
    files = [
        f"{label}/{label}-{p}-{i}.jpeg" for i, (label, p) in enumerate(zip(labels, patients, strict=True))
    ]
    table = places(files).assign(file=files, slice="", person="", series="", stray=False)
    table = identify(table, for_split=True)
    split = assign_splits(table.assign(group=find_groups(table)), 0.2, True)["split"]
    assert split.groupby(patients).nunique().max() == 1
    assert split.eq("test").groupby(np.array(labels)).mean().between(0.17, 0.23).all()
