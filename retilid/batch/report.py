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

from retilid import __version__, summary
from retilid.batch.execute import execute_notebooks
from retilid.files import write_text
from retilid.runs import Run

REPORT_ORDER = ("04", "02", "03", "05", "06")  # the result comes first


def _render(cell: Any) -> Iterator[str]:
    """A cell's prose or outputs as HTML, without its code."""
    if cell.cell_type == "markdown":
        yield MarkdownIt().render(cell.source)
    for output in cell.get("outputs", []):
        data = output.get("data", {})
        if figure := data.get("application/vnd.plotly.v1+json"):
            options = {"displaylogo": False, "responsive": True}
            height = figure["layout"]["height"]
            yield plotly.io.to_html(
                figure,
                options,
                include_plotlyjs=False,
                full_html=False,
                default_height=height,
                validate=False,
            )
        elif "text/html" in data:
            yield f'<div class="table">{data["text/html"]}</div>'
        elif output.get("name") == "stdout":
            yield f'<p class="printed">{escape(output.text.strip())}</p>'


def write_report(run: Run, data: Path | None) -> Path:
    """Execute the notebooks on `data`, the run's scans wherever they now are, and write the report."""
    notebooks = execute_notebooks(run, data)
    cells = [
        cell
        for number in REPORT_ORDER
        if number in notebooks
        for cell in notebooks[number].cells
        if "report" in cell.metadata.get("tags", [])
    ]
    template = Environment(loader=PackageLoader("retilid.batch", "."), autoescape=True).get_template(
        "report.html"
    )
    page = template.render(
        name=run.data["name"],
        headline=summary.headline(run),
        controls=summary.controls(run),
        cautions=summary.cautions(run),
        blocks=[block for cell in cells for block in _render(cell)],
        settings=asdict(run.config),
        fingerprint=run.data["fingerprint"][:16],
        version=__version__,
        plotly=get_plotlyjs(),
    )
    write_text(page, path := run.folder / "report.html")
    return path
