"""Time pre-training steps, inference and `retilid.lid` on this machine's best device.

    python benchmarks/speed.py [--device cpu]

It needs no data, no download and no Jupyter, and takes about three minutes. Scans are noise, which costs
the same as tissue. Where scikit-dimension is installed, it is timed beside RetiLID.
"""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

os.environ["TQDM_DISABLE"] = "1"

import numpy as np
import torch

import retilid
from retilid.data.images import stored_shape
from retilid.devices import has_bfloat16, pick_device
from retilid.training.feed import Feed, infer
from retilid.training.loop import train
from retilid.training.pretraining import Pretraining, pretraining_recipe


def seconds_per_call(work: Callable[[], object]) -> float:
    """The median over three calls or two seconds, after one to warm up. `work` must wait for its device."""
    work()
    times: list[float] = []
    while len(times) < 3 or sum(times) < 2:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def time_preset(name: str, device: torch.device, **settings: object) -> None:
    """Whole epochs of the real loop, so views, optimiser and history are all counted. The first warms up."""
    config = retilid.preset(name, weights="random", epochs=4, device=str(device), **settings)
    scans = config.batch_size * (4 if device.type == "cpu" else 40)
    images = np.random.default_rng(0).integers(256, size=(scans, *stored_shape(config)), dtype=np.uint8)
    feed, objective = Feed(images, np.arange(scans), device), Pretraining(config)
    epoch = np.median([row["seconds"] for row in train(objective, feed, pretraining_recipe(config))[1:]])
    one_scan = seconds_per_call(lambda: infer(objective.encoder, images, np.arange(1), config))
    precision = "bfloat16" if config.precision == "auto" and has_bfloat16(device) else "float32"
    print(
        f"| {name} | {config.batch_size} | {precision} | {scans / epoch:,.1f} | {1000 * one_scan:.1f} |",
        flush=True,
    )


def time_lid(rows: int, dimensions: int, device: torch.device) -> None:
    points = np.random.default_rng(0).normal(size=(rows, dimensions))
    tensor = torch.from_numpy(points).to(device if device.type == "cuda" else "cpu")
    ours, theirs = seconds_per_call(lambda: retilid.lid(tensor, 32).cpu()), "not installed"
    if find_spec("skdim"):
        from skdim.id import MLE

        peer = partial(MLE().fit_transform_pw, points, n_neighbors=32, n_jobs=-1)
        theirs = f"{seconds_per_call(peer):.3f}"
    print(f"| {rows:,} | {dimensions:,} | {ours:.3f} | {theirs} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    device = pick_device(parser.parse_args().device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")

    print("| Preset | Batch | Precision | Pre-training, scans/s | One scan, ms |\n|---|---|---|---|---|")
    for name in ("demo", "fast", "paper-tmi"):
        time_preset(name, device)
    time_preset("paper-tmi", device, precision="float32")
    if device.type == "cuda":
        time_preset("paper-tmi", device, batch_size=128)

    print("\n| Rows | Dimensions | `retilid.lid`, s | scikit-dimension, s |\n|---|---|---|---|")
    for rows, dimensions in [(5000, 3), (100_000, 3), (5000, 512), (20_000, 128), (5000, 2048)]:
        time_lid(rows, dimensions, device)


if __name__ == "__main__":
    main()
