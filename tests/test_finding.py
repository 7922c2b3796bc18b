"""Nothing in a folder is passed over in silence."""

import pytest
from PIL import Image

import retilid
from retilid import RetilidError, Run, summary
from retilid.data.finding import find_files


def test_other_files_are_counted_by_suffix_everywhere(own_folder, quick, tmp_path):
    for name in ["CNV/a.img", "CNV/b.IMG", "DME/notes.txt", "LICENSE", ".DS_Store", "DME/Thumbs.db"]:
        (own_folder / name).write_text("no scan")
    line = "Passed over 4 file(s) that cannot be read as scans: 2 .img, 1 .txt, 1 without a suffix."
    scans = retilid.load_scans(own_folder)
    assert scans.notes[0] == line and "Cirrus" in scans.notes[1] and len(scans) == 72
    run = retilid.pretrain(scans, quick(classifier="probe"), tmp_path / "run")
    assert line in summary.cautions(Run.open(run.folder)) and line in summary.cautions(retilid.fit(run))
    assert line in summary.predicted(run, run.predict(own_folder), "scan")


def test_a_folder_without_scans_says_what_it_holds(tmp_path):
    (tmp_path / "cube.oct").write_text("no scan")
    with pytest.raises(RetilidError, match=r"holds no scans.*1 \.oct.*Optovue"):
        find_files(tmp_path)


def test_dangling_links_are_named_and_loops_are_not_followed(tmp_path):
    for name in ["data/CNV/a.png", "elsewhere/b.png"]:
        (tmp_path / name).parent.mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / name)
    links = {"DME": "../elsewhere", "AMD": "../unmounted", "CNV/up": "..", "CNV/out": "../..", "own": "own"}
    for name, target in (links | {"DME/back": tmp_path / "data"}).items():
        (tmp_path / "data" / name).symlink_to(target)
    found = find_files(tmp_path / "data")
    assert found.files == ["CNV/a.png", "DME/b.png"]
    assert found.notes == (
        "2 link(s) lead nowhere: AMD, own.",
        "3 link(s) form a loop, and were not followed: CNV/out, CNV/up, DME/back.",
    )
