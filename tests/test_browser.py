"""The explorers in real JupyterLab, served on loopback. Run by `make test-browser`."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import nbformat
import pytest

pytestmark = pytest.mark.browser


@contextmanager
def jupyterlab(folder):
    """A Chromium page, and the address of a `retilid lab` in this folder, with {} for a notebook."""
    from playwright.sync_api import sync_playwright

    assert shutil.which("chromium"), "Install chromium, and put it on PATH."
    home = {name: str(folder / ".jupyter") for name in ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR")}
    options = [
        *(
            "--no-browser",
            "--allow-root",
            "--ip=127.0.0.1",
            "--expose-app-in-browser",
            "--LabApp.news_url=None",
        ),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    server = subprocess.Popen(
        [sys.executable, "-m", "retilid", "lab", folder, *options], env=os.environ | home
    )
    try:
        while not (found := list(folder.glob(".jupyter/jpserver-*-open.html"))):
            assert server.poll() is None
            time.sleep(0.2)
        about = json.loads(found[0].with_name(found[0].name.replace("-open.html", ".json")).read_text())
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": 1300, "height": 1500})
            page.set_default_timeout(180_000)
            yield page, f"{about['url']}lab/tree/{{}}?reset&token={about['token']}"
    finally:
        server.terminate()
        server.wait()


def run_all(page, address):
    page.goto(address)
    page.get_by_text("| Idle").wait_for()
    page.evaluate("void window.jupyterapp.commands.execute('notebook:run-all-cells')")


def test_a_slider_and_a_click_redraw_their_figures_and_a_label_is_saved(run, tmp_path):
    copy = shutil.copytree(run.folder, tmp_path / "run")
    opening = f"import retilid\nfrom retilid.course import explorers\nrun = retilid.Run.open({str(copy)!r})"
    cells = [opening, "explorers.manifold()", "explorers.atlas(run, run.scans())"]
    cells.append(
        "from retilid.course.labeller import Labeller\nLabeller(run.scans(), 't.csv', ['wet', 'dry'])"
    )
    (tmp_path / "t.csv").write_text("file,label\nCNV-1-1.png,\nDME-2-1.png,\n")
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "both.ipynb")

    with jupyterlab(tmp_path) as (page, address):
        run_all(page, address.format("both.ipynb"))
        page.locator(".gtitle", has_text="eyes (simulated)").wait_for()
        page.locator(".noUi-handle").first.press("ArrowRight")
        page.locator(".gtitle", has_text="k = 64: median LID").wait_for()

        point = page.locator(".scatterlayer .trace").nth(1).locator(".point").nth(3)
        point.scroll_into_view_if_needed()
        box = point.bounding_box()
        page.mouse.move(x := box["x"] + box["width"] / 2, y := box["y"] + box["height"] / 2)
        hovered = page.locator(".hovertext").text_content()
        page.mouse.click(x, y)
        page.locator(".gtitle", has_text=hovered).wait_for()
        assert hovered != "CNV/CNV-1-1.png" and page.locator(".imagelayer image").count() == 6

        page.get_by_role("button", name="dry").dblclick(delay=60)
        page.get_by_text("Scan 2 of 2").wait_for()
        page.get_by_role("button", name="Back").click()
        page.get_by_text("Scan 1 of 2").wait_for()
        assert (tmp_path / "t.csv").read_text() == "file,label\nCNV-1-1.png,dry\nDME-2-1.png,\n"
