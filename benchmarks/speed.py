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
from retilid.devices import hardware, pick_device
from retilid.training.feed import Feed, infer
from retilid.training.loop import train
from retilid.training.pretraining import Pretraining, pretraining_recipe

LID_SIZES = [
    (5000, 3),
    (100_000, 3),
    (5000, 12),
    (100_000, 32),
    (20_000, 128),
    (5000, 512),
    (5000, 2048),
    (20_000, 2048),
]


def seconds_per_call(work: Callable[[], object]) -> float:
    """The median over three calls or two seconds, or one call of over five. It must wait for its device."""
    times: list[float] = []
    while sum(times) < 2 or (len(times) < 3 and times[0] < 5):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def pretraining_speed(config: retilid.Config, images: np.ndarray) -> tuple[list[float], Pretraining]:
    """Scans a second in each epoch of the real loop, after one to warm up."""
    feed, objective = Feed(images, np.arange(len(images)), pick_device(config.device)), Pretraining(config)
    history = train(objective, feed, pretraining_recipe(config))
    return [len(images) / row["seconds"] for row in history[1:]], objective


def lid_term_seconds(objective: Pretraining) -> float:
    """The term's forward and backward pass, and its record, on the features of the last step."""
    features = objective.features.clone().requires_grad_()
    objective.regularizer.queue = torch.randn(objective.config.queue_size, features.shape[1]).to(features)

    def work() -> None:
        objective.regularizer(features).backward()
        objective.observe()
        objective.regularizer.lids.cpu()
        features.data.normal_()  # or the queue would fill with duplicates

    return seconds_per_call(work)


def time_preset(name: str, device: torch.device, **settings: object) -> None:
    config = retilid.preset(name, weights="random", epochs=4, epoch_scans=0, device=str(device), **settings)
    scans = config.batch_size * (40 if device.type == "cuda" else 1 if "paper" in name else 4)
    images = np.random.default_rng(0).integers(256, size=(scans, *stored_shape(config)), dtype=np.uint8)
    speeds, objective = pretraining_speed(config, images)
    share = lid_term_seconds(objective) * np.median(speeds) / config.batch_size
    one_scan = seconds_per_call(lambda: infer(objective.encoder, images, np.arange(1), config))
    title = " ".join([name, *(f"{key}={value}" for key, value in settings.items())])
    print(f"| {title} | {np.median(speeds):,.1f} | {share:.2%} | {1000 * one_scan:.1f} |", flush=True)


def time_lid(rows: int, dimensions: int, device: torch.device) -> None:
    points = np.random.default_rng(0).normal(size=(rows, dimensions))
    tensor = torch.from_numpy(points).to(device if device.type == "cuda" else "cpu")
    ours, theirs = seconds_per_call(lambda: retilid.lid(tensor, 32).cpu()), "not installed |"
    if find_spec("skdim"):
        from skdim.id import MLE

        peer = seconds_per_call(partial(MLE().fit_transform_pw, points, n_neighbors=32, n_jobs=-1))
        theirs = f"{peer:.3f} | {peer / ours:.1f}"
    print(f"| {rows:,} | {dimensions:,} | {ours:.3f} | {theirs} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    device = pick_device(parser.parse_args().device)
    print(f"{hardware(str(device))}, torch {torch.__version__}\n")

    print("| Preset | Pre-training, scans/s | LID term, share of a step | One scan, ms |\n|---|---|---|---|")
    for name in ("demo", "fast", "paper-tmi"):
        time_preset(name, device)
    if device.type == "cuda":
        time_preset("paper-tmi", device, cuda_graph=True)
        time_preset("paper-tmi", device, batch_size=256)

    print("\n| Rows | Dimensions | `retilid.lid`, s | scikit-dimension, s | Ratio |\n|---|---|---|---|---|")
    for rows, dimensions in LID_SIZES:
        time_lid(rows, dimensions, device)


if __name__ == "__main__":
    main()
