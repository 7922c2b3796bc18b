"""Executing the notebooks on a finished run, through papermill."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import nbformat
import papermill
from tqdm.auto import tqdm

from retilid.config import default_preset, preset
from retilid.errors import RetilidError
from retilid.files import write_text
from retilid.runs import NOTEBOOKS, Run

LESSON_ONLY = "lesson"  # the tag of cells that teach or test, and add nothing to a user's results
NEED_A_SCORE = ("04", "06")
KERNEL_OPTIONS = [
    "--IPKernelApp.log_level=CRITICAL",
    "--HistoryManager.enabled=False",
    "--InteractiveShellApp.ignore_cwd=True",  # a run from someone else may hold a module named like ours
]


def notebook_folder() -> Path:
    """Inside the package when it came from a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"


def execute_notebooks(run: Run, data: str | None) -> dict[str, nbformat.NotebookNode]:
    """Notebooks 02 to 06 by number, executed into the run's notebooks/ unless they are already there."""
    scans = run.scans(data)
    name = default_preset(scans.own_data)
    defaults = asdict(preset(name, method=run.config.method))
    parameters = {key: value for key, value in asdict(run.config).items() if value != defaults[key]}
    parameters |= {"data": scans.source, "preset": name, "method": run.config.method, "out": ".."}

    scored = run.metrics["accuracy"] is not None
    sources = sorted(notebook_folder().glob("0[2-6]_*.ipynb"))
    targets = {
        s: run.folder / NOTEBOOKS / s.name for s in sources if scored or s.name[:2] not in NEED_A_SCORE
    }
    if pending := [source for source, target in targets.items() if not target.exists()]:
        # Two kernels at once, from the last: UMAP spends a minute compiling itself after an install.
        with ThreadPoolExecutor(2) as pool:
            done = pool.map(lambda source: _execute(source, targets[source], parameters), pending[::-1])
            list(tqdm(done, "Notebooks", len(pending)))
    return {target.name[:2]: nbformat.read(target, 4) for target in targets.values()}


def _execute(source: Path, target: Path, parameters: dict[str, object]) -> None:
    try:
        execute(without_lesson(nbformat.read(source, 4)), target, parameters)
    except papermill.PapermillExecutionError as error:
        raise RetilidError(
            f"{source.name} failed with {error.ename}: {error.evalue} The model is saved and can predict."
        ) from error


def without_lesson(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    notebook.cells = [cell for cell in notebook.cells if LESSON_ONLY not in cell.metadata.get("tags", [])]
    return notebook


def report_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [cell for cell in notebook.cells if "report" in cell.metadata.get("tags", [])]


def execute(
    notebook: nbformat.NotebookNode, target: Path, parameters: Mapping[str, object], **options: object
) -> nbformat.NotebookNode:
    """Run a notebook in the folder of `target`, and save it there once it has run to its end."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # It would warn of every setting that the parameters cell leaves unlisted; `read_job` checks them all.
    logging.getLogger("papermill").setLevel(logging.ERROR)
    executed = papermill.execute_notebook(
        notebook,
        None,  # saved below, as papermill reads braces in a path as a template
        parameters,
        progress_bar=False,
        resources={"metadata": {"path": str(target.parent)}},  # `cwd` would move this whole process
        extra_arguments=KERNEL_OPTIONS,
        **options,
    )
    executed.metadata.pop("papermill")  # it repeats the whole source notebook as its input path
    write_text(nbformat.writes(executed), target)
    return executed
