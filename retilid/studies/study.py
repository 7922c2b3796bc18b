"""A study folder: which arms it holds, their jobs, and results.csv."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from retilid.config import Config, adapt
from retilid.data.scans import Scans, load_scans
from retilid.errors import RetilidError, check_choice
from retilid.files import read_csv, write_csv, write_json
from retilid.runs import Run
from retilid.runs.identity import changed_settings, saved_settings
from retilid.studies.grids import AND, Arm, Tables
from retilid.studies.jobs import SCORES, Job

RECORD, RESULTS, SHARED_RUNS = "study.json", "results.csv", "runs/studies"
WITH_THE_TERM = {"simclr": "retilid", "simsiam": "ldreg"}
FIRST = ["method", "seed", "label_share", "labels", "protocol", "accuracy", "sensitivity", "specificity"]
SHOWN = ["seed", "encoder", "weights", "epochs", "batch_size", "base_lr", "k", "beta", "form", "queue_size"]


@dataclass(frozen=True)
class Place:
    """An arm of a table, under one seed, and the job that fills it."""

    table: str
    arm: Arm
    seed: int
    job: Job


@dataclass(frozen=True, eq=False)
class Study:
    """Each arm changes `base`, which holds settings made for SimCLR, and has `method` unless it names one."""

    folder: Path
    runs: Path
    scans: Scans
    labels: str | None  # the label table that the scans were loaded with
    base: Config
    method: str
    tables: Tables
    seeds: dict[str, list[int]]  # of each table

    @classmethod
    def plan(
        cls,
        tables: Tables,
        scans: Scans,
        base: Config,
        seeds: Iterable[int],
        folder: str | Path,
        *,
        runs: str | Path | None = None,
        labels: str | Path | None = None,
        method: str = "simclr",
    ) -> "Study":
        """A study that is not yet saved. By default, its runs go where the folder's earlier ones went."""
        folder = Path(folder).expanduser()
        runs = runs or (_read(folder)["runs"] if (folder / RECORD).exists() else SHARED_RUNS)
        table, distinct = str(Path(labels).expanduser().resolve()) if labels else None, dict.fromkeys(seeds)
        by_table = {name: list(distinct) for name in tables}
        return cls(folder, Path(runs).expanduser(), scans, table, base, method, tables, by_table)

    @classmethod
    def open(cls, folder: str | Path) -> "Study":
        record = _read(folder := Path(folder).expanduser())
        scans, runs = load_scans(record["data"], record["labels"]), Path(record["runs"])
        if record["scans"] != _stamp(scans):
            raise RetilidError(f"The scans or labels of {folder} have changed. Its {RESULTS} still stands.")
        if not runs.is_dir():
            raise RetilidError(f"The runs of {folder} have left {runs}. Repeat its command with --runs.")
        tables = {name: [Arm(**arm) for arm in arms] for name, arms in record["tables"].items()}
        base = Config(**record["settings"] | {"method": "simclr"})
        method = record["settings"]["method"]
        return cls(folder, runs, scans, record["labels"], base, method, tables, record["seeds"])

    @cached_property
    def places(self) -> list[Place]:
        return [
            Place(table, arm, seed, self._job(arm, seed))
            for table, arms in self.tables.items()
            for arm in arms
            for seed in self.seeds[table]
        ]

    @property
    def jobs(self) -> dict[Job, str]:
        """Each job once, with a name. Seed by seed, so that an early stop leaves whole comparisons."""
        names: dict[Job, str] = {}
        for place in sorted(self.places, key=lambda place: self.seeds[place.table].index(place.seed)):
            names.setdefault(place.job, f"{place.arm.name}, seed {place.seed}")
        return names

    def work(self) -> "Study":
        """Do the jobs that are left, one by one in this process. `retilid study` uses papermill instead."""
        for job in self.jobs:
            if not job.done:
                job.do(self.scans)
        return self

    def record(self) -> dict[str, Any]:
        """These tables and seeds, with any that the folder holds. It must be new, or this study's own."""
        new: dict[str, Any] = {
            "data": self.scans.source,
            "labels": self.labels,
            "scans": _stamp(self.scans),
            "runs": str(self.runs.resolve()),
            "settings": saved_settings(self.base) | {"method": self.method},
            "tables": {name: list(map(asdict, arms)) for name, arms in self.tables.items()},
            "seeds": self.seeds,
        }
        if not (self.folder.is_file() or any(self.folder.glob("[!.]*"))):
            return new
        old = _read(self.folder)
        differences = changed_settings(old["settings"], new["settings"])
        if old["scans"] != new["scans"]:
            differences.append("other scans or labels")
        if old["runs"] != new["runs"] and any(Path(old["runs"]).glob("*")):
            differences.append(f"its runs in {old['runs']}")
        if differences:
            raise RetilidError(
                f"{self.folder} holds a study with {'; '.join(differences)}. Choose another --out."
            )
        seeds = {
            name: [*dict.fromkeys(old["seeds"].get(name, []) + more)] for name, more in self.seeds.items()
        }
        return new | {"tables": old["tables"] | new["tables"], "seeds": old["seeds"] | seeds}

    def save(self) -> "Study":
        """Write the record, and return the study with all that its folder then holds."""
        write_json(self.record(), self.folder / RECORD)
        self.runs.mkdir(parents=True, exist_ok=True)
        return Study.open(self.folder)

    @cached_property
    def results(self) -> pd.DataFrame:
        """A row for each finished run or control, and label budget. `in_<table>` names its arms there."""
        found: dict[tuple[Job, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for place in sorted(self.places, key=lambda place: place.table != "grid"):  # a grid keeps its order
            if place.job.done:
                found[place.job, place.arm.control][f"in_{place.table}"].append(place.arm.name)
        if not found:
            return pd.DataFrame(columns=FIRST)
        table = pd.concat(
            self._scores(*key).assign(**{column: AND.join(dict.fromkeys(x)) for column, x in arms.items()})
            for key, arms in found.items()
        ).reset_index(drop=True)
        columns = sorted(table.filter(regex="^in_"))
        return table[[*FIRST, *columns, *table.columns.drop(FIRST + columns)]].fillna(
            dict.fromkeys(columns, "")
        )

    def write_results(self) -> None:
        write_csv(self.results.round(6), self.folder / RESULTS)

    def first_runs(self, table: str) -> dict[str, Run]:
        """Each arm's run under the first seed that it finished, for figures that need a model."""
        check_choice("table", table, self.tables)
        runs: dict[str, Run] = {}
        for place in self.places:
            if place.table == table and place.job.done and not place.arm.control:
                runs.setdefault(place.arm.name, Run.open(place.job.folder))
        return runs

    def _job(self, arm: Arm, seed: int) -> Job:
        try:
            config = adapt(self.base, **{"method": self.method} | arm.settings | {"seed": seed})
        except RetilidError as error:
            raise RetilidError(f"The arm {arm.name!r} cannot run. {error}") from error
        return Job.of(self.scans, config, arm.control, self.runs)

    def _scores(self, job: Job, control: str) -> pd.DataFrame:
        rows, config = read_csv(job.folder / SCORES, ["control", "hardware"]), job.config
        rows = rows[rows.pop("control") == control]
        numbers = rows.columns.drop(["protocol", "hardware"])
        method = control or (config.beta and WITH_THE_TERM.get(config.method)) or config.method
        return rows.assign(
            **rows[numbers].apply(pd.to_numeric, errors="coerce"),
            **{name: getattr(config, name) for name in SHOWN},
            method=method,
            data=self.scans.title,
            run=job.folder.name,
        )


def _stamp(scans: Scans) -> list[str | None]:
    return [scans.name, scans.fingerprint, scans.labelling]


def _read(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise RetilidError(f"{folder} is not a study's folder. Name one that is, or a new one.") from error
