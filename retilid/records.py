"""What ties a run folder to its settings and data, and keeps two commands from writing to it at once."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from retilid import __version__, runs
from retilid.config import LATER, Config
from retilid.data.scans import Scans
from retilid.errors import RetilidError
from retilid.files import remove_partials, write_csv, write_json
from retilid.migrations import FORMAT
from retilid.runs import Run

LIBRARIES = ("numpy", "pillow", "scikit-learn", "scipy", "timm", "torch")
SPLIT_COLUMNS = ["file", "slice", "label", "patient", "split", "group", "leak", "pretraining", "inferred"]


def identity(config: Config) -> dict[str, Any]:
    return {name: value for name, value in asdict(config).items() if name not in ("device", "cuda_graph")}


def weights_digest(config: Config) -> str | None:
    """Of the file that the encoder starts from, if there is one."""
    path = Path(config.weights).expanduser()
    if config.weights in ("imagenet", "random") or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def aligned(scans: Scans, out: str | Path | None) -> Scans:
    """The scans as the run in `out` read them, if there is one."""
    if out and all(Path(out, name).expanduser().exists() for name in (runs.CONFIG, runs.SPLIT)):
        return Run.open(out).align(scans)
    return scans


def run_name(scans: Scans, config: Config) -> str:
    """After the data and the settings. Later settings count only if changed, so that old runs are found."""
    settings = {name: x for name, x in identity(config).items() if x != LATER.get(name)}
    key = (scans.fingerprint, settings, *filter(None, [scans.labelling, weights_digest(config)]))
    digest = hashlib.sha256(repr(key).encode()).hexdigest()[:8]
    return f"{scans.name}-{config.method}-{config.encoder}-{digest}"


def run_folder(scans: Scans, config: Config, out: str | Path | None) -> Path:
    """`out`, or a folder named after the data and the settings. It must be new, or hold this very run."""
    folder = Path(out).expanduser() if out else Path("runs", run_name(scans, config))
    contents = {path.name for path in folder.glob("[!.]*")}
    if runs.CONFIG not in contents:
        if contents or folder.is_file():
            raise RetilidError(f"{folder} is in use and is not a run. Choose a new or empty folder.")
        return folder
    run = Run.open(folder)
    there, here = identity(run.config), identity(config)
    differences = [f"{name}={there[name]}, not {here[name]}" for name in here if here[name] != there[name]]
    if run.data["fingerprint"] != scans.fingerprint:
        differences.insert(0, f"other data ({run.difference(scans)})")
    weights = {run.data["weights"], weights_digest(config)}
    if None not in weights and len(weights) == 2 and there["weights"] == here["weights"]:
        differences.append(f"other weights than {config.weights} now holds")
    if run.data.get("read_by_format") == 3 and scans.table["page"].any():
        differences.append("whole viewer pages in place of their B-scans")
    if differences:
        raise RetilidError(f"{folder} holds a run with {'; '.join(differences)}. Choose another folder.")
    if scans.labelling not in (None, run.data.get("labelling")):
        raise RetilidError(
            f"{folder} holds a run with other labels. Use `retilid fit`, or choose another folder."
        )
    return folder


def current_split(scans: Scans, config: Config, out: str | Path | None) -> pd.DataFrame:
    """The scans' table with the labels and split that their run has, or would have."""
    if not ((folder := run_folder(scans, config, out)) / runs.SPLIT).exists():
        split = scans.split(config)
        return split.assign(pretraining=split["split"])
    return Run.open(folder).joined(scans)


def describe(scans: Scans, config: Config) -> dict[str, Any]:
    """What a new run is made from, for `Run.data`."""
    return {
        "name": scans.title,
        "folder": scans.source,
        "fingerprint": scans.fingerprint,
        "labelling": scans.labelling,
        "simulated": scans.simulated,
        "notes": list(scans.notes),
        "weights": weights_digest(config),
    }


def write_record(folder: Path, data: dict[str, Any], split: pd.DataFrame, config: Config) -> None:
    data = data | {"classes": sorted(set(split["label"]) - {""})}
    versions = {"retilid": __version__} | {name: version(name) for name in LIBRARIES}
    record = {"format": FORMAT, "settings": identity(config), "data": data, "versions": versions}
    write_json(record, folder / runs.CONFIG)
    write_csv(split[SPLIT_COLUMNS], folder / runs.SPLIT)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The sole right to write to a run. The system releases it however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise RetilidError(
            f"Another command is working on {folder}. Wait for it to end, or stop it."
        ) from error
    with held:
        for place in (folder, (folder / runs.FEATURES).parent):
            remove_partials(place)
        yield
