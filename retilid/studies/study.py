"""A study folder: which arms it holds, their jobs, and results.csv."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from retilid.config import Config, adapt
from retilid.data.scans import Scans, load_scans
from retilid.errors import RetilidError, check_choice
from retilid.files import read_csv, write_csv, write_json
from retilid.runs import Run
from retilid.runs.identity import changed_settings, file_digests, saved_settings
from retilid.runs.migrations import with_later_settings
from retilid.studies.grids import AND, Arm, Tables, located, located_arm, method_label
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
    digests: dict[str, str]  # of the files that the arms name, so that the runs are found without them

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
    ) -> Study:
        """A study that is not yet saved. By default, its runs go where the folder's earlier ones went."""
        folder = Path(folder).expanduser()
        runs = runs or (_read_record(folder)["runs"] if (folder / RECORD).exists() else SHARED_RUNS)
        label_table = str(Path(labels).expanduser().resolve()) if labels else None
        distinct = list(dict.fromkeys(seeds))
        by_table = {name: list(distinct) for name in tables}
        method = located(method, Path.cwd())
        tables = {name: [located_arm(arm, Path.cwd()) for arm in arms] for name, arms in tables.items()}
        study = cls(folder, Path(runs).expanduser(), scans, label_table, base, method, tables, by_table, {})
        return replace(study, digests=study._current_digests())

    @classmethod
    def open(cls, folder: str | Path) -> Study:
        record = _read_record(folder := Path(folder).expanduser())
        scans, runs = load_scans(record["data"], record["labels"]), Path(record["runs"])
        if record["scans"] != _scans_identity(scans):
            raise RetilidError(f"The scans or labels of {folder} have changed. Its {RESULTS} still stands.")
        if not runs.is_dir():
            raise RetilidError(f"The runs of {folder} have left {runs}. Repeat its command with --runs.")
        tables = {name: [Arm(**arm) for arm in arms] for name, arms in record["tables"].items()}
        base = Config(**record["settings"] | {"method": "simclr"})
        method, digests = record["settings"]["method"], record.get("digests", {})
        return cls(folder, runs, scans, record["labels"], base, method, tables, record["seeds"], digests)

    @cached_property
    def places(self) -> list[Place]:
        return [
            Place(
                table,
                arm,
                seed,
                Job.of(self.scans, self._config(arm, seed), arm.control, self.runs, self.digests),
            )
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

    def work(self) -> Study:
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
            "scans": _scans_identity(self.scans),
            "runs": str(self.runs.resolve()),
            "settings": saved_settings(self.base) | {"method": self.method},
            "tables": {name: list(map(asdict, arms)) for name, arms in self.tables.items()},
            "seeds": self.seeds,
            "digests": self.digests,
        }
        in_use = self.folder.is_file() or any(self.folder.glob("[!.]*"))
        if not in_use:
            return new
        old = _read_record(self.folder)
        differences = changed_settings(old["settings"], new["settings"])
        old_digests = old.get("digests", {})
        if old_digests.get(self.method) not in (None, self.digests.get(self.method)):
            differences.append(f"other code than {self.method} now holds")
        if old["scans"] != new["scans"]:
            differences.append("other scans or labels")
        if old["runs"] != new["runs"] and any(Path(old["runs"]).glob("*")):
            differences.append(f"its runs in {old['runs']}")
        if differences:
            raise RetilidError(
                f"{self.folder} holds a study with {'; '.join(differences)}. Choose another --out."
            )
        seeds = dict(old["seeds"])
        for name, more in self.seeds.items():
            seeds[name] = list(dict.fromkeys(seeds.get(name, []) + more))
        return new | {
            "tables": old["tables"] | new["tables"],
            "seeds": seeds,
            "digests": old_digests | self.digests,
        }

    def save(self) -> Study:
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
        parts = []
        for (job, control), arms in found.items():
            joined = {column: AND.join(dict.fromkeys(names)) for column, names in arms.items()}
            parts.append(self._scores(job, control).assign(**joined))
        table = pd.concat(parts, ignore_index=True)
        arm_columns = sorted(table.filter(regex="^in_"))
        table = table.fillna(dict.fromkeys(arm_columns, ""))
        return table[[*FIRST, *arm_columns, *table.columns.drop(FIRST + arm_columns)]]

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

    def _current_digests(self) -> dict[str, str]:
        configs = {self._config(arm, self.base.seed) for arms in self.tables.values() for arm in arms}
        return {value: digest for config in configs for value, digest in file_digests(config).items()}

    def _config(self, arm: Arm, seed: int) -> Config:
        try:
            return adapt(self.base, **{"method": self.method} | arm.settings | {"seed": seed})
        except RetilidError as error:
            raise RetilidError(f"The arm {arm.name!r} cannot run. {error}") from error

    def _scores(self, job: Job, control: str) -> pd.DataFrame:
        rows, config = read_csv(job.folder / SCORES, ["control", "hardware"]), job.config
        rows = rows[rows.pop("control") == control]
        numbers = rows.columns.drop(["protocol", "hardware"])
        method = method_label(config.method)
        if config.beta:
            method = WITH_THE_TERM.get(method, method)
        return rows.assign(
            **rows[numbers].apply(pd.to_numeric, errors="coerce"),
            **{name: getattr(config, name) for name in SHOWN},
            method=control or method,
            data=self.scans.title,
            run=job.folder.name,
        )


def _scans_identity(scans: Scans) -> list[str | None]:
    return [scans.name, scans.fingerprint, scans.labelling]


def _read_record(folder: Path) -> dict[str, Any]:
    try:
        return with_later_settings(json.loads((folder / RECORD).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise RetilidError(f"{folder} is not a study's folder. Name one that is, or a new one.") from error
