"""Pre-training speed with the paper's recipe, beside lightly as documented and as tuned, from files on disk.

    python benchmarks/paper_recipe.py FOLDER [--batch 16]

FOLDER holds pictures of scans. RetiLID reads and prepares each scan once, and that time is charged to it
as a share of the recipe's 150 epochs. Its steps include the LID term, which lightly's do not.
"""

import argparse
import os
import tempfile
import time
from itertools import islice
from pathlib import Path

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import torch
from rivals import DEVICE, Lightly
from speed import pretraining_speed

import retilid
from retilid.devices import hardware

STEPS = 30 if DEVICE.type == "cuda" else 1  # in each of the three stretches that are timed


def lightly_speed(rival: Lightly) -> list[float]:
    steps, speeds = rival.steps(), []
    for _ in range(4):  # the first warms up
        started = time.perf_counter()
        list(islice(steps, STEPS))
        next(rival.model.parameters()).sum().item()  # waits for the device
        speeds.append(STEPS * rival.config.batch_size / (time.perf_counter() - started))
    return speeds[1:]


def show(name: str, speeds: list[float]) -> None:
    print(f"| {name} | {np.median(speeds):,.2f} ({min(speeds):,.2f} to {max(speeds):,.2f}) |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch", type=int, default=16)
    given = parser.parse_args()
    config = retilid.preset("paper-tmi", batch_size=given.batch)
    print(f"{hardware('auto')}\n\n| Loop | Scans/s |\n|---|---|")

    paths = retilid.load_scans(given.folder).paths
    show("lightly as documented", lightly_speed(Lightly(paths, config, config.height, False, 8)))
    cores = os.cpu_count() or 1
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        for workers in sorted({0, cores // 2, cores}):
            rival = Lightly(paths, config, config.height, True, workers)
            show(f"lightly tuned, {workers} workers", lightly_speed(rival))

    with tempfile.TemporaryDirectory() as os.environ["RETILID_CACHE"]:
        started = time.perf_counter()
        images = retilid.load_scans(given.folder).images(config)
        preparing = (time.perf_counter() - started) / len(images) / config.epochs
        images = images[np.arange(STEPS * given.batch) % len(images)]
    for graph in [False, True] if DEVICE.type == "cuda" else [False]:
        brief = retilid.preset("paper-tmi", batch_size=given.batch, epochs=4, cuda_graph=graph)
        speeds = pretraining_speed(brief, images)[0]
        show("RetiLID" + ", cuda_graph=true" * graph, [1 / (1 / speed + preparing) for speed in speeds])


if __name__ == "__main__":
    main()
