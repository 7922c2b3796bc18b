"""The user's cache folder, for whatever is slow to make and safe to delete."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from retilid.files import atomic, remove_partials


def cache_folder() -> Path:
    folder = Path(os.environ.get("RETILID_CACHE") or user_cache_path("retilid")).expanduser().resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patients' scans
    return folder


@cache
def _code() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))


def cache_entry(name: str, *inputs: object) -> Path:
    """A path that changes with the inputs and with the code that reads and prepares scans."""
    key = hashlib.sha256(_code() + repr(inputs).encode()).hexdigest()
    return cache_folder() / f"{key[:16]}-{name}"


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, a file or folder that `make` writes if it is missing. Other processes wait for the first."""
    if not path.exists():
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                remove_partials(path.parent, path.name)
                with atomic(path) as partial:
                    make(partial)
    return path
