"""What is in a data set, and what could make a score on it mislead."""

from typing import Any

import numpy as np
import pandas as pd

from retilid.data.groups import id_keys, is_inferred
from retilid.data.names import ROBOFLOW, originals
from retilid.data.splits import Split

ORDER = ["train", "val", "test", "dropped"]
FLAGS = ["blank", "not_bscan", "upside_down", "circular"]


def _by_class(rows: pd.Series, split: pd.DataFrame, order: list[str]) -> pd.DataFrame:
    """How many scans of each class have each value of `rows`, for those in `order` that occur."""
    table = pd.crosstab(rows, split["label"].replace("", "unlabelled"))
    return table.loc[[name for name in order if name in table.index]].rename_axis(index=None, columns=None)


def counts(split: pd.DataFrame) -> pd.DataFrame:
    """Scans by split and class, and known patients by split: the paper's Table 1."""
    table = _by_class(split["split"], split, ORDER)
    patients = id_keys(split["patient"]).where(split["patient"] != "").groupby(split["split"]).nunique()
    return table.assign(**{"all scans": table.sum(axis=1), "known patients": patients})


def sizes(split: pd.DataFrame, most: int = 6) -> pd.DataFrame:
    """Scans by image size and class, with the rarer sizes in one row."""
    names = _size_names(split)
    common = names.value_counts().index[:most]
    rest = f"{names.nunique() - most:,} other size(s)"
    return _by_class(names.where(names.isin(common), rest), split, [*common, rest])


def _size_names(split: pd.DataFrame) -> pd.Series:
    names = split["width"].astype(str) + " x " + split["height"].astype(str)
    return names[split["problem"] == ""]


def size_shortcut(split: pd.DataFrame) -> dict[str, Any] | None:
    """Whether width and height alone tell the class of unseen training patients, by a small decision tree."""
    from sklearn.tree import DecisionTreeClassifier

    parts, shapes = Split(split), split[["width", "height"]].to_numpy()
    if len(set(parts.labels[parts.train])) < 2:
        return None
    guesses = np.full(len(split), -1)
    for kept, held_out in parts.folds().values():
        rows = kept[parts.labelled[kept]]
        tree = DecisionTreeClassifier(max_depth=5, class_weight="balanced", random_state=0)
        guesses[held_out] = tree.fit(shapes[rows], parts.labels[rows]).predict(shapes[held_out])
    by_class = split.assign(right=guesses == parts.labels)[parts.labelled & (guesses >= 0)].groupby("label")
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


