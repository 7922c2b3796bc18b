"""The public sets that are downloaded by name, from a loopback server."""

import hashlib
import io
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from samples import noise, tree

import retilid
from retilid import RetilidError
from retilid.data import public

CONFIG = retilid.preset("fast", test_share=0)
KERMANY = [
    "CellData/OCT/test/CNV/CNV-7-1.jpeg",
    "CellData/OCT/train/CNV/CNV-1016042-1.jpeg",
    "CellData/OCT/train/DME/DME-1016042-1.jpeg",
    "CellData/chest_xray/train/NORMAL/NORMAL-28501-0001.jpeg",
]


def octmnist():
    sizes, arrays = {"train": 8, "val": 2, "test": 3}, {}
    for seed, (split, size) in enumerate(sizes.items()):
        arrays[f"{split}_images"] = np.stack([noise(100 * seed + row, 28) for row in range(size)])
        arrays[f"{split}_labels"] = np.arange(size, dtype=np.uint8)[::-1, None] % 4
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def check_octmnist(scans):
    table = scans.split(CONFIG).table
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


class Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        """Like the public archives, it refuses a library's default user agent."""
        if self.headers["User-Agent"] == f"retilid/{retilid.__version__}":
            super().do_GET()
        else:
            self.send_error(403)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts bytes on a loopback server in the place of a public set, with a cache of its own."""
    (served := tmp_path / "served").mkdir()
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=served))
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
    with pytest.raises(RetilidError, match=r"Cannot download octmnist \(HTTP 404"):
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
    source = tree(tmp_path / "source", *KERMANY)
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in KERMANY:
            archive.write(source / name, name)
        archive.writestr("CellData/OCT/../../../../escaped.txt", "")
    publish("kermany", buffer.getvalue())
    unpacked, original = (retilid.load_scans(data).split(CONFIG).table for data in ("kermany", source))
    columns = ["file", "label", "patient", "split"]
    assert len(unpacked) == 3 and unpacked[columns].equals(original[columns])
    (escaped,) = tmp_path.rglob("escaped.txt")
    assert escaped.is_relative_to(tmp_path / "cache/kermany") and not list(
        tmp_path.glob("cache/**/chest_xray")
    )
