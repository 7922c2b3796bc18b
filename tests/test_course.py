import json
import re
import shutil
from pathlib import Path

import build_site
import extract_figures
import nbformat
import numpy as np
import pandas as pd
import pytest
from plotly.callbacks import Points
from typer.testing import CliRunner

import retilid
from retilid.batch.execute import notebook_folder
from retilid.cli import app
from retilid.course import explorers
from retilid.course.exercises import blank_solutions, check
from retilid.studies import tables

LESSONS = sorted(notebook_folder().glob("*.ipynb"))
each_lesson = pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.name[:2])


def tagged(notebook, tag):
    return [cell for cell in notebook.cells if tag in cell.metadata.get("tags", [])]


@each_lesson
def test_a_lesson_has_its_parts(path):
    notebook = nbformat.read(path, 4)
    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert all(part in prose for part in ("After this lesson", "You need:", "Time:", "## Recap", "Break it"))
    assert (
        1000 <= len(prose.split()) <= 2000 and tagged(notebook, "parameters") and tagged(notebook, "explorer")
    )
    for cell, following in zip(notebook.cells, notebook.cells[1:], strict=False):
        if any(kind.startswith("image/") for o in cell.get("outputs", []) for kind in o.get("data", {})):
            assert following.cell_type == "markdown", cell.source  # what to see in the figure


@each_lesson
def test_a_saved_lesson_is_small_clean_and_gives_nbval_something_to_compare(path):
    notebook, text = nbformat.read(path, 4), path.read_text("utf-8")
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    assert all(cell.execution_count for cell in code) and any("assert " in cell.source for cell in code)
    assert not any(output.get("name") == "stderr" for output in outputs)
    assert all("image/png" in o.data for o in outputs if build_site.PLOTLY in o.get("data", {}))
    assert len(text) < 1e6 and "widget-" not in text and not re.search(r"\s/(tmp|home|root|Users)/", text)
    compared = [output for cell in tagged(notebook, "nbval-check-output") for output in cell.outputs]
    assert not any(kind.startswith("image/") for output in compared for kind in output.get("data", {}))
    exercises = tagged(notebook, "exercise")
    assert len(exercises) >= 3 and all(cell in tagged(notebook, "nbval-check-output") for cell in exercises)
    assert {cell.outputs[0].text for cell in exercises} == {"Right.\n"}


@each_lesson
def test_students_get_blanks_and_no_answers(path):
    blank_solutions(notebook := nbformat.read(path, 4))
    nbformat.validate(notebook)
    assert not re.search(r"# solution|\*Solution", nbformat.writes(notebook))
    assert not any(cell.get("outputs") for cell in notebook.cells)
    for cell in tagged(notebook, "exercise"):
        assert re.search(r"(return|=) \.\.\.$", cell.source, re.M) and compile(cell.source, path.name, "exec")


@pytest.mark.parametrize(
    ("answer", "verdict"),
    [
        (lambda x: 2 * x, "Right."),
        (lambda x: x, "Not yet. Hint: Double it."),
        (lambda x: x / 0, "Not yet: ZeroDivisionError: division by zero\nHint: Double it."),
        (lambda x: ..., "Not tried yet. Replace each ... with your answer."),
        (..., "Not tried yet. Replace each ... with your answer."),
    ],
)
def test_an_exercise_checks_itself(answer, verdict, capsys):
    check(answer, lambda f: f(2) == 4, "Double it.")
    assert capsys.readouterr().out == verdict + "\n"


