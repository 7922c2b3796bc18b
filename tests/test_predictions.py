import json
import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from samples import fundus, noise, tree
from scipy.special import softmax
from sklearn.calibration import calibration_curve

import retilid
from retilid import RetilidError, summary
from retilid.analysis.calibration import calibration_error, fit_temperature, reliability
from retilid.analysis.familiarity import Familiar
from retilid.classify import delivery
from retilid.classify.pooling import pool
from retilid.classify.task import Task
from retilid.data.phantoms import write_phantoms


def honest(count):
    """Logits, and labels drawn with just the probabilities that they state."""
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (count, 4))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_a_known_temperature_is_recovered(temperature):
    logits, labels = honest(5000)
    assert fit_temperature(logits * temperature, labels) == pytest.approx(temperature, rel=0.05)


def test_a_few_right_answers_do_not_make_certainty():
    logits = 9 * np.eye(2)[[0, 1] * 4]
    assert softmax(logits / fit_temperature(logits, logits.argmax(1)), 1).max() == pytest.approx(
        0.9, abs=1e-3
    )


def test_reliability_agrees_with_scikit_learn(monkeypatch):
    monkeypatch.setattr("retilid.analysis.calibration.BIN_EDGES", np.linspace(0, 1, 6))
    logits, labels = honest(5000)
    confidence, right = softmax(logits, 1).max(1), logits.argmax(1) == labels
    table = reliability(confidence, right)
    np.testing.assert_allclose(
        table[["accuracy", "confidence"]].T,
        calibration_curve(right, confidence, n_bins=5, strategy="uniform"),
    )
    assert (table["low"] < table["accuracy"]).all() and (table["accuracy"] < table["high"]).all()
    assert calibration_error(confidence, right) < 0.02 < 0.1 < calibration_error(confidence**0.3, right)


def test_the_delivered_probabilities_use_a_temperature_from_held_out_patients(
    scans, quick, tmp_path, monkeypatch
):
    fits, fit = [], Task.train
    monkeypatch.setattr(Task, "train", lambda *call: fits.append(call[2]) or fit(*call))
    run = retilid.pretrain(scans, quick(classifier="probe"), tmp_path / "a")
    fits.sort(key=len)  # the delivered classifier's last
    patients = [set(run.split["patient"][rows]) for rows in fits]
    assert [len(fits[-1]) - len(rows) for rows in fits] == [3 * len(patients[-1] - kept) for kept in patients]
    assert len(fits) == 4 and not set.intersection(*patients)  # each patient is held out, whole, once

    monkeypatch.setattr(delivery, "fit_temperature", lambda *_: 1.0)
    raw = retilid.pretrain(scans, quick(classifier="probe"), tmp_path / "b").test_predictions.filter(
        like="p_"
    )
    temperature = run.metrics["calibration"]["temperature"]
    assert abs(temperature - 1) > 0.05 and f"{temperature:.2f}" in summary.calibration(run)
    np.testing.assert_allclose(
        run.test_predictions.filter(like="p_"), softmax(np.log(raw) / temperature, 1), atol=1e-4
    )


def test_familiarity_passes_new_patients_and_stops_a_shift_off_the_data():
    rng = np.random.default_rng(0)
    mixing, groups = rng.normal(size=(5, 40)), np.repeat(np.arange(200), 3)
    features = 10 + rng.normal(size=(200, 5))[groups] @ mixing + rng.normal(0, 0.1, (600, 40))
    familiar = Familiar.around(features[:150])
    familiar = familiar.sized_for(familiar.distance(features[150:300]))
    assert np.mean(familiar.distance(features[300:]) > 1) < 0.02
    assert np.mean(familiar.distance(features[300:] + rng.normal(0, 1, (300, 40))) > 1) > 0.98


