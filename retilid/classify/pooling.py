"""One answer for each volume, patient or folder, from those of its scans."""

import pandas as pd

POOLS = ("volume", "patient", "folder")
UNUSABLE = ("unreadable", "blank", "not_bscan", "upside_down", "circular")


def pool(scans: pd.DataFrame, by: str, classes: list[str]) -> pd.DataFrame:
    """Mean probabilities over the scans of each volume, patient or folder, and how many were called what.

    A scan of no known patient or volume goes by its volume, or else alone. Images that are no ordinary B-scan
    have no say. A row takes a flag that half of its scans share.
    """
    alone = scans["volume"].where(scans["volume"] != "", scans["file"])
    folders = scans["file"].str.replace(r"[\\/]?[^\\/]*$", "", regex=True).replace("", ".")
    keys = folders if by == "folder" else scans[by].where(scans[by] != "", alone)
    unusable = scans["flag"].isin(UNUSABLE)
    counted = (~unusable | unusable.groupby(keys).transform("all")) & (scans["prediction"] != "")

    table = scans.groupby(keys.rename(by), sort=False).agg(file=("file", "first"), scans=("file", "size"))
    means = scans[[f"p_{name}" for name in classes]][counted].groupby(keys).mean()
    table["prediction"] = means.idxmax(axis=1).str.removeprefix("p_").reindex(table.index, fill_value="")
    calls = {f"n_{name}": (counted & scans["prediction"].eq(name)).groupby(keys).sum() for name in classes}
    flags = pd.Series("", table.index)
    for flag in ("unfamiliar", *UNUSABLE[::-1]):
        flags = flags.mask(scans["flag"].eq(flag).groupby(keys).mean() >= 0.5, flag)
    return table.join(means).assign(**calls, flag=flags).reset_index()
