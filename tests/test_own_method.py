"""`method=my_file.py:MyMethod`."""

import os
import sys
from pathlib import Path

import pytest
import torch

import retilid
from retilid import RetilidError, Run
from retilid.runs.identity import run_name
from retilid.studies import grids, tables
from retilid.studies.study import Study

METHOD = """from pathlib import Path
from retilid.methods.base import Method, TwoViews
from my_losses.contrastive import nt_xent
Path(__file__).with_name("ran").touch()

class Mine(TwoViews):
    def loss(self, z):
        return nt_xent(z, self.config.temperature)
"""
LOSSES = "from retilid.methods.simclr import nt_xent\n"
SMALL = {"height": 32, "width": 48, "epochs": 1, "classifier": "probe"}


@pytest.fixture
def file(tmp_path, monkeypatch):
    """SimCLR again, in a file that imports a neighbour and leaves a mark when it is run."""
    (tmp_path / "my code/my_losses").mkdir(parents=True)
    (tmp_path / "my code/my_losses/contrastive.py").write_text(LOSSES)
    (tmp_path / "my code/mine.py").write_text(METHOD)
    monkeypatch.chdir(tmp_path)
    return Path("my code/mine.py")


@pytest.fixture
def train(scans, quick, file):
    def train(out=None, method=f"{file}:Mine", **options):
        return retilid.pretrain(scans, quick(method=method, **SMALL), out, **{"evaluate": False} | options)

    return train


def test_it_trains_as_a_built_in_one_and_its_run_never_runs_the_file(train, file, folder):
    mine, simclr = train(), train(method="simclr")
    torch.testing.assert_close(mine.encoder.state_dict(), simclr.encoder.state_dict(), rtol=0, atol=0)
    assert mine.folder.name.startswith("eyes-Mine-tiny-") and "my_losses" not in sys.modules

    file.with_name("ran").unlink()
    run = retilid.fit(Run.open(mine.folder))
    assert len(run.predict(folder / "CNV")) == 18 and train().folder == mine.folder
    assert not file.with_name("ran").exists()
    file.unlink()
    assert train(mine.folder).finished


@pytest.mark.parametrize("edited", ["mine.py", "my_losses/contrastive.py"])
def test_edited_code_never_reuses_the_old_run(train, file, edited):
    old = train()
    with (file.parent / edited).open("a") as source:
        source.write("\nreal = nt_xent\nnt_xent = lambda z, temperature: 100 + real(z, temperature)\n")
    with pytest.raises(RetilidError, match=r"other code than .*mine\.py:Mine now holds"):
        train(old.folder)
    assert train().history["ssl_loss"][0] == pytest.approx(100 + old.history["ssl_loss"][0], abs=1e-3)


def test_the_same_code_is_the_same_method_anywhere(train, file):
    old = train()
    moved = file.parent.rename("elsewhere").resolve() / file.name
    moved.write_bytes(METHOD.replace("\n", "\r\n").encode())
    assert train(method=f"{moved}:Mine").folder == train(old.folder, f"{moved}:Mine").folder == old.folder


def test_a_mended_file_takes_over_a_folder_in_which_nothing_was_trained(train, file, scans):
    file.write_text(METHOD.replace("self.config.temperature", "temprature"))
    with pytest.raises(RetilidError, match=r"mine\.py, line 8: NameError: name 'temprature'"):
        train("out")
    file.write_text(METHOD)
    assert train("out").history["loss"].notna().all() and train("out").folder == Path("out")


CLASS = "from retilid.methods.base import *\nclass Mine(TwoViews):\n    def loss(self, z): return z.mean()\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, r"mine\.py does not exist"),
        (CLASS.replace("Mine", "Other"), "has no class Mine. Its methods are: Other."),
        ("class Mine: pass", "must extend TwoViews or Method"),
        ("\nclass Mine(", r"mine\.py, line 2: SyntaxError"),
        ("\n\nimport no_such_module", r"mine\.py, line 3: ModuleNotFoundError"),
        ("raise SystemExit('two\\nlines')", "line 1: SystemExit: two lines"),
        (CLASS.replace("loss", "lose"), r"needs a method loss\(self, z\)"),
        (CLASS.replace("TwoViews", "Method"), "needs a method forward"),
        (CLASS.replace("z.mean()", "z.mean(1)"), "must be one number"),
        (CLASS.replace("z.mean()", "z.mean().detach()"), "has a gradient"),
        (CLASS + "    def forward(self, *_): return 1", "must return the loss and the encoder's features"),
        (CLASS + "    def __init__(self, encoder): pass", "TypeError: .* positional arguments"),
        (
            CLASS + "    def __init__(self, e, c): super().__init__(e, c); e.extra = nn.Linear(1, 1)",
            "leave its layers as they are",
        ),
        (
            CLASS + "import retilid\nfrom retilid.training.pretraining import Pretraining\n"
            "Pretraining(retilid.preset('demo', method=__file__ + ':Mine'))",
            'line 6: .*Put that under `if __name__ == "__main__":`',
        ),
    ],
)
def test_a_mistake_gets_one_line(train, file, source, message):
    file.unlink()
    if source:
        file.write_text(source)
    with pytest.raises(RetilidError, match=message) as caught:
        train("out")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("method", ["mine.py", "mine:Mine", "mine.py:", "mine.py:../x"])
def test_a_misshapen_name_is_refused(method):
    with pytest.raises(RetilidError, match=r"as my_file\.py:MyMethod"):
        retilid.preset("demo", method=method)


def test_a_study_finds_its_runs_from_any_folder_and_without_the_file(scans, quick, file, tmp_path):
    file.with_name("grid.toml").write_text('method = ["simclr", "mine.py:Mine"]\nbeta = 0')

    def plan():
        arms = grids.tables_of("my code/grid.toml", base := quick(**SMALL))
        return Study.plan(arms, scans, base, [1], tmp_path / "study", runs=tmp_path / "runs").save()

    plan()
    os.chdir(tmp_path / "runs")
    Study.open("../study").work()
    os.chdir(tmp_path)

    file.with_name("ran").unlink()
    file.write_text(METHOD + "# edited\n")
    results = Study.open("study").results
    assert set(results["method"]) == {"simclr", "mine.py:Mine"} and not file.with_name("ran").exists()
    assert tables.compare(results, "grid").loc["method=mine.py:Mine", "difference"] == 0
    assert [job.done for job in plan().jobs] == [True, False]
    file.unlink()
    assert set(Study.open("study").results["method"]) == {"simclr"}


def test_it_joins_the_study_of_methods(scans, quick, file):
    def plan():
        arms = grids.tables_of("methods", base := quick(**SMALL), f"{file}:Mine")
        return Study.plan(arms, scans, base, [1], "study", method=f"{file}:Mine").save()

    own = {place.arm.name: place.job for place in plan().places if "Mine" in place.job.folder.name}
    assert list(own) == ["mine.py:Mine", "mine.py:Mine with the term"]
    assert [job.config.beta for job in own.values()] == [0, 0.01]
    assert all(job.folder.name == run_name(scans, job.config) for job in own.values())
    file.write_text(METHOD + "# edited\n")
    with pytest.raises(RetilidError, match="holds a study with other code"):
        plan()
