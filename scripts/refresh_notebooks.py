"""Execute the notebooks in place on their defaults, and keep only the outputs worth committing.

python scripts/refresh_notebooks.py [01 05 ...]
"""

import base64
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import papermill
import plotly.io
from PIL import Image

from retilid.batch.report import PLOTLY

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
SHARE_A_RUN = {"03", "04", "05", "06"}
STAND_IN = "Run this cell in JupyterLab to see the widget."


def tidy(notebook: nbformat.NotebookNode) -> None:
    """Drop timings, progress bars and widgets, whose saved state would weigh megabytes."""
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for cell in notebook.cells:
        cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.tags else {}
        for output in list(cell.get("outputs", [])):
            if "application/vnd.jupyter.widget-view+json" in output.get("data", {}):
                output.data = {"text/plain": STAND_IN}
                if "explorer" not in cell.metadata.get("tags", []):
                    cell.outputs.remove(output)


def add_pictures(notebook: nbformat.NotebookNode, scratch: Path) -> None:
    """Give each figure a picture, which GitHub shows. Figures that are only pictures need nothing else."""
    outputs = [o for cell in notebook.cells for o in cell.get("outputs", []) if PLOTLY in o.get("data", {})]
    figures, files = [o.data[PLOTLY] for o in outputs], [scratch / f"{i}.png" for i in range(len(outputs))]
    stills = [{"data": figure["data"], "layout": figure["layout"]} for figure in figures]
    widths = [figure["layout"].get("width", 900) for figure in figures]
    plotly.io.write_images(stills, files, width=widths, height=[f["layout"]["height"] for f in figures])
    for output, figure, file in zip(outputs, figures, files, strict=True):
        picture, buffer = Image.open(file).convert("RGB"), io.BytesIO()
        if photographic := "images" in figure["layout"]:
            picture.save(buffer, "JPEG", quality=82, optimize=True)
        else:
            picture.quantize(dither=Image.Dither.NONE).save(buffer, "PNG", optimize=True)
        output.data = {
            "image/jpeg" if photographic else "image/png": base64.b64encode(buffer.getvalue()).decode()
        }
        output.data["text/plain"] = figure["layout"]["title"]["text"]
        if not photographic:
            output.data[PLOTLY] = figure


def main() -> None:
    lessons = {path.name[:2]: path for path in sorted(NOTEBOOKS.glob("*.ipynb"))}
    chosen = sys.argv[1:] or list(lessons)
    with tempfile.TemporaryDirectory() as scratch:
        if SHARE_A_RUN.intersection(chosen):
            subprocess.run([sys.executable, "-m", "retilid", "pretrain"], cwd=scratch, check=True)
        for number in chosen:
            notebook = papermill.execute_notebook(lessons[number], None, cwd=scratch)
            tidy(notebook)
            add_pictures(notebook, Path(scratch))
            nbformat.write(notebook, lessons[number])


if __name__ == "__main__":
    main()
