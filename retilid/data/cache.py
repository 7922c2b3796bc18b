"""The user's cache folder, for whatever is slow to make and safe to delete.

What is kept of a folder of scans lies in one private entry. The entry goes once a file of that folder has
changed or gone, or the code that reads scans has changed.
"""

import ast
import errno
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from retilid.errors import RetilidError
from retilid.files import PARTIAL, atomic, remove, remove_partials, write_json

SETTLED = 2  # seconds; a younger file could change again without its time stamps showing it
SOURCE = "source.json"  # in an entry: the folder and files that it was made from
# RETILID_CACHE may name a folder that holds other things too, so only these are ever deleted: what is named
# after a digest, and the public sets that hold the MARK.
DERIVED = re.compile(r"[0-9a-f]{16}-(scans|phantoms|scans\.npy|catalogue\.csv)")
DOWNLOADED = re.compile(r"[0-9a-f]{16}-(octmnist|download)")
PUBLIC, MARK = re.compile(r"kermany|octmnist(_\d+)?"), ".downloaded-by-retilid"


def cache_folder() -> Path:
    return Path(os.environ.get("RETILID_CACHE") or user_cache_path("retilid")).expanduser().resolve()


def make_writable(folder: Path) -> Path:
    """The folder, which is made private if it is new."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise RetilidError(
            f"Cannot write to {folder} ({error.strerror}). Set RETILID_CACHE to a writable folder."
        ) from error
    return folder


def made_once(path: Path, make: Callable[[Path], object]) -> Path:
    """`path`, a file or folder that `make` writes if it is missing. Other processes wait for the first."""
    if not path.exists():
        with FileLock(make_writable(path.parent) / f".{path.name}.lock"):
            if not path.exists():
                remove_partials(path.parent, path.name)
                with atomic(path) as partial:
                    make(partial)
    return path


def _statements(source: str) -> str:
    """What a module does, without its comments, docstrings and layout."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(tree)


@cache
def _code(*patterns: str) -> str:
    paths = sorted(path for pattern in patterns for path in Path(__file__).parent.glob(pattern))
    return key(*(_statements(path.read_text("utf-8")) for path in paths))


def key(*inputs: object) -> str:
    """A short digest. Runs are named by it too, so it must stay as it is."""
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def phantoms_entry() -> Path:
    return cache_folder() / f"{key(_code('phantoms.py', 'simulator.py'))}-phantoms"


def stamp(path: Path) -> tuple[int, ...]:
    """Changes with the file, unless that happens within a tick of the file system's clock."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino
    return (0,)


def _scans_entry(folder: Path, files: list[str]) -> Path:
    stamps = [stamp(folder / file) for file in files]
    return cache_folder() / f"{key(_code('**/*.py'), str(folder), files, stamps)}-scans"


def scans_entry(folder: Path, files: list[str]) -> Path:
    """The entry for these files as they now are. Making a new one drops those that are outdated."""

    def make(entry: Path) -> None:
        drop_outdated(replacing=folder)
        entry.mkdir(mode=0o700)
        write_json({"folder": str(folder), "files": files}, entry / SOURCE)

    return made_once(_scans_entry(folder, files), make)


def _source(entry: Path) -> tuple[Path | None, list[str]]:
    with suppress(OSError, ValueError):
        source = json.loads((entry / SOURCE).read_bytes())
        return Path(source["folder"]), source["files"]
    return None, []


def _is_digest_name(name: str) -> bool:
    return bool(DERIVED.fullmatch(name) or DOWNLOADED.fullmatch(name))


def entries() -> list[Path]:
    return [
        path
        for path in sorted(cache_folder().glob("*"))
        if _is_digest_name(path.name) or (PUBLIC.fullmatch(path.name) and (path / MARK).exists())
    ]


def _drop(entry: Path) -> None:
    remove(entry)
    remove(entry.with_name(f".{entry.name}.lock"))


def drop_outdated(replacing: Path | None = None) -> None:
    """Delete the entries that no longer match their files or this code, and any of `replacing`."""
    for entry in entries():
        if DERIVED.fullmatch(entry.name) and entry != phantoms_entry():
            folder, files = _source(entry)
            if folder is None or folder == replacing or entry != _scans_entry(folder, files):
                with suppress(OSError):  # another process has it open, or has just removed it
                    _drop(entry)


def clear() -> None:
    """Delete all that RetiLID keeps in the cache, downloads included."""
    for entry in entries():
        make_writable(entry.parent)
        _drop(entry)
    for partial in cache_folder().glob(f"{PARTIAL}*"):
        name = partial.name.split("-", 2)[2]
        if _is_digest_name(name) or PUBLIC.fullmatch(name):
            remove(partial)


def size(entry: Path) -> int:
    """In bytes."""
    return sum(path.stat().st_size for path in [entry, *entry.rglob("*")] if path.is_file())


def describe(entry: Path) -> str:
    folder, files = _source(entry)
    if folder:
        return f"names and prepared copies of {len(files):,} file(s) in {folder}"
    return "simulated scans" if entry == phantoms_entry() else f"a public data set ({entry.name})"
