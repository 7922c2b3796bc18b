import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import forks
import nbformat
import pandas as pd
import papermill
import pytest
from typer.testing import CliRunner

import retilid
from retilid.batch.execute import notebook_folder
from retilid.batch.parameters import read_job
from retilid.cli import app, main

NOTEBOOK_STACK = ["IPython", "ipywidgets", "nbformat", "papermill", "plotly", "umap"]


def command(*arguments, without=(), **environment):
    """Run `retilid` in a new process, in which the modules `without` cannot be imported."""
    script = f"import sys; sys.modules.update(dict.fromkeys({list(without)})); import retilid.__main__"
    words = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=os.environ | environment, check=False)


def test_help_needs_no_heavy_library():
    result = command("--help", without=["torch", "numpy", "pandas"])
    assert result.returncode == 0 and "predict" in result.stdout


def test_pretrain_and_predict_need_no_notebook_stack(folder, quick_flags, tmp_path):
    trained = command("pretrain", folder, "--out", tmp_path / "run", *quick_flags, without=NOTEBOOK_STACK)
    assert "95% interval" in trained.stdout and "simulated" in trained.stdout, trained.stderr
    assert re.search(r"Pre-training: 100%.*<\d\d:\d\d", trained.stderr)
    predicted = command(
        "predict", tmp_path / "run", folder, "--out", tmp_path / "p.csv", without=NOTEBOOK_STACK
    )
    assert predicted.returncode == 0 and len(pd.read_csv(tmp_path / "p.csv")) == 72


def test_a_failed_download_names_the_ways_out(folder, tmp_path):
    result = command(
        "pretrain", folder, "--out", tmp_path / "run", HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path)
    )
    assert result.returncode == 2 and re.search("weights=random.*weights=FILE", result.stderr)
    assert "Traceback" not in result.stderr and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --set epoch=3", "Did you mean 'epochs'"),
        ("run --set epochs", "KEY=VALUE"),
        ("run --preset paper", "Unknown preset"),
        ("run missing", "is not a folder"),
        ("run DATA --set device=tpu", "no device 'tpu'"),
        ("predict DATA DATA", "is not a run folder"),
        ("predict RUN missing.png", "does not exist"),
        ("predict RUN DATA --out scan.png", "must name a .csv"),
        ("predict RUN DATA --by eye", "Unknown unit 'eye'"),
        ("predict RUN DATA --out SPLIT", "belongs to a run"),
        ("inspect DATA --labels missing.csv", "There is no label table"),
        ("export RUN model.pt", "Name a .safetensors file"),
        ("lab --port 1", "Name the folder before"),
    ],
)
def test_a_mistake_ends_in_one_line(words, message, run, folder, monkeypatch, capsys, tmp_path):
    places = {"RUN": str(run.folder), "DATA": str(folder), "SPLIT": str(run.folder / "split.csv")}
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["retilid", *(places.get(word, word) for word in words.split())])
    with pytest.raises(SystemExit, match="2"):
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not any(tmp_path.iterdir())


def test_the_main_job_with_awkward_names(own_folder, quick_flags, tmp_path):
    (own_folder / "CNV").rename(own_folder / "<img src=x> é")
    (own_folder / "DME").rename(own_folder / '=1+"{a}"')
    data, out = own_folder.rename(tmp_path / "<b>my {scans}"), tmp_path / "run {x}"
    # On so few scans, UMAP is quicker without its compiler. Lesson 5 runs it with one.
    result = forks.python(
        "import retilid.__main__", "run", data, "--out", out, *quick_flags, NUMBA_DISABLE_JIT="1"
    )
    assert result.returncode == 0, result.stderr

    notebooks = [nbformat.read(path, 4) for path in sorted(out.glob("notebooks/*.ipynb"))]
    code = [cell for notebook in notebooks for cell in notebook.cells if cell.cell_type == "code"]
    assert len(notebooks) == 5 and all(c.execution_count and "lesson" not in c.metadata.tags for c in code)
    page = (out / "report.html").read_text("utf-8")
    body = page[page.index("<body>") :]
    assert re.search(r"<h1>Accuracy .*95% interval.* from &lt;b&gt;my {scans} \(simulated\)", body)
    assert body.count("Plotly.newPlot") == 12 and not re.search(r"<(script|link)[^>]*(src|href)=", body)
    assert "<img src=x>" not in body and r"\u003cimg src=x" not in body and "&lt;img src=x&gt; é" in body
    assert str(tmp_path) not in page
    assert pd.read_csv(out / "split.csv")["label"].str.startswith("'=").any()


