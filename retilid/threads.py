"""Using a CPU's cores for several jobs at once, with a share of torch's threads each.

A small network's operations are too short to divide between threads. They gain little, and when another
program takes a core, every operation waits for the thread that lost it. Separate jobs do not wait.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

SMALL = 10**7  # weights; a larger network keeps all threads busy, and two would need twice the memory


_pool: ContextVar[ThreadPoolExecutor | None] = ContextVar("pool", default=None)
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)  # set in the pool's threads


def in_a_job() -> bool:
    return _stop.get() is not None


def check_stop() -> None:
    """End a long job early if another has failed, or on Ctrl-C, which only the main thread hears."""
    stop = _stop.get()
    if stop and stop.is_set():
        raise CancelledError


def sharing() -> bool:
    """Whether `side_by_side` would run its jobs at once."""
    return _pool.get() is not None


@contextmanager
def sharing_threads(model: nn.Module, device: torch.device, jobs: int) -> Iterator[None]:
    """Divide torch's threads among up to so many jobs, where that pays for this model."""
    threads = torch.get_num_threads()
    workers, small = min(jobs, threads), sum(weight.numel() for weight in model.parameters()) < SMALL
    if workers < 2 or not small or device.type != "cpu" or in_a_job() or sharing():
        yield
        return
    stop = threading.Event()
    torch.set_num_threads(threads // workers)  # a new thread takes this number too
    pool = ThreadPoolExecutor(workers, initializer=_stop.set, initargs=(stop,))
    token = _pool.set(pool)
    try:
        yield
    finally:
        stop.set()
        _pool.reset(token)
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def side_by_side[Result](jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """The jobs' results, in order. Outside `sharing_threads`, the jobs take turns."""
    pool = _pool.get()
    if pool is None:
        return [job() for job in jobs]
    futures = [pool.submit(job) for job in jobs]
    for future in as_completed(futures):
        future.result()  # raises the first error at once
    return [future.result() for future in futures]


def each[Result](function: Callable[[int], Result], items: Sequence[int]) -> Iterator[Result]:
    """As `map`, for many short jobs."""
    pool = _pool.get()
    return pool.map(function, items) if pool else map(function, items)
