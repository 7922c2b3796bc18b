"""Miniature copies of the public sets' layouts."""

import numpy as np
import pytest
from PIL import Image
from samples import fundus, noise, tree

import retilid

CONFIG = retilid.preset("fast", test_share=0)


def rows(data):
    """(label, patient, split) of each file, in the order of the table."""
    table = retilid.load_scans(data).split(CONFIG).table.set_index("file")
    return list(table[["label", "patient", "split"]].T.to_dict("list").items())


LAYOUTS = {
    "Kermany v3": {
        "CellData/OCT/test/CNV/CNV-7-1.jpeg": "CNV,7,test",
        "CellData/OCT/train/CNV/CNV-1016042-1.jpeg": "CNV,1016042,train",
        "CellData/OCT/train/DME/DME-1016042-1.jpeg": "DME,1016042,train",
        "CellData/chest_xray/train/NORMAL/NORMAL-28501-0001.jpeg": None,
    },
    "Kermany v2": {
        "OCT2017 /test/CNV/CNV-1-1.jpeg": "CNV,1,test",
        "OCT2017 /train/CNV/CNV-1-2.jpeg": "CNV,1,dropped",
        "OCT2017 /train/CNV/CNV-2-1.jpeg": "CNV,2,train",
        "OCT2017 /val/CNV/CNV-3-1.jpeg": "CNV,3,val",
        "__MACOSX/OCT2017 /val/CNV/._CNV-3-1.jpeg": None,
    },
    "BOE": {
        "Publication_Dataset/AMD1/TIFFs/8bitTIFFs/01.tif": "AMD,AMD1,train",
        "Publication_Dataset/AMD1/TIFFs/8bitTIFFs/09.tif": "AMD,AMD1,train",
        "Publication_Dataset/AMD1/TIFFs/8bitTIFFs/010.tif": "AMD,AMD1,train",
        "Publication_Dataset/AMD15/TIFFs/8bitTIFFs/01.tif": "AMD,AMD15,train",
        "Publication_Dataset/NORMAL1/TIFFs/8bitTIFFs/01.tif": "NORMAL,NORMAL1,train",
    },
    "TMI": {
        "Dataset_3x50_Final/AMD/AMD (1)/Image (9).TIFF": "AMD,AMD (1),train",
        "Dataset_3x50_Final/AMD/AMD (1)/Image (10).TIFF": "AMD,AMD (1),train",
        "Dataset_3x50_Final/DME/DME (1)/Image (1).TIFF": "DME,DME (1),train",
    },
    "TMI in parts": {
        "AMD Part1/AMD (1).E2E/2015- 6-21- 8-31-12/Image 9.TIFF": "AMD,AMD (1),train",
        "AMD Part1/AMD (1).E2E/2015- 6-21- 8-31-12/Image 10.TIFF": "AMD,AMD (1),train",
        "AMD Part2/AMD (30).E2E/2015- 7- 1- 9- 0- 2/Image 1.TIFF": "AMD,AMD (30),train",
        "DME/DME (1).E2E/2015- 7- 2- 9- 0- 2/Image 1.TIFF": "DME,DME (1),train",
    },
    "the paper's BOE": {
        "BOE_split_by_person/train/AMD/AMD0.jpg": "AMD,,train",
        "BOE_split_by_person/val/AMD/AMD0.jpg": "AMD,,test",
        "BOE_split_by_person/test/AMD/Thumbs.db": None,
    },
    "the paper's TMI": {
        "TMIdata_split_by_person/test/AMD/AMD0.jpg": "AMD,,test",
        "TMIdata_split_by_person/train/AMD/AMD0.jpg": "AMD,,train",
        "TMIdata_split_by_person/val/AMD/AMD0.jpg": "AMD,,val",
    },
    "OCTDL": {
        "OCTDL/AMD/amd_3441858_4.jpg": "AMD,3441858,train",
        "OCTDL/NO/no_12_1.jpg": "NO,12,train",
        "OCTDL_labels.csv": None,
    },
    "stages are classes": {"AMD1/a.png": "AMD1,,train", "AMD2/a.png": "AMD2,,train"},
    "patients' folders": {"A/Patient 7/a.png": "A,Patient 7,train", "patient_8/a.png": ",patient_8,train"},
    "letter case": {
        "test/Wet/a.png": "wet,,test",
        "train/wet/a.png": "wet,,train",
        "train/wet/b.png": "wet,,train",
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_from_the_top_and_from_inside_its_wrapper(tmp_path, name):
    expected = [(file, row.split(",")) for file, row in LAYOUTS[name].items() if row]
    assert rows(tree(tmp_path, *LAYOUTS[name])) == expected
    top = expected[0][0].split("/")[0] + "/"
    if all(file.startswith(top) for file, _ in expected):
        assert rows(tmp_path / top) == [(file.removeprefix(top), row) for file, row in expected]


def test_a_fundus_photograph_among_the_slices_is_left_out(scans, tmp_path):
    (folder := tmp_path / "AMD/AMD (1)").mkdir(parents=True)
    blink = noise(0, 288)[:224]
    for number, image in enumerate([fundus(), scans.read(0), scans.read(1), scans.read(2), blink]):
        Image.fromarray(image).save(folder / f"Image {number}.TIFF")
    assert [row[2] for _, row in rows(tmp_path)] == ["dropped", *["train"] * 4]


def test_subfolders_of_a_class_are_kept_whole_unless_they_are_few(tmp_path):
    names = [f"A/{who}/{n}.png" for who in "vwxyz" for n in range(4)]
    table = retilid.load_scans(tree(tmp_path, *names, "B/left/1.png", "B/left/2.png")).table
    assert table["group"].tolist() == [*np.repeat(range(5), 4), 5, 6] and set(table["patient"]) == {""}
