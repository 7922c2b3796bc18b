"""`retilid study`: the plan, the jobs, the tables and the report."""

import nbformat

from retilid.batch.execute import execute, notebook_folder, report_cells, without_lesson
from retilid.batch.report import page
from retilid.batch.workers import run_jobs, worker_devices
from retilid.config import adapt
from retilid.data.catalogue import check_readable
from retilid.errors import RetilidError
from retilid.files import remove, write_text
from retilid.runs.folder import NOTEBOOKS, REPORT, RunFolder
from retilid.studies import estimate, tables
from retilid.studies.study import Study

TABLES = "tables"
NEEDS = "table:"  # a cell with such a tag is left out unless the study has that table


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{max(seconds / 60, 1):.0f} minute(s)"


def run_study(study: Study, workers: int | None, dry_run: bool) -> None:
    """Do what is left of a study. If jobs fail, report on the others, and then raise an error naming them."""
    study.record()  # a folder that is not this study's is refused before any work
    jobs = study.jobs
    pending = {job: name for job, name in jobs.items() if not job.done}
    check_readable(study.scans.table)
    split = study.scans.split(study.base)
    split.check_classes()
    if not len(split.test):
        raise RetilidError(
            "A study needs labelled test scans. Give class folders with several patients each."
        )

    base = study.base
    print(f"{study.scans}\nBase: {base.encoder} at {base.height} x {base.width}, {base.epochs} epochs.")
    for table, arms in study.tables.items():
        print(f"Table {table}, seeds {study.seeds[table]}: {'; '.join(arm.name for arm in arms)}")
    print(f"{len(jobs)} jobs, of which {len(jobs) - len(pending)} are done already in {study.runs}.")
    devices = []
    if pending:
        devices = worker_devices(base.device, workers)
        seconds = estimate.seconds(pending, len(split.training)) / len(set(devices))
        print(f"Time: roughly {_duration(seconds)}, with {len(devices)} worker(s).")
    if dry_run:
        return

    with RunFolder(study.folder).locked():
        whole = study.save()
        failures = run_jobs(study, pending, devices) if pending else {}
        for outdated in (REPORT, TABLES):
            remove(study.folder / outdated)
        whole.write_results()
        if len(whole.results):
            tables.export(whole.results, study.folder / TABLES)
            try:
                write_report(whole, failures)
                print(f"Report: {study.folder / REPORT}")
            except RetilidError:
                if not failures:  # with failures, too few runs may be left to draw
                    raise
    if failures:
        listed = " ".join(f"[{name}] {reason}" for name, reason in failures.items())
        raise RetilidError(f"{len(failures)} of {len(jobs)} jobs failed. {' '.join(listed.split())}")


def _needed_tables(cell: nbformat.NotebookNode) -> set[str]:
    return {tag for tag in cell.metadata.get("tags", []) if tag.startswith(NEEDS)}


def write_report(study: Study, failures: dict[str, str]) -> None:
    """From notebook 07, 08 or both, whichever have something to show."""
    present = {NEEDS + name for name in tables.names(study.results)}
    cells = []
    for source in sorted(notebook_folder().glob("0[78]_*.ipynb")):
        notebook = without_lesson(nbformat.read(source, 4))
        shows_a_table = any(_needed_tables(cell) & present for cell in notebook.cells)
        notebook.cells = [cell for cell in notebook.cells if _needed_tables(cell) <= present]
        if shows_a_table:
            target, note = study.folder / NOTEBOOKS / source.name, f"The results are saved in {study.folder}."
            cells += report_cells(execute(notebook, target, {"out": ".."}, consolation=note))

    seeds = study.results["seed"].nunique()
    cautions = [f"Missing, as its job failed: {name}. {reason}" for name, reason in failures.items()]
    if seeds == 1:
        cautions.append("One seed gives no spread and no interval, so no difference can be judged.")
    about = {
        "headline": f"A study on {study.scans.title}",
        "controls": f"{study.results['run'].nunique()} runs over {seeds} seed(s). The tables are also in "
        f"{TABLES}/, as Markdown and LaTeX, and every score is in results.csv.",
        "cautions": cautions,
    }
    html = page(
        study.scans.title, adapt(study.base, method=study.method), study.scans.fingerprint, cells, **about
    )
    write_text(html, study.folder / REPORT)
