"""RetiLID and its rivals on a curated set and on a clinic's mix, by folds of patients, over paired seeds.

    python benchmarks/accuracy.py KERMANY OCTDL [--arms ours resnet dinov2 lightly] [--seeds 1 2 3] [--jobs 2]

Both folders hold class folders. For a seed, every arm meets the same folds, and the rivals the same labels.
Each job saves its predictions under --out, and a repeated command goes on from there.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import pandas as pd
import rivals
from joblib import Memory, Parallel, delayed
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import StratifiedGroupKFold

import retilid
from retilid.analysis.probes import draw_labels, probe
from retilid.analysis.selection import choose
from retilid.classify.self_training import fit_classifier
from retilid.classify.task import Task
from retilid.data.scans import Scans
from retilid.data.splits import Split
from retilid.training.feed import infer

FOLDS, SMALL_SET, ALL = 3, 150, 0
BUDGETS = {"curated": (20, 100, ALL), "clinic": (100, ALL), "small clinic": (ALL,)}  # of labels
COARSE = {"CNV": "AMD", "DRUSEN": "AMD", "AMD": "AMD", "DME": "DME", "NORMAL": "NO", "NO": "NO"}

Guesser = Callable[[Scans, np.ndarray], np.ndarray]  # the class numbers of some rows
Answers = Iterator[tuple[int, Guesser]]  # for each budget


@dataclass
class Fold:
    """An arm is a method of this class."""

    name: str
    scans: Scans
    seed: int
    number: int
    scratch: Path
    out: Path

    def __post_init__(self) -> None:
        self.labels = pd.Index(self.scans.classes).get_indexer(self.scans.table["label"])
        groups = self.scans.table["group"].to_numpy()
        dealer = StratifiedGroupKFold(FOLDS, shuffle=True, random_state=self.seed)
        self.train, self.test = list(dealer.split(groups, self.labels, groups))[self.number]
        if self.name == "small clinic":  # patient after patient, in the clinic's proportions
            turn = np.random.default_rng(self.seed).permutation(groups.max() + 1)[groups]
            table = (
                pd.DataFrame({"label": self.labels, "turn": turn})
                .iloc[self.train]
                .sort_values("turn", kind="stable")
            )
            places = table.groupby("label").cumcount() / table.groupby("label")["turn"].transform("size")
            self.train = np.sort(places.nsmallest(SMALL_SET).index)

    def drawn(self, count: int) -> np.ndarray:
        """Random training rows in the classes' proportions, with one of each at least."""
        return self.train[draw_labels(self.labels[self.train], count / len(self.train) or 1, self.seed)]

    def ours(self) -> Answers:
        """What `retilid fit` delivers, less its calibration, which changes no prediction."""
        table = self.scans.table[["file"]].assign(label="", split="val")
        table.loc[self.train, "split"] = "train"
        table.to_csv(listing := self.scratch / "split.csv", index=False)
        config = retilid.preset("fast", seed=self.seed)
        run = retilid.pretrain(self.scans.labelled(listing), config, self.scratch / "run")
        features, flags = {"pretrained": run.features()}, self.scans.table["flag"].to_numpy()
        for count in BUDGETS[self.name]:
            rows = self.suggested(run.features(), count) if count else self.train
            split = Split(run.split.assign(label=self.scans.table["label"].iloc[rows]).fillna({"label": ""}))
            task = Task(run.encoder, features, self.scans.images(config), flags, split, config, self.scratch)
            model = fit_classifier(task, f"{count} labels", split.training, config)
            known = np.unique(self.labels[rows])
            yield count, lambda x, at, m=model, k=known: k[infer(m, x.images(config), at, config).argmax(1)]

    def suggested(self, features: np.ndarray, count: int) -> np.ndarray:
        """One at a time, as the labelling widget asks."""
        given = pd.Series(np.nan, self.train)
        for _ in range(count):
            row = self.train[choose(features[self.train], pd.factorize(given)[0], 1)[0]]
            given[row] = self.labels[row]
        return given.dropna().index.to_numpy()

    def resnet(self) -> Answers:
        for count in BUDGETS[self.name]:
            rows = self.drawn(count)
            model = rivals.fine_tuned(_paths(self.scans, rows), self.labels[rows], self.seed)
            yield count, lambda x, at, model=model: rivals.outputs(model, _paths(x, at)).argmax(1)

    def dinov2(self) -> Answers:
        features = Memory(self.out / "dinov2", verbose=0).cache(rivals.dinov2_features)
        yield from self.probes(lambda x, at: features(x.paths)[at])

    def lightly(self) -> Answers:
        """Twice RetiLID's epochs of pre-training, from the same weights, then the same probe."""
        config = retilid.preset("fast", seed=self.seed)
        rival = rivals.Lightly(_paths(self.scans, self.train), config, 144, tuned=True, workers=0)
        rival.train(2 * config.epochs * max(len(self.train), 600) // config.batch_size)
        yield from self.probes(lambda x, at: rivals.outputs(rival.backbone, _paths(x, at), (144, 144)))

    def probes(self, encode: Guesser) -> Answers:
        for count in BUDGETS[self.name]:
            rows = self.drawn(count)
            known = encode(self.scans, rows), self.labels[rows]
            yield count, lambda x, at, known=known: probe(*known, encode(x, at))


def _paths(scans: Scans, rows: np.ndarray) -> list[Path]:
    return [scans.folder / file for file in scans.table["file"].iloc[rows]]


def do_job(given: argparse.Namespace, arm: str, seed: int, name: str, number: int) -> None:
    path = given.out / f"{arm}-{seed}-{name}-{number}.csv"
    if path.exists():
        return
    curated, clinic = retilid.load_scans(given.kermany), retilid.load_scans(given.octdl)
    parts, started = [], time.process_time()
    with tempfile.TemporaryDirectory() as scratch:
        fold = Fold(name, curated if name == "curated" else clinic, seed, number, Path(scratch), given.out)
        for count, guesser in getattr(fold, arm)():
            targets = {name: (fold.scans, fold.test)}
            if name == "curated" and count == ALL:
                targets["other scanner"] = clinic, np.flatnonzero(clinic.table["label"].isin(COARSE))
            for task, (scans, rows) in targets.items():
                guess = np.array(fold.scans.classes)[guesser(scans, rows)]
                part = pd.DataFrame({"truth": scans.table["label"].iloc[rows], "guess": guess})
                part = part.map(COARSE.get) if task == "other scanner" else part
                parts.append(part.assign(task=task, labels=count or "all", arm=arm, seed=seed))
    pd.concat(parts).to_csv(path, index_label="row")
    print(f"{path.stem}: {time.process_time() - started:.0f} CPU seconds", flush=True)


def results(out: Path) -> pd.DataFrame:
    """Percent, over all of a seed's folds together; then the mean and deviation over seeds."""

    def scores(part: pd.DataFrame) -> pd.Series:
        balanced = balanced_accuracy_score(part["truth"], part["guess"])
        return 100 * pd.Series({"accuracy": part["truth"].eq(part["guess"]).mean(), "balanced": balanced})

    table = pd.concat(pd.read_csv(path, dtype=str) for path in out.glob("*.csv"))
    by_seed = table.groupby(["task", "labels", "arm", "seed"]).apply(scores)
    return by_seed.groupby(["task", "labels", "arm"]).agg(["mean", "std", "size"])


def main() -> None:
    arms = ["ours", "resnet", "dinov2", "lightly"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kermany", type=Path)
    parser.add_argument("octdl", type=Path)
    parser.add_argument("--arms", nargs="*", choices=arms, default=arms)
    parser.add_argument("--sets", nargs="*", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes, which share the cores")
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    jobs = product(given.seeds, given.arms, given.sets, range(FOLDS))
    Parallel(given.jobs)(delayed(do_job)(given, arm, seed, name, number) for seed, arm, name, number in jobs)
    print(results(given.out).round(1).to_string(na_rep=""))


if __name__ == "__main__":
    main()
