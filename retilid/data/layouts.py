"""What the paths of scans say of class, patient, volume and split."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from itertools import takewhile

import pandas as pd

from retilid.errors import RetilidError

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
UNLABELLED_FOLDERS = ("unlabelled", "unlabeled")
# Kermany: CNV-1016042-1.jpeg. OCTDL: amd_3441858_4.jpg. The number alone is the patient, whatever the class.
PATIENT_FILE = re.compile(r"(?:(?:CNV|DME|DRUSEN|NORMAL)-|(?:amd|dme|erm|no|rao|rvo|vid)_)(\d+)[-_]\d+", re.I)
PATIENT_FOLDER = re.compile(r"(?:patient|pat|pt|participant|subject|subj|sub|p(?=\d\d))[ _-]?\d+", re.I)
# A patient's folder of slices. BOE: AMD1/TIFFs/. TMI: AMD (1)/ or AMD (1).E2E/.
SLICE_FOLDER = re.compile(r"(?:^|/)((AMD|DME|NORMAL)(?:\d+(?=/TIFFs/)| ?\(\d+\)))(?:\.E2E)?/", re.I)


def shared_folders(folders: Iterable[list[str]]) -> list[str]:
    """The folders with which all of these paths begin."""
    levels = zip(*folders, strict=False)
    return [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]


def folded(text: str) -> str:
    """Text without the differences that people do not mean: case, spacing and how accents are encoded."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def one_spelling(names: pd.Series, preferred: Iterable[str] = ()) -> pd.Series:
    """Names that fold alike, all spelt as in `preferred`, or else in their commonest way."""
    counts = Counter(names.tolist())
    ranked = [*preferred, *sorted(counts, key=lambda name: (-counts[name], name))]
    spellings = {folded(name): name for name in reversed(ranked)}
    return names.map({name: spellings[folded(name)] for name in counts})


def _split_of(folder: str) -> str:
    return SPLITS.get(folder.strip().lower(), "")


def _wrapper(folders: dict[str, list[str]], example: str) -> list[str]:
    """The folders that an archive puts around the data, as in CellData/OCT. `example` is any file."""
    above_splits = {
        tuple(parts[:depth]): folder
        for folder, parts in folders.items()
        for depth in range(len(parts))
        if _split_of(parts[depth])
    }
    if len(above_splits) > 1:
        first, second, *_ = above_splits.values()
        raise RetilidError(
            f"{first} and {second} have split folders in different places. Give the folder that directly "
            "holds train, with the class folders inside each split."
        )
    if above_splits:
        return list(*above_splits)
    shared = shared_folders(folders.values())
    *parents, name = example.split("/")
    if slices := SLICE_FOLDER.search(example):
        return shared[: example.count("/", 0, slices.start(1))]
    in_class_folder = parents and PATIENT_FILE.match(name) and name.lower().startswith(parents[-1].lower())
    return shared[: len(parents) - 1] if in_class_folder else []


def _place(parts: list[str]) -> tuple[str, str, int]:
    """From [split/][class/]...: the split, the class, and how many folders name them."""
    split = _split_of(parts[0]) if parts else ""
    parts = parts[bool(split) :]
    if not parts or parts[0].lower() in UNLABELLED_FOLDERS or PATIENT_FOLDER.fullmatch(parts[0]):
        label = ""
    elif slices := SLICE_FOLDER.match("/".join([*parts, ""])):
        label = slices[2]
    else:
        label = re.sub(r"(?i)^(AMD|DME|NORMAL) ?Part ?\d+$", r"\1", parts[0].strip())  # TMI: AMD Part1
    return split, label, bool(split) + 1


def places(files: list[str]) -> pd.DataFrame:
    """For each path inside a data folder: its `split`, its `label`, and the `subfolder` of its class."""
    parents = [file.rpartition("/")[0] for file in files]
    folders = {parent: parent.split("/") if parent else [] for parent in parents}
    wrapper, found = _wrapper(folders, files[0]), {}
    for folder, parts in folders.items():
        start = len(wrapper) if parts[: len(wrapper)] == wrapper else 0
        split, label, depth = _place(parts[start:])
        found[folder] = split, label, "/".join(parts[: start + depth + 1]) * (len(parts) > start + depth)
    table = pd.DataFrame([found[parent] for parent in parents], columns=["split", "label", "subfolder"])
    strays = table.index[(table["split"] == "") & (table["label"] != "")]
    if len(strays) and table["split"].ne("").any():
        raise RetilidError(f"{files[strays[0]]} lies outside train, val and test. Move its folder into one.")
    return table.assign(label=one_spelling(table["label"]))
