"""The executed lessons as static pages in build/site, which need no network. Equations become MathML."""

import re
from html import escape
from pathlib import Path
from typing import Any

import nbformat
from jinja2 import Template
from latex2mathml.converter import convert
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from plotly.offline import get_plotlyjs
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import PythonLexer

from retilid.batch.report import PLOTLY, figure_html

ROOT = Path(__file__).resolve().parents[1]


def mathml(latex: str, options: dict[str, bool]) -> str:
    latex = re.sub(r"\\ln(?!\()", r"\\ln\\,", latex)  # the converter leaves no space after an operator
    return convert(latex, display="block" if options["display_mode"] else "inline")


MARKDOWN = MarkdownIt().enable("table").use(dollarmath_plugin, renderer=mathml)


def prose(source: str) -> str:
    """Links to lessons go to their pages. Those to the manual, which is not on the site, become text."""
    source = re.sub(r"\[([^]]+)\]\([^)]+\.md[^)]*\)", r"\1", source)
    return MARKDOWN.render(re.sub(r"\((?:\.\./notebooks/)?(\w+)\.ipynb\)", r"(\1.html)", source))


def output_html(output: Any) -> str:
    data = output.get("data", {})
    if PLOTLY in data:
        return figure_html(data[PLOTLY])
    if "image/jpeg" in data:
        return f'<img alt="{escape(data["text/plain"])}" src="data:image/jpeg;base64,{data["image/jpeg"]}">'
    if "text/html" in data:
        return f'<div class="table">{data["text/html"]}</div>'
    return f'<pre class="output">{escape(output.get("text") or data["text/plain"])}</pre>'


def cell_html(cell: Any) -> str:
    """Answers stay folded until the reader asks for them."""
    if cell.cell_type == "markdown":
        html = prose(cell.source)
    else:
        html = highlight(cell.source, PythonLexer(), HtmlFormatter()) + "".join(
            map(output_html, cell.outputs)
        )
    for tag, summary in (("exercise", "Show the code"), ("solution", "Show the explanation")):
        if tag in cell.metadata.get("tags", []):
            return f"<details><summary>{summary}</summary>{html}</details>"
    return html


def build(site: Path) -> None:
    lessons = {path.stem: nbformat.read(path, 4) for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
    titles = {name: lesson.cells[0].source.splitlines()[0].lstrip("# ") for name, lesson in lessons.items()}
    bodies = {name: "\n".join(map(cell_html, lesson.cells)) for name, lesson in lessons.items()}
    titles = {"index": "The course"} | titles
    bodies["index"] = prose((ROOT / "docs/course.md").read_text("utf-8"))

    template = Template(Path(__file__).with_name("site.html").read_text("utf-8"), autoescape=True)
    site.mkdir(parents=True, exist_ok=True)
    (site / "plotly.js").write_text(get_plotlyjs(), "utf-8")
    for name, body in bodies.items():
        page = template.render(
            name=name, titles=titles, body=body, colours=HtmlFormatter().get_style_defs(".highlight")
        )
        (site / f"{name}.html").write_text(page, "utf-8")


if __name__ == "__main__":
    build(ROOT / "build/site")
    print("Open build/site/index.html")
