"""Finding the scan files in a folder."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from retilid.data.formats import READERS, is_scan
from retilid.data.layouts import SLICE_FOLDER
from retilid.errors import RetilidError
from retilid.files import Paths, as_paths


@dataclass(frozen=True)
class Found:
    """Scan files, and lines that account for whatever else was there."""

    files: list[str]
    notes: tuple[str, ...] = ()


def _refuse(error: OSError) -> None:
    raise error  # os.walk would pass over an unreadable folder, and a class with it


def find_files(folder: Path) -> Found:
    """The scan files under a folder, relative to it: sorted by path, but a folder of slices by number."""
    found = []
    for parent, folders, names in os.walk(folder, onerror=_refuse, followlinks=True):
        if "OCT" in folders and "chest_xray" in folders:  # Kermany's archive holds both
            folders.remove("chest_xray")
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        inside = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        numbered = SLICE_FOLDER.search(f"{Path(parent).as_posix()}/")
        for name in names:
            if name[0] != "." and is_scan(parent, name):
                key = re.sub(r"\d+", lambda number: number[0].zfill(12), name) if numbered else name
                found.append((inside + key, inside + name))
    if not found:
        raise RetilidError(f"{folder} holds no scans. Give a folder of {', '.join(READERS)} files.")
    return Found(_check_names([file for _, file in sorted(found)]))


def _check_names(files: list[str]) -> list[str]:
    if garbled := next(filter(re.compile(r"[\ud800-\udfff]").search, files), None):
        raise RetilidError(f"The name {garbled!a} is not valid UTF-8, so no table can hold it. Rename it.")
    return files


def list_scans(paths: Paths) -> list[Path]:
    """The files that one or more paths stand for, in the order given: a folder means the scans under it."""
    files = []
    for path in as_paths(paths):
        if not path.exists():
            raise RetilidError(f"{path} does not exist. Check the path.")
        _check_names([str(path)])
        files += [path / file for file in find_files(path).files] if path.is_dir() else [path]
    if not files:
        raise RetilidError("No scans were given. Give at least one file or folder.")
    return files
