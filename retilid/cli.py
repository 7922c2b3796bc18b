"""The `retilid` command. Heavy imports wait inside the commands, so that help and typos answer at once."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from retilid.config import PRESETS, default_preset, preset
from retilid.errors import RetilidError

if TYPE_CHECKING:
    from retilid.runs import Run

app = typer.Typer(
    help="Self-supervised learning with LID regularisation on retinal OCT scans. Not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

Data = Annotated[Path | None, typer.Argument(help="A folder of scans. Without one: simulated phantoms.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. Without one: a folder under runs/.")]
Preset = Annotated[
    str | None, typer.Option("--preset", help=f"{', '.join(PRESETS)}. Default: fast with DATA, demo without.")
]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated.")
]


def _pretrain(data: Path | None, out: Path | None, name: str | None, settings: list[str] | None) -> "Run":
    changes = {}
    for setting in settings or []:
        key, equals, value = setting.partition("=")
        if not equals:
            raise RetilidError(f"--set takes KEY=VALUE, as in epochs=20, not {setting!r}.")
        changes[key.strip()] = value.strip()
    config = preset(name or default_preset(data is not None), **changes)

    from retilid import pipeline, summary

    result = pipeline.pretrain(data, config, out)
    lines = [summary.headline(result), summary.controls(result), *summary.cautions(result)]
    print(*filter(None, lines), f"Run folder: {result.folder}", sep="\n", flush=True)
    return result


@app.command()
def run(data: Data = None, out: Out = None, name: Preset = None, settings: Settings = None) -> None:
    """Pre-train, evaluate, execute notebooks 02 to 06 and write report.html."""
    result = _pretrain(data, out, name, settings)

    from retilid.batch.report import write_report

    print(f"Report: {write_report(result, data)}")


@app.command()
def pretrain(data: Data = None, out: Out = None, name: Preset = None, settings: Settings = None) -> None:
    """Pre-train and evaluate, without notebooks or a report."""
    _pretrain(data, out, name, settings)


@app.command()
def predict(
    run: Annotated[Path, typer.Argument(help="A finished run folder.")],
    paths: Annotated[list[Path], typer.Argument(help="Scans, or folders of them.")],
    out: Annotated[Path | None, typer.Option(help="The .csv file to write. Without one: the screen.")] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")] = "auto",
) -> None:
    """Classify scans with a run's classifier."""
    if out and out.suffix.lower() != ".csv":
        raise RetilidError(f"--out must name a .csv file, not {out}.")

    from retilid.files import as_csv, write_csv
    from retilid.runs import Run

    model = Run.open(run, device)
    table = model.predict(paths)
    if out:
        write_csv(table, out)
    else:
        print(as_csv(table), end="")
    outcomes = table["flag"].mask(table["flag"] == "", table["prediction"]).value_counts().sort_index()
    print(
        f"{len(table):,} scan(s):",
        ", ".join(f"{n:,} {what}" for what, n in outcomes.items()),
        file=sys.stderr,
    )
    if model.data["simulated"]:
        print("This model was trained on simulated scans, and says nothing about real ones.", file=sys.stderr)


@app.command()
def simulate(
    folder: Annotated[Path, typer.Argument(help="A new folder.")],
    patients: Annotated[int, typer.Option(min=1, help="Each has three scans.")] = 20,
    seed: Annotated[int, typer.Option(min=0, help="The built-in phantoms use 0.")] = 1,
) -> None:
    """Write simulated scans in class folders, to try the other commands on."""
    from retilid.data.phantoms import write_phantoms

    print(f"Simulated {patients} patients in {write_phantoms(folder, patients, seed)}")


def main() -> None:
    try:
        app()
    except (RetilidError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
