import json
import os
import signal
import time

import forks
import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import retilid
from retilid import RetilidError
from retilid.batch.workers import worker_devices
from retilid.cli import app
from retilid.config import PAPER_SEEDS, PRESETS
from retilid.studies import grids, models, tables
from retilid.studies.study import Study

SHORT = "epochs=1 height=32 width=48 batch_size=16 k=8 finetune_steps=2 device=cpu"
NAMES = ["simclr", "simsiam", "barlow", "lfr", "ijepa", "aim", "ldreg", "retilid", "supervised", "untrained"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("studies")


@pytest.fixture(scope="module")
def words(folder, home):
    def command(name, out, *more):
        settings = [f"--set={setting}" for setting in SHORT.split()]
        return list(
            map(str, ["study", name, folder, "--out", out, "--runs", home / "runs", *settings, *more])
        )

    return command


@pytest.fixture(scope="module")
def study(words):
    return lambda *arguments: CliRunner().invoke(app, words(*arguments))


@pytest.fixture(scope="module")
def methods(study, home):
    result = study("methods", out := home / "a {study}", "--seeds=1,2")
    assert result.exit_code == 0, result.exception
    return out


def test_a_methods_study_gives_a_row_for_each_run_budget_and_seed(methods, home):
    table = pd.read_csv(methods / "results.csv")
    expected = [(name, seed, share) for name in NAMES for seed in (1, 2) for share in (1, 0.1, 0.01)]
    assert sorted(zip(table["method"], table["seed"], table["label_share"], strict=True)) == sorted(expected)
    assert table["accuracy"].between(0, 1).all() and set(table["weights"]) == {"random"}
    assert set(table["method"][table["beta"] > 0]) == {"retilid", "ldreg"}
    for row in table.query("label_share == 1 and method not in ['supervised', 'untrained']").itertuples():
        tested = retilid.Run.open(home / "runs" / row.run).test_predictions
        assert row.accuracy == pytest.approx(np.mean(tested["label"] == tested["prediction"]), abs=1e-5)
        assert row.views == row.steps * 16 * (1 if row.method in ("lfr", "ijepa", "aim") else 2)


def test_it_writes_a_report_and_tables(methods):
    page = (methods / "report.html").read_text("utf-8")
    assert "A study on eyes (simulated)" in page and "original LDReg" in page and "committed" not in page
    assert [path.name[:2] for path in (methods / "notebooks").iterdir()] == ["07"]
    rows = pd.read_csv(methods / "results.csv").query("method == 'barlow' and label_share == 1")["accuracy"]
    for file in ("methods.md", "methods.tex"):
        lines = (methods / "tables" / file).read_text("utf-8").splitlines()
        assert f"{100 * rows.mean():.1f} ± {100 * rows.std():.1f}" in next(x for x in lines if "barlow" in x)
    assert r"100\% of labels" in lines[2]


def test_pooled_curves_have_scikit_learn_s_area(methods):
    run = Study.open(methods).first_runs("methods")["simclr"]
    roc, tested = models.pooled_curves({"a": run}).query("curve == 'ROC'"), run.test_predictions
    expected = roc_auc_score(pd.get_dummies(tested["label"]), tested.filter(like="p_"), average="micro")
    assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(expected, abs=0.005)


def test_a_dry_run_counts_shared_runs_and_writes_nothing(methods, study, home):
    before = set(home.rglob("*"))
    result = study("ablation", home / "dry", "--seeds=1,2", "--dry-run")
    assert "8 jobs, of which 4 are done" in result.stdout and "Time: roughly" in result.stdout
    assert set(home.rglob("*")) == before


def test_a_failed_job_is_named_and_spares_the_rest(methods, study, home):
    (grid := home / "grid.toml").write_bytes(b"\xef\xbb\xbfk = [200, 8, 4]\r\nqueue_size = 256\r\n")
    result = study(grid, out := home / "grid", "--seeds=1", "--jobs=1")
    assert isinstance(result.exception, RetilidError)
    assert str(result.exception).startswith("1 of 3 jobs failed. [k=200, seed 1] ")
    assert pd.read_csv(out / "results.csv")["in_grid"].unique().tolist() == ["k=8", "k=4"]
    page = (out / "report.html").read_text("utf-8")
    assert "cannot supply k=200" in page and "Your own grid" in page and "The weight of the term" not in page


def test_ctrl_c_stops_the_kernels_and_leaves_a_job_to_resume(words, home, tmp_path):
    command = words("ablation", home / "stopped", "--set=epochs=999", "--runs", runs := home / "long")
    script = "from signal import *; signal(SIGINT, default_int_handler)"  # a background shell ignores it
    process = forks.start(
        forks.run_script, f"{script}; import retilid.__main__", command, tmp_path, env=os.environ
    )
    while not list(runs.glob("*/checkpoint.safetensors")):
        assert process.is_alive()
        time.sleep(0.3)
    kernels = psutil.Process(process.pid).children()
    os.kill(process.pid, signal.SIGINT)
    assert forks.finish(process, timeout=60) == 130 and "Repeat the command to resume" in (
        tmp_path / "err"
    ).read_text("utf-8")
    assert kernels and not psutil.wait_procs(kernels, 10)[1] and len(list(runs.iterdir())) <= 2


def test_a_folder_keeps_its_tables_and_refuses_other_settings(methods, study, home, scans):
    old = Study.open(methods)
    more = {name: grids.built_in(old.base)[name] for name in ("ldreg", "forms")}
    record = Study.plan(more, scans, old.base, [5], methods).record()
    assert record["seeds"] == {"methods": [1, 2], "ldreg": [1, 2, 5], "forms": [5]}
    assert record["runs"] == str(home / "runs")
    assert "method=simclr, not lfr" in str(study("ablation", methods, "--set=method=lfr").exception)
    assert "its runs in" in str(study("ablation", methods, "--runs", home / "elsewhere").exception)
    assert "epochs=1, not 2" in str(study("methods", methods, "--set=epochs=2").exception)
    assert "is not a study's folder" in str(study("methods", home).exception)
    assert "forms" not in json.loads((methods / "study.json").read_text())["tables"]


def test_arms_that_come_to_one_run_all_keep_their_rows(methods, scans):
    old = Study.open(methods)
    arms = grids.grid({"beta": [0, old.base.beta], "form": ["rms"], "flatten": [True, "true"]})
    results = Study.plan({"grid": arms}, scans, old.base, [1, 2], methods).results
    assert len(results) == 2 * 2 * 3 and tables.by_seed(results, "grid").index.tolist() == [
        a.name for a in arms
    ]


def test_a_job_refuses_scans_that_changed_after_the_plan(scans, own_folder, quick, tmp_path):
    (job,) = Study.plan({"grid": grids.grid({"k": [8]})}, scans, quick(), [1], tmp_path, runs=tmp_path).jobs
    next(own_folder.rglob("*.png")).unlink()
    with pytest.raises(RetilidError, match="changed during the study"):
        job.do(retilid.load_scans(own_folder))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("form = [rms]", "Text needs quotes"),
        ("beta = 0.1", "needs a list"),
        ("beta = []", "needs a list"),
        ("seed = [1, 2]", "--seeds"),
        ("betta = [0, 1]", "Did you mean 'beta'"),
        ("beta = [0, -1]", "0 or more"),
    ],
)
def test_a_bad_grid_is_named_before_any_work(study, tmp_path, text, message):
    (tmp_path / "grid.toml").write_text(text)
    assert message in str(study(tmp_path / "grid.toml", tmp_path / "out").exception)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", PRESETS)
