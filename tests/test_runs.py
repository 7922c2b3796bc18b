import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

import retilid
from retilid import RetilidError, Run, summary
from retilid.files import atomic, read_csv, write_csv
from retilid.training import loop


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_moved_run_predicts_what_its_metrics_say(run, folder, tmp_path):
    test = pd.read_csv(run.folder / "split.csv").query("split == 'test'")
    moved = Run.open(shutil.copytree(run.folder, tmp_path / "moved"), "cpu")
    table = moved.predict(folder / file for file in test["file"])
    assert list(table) == ["file", "slice", "prediction", "p_CNV", "p_DME", "p_DRUSEN", "p_NORMAL", "flag"]
    assert run.metrics["accuracy"] == np.mean(table["prediction"].to_numpy() == test["label"].to_numpy())
    np.testing.assert_allclose(table.filter(like="p_"), run.test_predictions.filter(like="p_"), atol=1e-5)


def test_embed_gives_the_pretrained_features(run, folder):
    np.testing.assert_allclose(run.embed(folder), run.features(), atol=1e-5)
    assert not np.allclose(run.features(), run.features("untrained"), atol=0.01)


def test_bad_files_are_flagged_and_the_rest_predicted(run, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("retilid.data.images.CHUNK", 2)
    Image.new("L", (300, 200), 40).save(tmp_path / "grey.png")
    (tmp_path / "text.png").write_text("no image")
    table = run.predict([folder / "CNV/CNV-1-1.png", tmp_path])
    assert table["flag"].tolist() == ["", "blank", "unreadable"]
    assert table["prediction"].ne("").tolist() == table["p_CNV"].notna().tolist() == [True, True, False]
    with pytest.raises(RetilidError, match=r"text\.png"):
        run.embed(tmp_path)


def test_the_table_holds_every_control_at_every_budget(run):
    table = pd.DataFrame(run.metrics["table"]).set_index(["features", "protocol", "label_share"])
    assert len(table) == 3 * 2 * 3 + 2 and table.loc[("none", "chance", 1), "accuracy"] == 0.25
    assert table.loc[("pretrained", "delivered", 1), "accuracy"] == run.metrics["accuracy"]
    for features in ("pretrained", "untrained", "pixels"):
        row = table.loc[features, "probe", 0.1]
        assert (row["labels"], len(row["accuracy_by_seed"])) == (8, 3)
        assert row["accuracy"] == pytest.approx(np.mean(row["accuracy_by_seed"]))


def test_paper_evaluation_runs_both_protocols_over_three_seeds(scans, quick, tmp_path):
    config = quick(evaluation="paper", classifier="linear", linear_epochs=2, augment="simclr", flatten=False)
    table = pd.DataFrame(retilid.pretrain(scans, config, tmp_path).metrics["table"])
    trained = table[table["protocol"].isin(["linear", "finetune"])]
    assert trained["accuracy_by_seed"].map(len).tolist() == [3] * 6


def test_a_delivered_probe_is_the_probe_in_the_table(scans, quick, tmp_path):
    delivered, probe, *_ = retilid.pretrain(scans, quick(classifier="probe"), tmp_path).metrics["table"]
    assert delivered | {"protocol": "probe"} == probe


@pytest.mark.parametrize("classifier", ["finetune", "probe"])
def test_held_out_scans_reach_nothing_that_is_fitted(own_folder, quick, tmp_path, classifier):
    for path in sorted(own_folder.glob("*/*.png")):
        split = ["test", "val", "train", "train"][int(path.stem.split("-")[1]) // 7]
        (target := own_folder / split / path.parent.name).mkdir(parents=True, exist_ok=True)
        path.rename(target / path.name)
    first = retilid.pretrain(own_folder, quick(classifier=classifier), tmp_path / "a")
    for path in [*own_folder.glob("test/*/*.png"), *own_folder.glob("val/*/*.png")]:
        Image.open(path).rotate(180).save(path)
    second = retilid.pretrain(own_folder, quick(classifier=classifier), tmp_path / "b")
    for name in ("encoder.safetensors", "classifier.safetensors"):
        assert (first.folder / name).read_bytes() == (second.folder / name).read_bytes()
    assert not first.test_predictions.equals(second.test_predictions) and "val_accuracy" in first.metrics


def test_a_finished_run_is_reused_wherever_the_data_is(run, own_folder, quick):
    before = contents(run.folder)
    assert retilid.pretrain(own_folder, quick(device="auto"), run.folder).metrics == run.metrics
    assert contents(run.folder) == before


def test_an_interrupted_run_resumes_to_the_same_result(run, scans, quick, tmp_path, monkeypatch):
    def stop_in_epoch_2(progress, *_):
        if progress.history:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_check_finite", stop_in_epoch_2)
        retilid.pretrain(scans, quick(), tmp_path)
    with pytest.raises(RetilidError, match="unfinished"):
        Run.open(tmp_path).predict(scans.folder)
    resumed = retilid.pretrain(scans, quick(), tmp_path)
    assert resumed.test_predictions.equals(run.test_predictions) and resumed.metrics == run.metrics


def test_other_settings_data_and_folders_are_refused(run, own_folder, quick):
    with pytest.raises(RetilidError, match="epochs=2, not 3"):
        retilid.pretrain(own_folder, quick(epochs=3), run.folder)
    (own_folder / "CNV/CNV-1-1.png").unlink()
    with pytest.raises(RetilidError, match=r"other data.*missing, such as CNV/CNV-1-1\.png"):
        retilid.pretrain(own_folder, quick(), run.folder)
    with pytest.raises(RetilidError, match="is not a run"):
        retilid.pretrain(own_folder, quick(), own_folder)


def test_a_replaced_weights_file_makes_another_run(folder, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file(timm.create_model("regnety_002").state_dict(), "start.safetensors")
    scans = retilid.load_scans(folder / "CNV")
    config = quick(encoder="regnety_002", weights="start.safetensors", epochs=1, height=32, width=32)
    first = retilid.pretrain(scans, config, evaluate=False)
    assert retilid.pretrain(scans, config, evaluate=False).folder == first.folder
    first.export(tmp_path / "next.safetensors").replace(config.weights)
    assert retilid.pretrain(scans, config, evaluate=False).folder != first.folder
    with pytest.raises(RetilidError, match="other weights"):
        retilid.pretrain(scans, config, first.folder)


def test_collapsed_features_are_pointed_out(run, tmp_path):
    assert "collapsed" not in " ".join(summary.cautions(run))
    copy = shutil.copytree(run.folder, tmp_path / "run")
    np.save(copy / "features/pretrained.npy", np.ones_like(run.features()))
    assert "collapsed" in " ".join(summary.cautions(retilid.fit(copy)))


def test_a_finished_run_is_not_called_unfinished(run, tmp_path):
    shutil.copytree(run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("*_predictions.csv"))
    for name in ("cv_predictions", "test_predictions"):
        with pytest.raises(RetilidError, match="is finished"):
            getattr(Run.open(tmp_path / "run"), name)


def test_unlabelled_scans_give_an_encoder_under_runs(folder, quick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = retilid.pretrain(folder / "CNV", quick(batch_size=64))  # fewer scans than a batch
    assert run.folder.parent == Path("runs") and run.folder.name.startswith("CNV-")
    assert run.metrics["accuracy"] is None and "no labels" in summary.headline(run)
    assert run.embed(folder / "DME").shape == (18, 128)
    with pytest.raises(RetilidError, match="no labels"):
        run.predict(folder)


def test_identical_files_get_identical_features(folder, quick, tmp_path):
    (tmp_path / "data").mkdir()
    files = sorted(folder.glob("CNV/*.png"))[:16]
    for index, path in enumerate([*files, files[0]]):  # the copy falls alone into a second batch
        shutil.copy(path, tmp_path / f"data/{index:02}.png")
    features = retilid.pretrain(tmp_path / "data", quick(), tmp_path / "run").features()
    with pytest.warns(UserWarning, match="2 of 17"):
        retilid.lid(features, 8)


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic(path) as partial:
        partial.write_text("half")
        raise OSError("disk full")
    assert contents(tmp_path) == {path: b"old"}


def test_text_stays_text_in_csv_files(tmp_path):
    names = ["=1+1", "@a", "-b", "'quoted", "007", "NA", "", 'é, "x"']
    write_csv(pd.DataFrame({"name": names, "number": -1.5}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text("utf-8").splitlines()[1] == "'=1+1,-1.5"
    assert read_csv(tmp_path / "t.csv", ["name"])["name"].tolist() == names


def test_feature_space_is_saved_only_under_the_lock(run, tmp_path, monkeypatch):
    monkeypatch.setattr("retilid.analysis.feature_space.umap_layout", lambda features, _: features[:, :2])
    copy = Run.open(shutil.copytree(run.folder, tmp_path / "run", ignore=shutil.ignore_patterns("feature_*")))
    with copy.files.locked():
        unsaved = copy.feature_space()
    assert not (copy.folder / "feature_space.csv").exists()
    assert copy.feature_space().equals(unsaved) and (copy.folder / "feature_space.csv").exists()
