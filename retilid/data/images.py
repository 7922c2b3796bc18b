"""Decoding scans, and the cache that makes it a one-off."""

import hashlib
import inspect
import os
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import numpy as np
from PIL import Image, ImageOps
from platformdirs import user_cache_path
from tqdm.auto import tqdm

from retilid.config import Config
from retilid.data import retina
from retilid.errors import RetilidError
from retilid.files import atomic

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")


def _refuse(error: OSError) -> None:
    raise error  # os.walk would pass over an unreadable folder, and a class with it


def _find_images(folder: Path) -> list[Path]:
    """Every image under a folder, sorted, without hidden files and what archivers leave behind."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        found += [Path(parent, name) for name in names if name[0] != "." and name.lower().endswith(SUFFIXES)]
    return sorted(found, key=Path.as_posix)


def list_scans(paths: str | Path | Iterable[str | Path]) -> list[Path]:
    """The files that one or more paths stand for, in the order given: a folder means the images under it."""
    files = []
    for given in [paths] if isinstance(paths, str | Path) else paths:
        path = Path(given).expanduser()
        if not path.exists():
            raise RetilidError(f"{path} does not exist. Check the path.")
        found = _find_images(path) if path.is_dir() else [path]
        if not found:
            raise RetilidError(f"{path} holds no scans. Give a folder of {', '.join(SUFFIXES)} files.")
        files += found
    if garbled := [path for path in files if re.search(r"[\ud800-\udfff]", str(path))]:
        raise RetilidError(
            f"The name {str(garbled[0])!a} is not valid UTF-8, so no table can hold it. Rename it."
        )
    if not files:
        raise RetilidError("No scans were given. Give at least one file or folder.")
    return files


def read_scan(path: str | Path) -> np.ndarray:
    """One B-scan as (height, width) uint8."""
    try:
        with Image.open(path) as image:
            if (pages := getattr(image, "n_frames", 1)) > 1:
                raise ValueError(f"it has {pages} pages; save one scan a file")
            upright = ImageOps.exif_transpose(image)
            if upright.mode[0] not in "IF":
                return np.asarray(upright.convert("L"))
            deep = np.asarray(upright, dtype=np.float32).clip(0)  # convert("L") would clip these to white
            white = 2 ** int(np.ceil(deep.max())).bit_length() - 1  # 4095 for 12 bits, 1 for floats up to 1
            return (deep * (255 / max(white, 1))).round().astype(np.uint8)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RetilidError(f"Cannot read {path}: {error}.".replace(f" {str(path)!r}", "")) from error


def stored_shape(config: Config) -> tuple[int, int]:
    """A little above the training resolution, in the paper's ratio of 256 to 224, so crops stay sharp."""
    return round(config.height * 8 / 7), round(config.width * 8 / 7)


def prepare_into(images: np.ndarray, paths: Sequence[Path], config: Config) -> dict[int, str]:
    """Fill `images` with the prepared scans, in parallel. Returns the unreadable rows, with the reasons."""
    failures = {}

    def fill(row: int) -> None:
        try:
            images[row], _ = retina.prepare(read_scan(paths[row]), stored_shape(config), config.flatten)
        except RetilidError as error:
            failures[row] = str(error)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        done = pool.map(fill, range(len(paths)))
        list(tqdm(done, "Preparing scans", len(paths), leave=False, unit="scan", delay=2))
    return failures


def check_readable(failures: dict[int, str]) -> None:
    if failures:
        named = " ".join(failures[row] for row in sorted(failures))
        raise RetilidError(f"Replace or remove {len(failures)} file(s). {named}")


def cache_entry(kind: str, maker: ModuleType, *inputs: object) -> Path:
    """A path in the user's cache that changes with the inputs and with the code that fills it."""
    folder = Path(os.environ.get("RETILID_CACHE") or user_cache_path("retilid")).resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patients' scans
    key = hashlib.sha256(repr((inspect.getsource(maker), inputs)).encode()).hexdigest()
    return folder / f"{kind}-{key[:16]}"


def cached_images(paths: Sequence[Path], fingerprint: str, config: Config) -> np.ndarray:
    """The prepared scans as a read-only, memory-mapped (n, height, width) uint8 array."""
    shape = stored_shape(config)
    path = cache_entry("scans", retina, fingerprint, shape, config.flatten).with_suffix(".npy")
    if not path.exists():
        with atomic(path) as partial:
            images = np.lib.format.open_memmap(partial, "w+", np.uint8, (len(paths), *shape))
            failures = prepare_into(images, paths, config)
            del images  # unmaps the file, which Windows needs before it is renamed
            check_readable(failures)
    return np.load(path, mmap_mode="r")
