"""Execute the notebooks in place on their defaults, and keep only the outputs worth committing."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat
import papermill

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"


def main() -> None:
    os.environ["PLOTLY_RENDERER"] = (
        "plotly_mimetype+jpeg"  # GitHub shows the JPEG, JupyterLab the live figure
    )
    with tempfile.TemporaryDirectory() as scratch:
        # Training first keeps progress bars, and the widget state behind them, out of the notebooks.
        subprocess.run([sys.executable, "-m", "retilid", "pretrain"], cwd=scratch, check=True)
        for path in sorted(NOTEBOOKS.glob("*.ipynb")):
            notebook = papermill.execute_notebook(path, None, cwd=scratch)
            notebook.metadata = {
                "kernelspec": notebook.metadata.kernelspec,
                "language_info": {"name": "python"},
            }
            for cell in notebook.cells:
                cell.metadata = {"tags": cell.metadata.tags} if cell.metadata.tags else {}
            nbformat.write(notebook, path)


if __name__ == "__main__":
    main()