def inferred_patients(table: pd.DataFrame) -> dict[str, Any]:
    """How many patients were inferred from names, with the first, a middle and the last as examples."""
    scans = table[is_inferred(table)]
    firsts = scans.drop_duplicates("patient")
    examples = firsts.iloc[[0, len(firsts) // 2, -1]] if len(firsts) > 3 else firsts
    return {
        "patients": len(firsts),
        "scans": len(scans),
        "examples": dict(zip(examples["file"], examples["patient"], strict=True)),
    }


def respelt_patients(table: pd.DataFrame) -> list[list[str]]:
    """The sets of ids that are taken for one patient's, such as 0041 and 41."""
    ids = table["patient"].drop_duplicates()
    keys = id_keys(ids)
    return _sets(ids[keys.duplicated(keep=False)], keys)


def _only_a_picture(table: pd.DataFrame) -> pd.Series:
    """Which scans have, for a patient, only the name of the picture that Roboflow made them from."""
    scans = table[is_inferred(table) & table["file"].str.contains(ROBOFLOW)]
    pairs = zip(scans["patient"], originals(scans["file"].tolist()), strict=True)
    same = [patient.rpartition("/")[2] == original for patient, original in pairs]
    return pd.Series(same, scans.index, bool).reindex(table.index, fill_value=False)


def _renumbered(table: pd.DataFrame) -> pd.Series:
    """Which scans have an inferred patient whose number holds only within a split or a class: train/7."""
    return is_inferred(table) & table["patient"].str.contains("/") & ~_only_a_picture(table)


def patient_cautions(table: pd.DataFrame) -> list[str]:
    """What a reader of a score should know of how the patients were found. `table` may be a run's split."""
    cautions, inferred = [], inferred_patients(table)
    if inferred["patients"]:
        examples = ", ".join(f"{patient} for {file}" for file, patient in inferred["examples"].items())
        cautions.append(
            f"{inferred['patients']:,} patients of {inferred['scans']:,} scans were inferred from names, "
            f"such as {examples}. If that is wrong, give a label table with a patient column."
        )
    if pictures := int(_only_a_picture(table).sum()):
        cautions.append(
            f"The names of {pictures:,} scans tell only which picture each was made from. Whether two such "
            "pictures show one patient cannot be checked."
        )
    if _renumbered(table).any():
        cautions.append(
            "The numbers in the names start afresh in each split or class, and were taken for different "
            "patients. Whether a patient is in two splits cannot be checked."
        )
    if respelt := respelt_patients(table):
        cautions.append(
            f"{len(respelt):,} patient id(s) are written in more than one way, such as "
            f"{' and '.join(respelt[0])}. Each is taken for one patient, and kept on one side."
        )
    return cautions


def audit(split: pd.DataFrame) -> dict[str, Any]:
    """The findings on a table from `assign_splits`, as `retilid inspect --json` prints them."""
    names = split["file"] + (" slice " + split["slice"]).where(split["slice"] != "", "")
    copy, labelled = split["copy"], split["label"] != ""
    labels, unknown = split["label"].where(labelled), split["patient"] == ""
    return {
        "scans": len(split),
        "patients": int(id_keys(split["patient"])[~unknown].nunique()),
        "unknown_patient": int(unknown.sum()),
        "inferred_patients": inferred_patients(split),
        "respelt_patients": respelt_patients(split),
        "patient_cautions": patient_cautions(split),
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
        "unchecked_for_leaks": int((unknown | _only_a_picture(split) | _renumbered(split)).sum()),
        **{flag: names[split["flag"] == flag].tolist() for flag in FLAGS},
        "pages": names[split["page"]].tolist(),
        "unreadable": split["problem"][split["problem"] != ""].tolist(),
    }


def findings(found: dict[str, Any]) -> list[str]:
    """An audit in words: a line a check, with an example of each fault."""

    def tally(items: list[Any], what: str) -> str:
        example = items and (" and ".join(items[0][:2]) if isinstance(items[0], list) else items[0])
        return f"{what}: {len(items):,}, such as {example}." if items else f"{what}: none."

    leaks = "Training or val scans that leak a held-out patient, volume or copy"
    unchecked = (
        f"cannot be checked for {found['unchecked_for_leaks']:,} scans, whose patient is not known. "
        "Give a label table with a patient column."
    )
    if not found["unchecked_for_leaks"]:
        leaks = tally(found["leaks"], leaks)
    elif found["leaks"]:
        leaks = f"{tally(found['leaks'], leaks)} There may be more: it {unchecked}"
    else:
        leaks = f"{leaks}: {unchecked}"

    lines = [
        f"Known patients: {found['patients']:,}. Scans of unknown patients: {found['unknown_patient']:,}.",
        *found["patient_cautions"],
        f"Scans in the largest group that must stay on one side: {found['largest_group']:,}.",
        tally(found["duplicates"], "Sets of identical or near-identical scans"),
        tally(found["conflicts"], "Such sets with conflicting labels"),
        leaks,
        tally(found["blank"] + found["not_bscan"], "Images that are blank or look like no B-scan"),
    ]
    if size := found["size_predicts_label"]:
        verdict = "predicts" if size["predicts"] else "does not clearly predict"
        lines.append(
            f"Image size alone {verdict} the label: balanced accuracy {size['balanced_accuracy']:.0%} "
            f"on held-out training scans, where chance is {size['chance']:.0%}."
        )
    return lines + found["unreadable"]
