"""What users of a released version already have: run folders, and copies of the lessons."""

import json
import re
import shutil
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from safetensors.numpy import save_file

import retilid
from retilid import RetilidError, Run, course, summary
from retilid.batch.execute import notebook_folder
from retilid.runs.identity import folder_in, saved_settings
from retilid.runs.migrations import format_3_name

FORMAT_3 = Path(__file__).parent / "format-3"


def made_up_weights(tensors):
    """A RegNet is too large to commit, so its tensors' names and shapes are filled from a fixed stream."""
    stream, weights = np.random.RandomState(0), {}
    for name, sides in pd.read_csv(tensors, dtype=str, keep_default_na=False).to_numpy():
        shape = [int(side) for side in sides.split()]
        if len(shape) > 1:
            values = stream.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        else:
            values = stream.normal(1.0 if name.endswith(("weight", "var")) else 0.0, 0.1, shape)
        weights[name] = np.array(values, np.float32 if shape else np.int64)
    return weights


@pytest.mark.parametrize(("version", "way_out"), [(99, "Upgrade"), (2, "Train again"), (1, "Train again")])
def test_a_format_that_cannot_be_read_gets_one_line(run, tmp_path, version, way_out):
    record = json.loads((run.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(record | {"format": version}))
    with pytest.raises(RetilidError, match=way_out):
        Run.open(tmp_path)


@pytest.mark.parametrize("version", [3])
def test_a_saved_run_still_opens_whole(version):
    """Never remake these fixtures: they stand for the run folders that users already have."""
    saved = Path(__file__).parent / f"format-{version}"
    run, expected = Run.open(saved / "run", "cpu"), pd.read_csv(saved / "expected.csv")
    table = run.predict(saved.with_name("format-3") / "simulated-scans")
    np.testing.assert_allclose(table.filter(like="p_"), expected.filter(like="p_"), atol=5e-3)
    assert len(run.split) == len(run.features()) == len(run.features("untrained")) == 36
    assert (len(run.history), len(run.test_predictions), len(run.feature_space())) == (20, 12, 24)
    assert "12 scans of 4 patients" in summary.headline(run) and len(summary.results_table(run)) == 8
    noise = np.random.default_rng(0).normal(size=(1, 128))
    assert run.familiar.distance(noise) > 1 and run.metrics["calibration"]["scans"] == 24


def test_a_format_3_regnet_predicts_as_the_release_did(tmp_path):
    copy = shutil.copytree(FORMAT_3 / "regnet", tmp_path / "run")
    save_file(made_up_weights(copy / "tensors.csv"), copy / "classifier.safetensors")
    table = Run.open(copy, "cpu").predict(FORMAT_3 / "simulated-scans")
    expected = pd.read_csv(copy / "expected.csv").filter(like="p_")
    np.testing.assert_allclose(table.filter(like="p_"), expected, atol=1e-3)


def test_a_format_3_run_keeps_its_scans_though_more_files_are_now_read(run, own_folder, quick, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    new, old = (json.loads((folder / "config.json").read_text()) for folder in (copy, FORMAT_3 / "run"))
    record = {part: {name: new[part][name] for name in old[part]} for part in ("settings", "data")}
    (copy / "config.json").write_text(json.dumps(record | {"format": 3}))
    run.split[pd.read_csv(FORMAT_3 / "run/split.csv").columns].to_csv(copy / "split.csv", index=False)
    Image.open(own_folder / "CNV/CNV-1-1.png").save(own_folder / "CNV/passed-over.webp")

    assert retilid.pretrain(own_folder, quick(), copy).metrics == run.metrics
    fitted = retilid.fit(copy, data=own_folder)
    assert fitted.test_predictions.equals(run.test_predictions)
    assert "1 scan(s) could not be read when" in repr(fitted.scans())
    (own_folder / "CNV/passed-over.webp").rename(own_folder / "CNV/added.png")
    with pytest.raises(RetilidError, match="are new"):
        fitted.scans()


def test_format_3_s_own_name_for_a_run_is_still_found(run, scans, quick, tmp_path, monkeypatch):
    named = SimpleNamespace(name="simulated", fingerprint="abc", labelling=None)
    assert (
        format_3_name(named, saved_settings(retilid.preset("fast", frame=0, epoch_scans=0)))
        == "simulated-simclr-regnety_002-bf55e242"
    )  # as released
    monkeypatch.chdir(tmp_path)
    copy = shutil.copytree(run.folder, Path("runs", format_3_name(scans, saved_settings(quick()))))
    assert retilid.pretrain(scans, quick()).folder == copy
    run.split.assign(pretraining="train").to_csv(copy / "split.csv", index=False)
    assert folder_in(Path("runs"), scans, quick()) != copy


def test_what_the_released_lessons_import_is_still_there():
    for name in (FORMAT_3 / "lesson-imports.txt").read_text().split():
        assert resolve_name(name) is not None


def test_today_s_lessons_import_the_public_surface_alone():
    text = "".join(path.read_text("utf-8") for path in notebook_folder().glob("*.ipynb"))
    assert set(re.findall(r"from (retilid\S*) import", text)) == {"retilid", "retilid.course"}
    assert all(getattr(course, name) is not None for name in course.__all__)