def test_every_study_plans_on_every_preset_with_the_paper_s_values(name, scans):
    def configs(table):
        return [place.job.config for place in plan.places if place.table == table]

    plan = Study.plan(grids.built_in(PRESETS[name]), scans, PRESETS[name], [1], "unused")
    assert [config.k for config in configs("k")[1:]] == [16, 32, 64, 128]
    assert {config.beta for config in configs("beta")} == {0, 0.1, 0.05, 0.01, 0.005, 0.001, 5e-6}
    pairs = [(config.k, config.beta) for config in configs("pairs")]
    assert pairs == [(32, 0.005), (64, 0.001), (128, 0.001), (16, 0.05), (16, 0.1)]
    assert {config.weights for config in configs("methods")} == {"random"}


def test_workers_are_spread_over_the_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert worker_devices("auto", None) == ["cuda:0", "cuda:1"]
    assert worker_devices("cuda", 3) == ["cuda:0", "cuda:1", "cuda:0"]
    assert worker_devices("cuda:1", None) == ["cuda:1"] and worker_devices("cpu", 1) == ["cpu"]


def test_gains_are_paired_by_seed_and_skip_missing_runs():
    off, on = [0.80, 0.90, 0.70, 0.5], [0.81, 0.92, 0.715]
    results = pd.DataFrame(
        {"in_grid": ["off"] * 4 + ["on"] * 3, "seed": [1, 2, 3, 4, 3, 2, 1], "accuracy": off + on[::-1]}
    ).assign(label_share=1.0)
    expected = stats.ttest_rel(on, off[:3]).confidence_interval()
    assert tables.compare(results, "grid").loc["on", ["low", "high"]].tolist() == pytest.approx(expected)
    assert tables.summary(results, "grid").to_numpy().tolist() == [
        ["72.5 ± 17.1", "", 4],
        ["81.5 ± 10.3", "+1.5 (+0.3 to +2.7)", 3],
    ]


def test_the_committed_table_is_whole():
    for name, arms in grids.built_in(PRESETS["study"]).items():
        for file in ["confirm-study", "confirm-fast"] if name == "final" else ["kermany"]:
            scores = tables.by_seed(tables.measured(file), name, share=0.01)
            assert scores.index.tolist() == [arm.name for arm in arms] and scores.notna().all(axis=None)
            assert tuple(scores.columns) == ((1, 2, 3, 4, 5) if name == "final" else PAPER_SEEDS)
    conditions = tables.compare(tables.measured(), "conditions")
    assert conditions["against"]["SimSiam"] == "SimSiam, no LID term"
