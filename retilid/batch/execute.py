"""Executing the notebooks on a finished run, through papermill."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient.exceptions import DeadKernelError
from tqdm.auto import tqdm

from retilid.errors import RetilidError
from retilid.files import write_text
from retilid.runs import Run

LESSON_ONLY = "lesson"  # the tag of cells that teach or test, and add nothing to a user's results
NEED_A_SCORE, NEEDS_EPOCHS, NEEDS_UMAP = ("04", "06"), "03", "05"
CONSOLATION = "The model is saved and can predict."
KERNEL_OPTIONS = [
    "--IPKernelApp.log_level=CRITICAL",
    "--HistoryManager.enabled=False",
    "--InteractiveShellApp.ignore_cwd=True",  # a run from someone else may hold a module named like ours
    "--IPKernelApp.exec_lines=import retilid.startup; retilid.startup.speed_up_imports()",
]


def notebook_folder() -> Path:
    """Inside the package when it came from a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"


def execute_notebooks(run: Run, data: str | None) -> dict[str, nbformat.NotebookNode]:
    """Notebooks 02 to 06 by number, executed into the run's notebooks/ unless they are already there."""
    parameters = {"saved_run": "..", "data": run.scans(data).source, "device": run.config.device}
    sources = {path.name[:2]: path for path in sorted(notebook_folder().glob("0[2-6]_*.ipynb"))}
    if run.metrics["accuracy"] is None:
        sources = {number: path for number, path in sources.items() if number not in NEED_A_SCORE}
    if not run.config.epochs:
        del sources[NEEDS_EPOCHS]
    targets = {number: run.files.notebooks / path.name for number, path in sources.items()}
    kernel = AsyncKernelManager()  # one for them all, as importing torch takes longer than their cells

    def execute_each(numbers: list[str]) -> None:
        for number in numbers:
            if not targets[number].exists():
                notebook = without_lesson(nbformat.read(sources[number], 4))
                execute(notebook, targets[number], parameters, CONSOLATION, km=kernel)
            bar.update()

    try:
        with tqdm(None, "Notebooks", len(sources)) as bar, ThreadPoolExecutor(1) as thread:
            others = thread.submit(execute_each, [number for number in sources if number != NEEDS_UMAP])
            run.save_feature_space()  # meanwhile, as UMAP spends seconds compiling itself
            others.result()
            thread.submit(execute_each, [NEEDS_UMAP]).result()
    finally:
        if kernel.has_kernel:
            run_sync(kernel.shutdown_kernel)(now=True)
    return {number: nbformat.read(target, 4) for number, target in targets.items()}


def without_lesson(notebook: nbformat.NotebookNode) -> nbformat.NotebookNode:
    notebook.cells = [cell for cell in notebook.cells if LESSON_ONLY not in cell.metadata.get("tags", [])]
    return notebook


def report_cells(notebook: nbformat.NotebookNode) -> list[nbformat.NotebookNode]:
    return [cell for cell in notebook.cells if "report" in cell.metadata.get("tags", [])]


def execute(
    notebook: nbformat.NotebookNode,
    target: Path,
    parameters: Mapping[str, object],
    consolation: str = "",
    **options: object,
) -> nbformat.NotebookNode:
    """Run a notebook in the folder of `target`, and save it there once it has run to its end.

    A failure becomes a RetilidError, which ends with the `consolation`.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    # It would warn of every setting that the parameters cell leaves unlisted; `read_job` checks them all.
    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        executed = papermill.execute_notebook(
            notebook,
            None,  # saved below, as papermill reads braces in a path as a template
            parameters,
            progress_bar=False,
            resources={"metadata": {"path": str(target.parent)}},  # `cwd` would move this whole process
            extra_arguments=KERNEL_OPTIONS,
            **options,
        )
    except (papermill.PapermillExecutionError, DeadKernelError) as error:
        raise RetilidError(f"{_cause(error, target.name)} {consolation}".strip()) from error
    executed.metadata.pop("papermill")  # it repeats the whole source notebook as its input path
    write_text(nbformat.writes(executed), target)
    return executed


def _cause(error: Exception, name: str) -> str:
    if not isinstance(error, papermill.PapermillExecutionError):
        return f"The process of {name} was killed, perhaps for lack of memory."
    return (
        error.evalue if error.ename == "RetilidError" else f"{name} failed with {error.ename}: {error.evalue}"
    )
