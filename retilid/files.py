"""Writing files so that a crash or a spreadsheet cannot spoil them."""

import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from retilid.errors import RetilidError

FORMULA = r"^([=+\-@\t\r'])"  # how text starts that needs an apostrophe before it in a spreadsheet
PARTIAL = f".partial-{'[0-9a-f]' * 8}-"  # as a glob, how `atomic` starts the name of what it is writing

Paths = str | Path | Iterable[str | Path]


def as_paths(paths: Paths) -> list[Path]:
    return [Path(path).expanduser() for path in ([paths] if isinstance(paths, str | Path) else paths)]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, for a file or folder, that replaces `path` only once it is written in full."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        if partial.is_file():
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        remove(partial)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_partials(folder: Path, name: str = "*") -> None:
    """Clear what `atomic` left when its process was killed."""
    for partial in folder.glob(PARTIAL + name):
        remove(partial)


def write_text(text: str, path: Path) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(value: Any, path: Path) -> None:
    write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", path)


def save_rows(rows: Iterable[np.ndarray], shape: tuple[int, ...], kind: Any, path: Path) -> None:
    """A .npy file by plain writes, which report a full disk. Through a memory map it would be a crash."""
    with path.open("wb") as file:
        header = {"descr": np.dtype(kind).str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        if sum(file.write(row.tobytes()) for row in rows) != math.prod(shape) * np.dtype(kind).itemsize:
            raise RetilidError("The data changed while they were being read. Repeat the command.")


def write_array(array: np.ndarray, path: Path) -> None:
    with atomic(path) as partial:
        save_rows(array, array.shape, array.dtype, partial)


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_csv` removes."""
    return table.replace(FORMULA, r"'\1", regex=True).to_csv(index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_text(as_csv(table), path)


def read_csv(path: Path, text: list[str]) -> pd.DataFrame:
    """Read what `write_csv` wrote. The `text` columns stay as typed, so "007" and "NA" survive."""
    return pd.read_csv(path, dtype=dict.fromkeys(text, str), keep_default_na=False).replace(
        "^'", "", regex=True
    )
