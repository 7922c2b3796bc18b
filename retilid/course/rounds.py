"""The label tables of one folder of scans, a table a round, whichever run suggested them."""

import itertools
from pathlib import Path

import pandas as pd

from retilid.course.guide import Guide
from retilid.data.labels import scans_named
from retilid.data.scans import Scans
from retilid.data.sheets import read_table
from retilid.errors import RetilidError
from retilid.files import read_csv, write_csv
from retilid.runs import Run
from retilid.runs.folder import runs_in
from retilid.runs.suggest import COLUMNS, suggest

INDEX = Path("labels/index.csv")
INDEX_COLUMNS = ["table", "folder", "fingerprint"]
BESIDE_RUN = "-labels.csv"  # RUN-labels.csv belongs to the scans of RUN


class Rounds:
    """`tables` are all the tables of these scans, oldest first. Give them all to `fit`.

    INDEX, in the working folder, records which scans each table is for. They are known by their folder,
    which stays when scans are added, and by their fingerprint, which stays when the folder is moved.
    """

    def __init__(self, run: Run, scans: Scans) -> None:
        self.run, self.scans = run, scans
        self.places = [Path("runs"), run.folder.parent]  # where other runs may lie
        self.index = read_csv(INDEX, INDEX_COLUMNS) if INDEX.exists() else pd.DataFrame(columns=INDEX_COLUMNS)
        self.tables: list[Path] = []
        self.notes: list[str] = []
        self.guide: Guide | None = None  # for the open table, if it is one of suggestions
        self.listed = [Path(row["table"]) for row in self.index.to_dict("records") if self._is_ours(row)]
        for table in dict.fromkeys(self.listed):
            if table.exists():
                self._add(table)
            else:
                self.notes.append(f"{table} is missing, so its labels do not count.")
        self._add_tables_beside_runs()

    def open(self, count: int, table: str | Path | None = None) -> Path:
        """The table to label: the one named, or else the latest. A new one gets `count` suggestions."""
        path = Path(table).expanduser() if table else None
        if path and path.exists():
            self._add(path)
        if not self.listed:
            self._add_labels_of_runs()
        if path is None:
            path = self.tables[-1] if self.tables else self._unused_name()
        suggested = not path.exists() or path.parent == INDEX.parent
        if not path.exists():
            suggest(self.run, count, self.tables or None, self.scans.source, out=path)
            self.index = self.index[self.index["table"] != str(path)]  # the name may have served other scans
            self._add(path)
        self._record()
        self.guide = Guide(self.run, self.scans, self.tables, count) if suggested else None
        return path

    def _record(self) -> None:
        self.scans.labelled(self.tables)  # refuses a table that does not fit these scans
        rows = [(str(table), self.scans.source, self.scans.fingerprint) for table in self.tables]
        self.index = pd.concat([self.index, pd.DataFrame(rows, columns=INDEX_COLUMNS)]).drop_duplicates()
        write_csv(self.index, INDEX)
        self.listed = list(self.tables)

    def _is_ours(self, data: dict[str, str]) -> bool:
        return data["folder"] == self.scans.source or data["fingerprint"] == self.scans.fingerprint

    def _add(self, table: Path) -> None:
        if not any(table.samefile(known) for known in self.tables):
            self.tables.append(table)

    def _unused_name(self) -> Path:
        paths = (INDEX.with_name(f"{self.scans.name}-{number}.csv") for number in itertools.count(1))
        return next(path for path in paths if not path.exists() and str(path) not in set(self.index["table"]))

    def _add_tables_beside_runs(self) -> None:
        tables = {table for place in self.places for table in place.glob(f"*{BESIDE_RUN}")}
        for table in sorted(tables, key=lambda table: table.stat().st_mtime):
            if run := _run_in(Path(str(table).removesuffix(BESIDE_RUN))):
                if self._is_ours(run.data) and read_table(table)["label"].ne("").any():
                    self._add(table)
            elif str(table) not in set(self.index["table"]):
                self.notes.append(f"{table} has no run. If it is for these scans, give it as `labels`.")

    def _add_labels_of_runs(self) -> None:
        """Make a table of the labels that runs on these scans were fitted with, and that no table has."""
        for run in map(_run_in, runs_in(self.places)):
            if run and self._is_ours(run.data) and run.data.get("labelling"):
                labels = run.split.loc[run.split["label"] != "", COLUMNS].merge(self._scans_without_a_row())
                if len(labels):
                    write_csv(labels, path := self._unused_name())
                    self.tables.insert(0, path)
                    self.notes.append(f"{path} now holds {len(labels):,} labels that only {run.folder} had.")
                    self._record()

    def _scans_without_a_row(self) -> pd.DataFrame:
        remaining = self.scans.table[["file", "slice"]]
        for table in self.tables:
            named = scans_named(self.scans.table, read_table(table), table)
            remaining = remaining.drop(index=list(itertools.chain(*named.values())), errors="ignore")
        return remaining


def _run_in(folder: Path) -> Run | None:
    try:
        return Run.open(folder)
    except RetilidError:
        return None