def test_lab_copies_what_is_missing_and_starts_jupyterlab_there(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("jupyterlab.labapp.main", started.append)
    (mine := tmp_path / LESSONS[0].name).write_text("my work")
    result = CliRunner().invoke(app, ["lab", str(tmp_path), "--student", "--port", "9"])
    assert f"Copied {len(LESSONS) - 1}" in result.stdout and started == [[str(tmp_path), "--port", "9"]]
    assert mine.read_text() == "my work" and "# solution" not in (tmp_path / LESSONS[1].name).read_text(
        "utf-8"
    )
    CliRunner().invoke(app, ["lab", str(tmp_path / "teacher"), "--no-open"])
    assert nbformat.read(tmp_path / "teacher" / LESSONS[1].name, 4) == nbformat.read(LESSONS[1], 4)
    assert len(started) == 1


@pytest.fixture(scope="module")
def mapped(run, tmp_path_factory):
    """The run with its first two features for a map, which spares UMAP's start-up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("retilid.analysis.feature_space.umap_layout", lambda features, seed: features[:, :2])
        copy = retilid.Run.open(shutil.copytree(run.folder, tmp_path_factory.mktemp("mapped") / "run"))
        copy.feature_space()
    return copy


EXPLORERS = {
    "manifold": lambda run, scans: explorers.manifold(400),
    "studio": lambda run, scans: explorers.studio(run.config),
    "temperature": lambda run, scans: explorers.temperature(np.corrcoef(run.features()[:8])),
    "threshold": lambda run, scans: explorers.threshold(run.test_predictions),
    "atlas": explorers.atlas,
    "attention": explorers.attention,
    "comparison": lambda run, scans: explorers.comparison(tables.measured(), ["methods", "beta"]),
}


def contents(figure):
    shown = json.loads(figure.to_json())
    return [{k: v for k, v in trace.items() if k != "uid"} for trace in shown["data"]], shown["layout"]


@pytest.mark.parametrize("name", EXPLORERS)
def test_every_control_changes_the_figure_to_what_its_function_draws(name, mapped, scans):
    explorer = EXPLORERS[name](mapped, scans)
    for control in explorer.controls.values():
        start = control.value
        others = [value for value in getattr(control, "options", [not start]) if value != start]
        for value in dict.fromkeys([others[0], others[-1], start]):
            before, control.value = contents(explorer.figure), value
            assert before != contents(explorer.figure) == contents(explorer.snapshot()), (control, value)


def test_the_manifold_explorer_reads_each_shape_s_dimension():
    explorer = explorers.manifold()
    for name in explorers.SHAPES:
        explorer.controls["shape"].value = name
        assert float(explorer.figure.layout.title.text.split()[-1]) == pytest.approx(int(name[-2]), abs=0.25)


def test_the_threshold_explorer_counts_finds_and_alarms():
    table = pd.DataFrame({"label": list("AAAB"), "prediction": list("BAAA"), "p_A": [0.3, 0.6, 0.95, 0.7]})
    explorer = explorers.threshold(table)
    assert explorer.figure.layout.title.text == "A: finds 2 of 3; false alarms: 1 of 1"
    explorer.controls["threshold"].value = 0.8
    assert explorer.figure.layout.title.text == "A: finds 1 of 3; false alarms: 0 of 1"


def test_a_click_on_the_map_shows_that_scan_and_its_neighbours(mapped, scans):
    explorer, space = explorers.atlas(mapped, scans), mapped.feature_space()
    trace = explorer.figure.data[2]
    trace._dispatch_on_click(Points([4]), None)
    clicked = space[space["label"] == trace.name].iloc[4]
    assert (
        explorer.figure.layout.title.text.endswith(clicked["file"])
        and len(explorer.figure.layout.images) == 6
    )
    nearest = np.linalg.norm(
        mapped.features()[space.index] - mapped.features()[clicked.name], axis=1
    ).argsort()
    np.testing.assert_allclose(explorer.figure.data[-1].x, space["umap_x"].iloc[nearest[:5]])


def test_live_curves_grow_by_the_epoch(scans, quick, tmp_path):
    live, lengths = explorers.LiveHistory("title"), []
    live.figure.data[0].on_change(lambda _, x: lengths.append(len(x)), "x")
    run = retilid.pretrain(scans, quick(epochs=3), tmp_path, evaluate=False, on_epoch=live.show)
    assert lengths == [1, 2, 3] and np.allclose(live.figure.data[0].y, run.history["ssl_loss"])


def test_the_site_is_whole_and_offline(tmp_path):
    build_site.build(tmp_path)
    for name in ["index", *(path.stem for path in LESSONS)]:
        page = (tmp_path / f"{name}.html").read_text("utf-8")
        targets = set(re.findall(r'(?:href|src)="(?!data:)([^"]*)"', page))
        assert len(targets) == len(LESSONS) + 2 and all((tmp_path / target).exists() for target in targets)
        assert "$" not in re.sub(r"<script.*?</script>", "", page, flags=re.S) and (
            "<math" in page or name == "index"
        )


def test_the_figures_are_the_notebooks_own():
    saved = {path.name: path.read_bytes() for path in (Path(__file__).parents[1] / "figures").iterdir()}
    assert saved == extract_figures.figures()
