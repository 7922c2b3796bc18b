"""The `retilid` command. Heavy imports wait inside the commands, so that help and typos answer at once."""

import json
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from retilid.config import PAPER_SEEDS, PRESETS, Config, adapt, default_preset, preset, typed
from retilid.errors import RetilidError, explained
from retilid.startup import do_without, speed_up_imports
from retilid.studies.grids import BRIEF, STUDIES, tables_of

if TYPE_CHECKING:
    from retilid.runs import Run

app = typer.Typer(
    help="Self-supervised learning with LID regularisation on retinal OCT scans. Not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Data = Annotated[
    str | None,
    typer.Argument(
        help="A folder of scans, an OCTMNIST file, kermany or octmnist. Default: simulated scans."
    ),
]
Out = Annotated[Path | None, typer.Option(help="The run folder. Without one: a folder under runs/.")]
Preset = Annotated[
    str | None, typer.Option("--preset", help=f"{', '.join(PRESETS)}. Default: fast with DATA, demo without.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]
TABLE = "A CSV or xlsx table: file, label, and optionally slice, patient and split."
Labels = Annotated[Path | None, typer.Option(help=TABLE)]
Tables = Annotated[list[Path] | None, typer.Option(help=f"{TABLE} May be repeated.")]
Folder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Moved = Annotated[str | None, typer.Option(help="Where the run's scans are, if they have moved.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]


def _changes(settings: list[str] | None) -> dict[str, str]:
    changes = {}
    for setting in settings or []:
        key, equals, value = setting.partition("=")
        if not equals:
            raise RetilidError(f"--set takes KEY=VALUE, as in epochs=20, not {setting!r}.")
        changes[key.strip()] = value.strip()
    return changes


def _config(data: str | None, name: str | None, settings: list[str] | None) -> Config:
    return preset(name or default_preset(data is not None), **_changes(settings))


def _announce(result: Run, said: tuple[str, ...] = ()) -> None:
    from retilid import summary

    lines = [summary.headline(result), summary.controls(result), *summary.cautions(result)]
    news = [line for line in lines if line and line not in said]
    print(*news, f"Run folder: {result.folder}", sep="\n", flush=True)


def _pretrain(data: str | None, labels: Path | None, config: Config, out: Path | None) -> Run:
    from retilid import distributed
    from retilid.data.scans import load_scans
    from retilid.runs.pretrain import pretrain

    scans = load_scans(data, labels)
    if distributed.is_leader():
        print(scans, flush=True)
    result = pretrain(scans, config, out)
    if not distributed.is_leader():
        raise typer.Exit
    os.environ.pop("WORLD_SIZE", None)  # the notebooks' kernels are no part of a torchrun job
    for note in result.own_part(scans).notes[len(scans.notes) :]:
        print(note)
    _announce(result, scans.notes)
    return result


@app.command()
def run(
    data: Data = None, out: Out = None, labels: Labels = None, name: Preset = None, settings: Settings = None
) -> None:
    """Pre-train, evaluate, execute notebooks 02 to 06 and write report.html."""
    result = _pretrain(data, labels, _config(data, name, settings), out)
    report(result.folder, data, result.config.device)


@app.command()
def pretrain(
    data: Data = None, out: Out = None, labels: Labels = None, name: Preset = None, settings: Settings = None
) -> None:
    """Pre-train and evaluate, without notebooks or a report. Also runs under `torchrun -m retilid`."""
    _pretrain(data, labels, _config(data, name, settings), out)


@app.command()
def inspect(
    data: Data = None,
    labels: Labels = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, which names every scan found.")
    ] = False,
    name: Preset = None,
    settings: Settings = None,
) -> None:
    """Count the scans, and look for duplicates, leaks and shortcuts, without training."""
    config = _config(data, name, settings)

    from retilid.data import audit
    from retilid.data.scans import load_scans
    from retilid.data.splits import assign_splits

    scans = load_scans(data, labels)
    split = assign_splits(scans.table, config.test_share, config.drop_leaks)
    found = audit.audit(split)
    if as_json:
        print(json.dumps({"name": scans.title, "notes": scans.notes} | found, indent=2))
    else:
        tables = audit.counts(split).to_string(), audit.sizes(split).to_string()
        print(scans, *tables, "\n".join(audit.findings(found)), sep="\n\n")


@app.command()
def suggest(
    folder: Folder,
    count: Annotated[int, typer.Option(help="How many scans.")] = 20,
    out: Annotated[Path, typer.Option(help="The .csv file to write.")] = Path("to_label.csv"),
    labels: Tables = None,
    data: Moved = None,
) -> None:
    """List the scans most worth labelling, given the run's labels and those of any --labels tables."""
    from retilid.runs.suggest import suggest

    table = suggest(folder, count, labels or None, data, out)
    print(
        f"Wrote {len(table):,} scans to {out}, the most useful first. Fill in their labels, and give "
        "`retilid fit` a --labels for this table and for each earlier one."
    )


@app.command()
def fit(folder: Folder, labels: Tables = None, data: Moved = None, device: Device = "auto") -> None:
    """Train a run's classifier anew from its pre-trained encoder. The tables are the whole set of labels."""
    from retilid.runs import Run
    from retilid.runs.fit import fit

    _announce(fit(Run.open(folder, device), labels or None, data))
    print("For a report on this classifier, run `retilid report` on that folder.")


@app.command()
def report(folder: Folder, data: Moved = None, device: Device = "auto") -> None:
    """Execute notebooks 02 to 06 on a finished run and write its report.html."""
    from retilid.batch.report import write_report
    from retilid.runs import Run

    print(f"Report: {write_report(Run.open(folder, device), data)}")


@app.command()
def predict(
    folder: Folder,
    paths: Annotated[list[Path], typer.Argument(help="Scans, or folders of them.")],
    out: Annotated[Path | None, typer.Option(help="The .csv file to write. Without one: the screen.")] = None,
    by: Annotated[str, typer.Option(help="One row for each scan, volume, patient or folder.")] = "scan",
    device: Device = "auto",
) -> None:
    """Classify scans with a run's classifier."""
    if out and out.suffix.lower() != ".csv":
        raise RetilidError(f"--out must name a .csv file, not {out}.")

    from retilid import runs, summary
    from retilid.classify.predictions import check_replaceable
    from retilid.files import as_csv, write_csv
    from retilid.runs.folder import is_run_s_own

    model = runs.Run.open(folder, device)
    if out and is_run_s_own(out):
        raise RetilidError(f"{out} belongs to a run. Give --out another name.")
    if out:
        check_replaceable(out)
    table = model.predict(paths, by)
    if out:
        check_replaceable(out)  # again, as predicting can take long
        write_csv(table, out)
    else:
        print(as_csv(table), end="")
    print(*summary.predicted(model, table, by), sep="\n", file=sys.stderr)


@app.command()
def export(
    folder: Folder,
    file: Annotated[Path, typer.Argument(help="A new .safetensors (the encoder) or .onnx (the classifier).")],
) -> None:
    """Save the encoder as a plain timm state dict, or the classifier as ONNX."""
    from retilid.runs import Run

    print(f"Wrote {Run.open(folder, 'cpu').export(file)}")


@app.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete it all, downloads too.")] = False,
) -> None:
    """Show where the cache is and what it holds, after dropping what is outdated."""
    from retilid.data import cache

    if clear:
        cache.clear()
    cache.drop_outdated()
    sizes = {entry: cache.size(entry) / 1e6 for entry in cache.entries()}
    state = f"holds {sum(sizes.values()):,.1f} MB:" if sizes else "is empty."
    print(f"The cache in {cache.cache_folder()} {state}")
    for entry, size in sizes.items():
        print(f"{size:10,.1f} MB  {cache.describe(entry)}")


@app.command()
def study(
    what: Annotated[str, typer.Argument(metavar="NAME", help=f"{', '.join(STUDIES)}, or a .toml grid.")],
    data: Data = None,
    out: Annotated[Path | None, typer.Option(help="The study's folder. Without one: under runs/.")] = None,
    labels: Labels = None,
    name: Annotated[
        str | None, typer.Option("--preset", help="The settings to vary. Default: study.")
    ] = None,
    settings: Settings = None,
    seeds: Annotated[str | None, typer.Option(help="As in 1,2,3. Default: the paper's three.")] = None,
    runs: Annotated[Path | None, typer.Option(help="Where shared runs go. Default: runs/studies.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="At once. Default: one a GPU, or two.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and its time, and stop.")
    ] = False,
) -> None:
    """Run a grid of jobs over several seeds, and write results.csv, tables and report.html."""
    changes = ({} if data or name else BRIEF) | _changes(settings)
    method, seed = changes.pop("method", "simclr"), changes.pop("seed", None)
    base = preset(name or "study", **changes)
    tables = tables_of(what, base, method)
    chosen = [typed("seed", part.strip(), int) for part in (seeds or seed or "").split(",") if part]

    from retilid.batch.study import run_study
    from retilid.data.scans import load_scans
    from retilid.runs.identity import run_name
    from retilid.studies.study import Study

    scans = load_scans(data, labels)
    out = out or Path("runs", f"study-{Path(what).stem}-{run_name(scans, adapt(base, method=method))}")
    plan = Study.plan(
        tables, scans, base, chosen or PAPER_SEEDS, out, runs=runs, labels=labels, method=method
    )
    run_study(plan, jobs, dry_run)


@app.command()
def simulate(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    patients: Annotated[int, typer.Option(min=1, help="Each has three scans.")] = 20,
    seed: Annotated[int, typer.Option(min=0, help="The built-in phantoms use 0.")] = 1,
) -> None:
    """Write simulated scans in class folders, to try the other commands on."""
    from retilid.data.phantoms import write_phantoms

    print(f"Simulated {patients} patients in {write_phantoms(folder, patients, seed)}")


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def lab(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="Where your copy of the lessons goes.")] = Path(
        "retilid-course"
    ),
    student: Annotated[bool, typer.Option("--student", help="Leave the exercises' solutions out.")] = False,
    launch: Annotated[bool, typer.Option("--open/--no-open", help="Start JupyterLab there.")] = True,
) -> None:
    """Copy the lessons, sparing any that are there, and open them. Further options go to JupyterLab."""
    if str(folder).startswith("-"):
        raise RetilidError(
            f"Name the folder before JupyterLab's options, as in `retilid lab course {folder}`."
        )

    from retilid.course.lab import copy_lessons

    copied, kept = copy_lessons(folder, student)
    spared = f" Kept your own {len(kept)}." if kept else ""
    print(f"Copied {len(copied)} lesson(s) to {folder}.{spared}", flush=True)
    if launch:
        from jupyterlab.labapp import main as jupyterlab

        jupyterlab([str(folder), *context.args])


def main() -> None:
    warnings.filterwarnings("ignore", module="PIL|pydicom|openpyxl")  # what matters becomes an error
    speed_up_imports()
    if sys.argv[1:2] == ["predict"]:
        do_without("triton")  # torch's compiler, which no prediction uses
    try:
        app()
    except SystemExit as stop:
        if stop.code == 130:  # how typer passes on Ctrl-C
            print("\nStopped. Repeat the command to resume.", file=sys.stderr)
        raise
    except Exception as error:
        if (line := explained(error)) is None:
            raise
        print(f"Error: {line}", file=sys.stderr)
        sys.exit(2)
