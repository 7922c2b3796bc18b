import re
import shutil
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from openpyxl import Workbook
from openpyxl.styles import PatternFill
from samples import noise, tree, write_tiff

import retilid
from retilid import RetilidError, Run, summary
from retilid.data.sheets import open_table

CLEAN = """file,label,patient,split
x/007.png,Œdème,007,train
x/b.png,Œdème,07,test
y/c é.png,dry,07,
y/d.png,,,
"""
EXPECTED = [["Œdème", "007", "train"], ["Œdème", "07", "test"], ["dry", "07", ""], ["", "", ""], ["", "", ""]]


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    return retilid.load_scans(tree(root, "x/007.png", "x/b.png", "y/c é.png", "y/d.png", "z/d.png"))


def labelled(scans, path, contents=None):
    if contents is not None:
        path.write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return scans.labelled(path).table[["label", "patient", "split"]].to_numpy().tolist()


SAVED_AS = {
    "clean": CLEAN,
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "semicolons": CLEAN.replace(",", ";"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "set": CLEAN.replace("split", "Set"),
    "subset": CLEAN.replace("split", "subset"),
    "partition": CLEAN.replace("split", "partition"),
    "a separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "a title and blank rows": "Grading, May;final\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
    "stray spaces": CLEAN.replace(",", " ,\u00a0").replace("\n", " \n"),
    "letter case": CLEAN.replace("file,label", "File,LABEL")
    .replace("b.png,Œdème", "B.PNG,œdème")
    .replace("test", "Test"),
    "Windows paths": CLEAN.replace("x/", "C:\\scans\\x\\").replace("y/", ".\\y\\"),
    "bare names": CLEAN.replace("x/007.png", "7").replace("x/b.png", "b").replace("y/c é", "c e\u0301"),
    "other headings": CLEAN.replace("file,label,patient", "file_name,disease,Patient ID"),
    "protected ids": CLEAN.replace(",007,", ',"=""007""",'),
    "placeholders": CLEAN.replace("y/d.png,,,", "y/d.png,N/A,unknown,"),
    "an anonymiser's patient": CLEAN.replace("y/d.png,,,", "y/d.png,,De-identified,"),
    "a repeated row": CLEAN + "x/b.png,Œdème,,\n",
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_table_as_people_save_it(few, tmp_path, name):
    assert labelled(few, tmp_path / "t.csv", SAVED_AS[name]) == EXPECTED


def test_a_workbook_with_notes_numbers_and_merged_cells(few, tmp_path):
    book = Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Grades")
    for row in [["Title"], [], *(line.split(",") for line in CLEAN.splitlines())]:
        sheet.append([None, *row])
    sheet["B4"] = 7
    sheet.merge_cells("C4:C5")
    sheet.merge_cells("D5:D6")
    book.save(tmp_path / "t.xlsx")
    assert labelled(few, tmp_path / "t.xlsx") == EXPECTED
    book.copy_worksheet(sheet)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(RetilidError, match="sheet 'Grades' and in sheet 'Grades Copy'"):
        labelled(few, tmp_path / "t.xlsx")


def workbook(path, *replacements):
    """CLEAN as xlsx, with parts of its sheet's XML replaced."""
    book = Workbook()
    for line in CLEAN.splitlines():
        book.active.append(line.split(","))
    book.active["B4"], book.active["B5"] = '="dry"', '=""'
    book.active["XFD1048576"].fill = PatternFill("solid", start_color="FFFF00")
    book.save(path)
    with ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    with ZipFile(path, "w") as archive:
        for name, text in parts.items():
            for pattern, replacement in replacements:
                text = re.sub(pattern, replacement, text)
            archive.writestr(name, text)
    return path


def saved_value(cell, attributes, value):
    return f'<c r="{cell}">(<f>.*?</f>).*?</c>', rf'<c r="{cell}" {attributes}>\1<v>{value}</v></c>'


def test_a_workbook_gives_its_formulas_saved_values_and_formatting_costs_nothing(few, tmp_path):
    path = workbook(
        tmp_path / "t.xlsx", saved_value("B4", 't="str"', "dry"), saved_value("B5", 't="str"', "")
    )
    assert labelled(few, path) == EXPECTED
    assert [len(row) for row in open_table(path).sheet.grid.values()] == [4] * 5


@pytest.mark.parametrize("replacements", [[], [saved_value("B4", "", 0)]], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_that_was_never_calculated_is_no_label(few, tmp_path, replacements):
    with pytest.raises(RetilidError, match="row 4: the label is a formula with no saved value"):
        labelled(few, workbook(tmp_path / "t.xlsx", *replacements))


@pytest.mark.parametrize(
    ("encoding", "label"),
    [
        ("gbk", "黄斑水肿"),
        ("cp1251", "Норма"),
        ("cp1250", "obrzęk"),
        ("cp1252", "Œdème"),
        ("shift_jis", "正常"),
        ("cp949", "정상"),
    ],
)
def test_a_class_is_never_garbled(few, tmp_path, encoding, label):
    text = f"file,label\n007.png,CNV\nb.png,{label}\n"
    assert labelled(few, tmp_path / "t.csv", text)[1][0] == label
    with pytest.raises(RetilidError, match=r"not UTF-8.*Save the table as CSV UTF-8"):
        labelled(few, tmp_path / "t.csv", text.encode(encoding))


def test_windows_1252_may_have_accents_in_paths_and_notes(few, tmp_path):
    text = "file,label,note\nc é.png,dry,à revoir\n"
    assert labelled(few, tmp_path / "t.csv", text.encode("cp1252"))[2][0] == "dry"


@pytest.mark.parametrize(
    "heading",
    [
        *("MRN", "PatientName", "patient_no", "Pat ID", "pid", "participant_id", "Patient's name", "Subj #"),
        *(
            "Medical Record Number",
            "anon_patient_id",
            "ID_patient",
            "Patienten-Nr.",
            "hospital no",
            "case_id",
            "Patient ID No",
            "patient_hash",
        ),
    ],
)
def test_the_patient_s_column_under_its_many_names(few, tmp_path, heading):
    assert labelled(few, tmp_path / "t.csv", CLEAN.replace("patient", heading)) == EXPECTED


@pytest.mark.parametrize(("file", "label"), [("Image Path", "class_name"), ("image_id", "label")])
def test_the_file_and_the_label_under_other_names(few, tmp_path, file, label):
    text = CLEAN.replace("file", file, 1).replace("label", label, 1)
    assert labelled(few, tmp_path / "t.csv", text) == EXPECTED


def test_the_notes_say_which_columns_were_used_and_which_ignored(few, tmp_path):
    (tmp_path / "t.csv").write_text(
        "id,patient_age,Patient Sex,image,Label,diagnosis,patient,MRN,set,pathology\n"
        "1,70,F,b.png,a,x,,12,A,y\n2,70,F,007.png,a,x,Q,13,B,y\n"
    )
    scans = few.labelled(tmp_path / "t.csv")
    assert scans.table["patient"].tolist()[:2] == ["13", "12"] and set(scans.table["split"]) == {""}
    assert (
        "Columns of t.csv used: 'image' as file, label, 'MRN' as patient. "
        "Ignored: 'id', 'patient_age', 'Patient Sex', 'diagnosis', 'patient', 'set', 'pathology'."
    ) in scans.notes


@pytest.mark.parametrize(
    "label",
    [
        "CNV;DRUSEN",
        "GA | ERM",
        "cnv, drusen",
        "CNV+DRUSEN",
        "CNV and DRUSEN",
        "['CNV', 'DRUSEN']",
        "CNV DRUSEN",
    ],
)
def test_several_labels_in_a_cell_are_no_new_class(few, tmp_path, label):
    with pytest.raises(RetilidError, match=r"Row 4: .* one label a scan is the limit"):
        labelled(few, tmp_path / "t.csv", f'file,label\n007.png,CNV\nb.png,DRUSEN\nz/d.png,"{label}"\n')


@pytest.mark.parametrize("label", ["AMD, wet", "wet AMD", "RAO/RVO", "AMD with atrophy", "AMD+", "AMD_CNV"])
def test_an_honest_class_may_have_marks_in_its_name(few, tmp_path, label):
    text = f'file,label\n007.png,AMD\nb.png,CNV\nz/d.png,"{label}"\n'
    assert labelled(few, tmp_path / "t.csv", text)[4][0] == label


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (CLEAN + "d.png,a", "Row 6: 'd.png' could be y/d.png or z/d.png"),
        (CLEAN + "z/b.png,a\n\nq.png,a", "2 row.*Row 6: no scan matches 'z/b.png'. Row 8: .*'q.png'"),
        (CLEAN + "b.png,dry", "Row 6: 'b.png' has the label 'dry', but 'Œdème' in row 3"),
        (CLEAN + ",dry", "Row 6: it names no file"),
        (CLEAN + "z/d.png,#N/A", "Row 6: #N/A is a spreadsheet error"),
        (CLEAN + "z/d.png,a,,tset", "Row 6: Unknown split 'tset'. Did you mean 'test'"),
        ("file,label\nb.png,AMD, wet", "row 2: it has more cells"),
        ('file,label\nb.png,"AMD\n007.png,dry\n', "a quote is left open, in row 2"),
        ('file,label,note\nb.png,a,"dim\n007.png,dry,\n', "a quote is left open, in row 2"),
        ('file,label\nb.png,"A\nB"', "row 2: a cell has a line break"),
        ("file,label\nC:/one/x/b.png,\nC:/two/x/b.png,a", "Row 3: .* and row 2 differ, yet match the same"),
        ("file,label\n,\n", "no rows under its header"),
        ("file,slice,label\nb.png,2,a", "Row 2: 'b.png' has no slice 2"),
        ("file,label,Label\nb.png,a,b", "two columns are named label"),
        ("b.png,a", "no header row"),
        ("", "no header row"),
    ],
)
def test_an_unclear_table_is_refused_by_row(few, tmp_path, contents, message):
    with pytest.raises(RetilidError, match=message):
        labelled(few, tmp_path / "t.csv", contents)


def test_a_row_labels_a_folder_a_volume_or_a_slice(tmp_path):
    write_tiff(tree(tmp_path / "data", "eye/1.png", "eye/2.png") / "v.tif", map(noise, [5, 6, 7]))
    table = "file,slice,label\nv.tif,1.0,B\nv.tif,,A\neye,,C\n"
    found = labelled(retilid.load_scans(tmp_path / "data"), tmp_path / "t.csv", table)
    assert [row[0] for row in found] == list("CCABA")


@pytest.fixture(scope="module")
def unlabelled_run(scans, quick, tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabelled")
    (root / "data").mkdir()
    for row, path in enumerate(scans.paths):
        shutil.copy(path, root / f"data/{row:02}.png")
    return retilid.pretrain(root / "data", quick(), root / "run")


@pytest.fixture
def copy(unlabelled_run, tmp_path):
    return shutil.copytree(unlabelled_run.folder, tmp_path / "run")


@pytest.fixture
def table(scans):
    return scans.table[["label", "patient"]].assign(file=[f"{row:02}.png" for row in range(72)])


def save(table, folder):
    table.to_csv(folder / "labels.csv", index=False)
    return folder / "labels.csv"


def test_fit_gives_an_unlabelled_run_a_classifier_and_an_estimate(copy, table, folder, tmp_path):
    encoder = (copy / "encoder.safetensors").read_bytes()
    run = retilid.fit(copy, save(table[::2], tmp_path))
    assert (copy / "encoder.safetensors").read_bytes() == encoder and set(run.split["split"]) == {"train"}
    assert run.metrics["accuracy"] is None and run.split["label"].ne("").sum() == 36
    guesses = run.cv_predictions
    assert run.metrics["cross_validation"]["accuracy"] == np.mean(guesses["label"] == guesses["prediction"])
    assert "Cross-validated estimate" in summary.headline(run) and "36 scans of 24" in summary.headline(run)
    assert len(run.predict(folder).filter(like="p_").columns) == 4


def test_a_new_table_replaces_labels_split_scores_and_report(copy, table, tmp_path):
    held_out = table.assign(split=np.where(table.index % 18 < 2, "test", ""))  # 2 of a patient's 3 scans
    run = retilid.fit(copy, save(held_out, tmp_path))
    assert run.split["split"].value_counts().to_dict() == {"train": 60, "test": 8, "dropped": 4}
    assert any("Pre-training saw 8 test scans" in note for note in summary.cautions(run))

    (copy / "notebooks").mkdir()
    for name in ("report.html", "notebooks/04_linear_probe.ipynb", "notebooks/mine.ipynb"):
        (copy / name).touch()
    run = retilid.fit(run, save(table[["file", "label"]][:36], tmp_path))
    assert run.classes == ["CNV", "DME"] and set(run.split["split"]) == {"train"}
    assert run.metrics["accuracy"] is None and not (copy / "test_predictions.csv").exists()
    assert not (copy / "report.html").exists() and [p.name for p in copy.glob("notebooks/*")] == [
        "mine.ipynb"
    ]


def test_fit_keeps_the_test_set_and_repeats_itself(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    assert retilid.fit(copy).metrics == run.metrics
    again = retilid.fit(copy, save(run.split[["file", "label"]].apply(lambda c: c.str.lower()), tmp_path))
    assert again.metrics == run.metrics and again.split.equals(run.split)


def test_a_failed_fit_leaves_the_old_classifier(copy, table, tmp_path, monkeypatch):
    metrics = retilid.fit(copy, save(table, tmp_path)).metrics
    for bad, message in [(table[:18], "only class"), (table.assign(label=""), "No scan has a label")]:
        with pytest.raises(RetilidError, match=message):
            retilid.fit(copy, save(bad, tmp_path))
    monkeypatch.setattr("retilid.runs.fit.size_shortcut", lambda split: 1 / 0)  # the very last step
    with pytest.raises(ZeroDivisionError):
        retilid.fit(copy, save(table[:36], tmp_path))
    assert Run.open(copy).metrics == metrics and Run.open(copy).classifier.head.out_features == 4


def test_fit_finds_moved_data_and_refuses_other_data(own_folder, quick, tmp_path):
    run = retilid.pretrain(own_folder, quick(), tmp_path / "run", evaluate=False)
    moved = own_folder.rename(tmp_path / "moved")
    with pytest.raises(RetilidError, match=r"no longer in .*--data"):
        retilid.fit(run)
    with pytest.raises(RetilidError, match="does not hold the run's scans"):
        retilid.fit(run, data=moved / "CNV")
    assert retilid.fit(run, data=moved).data["folder"] == str(moved)


def test_a_run_from_a_table_pretrains_on_unlabelled_scans_too(unlabelled_run, table, quick, tmp_path):
    data = unlabelled_run.data["folder"]
    table.loc[table.index % 18 >= 12, "label"] = ""
    run = retilid.pretrain(retilid.load_scans(data, save(table, tmp_path)), quick(), tmp_path / "run")
    counts = pd.crosstab(run.split["pretraining"], run.split["label"] == "")
    assert counts.to_dict("index") == {"test": {False: 12, True: 0}, "train": {False: 36, True: 24}}
    assert retilid.pretrain(data, quick(), run.folder).metrics == run.metrics
    with pytest.raises(RetilidError, match="other labels"):
        retilid.pretrain(retilid.load_scans(data, save(table[:50], tmp_path)), quick(), run.folder)


def test_fit_lays_a_table_s_split_over_the_run_s(run, tmp_path):
    copy, table = shutil.copytree(run.folder, tmp_path / "run"), run.split[["file", "label"]].assign(split="")
    table.loc[run.split["split"].eq("train").idxmax(), "split"] = "train"
    assert retilid.fit(copy, save(table, tmp_path)).split["split"].equals(run.split["split"])
    table["split"] = np.where(table.index % 18 < 3, "test", "train")
    assert retilid.fit(copy, save(table, tmp_path)).split["split"].equals(table["split"])


@pytest.mark.parametrize("word", ["val", "test"])
def test_one_held_out_row_does_not_return_the_test_set_to_training(run, tmp_path, word):
    copy, table = shutil.copytree(run.folder, tmp_path / "run"), run.split[["file", "label"]].assign(split="")
    row, tested = run.split["split"].eq("train").idxmax(), run.split["split"] == "test"
    table.loc[row, "split"] = word
    fitted = retilid.fit(copy, save(table[:-3], tmp_path))
    assert fitted.split["split"][tested].eq("test").all() and fitted.split["split"][row] == word
    assert "3 scans that had a label before have none" in " ".join(summary.cautions(fitted))


def test_known_patients_last_until_a_table_names_others(copy, table, quick, tmp_path):
    retilid.fit(copy, save(table, tmp_path))
    run = retilid.fit(copy, labels := save(table[["file", "label"]], tmp_path))
    assert run.split["patient"].equals(table["patient"]) and run.split["group"].nunique() == 24
    assert (
        retilid.pretrain(retilid.load_scans(run.data["folder"], labels), quick(), copy).metrics == run.metrics
    )
    assert set(retilid.fit(copy, save(table[:36].assign(patient="x"), tmp_path)).split["patient"]) == {
        "x",
        "",
    }


@pytest.mark.parametrize(("patients", "groups"), [("abc", 4), ("aab", 1)])
def test_a_table_overrules_a_patient_that_cannot_be_one(tmp_path, patients, groups):
    scans = retilid.load_scans(tree(tmp_path / "data", *(f"amd_2024_{n}.png" for n in range(4))))
    table = pd.DataFrame({"file": scans.table["file"][:3], "label": "A", "patient": list(patients)})
    assert scans.labelled(save(table, tmp_path)).table["group"].nunique() == groups


def test_a_name_that_is_both_a_folder_and_a_scan_is_refused(tmp_path):
    scans = retilid.load_scans(tree(tmp_path / "data", "1/3.png", "2/1.png"))
    with pytest.raises(RetilidError, match=r"could be 1 or 2/1\.png"):
        labelled(scans, tmp_path / "t.csv", "file,label\n1,A")
