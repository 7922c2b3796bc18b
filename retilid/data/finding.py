"""Finding the scan files in a folder, and accounting for everything else in it."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from retilid.data.formats import advice, is_scan
from retilid.data.layouts import SLICE_FOLDER
from retilid.data.phantoms import NOTICE
from retilid.errors import RetilidError, some
from retilid.files import Paths, as_paths

CLUTTER = re.compile(rf"\..*|__MACOSX|Thumbs\.db|desktop\.ini|{NOTICE}")  # what no user means as data


@dataclass
class Found:
    """Scan files, and whatever else was there."""

    files: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)
    dangling: list[str] = field(default_factory=list)
    loops: list[str] = field(default_factory=list)
    x_rays: list[str] = field(default_factory=list)

    @property
    def notes(self) -> tuple[str, ...]:
        """Lines that account for all that was passed over."""
        lines = []
        if self.others:
            suffixes = Counter(Path(name).suffix.lower() or "without a suffix" for name in self.others)
            counts = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common())
            lines.append(f"Passed over {len(self.others):,} file(s) that cannot be read as scans: {counts}.")
            lines += sorted({advice(name) for name in self.others} - {""})
        if self.dangling:
            lines.append(f"{len(self.dangling):,} link(s) lead nowhere: {some(self.dangling)}.")
        if self.loops:
            lines.append(
                f"{len(self.loops):,} link(s) form a loop, and were not followed: {some(self.loops)}."
            )
        if self.x_rays:
            lines.append(f"Passed over the chest X-rays in {some(self.x_rays)}.")
        return tuple(lines)


def _walk(folder: Path, inside: str, above: list[Path], found: Found) -> Iterator[tuple[str, str]]:
    """A sorting key and a name for each scan file. `inside` starts each name, and `above` are the real
    folders on the way here. The rest goes into `found`.
    """
    above = [*above, folder.resolve()]
    entries = {entry.name: entry for entry in os.scandir(folder) if not CLUTTER.fullmatch(entry.name)}
    numbered = SLICE_FOLDER.search(f"{folder.as_posix()}/")
    for name, entry in sorted(entries.items()):
        if entry.is_symlink() and not Path(entry).exists():
            found.dangling.append(inside + name)
            if is_scan(str(folder), name):  # it will be reported as unreadable
                yield inside + name, inside + name
        elif entry.is_dir():
            target = Path(entry).resolve()
            if any(place.is_relative_to(target) for place in above):
                found.loops.append(inside + name)
            elif name == "chest_xray" and "OCT" in entries:  # Kermany's archive holds both
                found.x_rays.append(inside + name)
            else:
                yield from _walk(Path(entry), f"{inside}{name}/", above, found)
        elif entry.is_file() and is_scan(str(folder), name):
            key = re.sub(r"\d+", lambda number: number[0].zfill(12), name) if numbered else name
            yield inside + key, inside + name
        else:
            found.others.append(inside + name)


def _check_names(files: list[str]) -> list[str]:
    if garbled := next(filter(re.compile(r"[\ud800-\udfff]").search, files), None):
        raise RetilidError(f"The name {garbled!a} is not valid UTF-8, so no table can hold it. Rename it.")
    return files


def _add_folder(folder: Path, inside: str, found: Found) -> None:
    files = [file for _, file in sorted(_walk(folder, inside, [], found))]
    if not files:
        way_out = "Give a folder of pictures, DICOM files or volumes."
        raise RetilidError(" ".join([f"{folder} holds no scans.", *found.notes, way_out]))
    found.files += _check_names(files)


def find_files(folder: Path) -> Found:
    """The scan files under a folder, relative to it: sorted by path, but a folder of slices by number."""
    found = Found()
    _add_folder(folder, "", found)
    return found


def list_scans(paths: Paths) -> Found:
    """The files that one or more paths stand for, in the order given: a folder means the scans under it."""
    found = Found()
    for path in as_paths(paths):
        if not path.exists():
            raise RetilidError(f"{path} does not exist. Check the path.")
        if path.is_dir():
            _add_folder(path, f"{path}/".removeprefix("./"), found)
        else:
            found.files += _check_names([str(path)])
    if not found.files:
        raise RetilidError("No scans were given. Give at least one file or folder.")
    return found
