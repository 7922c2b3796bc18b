"""All that differs between the run folders of earlier releases and today's."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from retilid.data.cache import key
from retilid.data.scans import Scans
from retilid.errors import RetilidError

FORMAT = 4
# Format 3 read files of these suffixes, and DICOM files with none or with a number.
READ_BY_FORMAT_3 = re.compile(r"(\.(jpe?g|png|bmp|tiff?|dcm|dicom|vol|e2e|\d+)|(^|/)[^./]*)$", re.IGNORECASE)
# New settings, with the values that do as format 3 did.
SINCE_FORMAT_3 = {"frame": 0.0, "epoch_scans": 0}
UNNAMED_BY_FORMAT_3 = [
    *SINCE_FORMAT_3.items(),
    ("lid_delay", 0),
    ("lid_normalize", False),
    ("lid_skip_partner", False),
    ("finetune_augment", "oct"),
    ("self_training", True),
]


def upgraded_record(record: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The contents of a run's config.json, as today's format has them."""
    saved = record["format"]
    if saved > FORMAT:
        raise RetilidError(f"{folder} has run format {saved}, newer than {FORMAT}. Upgrade RetiLID.")
    if saved < 3:
        raise RetilidError(f"{folder} has run format {saved}, which is too old. Train again in a new folder.")
    if saved == 3:
        record = record | {"data": record["data"] | {"notes": [], "weights": None, "read_by_format": 3}}
    return with_later_settings(record)


def with_later_settings(record: dict[str, Any]) -> dict[str, Any]:
    """The record of a run or a study, with any settings that did not exist when it was made."""
    return record | {"settings": SINCE_FORMAT_3 | record["settings"]}


def upgraded_split(table: pd.DataFrame) -> pd.DataFrame:
    """Format 3 inferred no patients, and did not save volumes."""
    if "inferred" in table:
        return table
    return table.assign(inferred="", volume=table["file"].where(table["slice"] != "", ""))


def format_3_name(scans: Scans, settings: dict[str, Any]) -> str:
    """What a run was called when no folder was given."""
    named = {name: value for name, value in settings.items() if (name, value) not in UNNAMED_BY_FORMAT_3}
    digest = key(scans.fingerprint, named, *filter(None, [scans.labelling]))[:8]
    return f"{scans.name}-{settings['method']}-{settings['encoder']}-{digest}"


def is_read_otherwise(scans: Scans) -> bool:
    """Format 3 took a viewer's page whole, and had other grey levels for E2E."""
    return bool((scans.table["page"] | scans.table["file"].str.lower().str.endswith(".e2e")).any())


def changed_reading(scans: Scans, data: dict[str, Any]) -> list[str]:
    """What keeps the run that `data` describes from going on with these scans as they are read today."""
    outdated = "read_by_format" in data and is_read_otherwise(scans)
    return ["an earlier reading of its viewers' pages or .e2e files"] if outdated else []


def as_first_read(scans: Scans, data: dict[str, Any], split: pd.DataFrame) -> Scans:
    """Without the files and frames that a run of format 3 passed over, where they are not in its `split`."""
    if "read_by_format" not in data:
        return scans
    files = scans.table["file"]
    new_kind = ~files.map(READ_BY_FORMAT_3.search).astype(bool) & ~files.isin(split["file"])
    later_frame = files.isin(split["file"][split["slice"] == ""]) & files.duplicated()
    unread = new_kind | later_frame
    if not unread.any():
        return scans
    note = f"{unread.sum():,} scan(s) could not be read when this run was made. Only a new run can use them."
    return replace(scans, table=scans.table[~unread].reset_index(drop=True), notes=(*scans.notes, note))