def test_every_flag_and_the_summary_that_counts_them(scans, quick, tmp_path):
    run = retilid.pretrain(scans, quick(epochs=15, finetune_steps=30), tmp_path / "run")
    assert run.predict(write_phantoms(tmp_path / "new", 20, seed=5))["flag"].ne("").mean() <= 0.05
    stripes = np.tile(120 + 120 * np.sin(np.arange(224) / 4)[:, None], 288)
    images = {
        "blank": [np.full((50, 60), 255), noise(0) // 100],
        "not_bscan": [fundus(), fundus()[100:300, 100:300, 1], noise(0, 200), scans.read(0).T],
        "unfamiliar": [stripes],
    }
    (folder := tmp_path / "odd").mkdir()
    for flag, pictures in images.items():
        for number, picture in enumerate(pictures):
            Image.fromarray(picture.astype(np.uint8)).save(folder / f"{flag}-{number}.png")
    (folder / "unreadable-0.png").touch()
    table = run.predict([folder, scans.paths[0]])
    assert table["flag"].tolist() == [*(path.stem[:-2] for path in sorted(folder.iterdir())), ""]
    assert table["prediction"].ne("").sum() == 8
    counts, problem, _ = summary.predicted(run, table, "scan")
    assert re.fullmatch(
        r"9 scan\(s\): 1 \w+; 8 flagged \(2 blank, 4 not_bscan, 1 unfamiliar, 1 unreadable\), "
        r"and not counted in any class\.",
        counts,
    )
    assert "unreadable-0.png" in problem


def test_pooling_averages_the_usable_scans():
    rows = [
        ("x/v.tif", "v", "7", "A", 0.9, ""),
        ("x/v.tif", "v", "7", "B", 0.4, "unfamiliar"),
        ("x/v.tif", "v", "7", "B", 0.0, "not_bscan"),
        ("x/a.png", "", "7", "B", 0.1, "unfamiliar"),
        ("y/b.png", "", "", "", np.nan, "unreadable"),
        ("c.png", "", "", "A", 0.7, "blank"),
    ]
    scans = pd.DataFrame(rows, columns=["file", "volume", "patient", "prediction", "p_A", "flag"])
    scans["p_B"] = 1 - scans["p_A"]

    def pooled(by):
        table = pool(scans, by, ["A", "B"]).fillna(-1).round(2)
        return table[[by, "scans", "prediction", "p_A", "n_B", "flag"]].to_numpy().tolist()

    rest = [["y/b.png", 1, "", -1, 0, "unreadable"], ["c.png", 1, "A", 0.7, 0, "blank"]]
    assert pooled("volume") == [["v", 3, "A", 0.65, 1, ""], ["x/a.png", 1, "B", 0.1, 1, "unfamiliar"], *rest]
    assert pooled("patient") == [["7", 4, "B", 0.47, 2, "unfamiliar"], *rest]
    assert [row[:2] for row in pooled("folder")] == [["x", 4], ["y", 1], [".", 1]]


def test_the_exported_encoder_is_plain_timm(folder, quick, tmp_path):
    config = quick(encoder="resnet18", epochs=1, precision="float32")
    run = retilid.pretrain(folder / "CNV", config, tmp_path / "run")
    model = timm.create_model("resnet18", in_chans=1, num_classes=0).eval()
    model.load_state_dict(load_file(run.export(tmp_path / "encoder.safetensors")))
    views = F.interpolate(
        torch.tensor(run.prepare(folder / "DME"))[:, None] / 255, (48, 112), mode="bilinear"
    )
    np.testing.assert_allclose(model((views - 0.449) / 0.226).detach(), run.embed(folder / "DME"), atol=1e-4)


def test_the_onnx_classifier_predicts_alike(run, folder, tmp_path):
    session = onnxruntime.InferenceSession(path := run.export(tmp_path / "classifier.onnx"))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == run.classes
    for paths in (folder, folder / "CNV/CNV-1-1.png"):
        (probabilities,) = session.run(None, {"scans": run.prepare(paths)})
        np.testing.assert_allclose(probabilities, run.predict(paths).filter(like="p_"), atol=1e-4)
    assert b".py" not in path.read_bytes()
    for name, message in [(run.folder / "encoder.safetensors", "exists"), (tmp_path / "a.pt", "Name a")]:
        with pytest.raises(RetilidError, match=message):
            run.export(name)


def test_a_folder_above_the_data_is_no_patient(run, tmp_path):
    tree(tmp_path / "p2041/new", "a.png", "b.png", "patient 1/OD/c.png", "patient 1/OS/d.png")
    assert run.predict(tmp_path / "p2041/new", by="patient")["scans"].tolist() == [1, 1, 2]
