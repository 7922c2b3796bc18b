"""What ties a run to its settings and data, so that a repeated command finds it and another is refused."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import Any

from retilid.architectures import PUBLISHED
from retilid.config import Config
from retilid.data.cache import key, stamp
from retilid.data.scans import Scans
from retilid.errors import RetilidError
from retilid.files import file_digest
from retilid.methods.loading import method_digest
from retilid.recipes import own_method
from retilid.runs import migrations
from retilid.runs.folder import RunFolder
from retilid.runs.run import Run


def saved_settings(config: Config) -> dict[str, Any]:
    """All but those that say where and how quickly the work is done."""
    return {name: value for name, value in asdict(config).items() if name not in ("device", "cuda_graph")}


def changed_settings(saved: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    return [f"{name}={saved[name]}, not {value}" for name, value in wanted.items() if saved[name] != value]


def weights_digest(config: Config) -> str | None:
    """Of the file that the encoder starts from, if there is one."""
    path = Path(config.weights).expanduser()
    if config.weights in (*PUBLISHED, "random") or not path.is_file():
        return None
    return _remembered_digest(path.resolve(), stamp(path))


@lru_cache
def _remembered_digest(path: Path, stamp: tuple[int, ...]) -> str:
    """Weights can take gigabytes, so they are read again only once their `stamp` has changed."""
    return file_digest(path)


def file_digests(config: Config) -> dict[str, str]:
    """Of the user's files that these settings name, by the setting's value."""
    digests = {config.weights: weights_digest(config), config.method: method_digest(config.method)}
    return {value: digest for value, digest in digests.items() if digest}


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
        "method": method_digest(config.method),
    }


def run_name(scans: Scans, config: Config, digests: Mapping[str, str] | None = None) -> str:
    """After the data, the settings and the files that they name, now or as in these `file_digests`."""
    digests = file_digests(config) if digests is None else digests
    settings, method = saved_settings(config), config.method
    if own := own_method(method):  # its contents count, and not its path
        settings["method"], method = digests[method], own[1][:40]
    digest = key(scans.fingerprint, settings, scans.labelling, digests.get(config.weights))[:8]
    return f"{scans.name}-{method}-{config.encoder}-{digest}"


def folder_in(parent: Path, scans: Scans, config: Config, digests: Mapping[str, str] | None = None) -> Path:
    """Where this run belongs among others. One of format 3 serves, if it would be made alike today."""
    earlier = RunFolder(parent / migrations.format_3_name(scans, saved_settings(config)))
    if earlier.begun and not weights_digest(config) and not migrations.is_read_otherwise(scans):
        then, now = earlier.read_split().table["pretraining"], scans.split(config).table["split"]
        if then.tolist() == now.tolist():
            return earlier.path
    return parent / run_name(scans, config, digests)


def matching_run(folder: RunFolder, scans: Scans, config: Config) -> Run | None:
    """The run that was begun in this folder, or None if there is none. Any other contents are refused."""
    path = folder.path
    if not folder.claimed:
        if path.is_file() or any(path.glob("[!.]*")):
            raise RetilidError(f"{path} is in use and is not a run. Choose a new or empty folder.")
        return None
    run = Run.open(path, config.device)
    wanted, edited = saved_settings(config), False
    if _is_at_hand(config.method) and own_method(run.config.method):
        wanted["method"], edited = run.config.method, method_digest(config.method) != run.data["method"]
    differences = changed_settings(saved_settings(run.config), wanted)
    if edited and (folder.pretrained or folder.checkpoint.exists()):  # before that, a mended file starts anew
        differences.append(f"other code than {config.method} now holds")
    if folder.begun:
        scans = run.own_part(scans)
        differences += _changed_data(run, scans, config)
    if differences:
        raise RetilidError(f"{path} holds a run with {'; '.join(differences)}. Choose another folder.")
    if scans.labelling not in (None, run.data["labelling"]):
        raise RetilidError(
            f"{path} holds a run with other labels. Use `retilid fit`, or choose another folder."
        )
    return run if folder.begun and not edited else None


def _is_at_hand(method: str) -> bool:
    """Whether it is a user's own, and its file is still there."""
    own = own_method(method)
    return own is not None and own[0].expanduser().is_file()


def _changed_data(run: Run, scans: Scans, config: Config) -> list[str]:
    differences = []
    if run.data["fingerprint"] != scans.fingerprint:
        differences.append(f"other data ({run.difference(scans)})")
    differences += migrations.changed_reading(scans, run.data)
    if run.data["weights"] and weights_digest(config) not in (None, run.data["weights"]):
        differences.append(f"other weights than {config.weights} now holds")
    return differences
