"""Time and memory of each stage as the number of scans grows. Linux only.

    python benchmarks/scale.py [1000 10000 100000]

The scans are simulated, at 96 x 72 pixels: 2,000 phantoms, each warped anew for every use so that none is a
copy. Each stage is a whole command, with the `demo` preset cut to one epoch of pre-training and one of
fine-tuning. Memory is the peak of all the command's processes together, without mapped files.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from PIL import Image

from retilid.data import simulator
from retilid.data.phantoms import CLASSES, NOTICE

SETTINGS = {"epochs": 1, "finetune_epochs": 1, "finetune_steps": 0}


def write_scans(folder: Path, count: int, phantoms: list[Image.Image]) -> None:
    """Five scans a patient."""
    for label in CLASSES:
        (folder / label).mkdir(parents=True)
    (folder / NOTICE).touch()
    rng = np.random.default_rng(0)
    for number in range(count):
        patient, phantom = number // 5, phantoms[number // 5 % len(phantoms)]
        corners = np.array([0, 0, 0, 1, 1, 1, 1, 0]) + rng.uniform(-0.1, 0.1, 8)
        warped = phantom.transform((96, 72), Image.Transform.QUAD, corners * np.tile(phantom.size, 4))
        speckled = (np.asarray(warped) * rng.uniform(0.6, 1.4, (72, 96))).clip(0, 255).astype(np.uint8)
        label = CLASSES[patient % len(CLASSES)]
        Image.fromarray(speckled).save(folder / label / f"{label}-{patient}-{number}.png", compress_level=1)


def measure(*words: object) -> str:
    """Seconds and gigabytes."""
    started, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            sizes = [member.memory_info() for member in [process, *process.children(recursive=True)]]
            peak = max(peak, sum(size.rss - size.shared for size in sizes))
        except psutil.Error:  # one has just ended
            continue
        time.sleep(0.25)
    if process.returncode:
        sys.exit(f"{words} failed")
    return f"{time.perf_counter() - started:,.0f} s, {peak / 1e9:.1f} GB"


def main() -> None:
    rng = np.random.default_rng(0)
    eyes = [simulator.Eye.draw(CLASSES[number % len(CLASSES)], rng) for number in range(2000)]
    phantoms = [Image.fromarray(simulator.simulate(eye, rng)[0]) for eye in eyes]
    table: dict[str, list[str]] = {}
    for count in map(int, sys.argv[1:] or [1000, 10_000, 100_000]):
        with tempfile.TemporaryDirectory() as scratch:
            data, run = Path(scratch, "data"), Path(scratch, "run")
            os.environ |= {"RETILID_CACHE": f"{scratch}/cache", "TQDM_DISABLE": "1"}
            write_scans(data, count, phantoms)
            time.sleep(2)  # files that have only just changed are not cached
            setup = (
                f"import retilid as r; s = r.load_scans({str(data)!r}); c = r.preset('demo', **{SETTINGS})"
            )
            labels, answers = Path(scratch, "labels.csv"), Path(scratch, "answers.csv")
            names = [path.name for path in sorted(data.glob("*/*[05].png"))]
            few = names[:: max(len(names) // 100, 1)]
            labels.write_text("file,label\n" + "".join(f"{name},{name.split('-')[0]}\n" for name in few))
            stages = {
                "`inspect`": ["-m", "retilid", "inspect", data],
                "Preparing": ["-c", f"{setup}; s.images(c)"],
                "One epoch": ["-c", f"{setup}; r.pretrain(s, c, {str(run)!r}, evaluate=False)"],
                "`fit`, all labels": ["-m", "retilid", "fit", run],
                "`report`": ["-m", "retilid", "report", run],
                "`fit`, 100 labels": ["-m", "retilid", "fit", run, "--labels", labels],
                "`suggest`, 100 more": ["-m", "retilid", "suggest", run, "--count", 100, "--out", answers],
                "`predict`": ["-m", "retilid", "predict", run, data, "--out", Path(scratch, "called.csv")],
                "`export`, ONNX": ["-m", "retilid", "export", run, Path(scratch, "model.onnx")],
            }
            table[f"{count:,} scans"] = [measure(*words) for words in stages.values()]
            print(pd.DataFrame(table, list(stages)).to_markdown(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
