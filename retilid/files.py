"""Writing files so that a crash or a spreadsheet cannot spoil them."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only once it is written in full."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(text: str, path: Path) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", newline="")


def write_json(value: Any, path: Path) -> None:
    write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", path)


def write_array(array: np.ndarray, path: Path) -> None:
    with atomic(path) as partial:
        np.save(partial, array)


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe, which `read_csv` removes."""
    return table.replace(r"^([=+\-@\t\r'])", r"'\1", regex=True).to_csv(index=False, lineterminator="\n")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_text(as_csv(table), path)


def read_csv(path: Path, text: list[str]) -> pd.DataFrame:
    """Read what `write_csv` wrote. The `text` columns stay as typed, so "007" and "NA" survive."""
    return pd.read_csv(path, dtype=dict.fromkeys(text, str), keep_default_na=False).replace(
        "^'", "", regex=True
    )
