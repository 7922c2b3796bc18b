"""Working through many files on every core, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from joblib import Parallel, cpu_count, delayed, parallel_config
from tqdm.auto import tqdm

# Results are held a batch at a time: 2,048 files, or fewer large ones.
BATCH_BYTES, LEAST_BYTES = 2**28, 2**17


def each_file[Result](
    function: Callable[[Path], Result], paths: Sequence[Path], title: str
) -> Iterator[Result]:
    """`function` of each path, in order.

    Threads get in each other's way, so from 1,024 files, or fewer large ones, processes repay the second
    that they take to start.
    """
    sizes = [max(path.stat().st_size, LEAST_BYTES) if path.exists() else 0 for path in paths]
    batches = np.cumsum(sizes) // BATCH_BYTES
    many = sum(sizes) > BATCH_BYTES / 2
    backend = {"backend": "loky", "idle_worker_timeout": 20} if many else {"backend": "threading"}
    with parallel_config(**backend):
        pool = Parallel(min(cpu_count(), 16))
    with pool, tqdm(None, title, len(paths), leave=False, unit="file", delay=2) as bar:
        for _, batch in groupby(zip(batches, paths, strict=True), key=lambda pair: pair[0]):
            results = pool(delayed(function)(path.absolute()) for _, path in batch)
            bar.update(len(results))
            yield from results