def test_the_main_job_without_labels_and_then_with_a_table(folder, quick_flags, tmp_path, monkeypatch):
    def output(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.setattr("retilid.analysis.feature_space.umap_layout", lambda features, seed: features[:, :2])
    output("run", folder / "CNV", "--out", tmp_path, *quick_flags)
    assert sorted(path.name[:2] for path in tmp_path.glob("notebooks/*")) == ["02", "03", "05"]
    assert "No accuracy: no labels" in (tmp_path / "report.html").read_text("utf-8")

    rows = [f"{path.name},{'<ab'[row % 3]}" for row, path in enumerate(folder.glob("CNV/*.png"))]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label", *rows]))
    (tmp_path / "notebooks/retilid.py").write_text("raise SystemExit")  # as if the run were someone else's
    assert "Cross-validated estimate" in output("fit", tmp_path, "--labels", tmp_path / "labels.csv")
    assert not (tmp_path / "report.html").exists()
    output("report", tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<h1>No test set. Cross-validated" in page and "reliability" in page and "<th>&lt;</th>" in page


def test_papermill_stops_on_a_misspelt_parameter(tmp_path):
    with pytest.raises(papermill.PapermillExecutionError, match="Did you mean 'epochs'"):
        papermill.execute_notebook(
            notebook_folder() / "03_pretraining.ipynb", None, {"epoch": 1}, cwd=tmp_path
        )
    assert not any(tmp_path.iterdir())


def job_after(*cells):
    namespace = {"In": cells}
    for cell in cells:
        exec(cell, namespace)
    return read_job(namespace)


def test_notebook_parameters_come_from_the_latest_cell_and_are_checked(folder):
    declared = f"# Parameters:\ndata = {str(folder)!r}\nflatten = 'false'\nk = None\nbeta = 1"
    _, config, out = job_after(
        "# Parameters:\nheight = 64", declared, "# Parameters\nbeta = '1e-3'", "width = 5"
    )
    assert (config, out) == (retilid.preset("fast", flatten=False, beta=0.001), None)
    with pytest.raises(ValueError, match="epochs must be a whole number"):
        job_after("# Parameters:\nepochs = 'many'")
    with pytest.raises(ValueError, match="Did you mean 'beta'"):
        job_after("# Parameters:\nbetta = 0")


def test_the_wheel_carries_every_module_the_notebooks_and_the_report_template(tmp_path):
    project = Path(__file__).parents[1]
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=project, check=True
    )
    names = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    notebooks = [f"retilid/notebooks/{path.name}" for path in (project / "notebooks").glob("*.ipynb")]
    modules = [path.relative_to(project).as_posix() for path in project.glob("retilid/**/*.py")]
    assert {*modules, *notebooks, "retilid/batch/report.html"} <= set(names)


@pytest.mark.parametrize("by", ["scan", "folder"])
def test_predict_replaces_only_its_own_tables(run, folder, tmp_path, by):
    out = tmp_path / "labels.csv"
    words = ["predict", str(run.folder), str(folder / "CNV/CNV-1-1.png"), "--by", by, "--out", str(out)]
    assert [CliRunner().invoke(app, words).exit_code for _ in range(2)] == [0, 0]
    annotated = pd.read_csv(out).assign(label="DME").to_csv(index=False)
    for work in ["file,label\na.png,CNV\n", annotated]:
        out.write_text(work)
        assert "not a table of predictions" in str(CliRunner().invoke(app, words).exception)
        assert out.read_text() == work
