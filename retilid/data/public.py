"""The public sets that can be downloaded by name, and OCTMNIST's arrays as an ordinary folder."""

import math
import zipfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from retilid import __version__
from retilid.data.cache import MARK, cache_folder, key, made_once
from retilid.data.formats.grey import as_grey
from retilid.data.formats.slices import check_size
from retilid.errors import RetilidError
from retilid.files import file_digest

_ZENODO = "https://zenodo.org/records/10519652/files/{}.npz?download=1"
DOWNLOADS = {  # name: address, checksum
    "kermany": (
        "https://data.mendeley.com/public-files/datasets/rscbjbr9sj/files/"
        "810b2ce2-11c3-4424-996e-3bef36600907/file_downloaded",
        "sha256:acbc42869440eec719361942d0ba560f132742230262f22e78bfb93eb5ea4563",
    ),
    "octmnist": (_ZENODO.format("octmnist"), "md5:c68d92d5b585d8d81f7112f81e2d0842"),
    "octmnist_64": (_ZENODO.format("octmnist_64"), "md5:e229e9440236b774d9f0dfef9d07bdaf"),
    "octmnist_128": (_ZENODO.format("octmnist_128"), "md5:0a97e76651ace45c5d943ee3f65b63ae"),
    "octmnist_224": (_ZENODO.format("octmnist_224"), "md5:abc493b6d529d5de7569faaef2773ba3"),
}
OCTMNIST_CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
KERMANY_FOLDER = "CellData/OCT/"


def _download(name: str) -> Path:
    import pooch

    address, checksum = DOWNLOADS[name]
    pooch.get_logger().setLevel("WARNING")
    # Zenodo and Mendeley are reported to refuse the user agents that libraries send by default.
    fetch = pooch.HTTPDownloader(progressbar=True, headers={"User-Agent": f"retilid/{__version__}"})
    archive = f"{key(checksum)}-download"
    try:
        return Path(pooch.retrieve(address, checksum, archive, cache_folder(), downloader=fetch))
    except OSError as error:
        if error.errno:  # the disk's, since the network's come wrapped without a number
            raise
        response = getattr(error, "response", None)
        cause = type(error).__name__ if response is None else f"HTTP {response.status_code} {response.reason}"
        raise RetilidError(
            f"Cannot download {name} ({cause}). Try again, or fetch {address} yourself and "
            "give its path, unpacked if it is a zip file."
        ) from error
    except ValueError as error:
        raise RetilidError(
            f"The download of {name} fails its checksum, and was deleted. Try again."
        ) from error


def _unpack_kermany(archive: Path, folder: Path) -> None:
    with zipfile.ZipFile(archive) as source:
        members = [member for member in source.infolist() if member.filename.startswith(KERMANY_FOLDER)]
        if not members:
            raise RetilidError(f"{archive} has no {KERMANY_FOLDER}. Unpack it and give the folder of scans.")
        for member in tqdm(members, "Unpacking", leave=False, unit="file", delay=2):
            source.extract(member, folder)  # it makes no links, and keeps every path inside the folder


def _rows(source: zipfile.ZipFile, name: str) -> Iterator[np.ndarray]:
    """An array's rows one at a time, as the largest edition holds 5 GB."""
    with source.open(f"{name}.npy") as file:
        np.lib.format.read_magic(file)
        (count, *shape), by_column, kind = np.lib.format.read_array_header_1_0(file)
        check_size(math.prod(shape[:2]), 1)
        if by_column:
            yield from np.load(source.open(f"{name}.npy"))
        for _ in range(0 if by_column else count):
            yield np.frombuffer(file.read(math.prod(shape) * kind.itemsize), kind).reshape(shape)


def _unpack_octmnist(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as source:
            for split in ("train", "val", "test"):
                pairs = zip(_rows(source, f"{split}_images"), _rows(source, f"{split}_labels"), strict=True)
                for row, (image, label) in enumerate(tqdm(pairs, f"Unpacking {split}", leave=False, delay=2)):
                    parent = folder / split / dict(enumerate(OCTMNIST_CLASSES))[label.item()]
                    parent.mkdir(parents=True, exist_ok=True)
                    Image.fromarray(next(as_grey([image]))).save(parent / f"{row:06}.png", compress_level=1)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError) as error:
        raise RetilidError(
            f"{archive} is no OCTMNIST file, with train, val and test _images and _labels (0 to 3)."
        ) from error


def octmnist_folder(archive: Path) -> Path:
    """SPLIT/CLASS/ROW.png in the cache."""
    folder = cache_folder() / f"{file_digest(archive)[:16]}-octmnist"
    return made_once(folder, partial(_unpack_octmnist, archive))


def public_folder(name: str) -> Path:
    """The named set in the cache, downloaded, checked and unpacked on first use."""

    def make(folder: Path) -> None:
        archive = _download(name)
        (_unpack_kermany if name == "kermany" else _unpack_octmnist)(archive, folder)
        (folder / MARK).touch()
        archive.unlink()

    return made_once(cache_folder() / name, make)
