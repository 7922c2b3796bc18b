"""Simulated patients, saved as an ordinary folder of scans so that they take the same path as real ones."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image
from tqdm.auto import tqdm

from retilid.data import simulator
from retilid.data.cache import SETTLED, made_once, phantoms_entry
from retilid.data.formats import read_scan
from retilid.errors import RetilidError

CLASSES = ("CNV", "DME", "DRUSEN", "NORMAL")
NOTICE = "SIMULATED.txt"  # marks a folder, so that every report on it says "simulated"
PATIENTS, SCANS_EACH = 500, 3


def write_phantoms(folder: str | Path, patients: int = PATIENTS, seed: int = 0) -> Path:
    """Fill a new folder with CLASS/CLASS-patient-scan.png, and hidden lesion masks for `lesion_mask`."""
    folder = Path(folder)
    if folder.exists() and any(folder.iterdir()):
        raise RetilidError(f"{folder} is not empty. Choose a new folder for the phantoms.")
    for label in CLASSES:
        (folder / label / ".masks").mkdir(parents=True)
    (folder / NOTICE).write_text("These scans are simulated by RetiLID. They show no real patient.\n")

    def write_patient(patient: int) -> None:
        rng = np.random.default_rng([seed, patient])
        eye = simulator.Eye.draw(CLASSES[patient % len(CLASSES)], rng)
        for number in range(1, SCANS_EACH + 1):
            scan, mask = simulator.simulate(eye, rng)
            path = folder / eye.label / f"{eye.label}-{seed * 10**6 + patient + 1}-{number}.png"
            Image.fromarray(scan).save(path, compress_level=1)
            Image.fromarray(mask).save(path.parent / ".masks" / path.name)

    with ThreadPoolExecutor() as pool:
        done = pool.map(write_patient, range(patients))
        list(tqdm(done, "Simulating patients", patients, leave=False, delay=2))
    return folder


def lesion_mask(path: Path) -> np.ndarray:
    """Which pixels of the phantom at this path are lesion."""
    return read_scan(path.parent / ".masks" / path.name) > 0


def builtin_folder() -> Path:
    """The default data, simulated into the cache on first use."""

    def make(folder: Path) -> None:
        write_phantoms(folder)
        time.sleep(SETTLED)  # or their first reading could not be cached

    return made_once(phantoms_entry(), make)
