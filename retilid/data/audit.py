"""What is in a data set, and what could make a score on it mislead."""

from typing import Any

import numpy as np
import pandas as pd

from retilid.data.splits import FOLDS, assign_folds

ORDER = ["train", "val", "test", "dropped"]


def scan_names(table: pd.DataFrame) -> pd.Series:
    return table["file"] + (" slice " + table["slice"]).where(table["slice"] != "", "")


def counts(split: pd.DataFrame) -> pd.DataFrame:
    """Scans by split and class, and known patients by split: the paper's Table 1."""
    table = pd.crosstab(split["split"], split["label"].replace("", "unlabelled"))
    table = table.reindex([name for name in ORDER if name in table.index]).rename_axis(
        index=None, columns=None
    )
    patients = split["patient"].where(split["patient"] != "").groupby(split["split"]).nunique()
    return table.assign(**{"all scans": table.sum(axis=1), "known patients": patients})


def sizes(split: pd.DataFrame, most: int = 6) -> pd.DataFrame:
    """Scans by image size and class, with the rarer sizes in one row."""
    names = _size_names(split)
    common = names.value_counts().index[:most]
    rest = f"{names.nunique() - most:,} other size(s)"
    table = pd.crosstab(names.where(names.isin(common), rest), split["label"].replace("", "unlabelled"))
    return table.reindex([*common, rest][: len(table)]).rename_axis(index=None, columns=None)


def _size_names(split: pd.DataFrame) -> pd.Series:
    names = split["width"].astype(str) + " x " + split["height"].astype(str)
    return names[split["problem"] == ""]


def size_shortcut(split: pd.DataFrame) -> dict[str, Any] | None:
    """Whether width and height alone tell the class of unseen training patients, by a small decision tree."""
    from sklearn.tree import DecisionTreeClassifier

    scans = split[(split["split"] == "train") & (split["label"] != "")]
    if scans["label"].nunique() < 2:
        return None
    shapes, labels = scans[["width", "height"]].to_numpy(), pd.factorize(scans["label"])[0]
    folds, guesses = assign_folds(labels, scans["group"].to_numpy()), labels.copy()
    for held_out in (folds == fold for fold in range(FOLDS) if fold in folds):
        tree = DecisionTreeClassifier(max_depth=5, class_weight="balanced", random_state=0)
        guesses[held_out] = tree.fit(shapes[~held_out], labels[~held_out]).predict(shapes[held_out])
    by_class = scans.assign(right=guesses == labels)[folds >= 0].groupby("label")
    if len(by_class) < 2:
        return None
    accuracy, chance = float(by_class["right"].mean().mean()), 1 / len(by_class)
    luck = np.sqrt((chance * (1 - chance) / by_class["group"].nunique()).sum()) / len(by_class)
    predicts = bool(accuracy > chance + max(2 * luck, 0.05))
    return {"balanced_accuracy": accuracy, "chance": chance, "predicts": predicts}


def _sets(names: pd.Series, keys: pd.Series) -> list[list[str]]:
    found: dict[int, list[str]] = {}
    for name, key in zip(names, keys[names.index], strict=True):
        found.setdefault(key, []).append(name)
    return list(found.values())


def audit(split: pd.DataFrame) -> dict[str, Any]:
    """The findings on a table from `assign_splits`, as `retilid inspect --json` prints them."""
    names, copy, labelled = scan_names(split), split["copy"], split["label"] != ""
    labels = split["label"].where(labelled)
    return {
        "scans": len(split),
        "patients": int(split["patient"][split["patient"] != ""].nunique()),
        "unknown_patient": int(split["patient"].eq("").sum()),
        "largest_group": int(split["group"].value_counts().max()),
        "volumes": int(split["volume"][split["volume"] != ""].nunique()),
        "classes": labels.value_counts().sort_index().to_dict(),
        "unlabelled": int((~labelled).sum()),
        "splits": counts(split).to_dict("index"),
        "sizes": _size_names(split).value_counts().to_dict(),
        "size_predicts_label": size_shortcut(split),
        "duplicates": _sets(names[copy.duplicated(keep=False)], copy),
        "conflicts": _sets(names[labels.groupby(copy).transform("nunique") > 1], copy),
        "leaks": names[split["leak"]].tolist(),
        "blank": names[split["flag"] == "blank"].tolist(),
        "not_bscan": names[split["flag"] == "not_bscan"].tolist(),
        "unreadable": split["problem"][split["problem"] != ""].tolist(),
    }


def findings(found: dict[str, Any]) -> list[str]:
    """An audit in words: a line a check, with an example of each fault."""

    def tally(items: list[Any], what: str) -> str:
        example = items and (" and ".join(items[0][:2]) if isinstance(items[0], list) else items[0])
        return f"{what}: {len(items):,}, such as {example}." if items else f"{what}: none."

    lines = [
        f"Known patients: {found['patients']:,}. Scans of unknown patients: {found['unknown_patient']:,}.",
        f"Scans in the largest group that must stay on one side: {found['largest_group']:,}.",
        tally(found["duplicates"], "Sets of identical or near-identical scans"),
        tally(found["conflicts"], "Such sets with conflicting labels"),
        tally(found["leaks"], "Training or val scans that leak a held-out patient, volume or copy"),
        tally(found["blank"] + found["not_bscan"], "Images that are blank or look like no B-scan"),
    ]
    if size := found["size_predicts_label"]:
        verdict = "predicts" if size["predicts"] else "does not clearly predict"
        lines.append(
            f"Image size alone {verdict} the label: balanced accuracy {size['balanced_accuracy']:.0%} "
            f"on held-out training scans, where chance is {size['chance']:.0%}."
        )
    return lines + found["unreadable"]
