"""A simulated clinic for the last lesson: scans whose names tell nothing, and an expert who knows them."""

import shutil
import time
from pathlib import Path

import pandas as pd

from retilid.data import phantoms
from retilid.data.cache import SETTLED, made_once
from retilid.data.sheets import open_table, write_labels

ARCHIVED, NEW = 200, 100  # patients


class Clinic:
    """The built-in phantoms of some patients in `archive`, and those of others in `new`."""

    def __init__(self, folder: str | Path) -> None:
        self.archive, self.new = Path(folder, "clinic/archive"), Path(folder, "clinic/new")
        self.sources = {}
        for path in phantoms.builtin_folder().glob("*/*.png"):
            _, patient, number = path.name.split("-")
            if int(patient) <= ARCHIVED + NEW:
                self.sources[
                    "archive" if int(patient) <= ARCHIVED else "new", f"patient-{patient}/{number}"
                ] = path
        Path(folder).mkdir(parents=True, exist_ok=True)
        made_once(self.archive.parent, self._copy)

    def _copy(self, folder: Path) -> None:
        for (part, file), source in self.sources.items():
            (target := folder / part / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, target)
        shutil.copy(phantoms.builtin_folder() / phantoms.NOTICE, folder / "archive")
        time.sleep(SETTLED)  # or their first reading could not be cached

    def truth(self, files: pd.Series) -> pd.Series:
        """The simulator's class for each of these files."""
        classes = {file: source.parent.name for (_, file), source in self.sources.items()}
        return files.map(lambda file: classes["/".join(Path(file).parts[-2:])])

    def finish(self, path: Path) -> None:
        """Fill in the labels that a table still lacks."""
        table = open_table(path)
        empty = table.rows.query("label == ''")["file"]
        write_labels(table, self.truth(empty).to_dict())
