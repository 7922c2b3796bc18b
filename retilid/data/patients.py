"""Whose each scan is, and of which volume."""

import re

import pandas as pd

from retilid.data import names
from retilid.data.groups import LEAST_FOLDERS, id_keys, link
from retilid.data.inference import SHARED, infer_patients, overlap
from retilid.data.layouts import PATIENT_FILE, PATIENT_FOLDER, SLICE_FOLDER, folded, shared_folders

INSIDE_A_NAME = re.compile(r"(?:CNV|DME|DRUSEN|NORMAL)-(\d{4,7})-\d")  # Kermany's, behind any prefix


def _stated(file: str, folders: list[str], stem: str) -> tuple[str, str]:
    """The patient that a public set's layout or a patient's folder states, and the volume if it is one."""
    if slices := SLICE_FOLDER.search(file):
        return slices[1], file.rpartition("/")[0]
    named = PATIENT_FILE.match(stem) or INSIDE_A_NAME.search(stem)
    if named and not names.starts_with_date(stem[named.start(1) :]):
        return named[1], ""
    return next(filter(PATIENT_FOLDER.fullmatch, folders[::-1]), ""), ""


def read_paths(files: pd.Series) -> pd.DataFrame:
    """For each path: its `stated` patient and `volume`, its `folders`, and the `stem` of its original."""
    paths = files.str.replace("\\", "/").tolist()
    parents = [path.split("/")[:-1] for path in paths]
    above = max(len(shared_folders(parents)) - 1, 0)  # a project, such as p2041
    folders, stems = [parts[above:] for parts in parents], names.originals(paths)
    table = pd.DataFrame(map(_stated, paths, folders, stems, strict=True), files.index, ["stated", "volume"])
    return table.assign(folders=folders, stem=stems)


def _for_splitting(table: pd.DataFrame, named: pd.DataFrame) -> pd.Series:
    """The inferred patients. Where Roboflow's names show none, the picture behind them stands in for one."""
    inferred = infer_patients(named.join(table[["label", "split"]]))
    exported = (named["stated"] == "") & (inferred == "") & table["file"].str.contains(names.ROBOFLOW)
    pictures, labels = named["stem"][exported], table["label"][exported]
    if overlap(pictures.tolist(), labels.tolist()) > SHARED:  # each class has an img1 of its own
        pictures = labels + "/" + pictures
    return inferred.mask(exported, pictures)


def _for_pooling(named: pd.DataFrame) -> pd.Series:
    """Only the patients that a name leaves in no doubt, as pooled predictions need.

    Where an id follows different things, as in north/0012_OD and south/0012_OD, those become part of it.
    """
    rest = named[named["stated"] == ""]
    paths = ["/".join([*folders, stem]) for folders, stem in zip(rest["folders"], rest["stem"], strict=True)]
    found = pd.DataFrame(map(names.evident_patient, paths), rest.index, ["before", "patient"], "str")
    several = found.groupby("patient")["before"].transform("nunique") > 1
    patients = found["patient"].mask(several, found["before"] + found["patient"])
    return patients.reindex(named.index, fill_value="")


def _made_from(table: pd.DataFrame, stems: pd.Series) -> pd.Series:
    """A key that an altered copy shares with its original and with the other copies of that."""
    own_stems = table["file"].map(names.stem)
    altered = stems != own_stems
    if not altered.any():
        return pd.Series("", table.index)
    key = table["label"] + "/" + stems
    # Counters restart, so a name that several files of a class bear means the one in the same folder.
    namesakes = table["file"].groupby([key, own_stems]).transform("nunique") > 1
    ambiguous = namesakes.groupby(key).transform("any")
    key = key.mask(ambiguous, table["file"].str.rpartition("/")[0] + "/" + stems)
    return key.where(altered.groupby(key).transform("any"), "")


def identify(table: pd.DataFrame, for_split: bool = False) -> pd.DataFrame:
    """Add each scan's `patient` and `volume`, and number the `person` and the `linked` slices behind them.

    `for_split` needs the columns `label` and `split`, and infers patients far more readily.
    `own_patient` keeps what the files say once a label table has had its turn.
    Patients from headers are numbered as they appear. A digest would not do: ids are few enough to try all.
    """
    file, person, series = table["file"], table["person"], table["series"]
    named = read_paths(file)
    if for_split:
        inferred, copies = _for_splitting(table, named), _made_from(table, named["stem"])
    else:
        inferred, copies = _for_pooling(named), pd.Series("", table.index)

    in_header = person.where(person != "")
    inferred = inferred.mask(in_header.groupby(inferred).transform("nunique") > 2, "")  # headers know better
    numbers = pd.Series(pd.factorize(in_header)[0] + 1).map("pseudonym-{:04}".format)
    patient = numbers.where(person != "", named["stated"] + inferred)

    one_file_each = (table["slice"] == "") & (series.str.len() > 8)  # a DICOM series takes its first's name
    volume = named["volume"].mask(one_file_each, file.groupby(person + series).transform("first"))
    several = series.groupby(file).transform("nunique") > 1
    volume = volume.mask(table["slice"] != "", file + (" series " + series).where(several, ""))
    return table.drop(columns="series").assign(
        patient=patient,
        own_patient=patient,
        inferred=inferred,
        person=link(id_keys(named["stated"]), person),
        volume=volume,
        linked=link(volume, file, copies),
    )


def reconsider(table: pd.DataFrame, folder_classes: list[str]) -> pd.DataFrame:
    """The inferred patients in the light of a label table, which shows what is a class and what is not.

    In uveitis_01.png the word may turn out to be a class, and in 0012/3.png the folder a patient.
    """
    classes = {folded(label) for label in table["label"].unique()} - {""}
    inferred = table["inferred"].mask(table["inferred"].str.casefold().isin(classes), "")
    other_folders = {folded(name) for name in folder_classes} - classes
    if len(other_folders) >= max(LEAST_FOLDERS, len(classes) + 1):
        again = _for_splitting(table, read_paths(table["file"]))
        inferred = inferred.mask((again != "") & (table["own_patient"] == table["inferred"]), again)
    own = table["own_patient"].mask(table["own_patient"] == table["inferred"], inferred)
    patient = table["patient"].mask(table["patient"] == table["own_patient"], own)
    return table.assign(patient=patient, own_patient=own, inferred=inferred)
