"""How answers hold up when scans are saved as a viewer's pages. The pages are simulated around real scans.

python benchmarks/pages.py RUN SCANS [FUNDUS_PICTURE]...
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

import retilid

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from viewer import random_page

COUNT = 400


def main(run_folder: str, data: str, *panels: str) -> None:
    run, scans = retilid.Run.open(run_folder), retilid.load_scans(data)
    rows = np.random.default_rng(0).permutation(len(scans))[:COUNT]
    pictures = [np.asarray(Image.open(panel).convert("L")) for panel in panels]
    with tempfile.TemporaryDirectory() as folder:
        for number, row in enumerate(rows):
            page, _ = random_page(scans.read(row), np.random.default_rng([2, number]), pictures)
            page.save(Path(folder, f"{number:04}.jpg"), quality=90)
        paged = run.predict(folder)
    bare = run.predict([scans.paths[row] for row in rows])
    changed = paged["prediction"] != bare["prediction"]
    sure = paged.filter(regex="^p_").max(axis=1) > 0.9
    figures = {
        "pages": len(rows),
        "kept their answer": (~changed).sum(),
        "changed, at over 0.9 and with no flag": (changed & sure & paged["flag"].eq("")).sum(),
        "flagged as pages": paged["flag"].ne("").sum(),
        "flagged as bare scans": bare["flag"].ne("").sum(),
    }
    print(pd.Series(figures).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
