"""Accuracy against the number of labels, for RetiLID and its rivals, on Kermany's scans and other devices'.

    python benchmarks/accuracy.py KERMANY OCTDL [--arms ours finetune lightly dinov2] [--seeds 1 2 3]

KERMANY holds train and test folders, and OCTDL class folders. Every arm gets the same draws of labels. Rows
are added to --out as they are found, a repeated command goes on from there, and the table is printed at the
end. The finetune and lightly arms run against the clock, so give them the machine to themselves.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import product
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import pandas as pd
import rivals
from degrade import degraded_copies
from sklearn.metrics import balanced_accuracy_score
from torch import nn

import retilid
from retilid.analysis.probes import probe
from retilid.classify.self_training import fit_classifier
from retilid.classify.task import Task
from retilid.config import PAPER_SEEDS
from retilid.data.splits import Split
from retilid.training.feed import infer

ARMS = ("ours", "finetune", "lightly", "dinov2")
BUDGETS = (20, 100, 1000)
WORKERS = max((os.cpu_count() or 2) // 2, 1)  # of lightly's loader; paper_recipe.py compares counts
COARSE = {"CNV": "AMD", "DRUSEN": "AMD", "AMD": "AMD", "DME": "DME", "NORMAL": "NO", "NO": "NO"}

Row = dict[str, object]


class Bench:
    def __init__(self, kermany: Path, octdl: Path, scratch: Path) -> None:
        self.kermany, self.scratch = kermany, scratch
        self.scans, other = retilid.load_scans(kermany / "train"), retilid.load_scans(octdl)
        self.labels = pd.Index(self.scans.classes).get_indexer(self.scans.table["label"])
        test, shared = retilid.load_scans(kermany / "test"), other.table[other.table["label"].isin(COARSE)]
        self.sets = {
            "test": (test.paths, test.table["label"]),
            "octdl": ([other.paths[row] for row in shared.index], shared["label"]),
            "degraded": (degraded_copies(test.paths, scratch), test.table["label"]),
        }

    def draw(self, count: int, seed: int) -> np.ndarray:
        rng, classes = np.random.default_rng(seed), range(len(self.scans.classes))
        members = [rng.permutation(np.flatnonzero(self.labels == label)) for label in classes]
        return np.concatenate([rows[: count // len(classes)] for rows in members])

    def score(self, method: str, labels: int, predict: Callable[[str], np.ndarray]) -> Row:
        """Accuracy on the test scans; on the other sets, balanced accuracy over AMD, DME and normal."""
        row: Row = {"method": method, "labels": labels}
        for name, (_, truth) in self.sets.items():
            guess = pd.Series(np.array(self.scans.classes)[predict(name)], truth.index)
            coarse = balanced_accuracy_score(truth.map(COARSE), guess.map(COARSE))
            row[name] = 100 * ((truth == guess).mean() if name == "test" else coarse)
        return row

    def probes(self, method: str, known: np.ndarray, new: dict[str, np.ndarray], seed: int) -> Iterator[Row]:
        for count in BUDGETS:
            rows = self.draw(count, seed)
            yield self.score(method, count, lambda x, at=rows: probe(known[at], self.labels[at], new[x]))

    def features(self, model: nn.Module, side: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        new = {name: rivals.outputs(model, paths, side) for name, (paths, _) in self.sets.items()}
        return rivals.outputs(model, self.scans.paths, side), new

    def pretrained(self, out: Path, **settings: object) -> retilid.Run:
        """On the training scans, with a table that labels none of them."""
        self.scans.table[["file"]].assign(label="").to_csv(table := self.scratch / "none.csv", index=False)
        return retilid.pretrain(
            retilid.load_scans(self.scans.folder, table), retilid.preset("fast", **settings), out
        )

    def ours(self, seed: int) -> Iterator[Row]:
        """The classifier that `retilid fit` delivers, less its calibration, which changes no prediction."""
        run = self.pretrained(self.scratch / f"run-{seed}", seed=seed)
        images = {name: run.prepare(paths) for name, (paths, _) in self.sets.items()}

        def apply(model: nn.Module, name: str) -> np.ndarray:
            return infer(model, images[name], np.arange(len(images[name])), run.config)

        yield from self.probes(
            "RetiLID, probe", run.features(), {x: apply(run.encoder, x) for x in images}, seed
        )
        suggested = np.flatnonzero(run.split["file"].isin(retilid.suggest(run, BUDGETS[0])["file"]))
        jobs = [("RetiLID", self.draw(count, seed)) for count in BUDGETS[::-1]] + [
            ("RetiLID, suggested", suggested)
        ]
        for method, rows in jobs:
            split = Split(run.split.assign(label=self.scans.table["label"].iloc[rows]).fillna({"label": ""}))
            features, work = {"pretrained": run.features()}, run.folder / f"{method} {len(rows)}"
            flags = self.scans.table["flag"].to_numpy()
            task = Task(run.encoder, features, self.scans.images(run.config), flags, split, run.config, work)
            model = fit_classifier(task, method, split.training, run.config)
            yield self.score(method, len(rows), lambda name, model=model: apply(model, name).argmax(1))

    def finetune(self, seed: int) -> Iterator[Row]:
        for count in BUDGETS:
            rows = self.draw(count, seed)
            model = rivals.fine_tuned([self.scans.paths[row] for row in rows], self.labels[rows], seed)
            yield self.score(
                "Fine-tuned ResNet-18", count, lambda x, m=model: rivals.outputs(m, self.sets[x][0]).argmax(1)
            )

    def dinov2(self, seed: int) -> Iterator[Row]:
        yield from self.probes("Frozen DINOv2-small, probe", *self._dinov2_features, seed)

    @cached_property
    def _dinov2_features(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        return self.features(rivals.dinov2(), 224)

    def lightly(self, seed: int) -> Iterator[Row]:
        """Five minutes of tuned lightly; then how long each takes, from the files, to its best probe."""
        rival = rivals.Lightly(
            self.scans.folder, retilid.preset("fast", seed=seed), rivals.SIDE, True, WORKERS
        )
        (test, truth), curve = self.sets["test"], {}

        def accuracy(known: np.ndarray, new: np.ndarray) -> float:
            return 100 * np.mean(np.array(self.scans.classes)[probe(known, self.labels, new)] == truth)

        def look(seconds: float) -> None:
            curve[seconds] = accuracy(*(rivals.outputs(rival.backbone, x) for x in (self.scans.paths, test)))

        rival.train(300, look, looks=3)
        yield from self.probes("lightly SimCLR, probe", *self.features(rival.backbone, rivals.SIDE), seed)
        best = max(curve, key=curve.__getitem__)
        yield {"method": "race: lightly", "labels": len(self.labels), "test": curve[best], "seconds": best}

        for epochs in (1, 2, 4, 8):
            os.environ["RETILID_CACHE"] = str(
                out := self.scratch / f"race-{seed}-{epochs}"
            )  # nothing is prepared
            started = time.perf_counter()
            run = self.pretrained(out / "run", seed=seed, epochs=epochs)
            seconds = time.perf_counter() - started
            if (reached := accuracy(run.features(), run.embed(test))) >= curve[best]:
                break
        yield {"method": "race: RetiLID", "labels": len(self.labels), "test": reached, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kermany", type=Path)
    parser.add_argument("octdl", type=Path)
    parser.add_argument("--arms", nargs="*", choices=ARMS, default=ARMS)
    parser.add_argument("--seeds", nargs="+", type=int, default=PAPER_SEEDS)
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    given = parser.parse_args()
    given.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(given.kermany, given.octdl, Path(scratch))
        for arm, seed in product(given.arms, given.seeds):
            if not (path := given.out / f"{arm}-{seed}.csv").exists():
                rows = []
                for row in getattr(bench, arm)(seed):
                    rows.append(row | {"seed": seed})
                    print(rows[-1], flush=True)
                pd.DataFrame(rows).to_csv(path, index=False)
    table = pd.concat(map(pd.read_csv, given.out.glob("*.csv"))).drop(columns="seed")
    print(table.groupby(["method", "labels"]).agg(["mean", "std"]).round(1).to_string(na_rep=""))


if __name__ == "__main__":
    main()
