"""A study folder: which arms it holds, their jobs, and results.csv."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from retilid import records
from retilid.config import Config, adapt
from retilid.data.scans import Scans, load_scans
from retilid.errors import RetilidError
from retilid.files import read_csv, write_csv, write_json
from retilid.runs import Run
from retilid.studies.grids import Arm, Tables
from retilid.studies.jobs import SCORES, Job

RECORD, RESULTS = "study.json", "results.csv"
WITH_THE_TERM = {"simclr": "retilid", "simsiam": "ldreg"}
SHOWN = ["seed", "encoder", "weights", "epochs", "batch_size", "base_lr", "k", "beta", "form", "queue_size"]
FIRST = ["method", "seed", "label_share", "labels", "protocol", "accuracy", "sensitivity", "specificity"]


@dataclass(frozen=True)
class Place:
    """An arm of a table, under one seed, and the job that fills it."""

    table: str
    arm: Arm
    job: Job

    def __str__(self) -> str:
        return f"{self.arm.name}, seed {self.job.config.seed}"


@dataclass(frozen=True, eq=False)
class Study:
    """Each arm changes `base`, which holds settings made for SimCLR. Each table has its own `seeds`."""

    folder: Path
    runs: Path
    scans: Scans
    labels: str | None
    base: Config
    tables: Tables
    seeds: dict[str, list[int]]

    @classmethod
    def plan(
        cls,
        tables: Tables,
        scans: Scans,
        base: Config,
        seeds: Iterable[int],
        folder: str | Path,
        runs: str | Path = "runs/studies",
        labels: str | Path | None = None,
    ) -> "Study":
        """A study that is not yet saved. `labels` is the label table that `scans` were loaded with."""
        paths = Path(folder).expanduser(), Path(runs).expanduser()
        table, distinct = (
            str(Path(labels).expanduser().resolve()) if labels else None,
            [*dict.fromkeys(seeds)],
        )
        return cls(*paths, scans, table, base, tables, {name: [*distinct] for name in tables})

    @classmethod
    def open(cls, folder: str | Path) -> "Study":
        record = _read(folder := Path(folder).expanduser())
        tables = {name: [Arm(**arm) for arm in arms] for name, arms in record["tables"].items()}
        scans, base = load_scans(record["data"], record["labels"]), Config(**record["settings"])
        return cls(folder, Path(record["runs"]), scans, record["labels"], base, tables, record["seeds"])

    @cached_property
    def places(self) -> list[Place]:
        """Seed by seed, so that a study that is stopped early has whole comparisons."""
        places = []
        for table, arms in self.tables.items():
            for turn, seed in enumerate(self.seeds[table]):
                for arm in arms:
                    config = adapt(self.base, **arm.settings, seed=seed)
                    places.append(
                        (turn, Place(table, arm, Job.of(self.scans, config, arm.control, self.runs)))
                    )
        grid = [place for turn, place in places if place.table == "grid" and turn == 0]
        if len({place.job for place in grid}) < len(grid):
            raise RetilidError("Two arms of the grid have the same settings. Remove the repeated value.")
        return [place for _, place in sorted(places, key=lambda pair: pair[0])]

    @property
    def jobs(self) -> dict[Job, str]:
        """Each job once, named after its first place."""
        names: dict[Job, str] = {}
        for place in self.places:
            names.setdefault(place.job, str(place))
        return names

    def work(self) -> "Study":
        """Do the jobs that are left, one by one in this process. `retilid study` uses papermill instead."""
        for job in self.jobs:
            if not job.done:
                job.do(self.scans)
        return self

    def record(self) -> dict[str, Any]:
        """These tables, with any others that the folder holds. It must be new, or this study's own."""
        identity = {"fingerprint": self.scans.fingerprint, "labelling": self.scans.labelling}
        settings = records.identity(self.base)
        old = identity | {"settings": settings, "tables": {}, "seeds": {}}
        if self.folder.is_file() or any(self.folder.glob("[!.]*")):
            old = _read(self.folder)
        there = records.identity(Config(**old["settings"]))
        differences = ["other data"] * any(old[name] != value for name, value in identity.items())
        differences += [f"{key}={there[key]}, not {x}" for key, x in settings.items() if there[key] != x]
        if differences:
            raise RetilidError(
                f"{self.folder} holds a study with {'; '.join(differences)}. Choose another --out."
            )
        tables = old["tables"] | {name: list(map(asdict, arms)) for name, arms in self.tables.items()}
        where = {"data": self.scans.source, "labels": self.labels, "runs": str(self.runs.resolve())}
        return where | identity | {"settings": settings, "tables": tables, "seeds": old["seeds"] | self.seeds}

    def save(self) -> "Study":
        """Write the record, and return the study with every table that its folder then holds."""
        write_json(self.record(), self.folder / RECORD)
        return Study.open(self.folder)

    @cached_property
    def results(self) -> pd.DataFrame:
        """A row for each finished run or control, and label budget. `in_<table>` names its arm there."""
        found: dict[tuple[Job, str], pd.DataFrame] = {}
        for place in sorted(self.places, key=lambda place: place.table != "grid"):  # a grid keeps its order
            if (job := place.job).done:
                key = job, place.arm.control
                found[key] = (found[key] if key in found else self._scores(*key)).assign(
                    **{f"in_{place.table}": place.arm.name}
                )
        if not found:
            return pd.DataFrame(columns=FIRST)
        table = pd.concat(found.values(), ignore_index=True)
        arms = sorted(table.filter(regex="^in_"))
        return table[[*FIRST, *arms, *table.columns.drop(FIRST + arms)]].fillna(dict.fromkeys(arms, ""))

    def write_results(self) -> None:
        write_csv(self.results.round(6), self.folder / RESULTS)

    def first_runs(self, table: str) -> dict[str, Run]:
        """Each arm's run under the table's first seed, for figures that need a model."""
        seed, places = self.seeds[table][0], (place for place in self.places if place.table == table)
        chosen = (p for p in places if p.job.config.seed == seed and p.job.done and not p.arm.control)
        return {place.arm.name: Run.open(place.job.folder) for place in chosen}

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


def _read(folder: Path) -> dict[str, Any]:
    try:
        return json.loads((folder / RECORD).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError) as error:
        raise RetilidError(f"{folder} is not a study's folder. Name one that is, or a new one.") from error
