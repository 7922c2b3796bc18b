"""Miniature copies of the public sets' layouts, and their downloads from a loopback server."""

import hashlib
import io
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from PIL import Image
from samples import fundus, noise, tree

import retilid
from retilid import RetilidError
from retilid.data import public

CONFIG = retilid.preset("fast", test_share=0)


def rows(data):
    """(label, patient, split) of each file, in the order of the table."""
    table = retilid.load_scans(data).split(CONFIG).set_index("file")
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


def octmnist():
    sizes, arrays = {"train": 8, "val": 2, "test": 3}, {}
    for seed, (split, size) in enumerate(sizes.items()):
        arrays[f"{split}_images"] = np.stack([noise(100 * seed + row, 28) for row in range(size)])
        arrays[f"{split}_labels"] = np.arange(size, dtype=np.uint8)[::-1, None] % 4
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def check_octmnist(scans):
    table = scans.split(CONFIG)
    assert table["split"].value_counts().to_dict() == {"train": 8, "test": 3, "val": 2}
    test = table[table["split"] == "test"]
    assert test["label"].tolist() == ["CNV", "DME", "DRUSEN"] and set(table["patient"]) == {""}
    assert np.array_equal([scans.read(row) for row in test.index], [noise(200 + r, 28) for r in (2, 1, 0)])


def test_an_octmnist_file_or_its_folder(tmp_path):
    (tmp_path / "octmnist.npz").write_bytes(octmnist())
    check_octmnist(retilid.load_scans(tmp_path / "octmnist.npz"))
    check_octmnist(retilid.load_scans(tmp_path))
    np.savez(tmp_path / "other.npz", train_images=np.array([{"a": 1}]), train_labels=[0])
    with pytest.raises(RetilidError, match="no OCTMNIST file"):
        retilid.load_scans(tmp_path / "other.npz")


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts bytes on a loopback server in the place of a public set, with a cache of its own."""
    (served := tmp_path / "served").mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("RETILID_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)

    def publish(name, contents):
        (served / name).write_bytes(contents)
        address = f"http://127.0.0.1:{server.server_port}/{name}"
        monkeypatch.setitem(public.DOWNLOADS, name, (address, "md5:" + hashlib.md5(contents).hexdigest()))
        return served / name

    yield publish
    server.shutdown()
    server.server_close()


def test_a_download_is_checked_and_then_kept(publish, tmp_path, capsys):
    served = publish("octmnist", octmnist())
    served.unlink()
    with pytest.raises(RetilidError, match="Cannot download octmnist"):
        retilid.load_scans("octmnist")
    served.write_bytes(octmnist() + b"tampered")
    with pytest.raises(RetilidError, match="checksum"):
        retilid.load_scans("octmnist")
    assert not list((tmp_path / "cache").glob("[!.]*"))

    served = publish("octmnist", octmnist())
    check_octmnist(retilid.load_scans("octmnist"))
    assert "100%|" in capsys.readouterr().err
    served.unlink()
    check_octmnist(retilid.load_scans("octmnist"))
    assert len(retilid.load_scans(tree(tmp_path / "octmnist", "a.png").name)) == 1  # a local folder wins


def test_kermany_is_unpacked_inside_the_cache_without_its_x_rays(publish, tmp_path):
    source = tree(tmp_path / "source", *LAYOUTS["Kermany v3"])
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in LAYOUTS["Kermany v3"]:
            archive.write(source / name, name)
        archive.writestr("CellData/OCT/../../../../escaped.txt", "")
    publish("kermany", buffer.getvalue())
    assert rows("kermany") == rows(source)
    (escaped,) = tmp_path.rglob("escaped.txt")
    assert escaped.is_relative_to(tmp_path / "cache/kermany") and not list(
        tmp_path.glob("cache/**/chest_xray")
    )
