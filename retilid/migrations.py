"""All that differs between the run folders of earlier releases and today's."""

import re
from dataclasses import replace
from typing import Any

import pandas as pd

from retilid.data.scans import Scans

FORMAT = 4
# Format 3 read files of these suffixes, and DICOM files with none or with a number.
READ_BY_FORMAT_3 = re.compile(r"(\.(jpe?g|png|bmp|tiff?|dcm|dicom|vol|e2e|\d+)|(^|/)[^./]*)$", re.IGNORECASE)


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """The contents of a run's config.json, as today's format has them."""
    if record["format"] > 3:
        return record
    return record | {"data": record["data"] | {"notes": [], "weights": None, "read_by_format": 3}}


def as_read_by_format_3(scans: Scans, split: pd.DataFrame) -> Scans:
    """Without the files and frames that a run of format 3 passed over, where they are not in its `split`."""
    table = scans.table
    new_kind = ~table["file"].map(READ_BY_FORMAT_3.search).astype(bool) & ~table["file"].isin(split["file"])
    later_frame = table["file"].isin(split["file"][split["slice"] == ""]) & table["file"].duplicated()
    if not (count := int((new_kind | later_frame).sum())):
        return scans
    note = f"{count:,} scan(s) could not be read when this run was made. Only a new run can use them."
    kept = table[~(new_kind | later_frame)].reset_index(drop=True)
    return replace(scans, table=kept, notes=(*scans.notes, note))
