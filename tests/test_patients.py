"""Patients from names alone. Each scheme is written out for made-up patients, who are the answer."""

import hashlib
import uuid
from datetime import datetime, timedelta
from itertools import product

import numpy as np
import pandas as pd
import pytest
from samples import tree

import retilid
from retilid.data import audit
from retilid.data.groups import find_groups
from retilid.data.layouts import places
from retilid.data.patients import identify
from retilid.data.splits import Split, assign_splits

TREES = [
    "Alder",
    "Aspen",
    "Beech",
    "Birch",
    "Cedar",
    "Elder",
    "Hazel",
    "Larch",
    "Maple",
    "Olive",
    "Rowan",
    "Spruce",
]


def digest(*key):
    return hashlib.md5(repr(key).encode()).hexdigest()


def written(schemes, patients=12, scans=8, first=0):
    """The file and the true patient of each scan. Patients take the schemes, split by |, in turn."""
    schemes, rows = schemes.split("|"), []
    for p, s in product(range(first, first + patients), range(scans)):
        eye, visit, label = s % 2, s // 2 % 2, ["AMD", "DME"][p % 2]
        name = schemes[p // 2 % len(schemes)].format(
            c=label,
            either=["AMD", "DME"][(p + (p % 4 == 0) * eye) % 2],
            n=p + 1,
            in_class=p // 2 + 1,
            id=int(digest(p), 16) % 9_000_000 + 1_000_000,
            exam=int(digest(p, visit), 16) % 900_000 + 100_000,
            word=TREES[p % 12],
            given=TREES[p * 5 % 7],
            hex=digest(p)[:8],
            uuid=uuid.UUID(digest(p)),
            hash=digest(p, s),
            new_uuid=uuid.UUID(digest(p, s)),
            s=s + 1,
            k=s // 4 + 1,
            v=visit + 1,
            eye=["OD", "OS"][eye],
            letter="ab"[eye],
            lr="RL"[eye],
            side=["right", "left"][eye],
            mode=["widefield", "averaged"][eye],
            site=["Northside", "Harbour"][p // 2 % 2],
            t=datetime(2021, 3, 4, 8) + timedelta(days=p // 4 + 200 * visit, seconds=1777 * p + 67 * visit),
            i=p * scans + s,
            j=(p - first) // 2 * scans + s,
            split=["train", "test"][s == 0],
        )
        rows.append((name if "." in name[-5:] else name + ".png", p))
    return pd.DataFrame(rows, columns=["file", "truth"]).drop_duplicates("file", ignore_index=True)


def split_of(table):
    table = table.assign(slice="", person="", series="", stray=False)
    files = table["file"].tolist()
    table = identify(table.join(places(files).set_axis(files), "file"), for_split=True)
    return assign_splits(table.assign(group=find_groups(table)), 0.2, True)


def same(these, those):
    return pd.factorize(these)[0].tolist() == pd.factorize(those)[0].tolist()


SCHEMES = """
{c}/{n:04}_{eye}_{s:03}
{c}/{word}_{t:%Y-%m-%d}_{s:02}
{c}/patient{n}_slice{s}
{c}/{eye}/{n:04}/{s}
{c}/{n:04}_{eye}/{s}
{c}/{n}_{s}
{c}/{s}_{n}
{c}/{id}-{s}
{c}/{id} ({s})
{c}/{word} ({s})
{c}/{n:03}{lr}_{s}
{c}/{n:04}{eye}{s:02}
{c}/{eye}_{id}_{s}
{c}/{n}_{side}
{c}/slice{s}_{id}
{c}/scan_{s:03}_{id}
{c}/img_{n:04}_{s:03}
{c}/OCT_{t:%Y%m%d}_{id}_{eye}_{k}
{c}/{t:%Y%m%d_%H%M%S}_{id}_{s}
{c}/{t:%y%m%d}_{n:03}_{s}
{c}/{t:%d.%m.%Y}_{word}_{s}
{c}/{id}_{t:%Y%m%d_%H%M%S}_OPT_{lr}_{k:03}
{c}/{word}_{given}_{t:%Y%m%d}_{eye}_{k}
{c}/{word}, {given} {t:%d-%b-%Y} {side} {k}
{c}/{word}_{given}_{id}_19500101_Male_Macular Cube 512x128_{t:%m-%d-%Y_%H-%M-%S}_{eye}_{k}
{c}/{word}_{mode}_{s}
{c}/{word}{s:03}
{c}/{id}_{t:%Y-%m-%d}
{c}/{n:03}{letter}
{c}/exam_{n:03}_{s}
{c}/{t:%Y-%m}/{word}_{s}
{c}/{c}_original_{c}-{id}-{s}.jpeg_{new_uuid}.jpeg
{c}/AB{id}_{s}
{c}/ZX-{n:03}-{eye}-{s}
{c}/{hex}_{s}
{c}/{uuid}_{s}
{c}/P{n:02}V{v}S{s}
{c}/sub-{n:02}_ses-{v}_run-{s}
{c}/{c}{in_class}_{s}
{c}/{c}_{n:03}_{eye}_{s}
{c}/{site}_{n:03}_{s}
{c}/{n}_{exam}_{s}
{c}/{exam}_{id}_{s}
{c}/{id}_{hash}
{c}/{id}/{hash}
{c}/{word} {given}/{eye}/IMG_{i:04}
{c}/{id}/{t:%Y-%m-%d}/{eye}/{k}
{c}/{id}/visit{v}/{side}/bscan_{k}
{c}/visit {v}/{n}/{s}
{c}/{t:%Y-%m-%d}/{id}/{s}
{c}/{t:%Y/%m/%d}/{word}_{s}
{c}/{t:%Y}/{n:03}/{s}
{c}/{site}/{id}/{s}
{c}/{side} eye/{word}/{s}
{c}/Patient {n} {eye}/{s}
{either}/{n:04}_{eye}_{s}
{either}/{word}/{s}
{c}/{n:04}_{eye}_{s}|{c}/{word}_{t:%Y-%m-%d}_{s}|{c}/{id}/{s}
{c}/{c}-{id}-{s}|{c}/{eye}/{n:04}/{s}|{c}/patient{n}_{s}
{c}/img{n}_jpeg.rf.{hash}.jpg
{split}/{c}/img{n}_jpeg.rf.{hash}.jpg
{c}/{c}-{id}-{k}_jpeg.rf.{hash}.jpg
{c}/{n:04}_{eye}_{k}_png.rf.{hash}.jpg
{split}/{c}/{n:04}_{eye}_{s}
{n:04}_{eye}_{s:03}
{word}_{t:%Y-%m-%d}_{s}
{n}_{s}
{s}_{id}
unlabelled/{eye}/{id}/{s}
""".strip().splitlines()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_patient_is_one_group(scheme):
    table = split_of(written(scheme))
    assert same(table["group"], table["truth"]) and same(table["patient"], table["truth"])


@pytest.mark.parametrize("scheme", SCHEMES[:5])
@pytest.mark.parametrize(("patients", "scans"), [(4, 8), (12, 2)])
def test_few_patients_or_few_scans(scheme, patients, scans):
    table = split_of(written(scheme, patients, scans))
    assert same(table["group"], table["truth"])


def test_the_patient_is_named_as_in_the_path():
    firsts = [split_of(written(scheme))["patient"][0] for scheme in SCHEMES[:5]]
    assert firsts == ["0001", "Alder", "patient1", "0001", "0001"]


@pytest.mark.parametrize("name", ["CNV-{id}-{s}", "{id}_{eye}_{s}", "img{i}"])
def test_altered_copies_stay_with_their_originals(name):
    forms = ["aug_*", "flip_*", "Copy of *", "* (1)", "* - Copy", "*_rot15", "aug_0_*"]
    originals = written("{c}/" + name)
    copies = [written("{c}/" + form.replace("*", name))[start::7] for start, form in enumerate(forms)]
    groups = split_of(pd.concat([originals, pd.concat(copies).sort_index()], ignore_index=True))["group"]
    assert groups[96:].tolist() == groups[:96].tolist() and groups.nunique() >= 12


COUNTERS = """
{c}{j}
{c}_{j}
Image ({j}).TIFF
{j:06}
{i:06}
IMG_{j:04}.JPG
scan_{j:03}
{hash}
{new_uuid}
{hash:.8}
{eye}/{j}
{side}_{j}
scan_{i}_{eye}
{t:%Y-%m-%d}/IMG_{j:04}
{t:%Y%m%d}_{j:03}
{t:%Y%m%d_%H%M%S}_{s}
Screenshot {t:%Y-%m-%d at %H.%M.%S} ({s})
Bildschirmfoto {t:%Y-%m-%d um %H.%M.%S} ({s})
batch{v}/{j}
img{j:03}
{j}_resized
{c}-{t:%Y%m%d}-{j}
{c}_{t:%Y-%m-%d}_{j}
{site}_{j}
{mode}/{j}
Clinic_export_{j}_512x496
1.2.840.113619.2.{id}.{i}.dcm
""".strip().splitlines()


@pytest.mark.parametrize("name", COUNTERS)
def test_counters_are_no_patients(name):
    given = [written("train/{c}/" + name), written("test/{c}/" + name, 4, first=12)]
    table = split_of(pd.concat(given, ignore_index=True))
    assert set(table["patient"]) == {""} and not table["leak"].any() and table["group"].nunique() >= 6


@pytest.mark.parametrize(
    "name", ["img{j:03}", "scan_{j}", "{c}{j}.jpg", "{site}_{j}", "hospital{v}_{i}", "201{s}_{i}"]
)
def test_counted_scans_can_be_divided(name):
    table = split_of(written("{c}/" + name))
    assert table["group"].is_unique and table["split"].eq("test").sum() == 20


def test_folders_that_are_numbered_afresh_in_each_split_are_no_leak():
    table = split_of(
        pd.concat([written(f"{s}/{{c}}/{{in_class}}/{{s}}") for s in ("train", "test")], ignore_index=True)
    )
    assert not table["leak"].any() and table["group"].nunique() == 24
    assert "cannot be checked" in audit.patient_cautions(table)[-1]


@pytest.mark.parametrize("name", ["{c} {in_class}/{s}", "{in_class}/{hash}"])
def test_patients_that_are_numbered_afresh_in_each_class_are_no_leak(name):
    table = written("{c}/" + name)
    sides = np.where(table["truth"].isin([0, 11]), "test/", "train/")  # AMD's first, and DME's last
    table = split_of(table.assign(file=sides + table["file"]))
    assert not table["leak"].any() and same(table["group"], table["truth"])


def test_a_given_split_is_not_emptied_for_words_that_occur_all_over_it():
    parts = [written(f"{split}/{{c}}/{device}_{{i}}", 2) for split in ("train", "test") for device in TREES]
    assert not split_of(pd.concat(parts, ignore_index=True))["leak"].any()


def test_a_split_that_inference_empties_names_the_inference():
    with pytest.raises(retilid.RetilidError, match=r"If 0001 is not the patient of train/AMD/0001_OS_2\.png"):
        Split(split_of(written("{split}/{c}/{n:04}_{eye}_{s}"))).check_learnable()


def test_an_altered_name_that_every_patient_has_joins_nobody():
    table = split_of(written("{c}/{id}/{s}_denoised"))
    assert same(table["group"], table["truth"])


def test_a_surname_that_reads_as_an_eye_stays_on_one_side():
    table = written("{c}/{word}_{t:%Y-%m-%d}_{s}")
    table = split_of(table.assign(file=table["file"].str.replace("Alder", "Le")))
    assert same(table["group"], table["truth"])


def test_slices_with_one_time_stamp_stay_together_without_being_called_a_patient():
    table = split_of(written("{c}/{t:%Y%m%d_%H%M%S}_{s}", scans=2))
    assert same(table["group"], table["truth"]) and set(table["patient"]) == {""}


def test_roboflow_pictures_are_not_passed_off_as_checked_patients():
    assert (
        "cannot be checked" in audit.patient_cautions(split_of(written("{c}/img{n}_jpeg.rf.{hash}.jpg")))[-1]
    )


def test_cautions_need_only_the_columns_that_every_run_has_saved():
    saved = pd.DataFrame({"file": ["a.png", "b.png", "c.png"], "patient": ["0041", "41", ""], "inferred": ""})
    (caution,) = audit.patient_cautions(saved)
    assert "0041 and 41" in caution and not audit.patient_cautions(saved[1:])


def pooled(*schemes):
    parts = [written(scheme, 4).assign(source=number) for number, scheme in enumerate(schemes)]
    return identify(pd.concat(parts, ignore_index=True).assign(slice="", person="", series=""))


@pytest.mark.parametrize("name", ["{n:04}_{eye}_{s}", "{id}_{eye}/{s}", "patient{n}_slice{s}"])
def test_predictions_pool_a_patient_but_not_namesakes_from_two_folders(name):
    table = pooled("/home/user/north/" + name, "/home/user/south/" + name)
    assert same(table["patient"], table["truth"] + 100 * table["source"])
    table = pooled("C:\\scans\\" + name)
    assert same(table["patient"], table["truth"])


@pytest.mark.parametrize(
    "name",
    [
        "{word}_{t:%Y-%m-%d}_{s}",
        "{site}/IMG_{j:04}",
        "{id}/{site}/{j}",
        "{t:%Y%m%d}_{eye}_{j}",
        "001_{eye}_{id}",
    ],
)
def test_predictions_pool_nobody_on_a_guess(name):
    assert set(pooled(name)["patient"]) == {""}


def report(scans):
    return "\n".join(audit.findings(audit.audit(scans.listing(scans.split(retilid.preset("fast"))))))


def with_table(scans, path, **columns):
    scans.table[["file", "label"]].assign(**columns).to_csv(path / "labels.csv", index=False)
    return scans.labelled(path / "labels.csv")


def test_inspect_shows_the_inference_and_a_table_overrules_it(tmp_path):
    scans = retilid.load_scans(tree(tmp_path / "data", *written(SCHEMES[0], 4, 2)["file"]))
    assert "0001 for AMD/0001_OD_001.png" in report(scans) and "patient column" in report(scans)
    scans = with_table(scans, tmp_path, patient=["0041", "41", "41.0", *"abcde"])
    assert scans.table["group"].tolist() == [0, 0, 0, 1, 2, 3, 4, 5]
    assert "inferred" not in report(scans) and "0041 and 41 and 41.0" in report(scans)


def test_an_inferred_patient_does_not_change_the_labelling_that_earlier_runs_recorded(tmp_path):
    scans = retilid.load_scans(tree(tmp_path / "data", *written(SCHEMES[0], 4, 2)["file"]))
    said = scans.table[["label"]].assign(patient="", split="")
    for patient in "", scans.table["patient"]:
        recorded = hashlib.sha256(said.assign(patient=patient).to_json().encode()).hexdigest()
        assert with_table(scans, tmp_path, patient=patient).labelling == recorded


def test_inspect_does_not_say_none_of_what_it_cannot_check(tmp_path):
    scans = retilid.load_scans(tree(tmp_path, *written("{c}/{j}", 4, 2)["file"]))
    assert "volume or copy: cannot be checked for 8 scans" in report(scans)


@pytest.mark.parametrize(("scheme", "groups"), [("{id}/{s}", 6), ("{word}_{s}", 12)])
def test_a_table_shows_which_names_are_classes(tmp_path, scheme, groups):
    scans = retilid.load_scans(tree(tmp_path / "data", *written(scheme, 6, 2)["file"]))
    labels = np.repeat(["A", "B"], 6) if groups == 6 else np.repeat(TREES[:6], 2)
    assert with_table(scans, tmp_path, label=labels).table["group"].nunique() == groups
