"""That nothing learns from the scans on which it is judged, with the default encoder and self-training."""

import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import retilid
from retilid.classify import folds
from retilid.classify.task import Task

SMALL = {"height": 32, "width": 64, "batch_size": 16, "k": 8, "precision": "float32", "device": "cpu"}
BRIEF = {"epochs": 1, "epoch_scans": 0, "finetune_epochs": 1, "finetune_steps": 3}
CONFIG = retilid.preset("fast", weights="random", **SMALL | BRIEF)


def label_table(folder):
    """Patients 1 to 4 test and 5 to 8 validate. Only a patient's first scan has a label.

    Their second is held out with it, and the table says nothing of their third.
    """
    table = pd.DataFrame({"file": sorted(path.name for path in folder.glob("*.png"))})
    names = table["file"].str.extract(r"(?P<label>\w+)-(?P<patient>\d+)-(?P<scan>\d)")
    patient = names["patient"].astype(int)
    split = pd.Series(np.select([patient <= 4, patient <= 8], ["test", "val"], "train"))
    table = table.assign(label=names["label"].where(names["scan"] == "1", ""), split=split, patient=patient)
    return table[names["scan"] != "3"]


def finished_run(data, table, out):
    table.to_csv(out.with_suffix(".csv"), index=False)
    return retilid.pretrain(retilid.load_scans(data, out.with_suffix(".csv")), CONFIG, out)


@pytest.fixture(scope="module")
def data(folder, tmp_path_factory):
    flat = tmp_path_factory.mktemp("flat")
    for path in folder.glob("*/*.png"):
        shutil.copy(path, flat)
    return flat


@pytest.fixture(scope="module")
def watched(data, tmp_path_factory):
    """A run, and the rows that made each of its classifiers and their familiar regions, by name."""
    taught, regions, names = {}, {}, {}
    train, familiar_region = Task.train, folds.familiar_region

    def spy_on_training(task, name, rows, *rest, **options):
        classifier = train(task, name, rows, *rest, **options)
        taught[name], names[classifier] = rows, name
        return classifier

    def spy_on_region(task, classifier, rows):
        regions[names[classifier]] = rows
        return familiar_region(task, classifier, rows)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Task, "train", spy_on_training)
        patch.setattr(folds, "familiar_region", spy_on_region)
        run = finished_run(data, label_table(data), tmp_path_factory.mktemp("runs") / "run")
    return run, taught, regions


def test_other_held_out_scans_and_labels_change_nothing_that_is_fitted(watched, data, tmp_path):
    first, changed, table = watched[0], shutil.copytree(data, tmp_path / "data"), label_table(data)
    assert first.config.encoder == "regnety_002" and first.metrics["guessed_labels"] > 0
    for path in changed.glob("*-[1-8]-?.png"):
        Image.open(path).point(lambda grey: 255 * (grey / 255) ** 2).rotate(3).save(path)
    held_out = table["split"].ne("train") & table["label"].ne("")
    table.loc[held_out, "label"] = np.roll(table["label"][held_out], 2)
    second = finished_run(changed, table, tmp_path / "run")

    for name in (
        "encoder.safetensors",
        "classifier.safetensors",
        "familiar.safetensors",
        "cv_predictions.csv",
    ):
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes(), name
    assert first.test_predictions["label"].ne(second.test_predictions["label"]).all()
    assert first.test_predictions["p_CNV"].ne(second.test_predictions["p_CNV"]).any()


def test_a_fold_s_teacher_classifier_and_region_never_meet_its_patients(watched):
    run, taught, regions = watched
    patients = run.split["file"].str.split("-").str[1].astype(int).to_numpy()
    spared = []
    for name in ("fold 1", "fold 2", "fold 3"):
        met = patients[np.concatenate([taught[f"guesses for {name}"], taught[name], regions[name]])]
        spared += set(range(9, 25)) - set(met)
    assert sorted(spared) == list(range(9, 25))  # each training patient, by exactly one fold
