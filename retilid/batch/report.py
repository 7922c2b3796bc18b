"""report.html: the result, then the executed notebooks' cells tagged "report", in one offline page."""

from collections.abc import Iterator
from dataclasses import asdict
from html import escape
from pathlib import Path
from typing import Any

import plotly.io
from jinja2 import Environment, PackageLoader
from markdown_it import MarkdownIt
from plotly.offline import get_plotlyjs

from retilid import __version__, summary, views
from retilid.analysis.calibration import reliability_of
from retilid.batch.execute import execute_notebooks, report_cells
from retilid.config import Config
from retilid.files import write_text
from retilid.runs import Run

PLOTLY = "application/vnd.plotly.v1+json"
REPORT_ORDER = ("04", "02", "03", "05", "06")  # the result comes first


def figure_html(figure: dict[str, Any]) -> str:
    return plotly.io.to_html(
        figure,
        {"displaylogo": False, "responsive": True},
        include_plotlyjs=False,
        full_html=False,
        default_height=figure["layout"]["height"],
        validate=False,
        auto_play=False,
    )


def _render(cell: Any) -> Iterator[str]:
    """A cell's prose or outputs as HTML, without its code."""
    if cell.cell_type == "markdown":
        yield MarkdownIt().render(cell.source)
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        if figure := data.get(PLOTLY):
            yield figure_html(figure)
        elif "text/html" in data:
            yield f'<div class="table">{data["text/html"]}</div>'
        elif output.get("name") == "stdout":
            yield f'<p class="printed">{escape(output.text.strip())}</p>'


def _estimate(run: Run) -> dict[str, str] | None:
    """What stands in for notebook 04 when there is no test set."""
    scores = run.metrics.get("cross_validation")
    if run.metrics["accuracy"] is not None or not scores:
        return None
    name = run.data["name"]
    confusion = views.confusion(scores["confusion"], run.classes, f"{name}: held-out scans by class")
    reliability = views.reliability(reliability_of(run.cv_predictions), f"{name}: reliability")
    return {
        "table": summary.class_table(run).to_html(),
        "confusion": figure_html(confusion.to_dict()),
        "calibration": summary.calibration(run),
        "reliability": figure_html(reliability.to_dict()),
    }


def write_report(run: Run, data: str | None = None) -> Path:
    """Execute the notebooks and write the report. `data` says where the scans are, if they have moved."""
    with run.files.locked():
        run = Run.open(run.folder, run.config.device)
        notebooks = execute_notebooks(run, data)
        cells = [cell for n in REPORT_ORDER if n in notebooks for cell in report_cells(notebooks[n])]
        about = {
            "headline": summary.headline(run),
            "controls": summary.controls(run),
            "cautions": summary.cautions(run),
            "estimate": _estimate(run),
        }
        write_text(
            page(run.data["name"], run.config, run.data["fingerprint"], cells, **about), run.files.report
        )
    return run.files.report


def page(name: str, config: Config, fingerprint: str, cells: list[Any], **about: Any) -> str:
    """`about` fills the template's header."""
    environment = Environment(loader=PackageLoader("retilid.batch", "."), autoescape=True)
    return environment.get_template("report.html").render(
        name=name,
        blocks=[block for cell in cells for block in _render(cell)],
        settings=asdict(config),
        fingerprint=fingerprint[:16],
        version=__version__,
        plotly=get_plotlyjs(),
        **about,
    )
