import shutil

import numpy as np
import pytest
from samples import tree

import retilid
from retilid import RetilidError
from retilid.data.formats import read_scan
from retilid.data.phantoms import lesion_mask, write_phantoms


def splits(root, **settings):
    table = retilid.load_scans(root).split(retilid.preset("fast", **settings)).table
    return dict(zip(table["file"], table["split"], strict=True))


def test_labels_patients_and_splits_come_from_paths(tmp_path):
    names = [
        "Test /NO/no_007_1.JPG",
        "train/CNV/CNV-1016042-1.jpeg",
        "train/CNV/deep/a.png",
        "train/loose.tif",
    ]
    junk = [".DS_Store", "train/Thumbs.db", "__MACOSX/train/x.png", "train/CNV/._a.png", "README.txt"]
    table = retilid.load_scans(tree(tmp_path, *names, *junk)).table
    assert table[["file", "label", "patient", "split"]].to_numpy().tolist() == [
        [names[0], "NO", "007", "test"],
        [names[1], "CNV", "1016042", "train"],
        [names[2], "CNV", "", "train"],
        [names[3], "", "", "train"],
    ]


def test_an_unlabelled_folder_is_all_training_data(tmp_path):
    assert set(splits(tree(tmp_path, "a.png", "b.png", "unlabelled/c.png")).values()) == {"train"}


def test_val_is_the_test_set_only_when_there_is_no_other(tmp_path):
    assert splits(tree(tmp_path, "train/A/1.png", "val/A/2.png"))["val/A/2.png"] == "test"
    tree(tmp_path, "train/A/1.png", "val/A/2.png", "test/A/3.png")
    assert splits(tmp_path)["val/A/2.png"] == "val"


def test_split_is_by_patient_in_every_class_and_ignores_the_seed(scans):
    table = scans.split(retilid.preset("demo", test_share=0.34)).table
    assert table.groupby("patient")["split"].nunique().max() == 1
    assert table[table["split"] == "test"].groupby("label")["patient"].nunique().tolist() == [2] * 4
    assert table.equals(scans.split(retilid.preset("demo", test_share=0.34, seed=1)).table)


def test_patients_and_identical_files_link_transitively(tmp_path):
    tree(tmp_path, "CNV/CNV-1-1.png", "DME/DME-1-1.png", "DME/DME-2-2.png", "DME/DME-3-1.png")
    shutil.copy(tmp_path / "DME/DME-1-1.png", tmp_path / "DME/DME-2-1.png")
    assert retilid.load_scans(tmp_path).table["group"].tolist() == [0, 0, 0, 0, 1]
    assert [file for file, split in splits(tmp_path).items() if split == "test"] == ["DME/DME-3-1.png"]


def test_a_given_split_loses_its_leaking_training_scans(tmp_path):
    tree(tmp_path, "train/CNV/CNV-1-1.png", "train/CNV/CNV-2-1.png", "test/CNV/CNV-1-2.png")
    assert list(splits(tmp_path).values()) == ["test", "dropped", "train"]
    assert list(splits(tmp_path, drop_leaks=False).values()) == ["test", "train", "train"]


def test_val_loses_the_patients_of_the_test_set(tmp_path):
    tree(
        tmp_path,
        "test/CNV/CNV-1-1.png",
        "train/CNV/CNV-2-1.png",
        "val/CNV/CNV-1-2.png",
        "val/CNV/CNV-3-1.png",
    )
    assert list(splits(tmp_path).values()) == ["test", "train", "dropped", "val"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["notes.txt"], "holds no scans"),
        (["A/train/1.png", "B/train/2.png"], "directly holds train"),
        (["train/A/1.png", "B/2.png"], "outside train, val and test"),
        (["train/A/1.png", "test/B/2.png"], "No training scan has the label 'B'"),
        (["test/A/1.png"], "No training scans"),
    ],
)
def test_unclear_layouts_are_refused(tmp_path, names, message):
    with pytest.raises(RetilidError, match=message):
        splits(tree(tmp_path, *names))


def test_cache_is_mapped_reused_and_follows_the_files(own_folder, quick):
    before = sorted(own_folder.rglob("*"))
    images = retilid.load_scans(own_folder).images(quick())
    assert isinstance(images, np.memmap) and (images.shape, images.dtype) == ((72, 55, 128), np.uint8)
    assert images.filename == retilid.load_scans(own_folder).images(quick()).filename
    assert sorted(own_folder.rglob("*")) == before

    shutil.copy(own_folder / "DME/DME-2-1.png", own_folder / "CNV/CNV-1-1.png")
    changed = retilid.load_scans(own_folder).images(quick())
    assert not np.array_equal(changed[0], images[0]) and np.array_equal(changed[1:], images[1:])


def test_phantoms_are_seeded_and_marked_as_simulated(tmp_path):
    a, b, c = (
        retilid.load_scans(write_phantoms(tmp_path / n, 4, seed))
        for n, seed in zip("abc", [1, 1, 2], strict=True)
    )
    assert a.fingerprint == b.fingerprint != c.fingerprint
    assert a.classes == ["CNV", "DME", "DRUSEN", "NORMAL"] and a.table["patient"].value_counts().eq(3).all()
    assert "simulated" in a.title and retilid.load_scans(a.folder / "CNV").simulated
    assert retilid.load_scans(tmp_path).simulated and not set(a.table["patient"]) & set(c.table["patient"])
    with pytest.raises(RetilidError, match="not empty"):
        write_phantoms(a.folder)


def test_masks_mark_lesions(scans):
    for path, label in zip(scans.paths, scans.table["label"], strict=True):
        mask, scan = lesion_mask(path), read_scan(path)
        assert mask.shape == scan.shape and mask.any() == (label != "NORMAL")
        if label == "DME":  # cysts are darker than the tissue just above them
            assert scan[mask].mean() < scan[np.roll(mask, -6, 0) & ~mask].mean()
