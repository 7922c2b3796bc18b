"""A study's jobs, through papermill. A worker keeps its kernel, as starting one takes seconds."""

import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import joblib
import nbformat
import torch
from jupyter_client import AsyncKernelManager
from jupyter_core.utils import run_sync
from tqdm.auto import tqdm

from retilid.batch.execute import KERNEL_OPTIONS, execute
from retilid.devices import pick_device
from retilid.errors import RetilidError
from retilid.studies.jobs import Job
from retilid.studies.study import Study

JOB = Path(__file__).with_name("job.ipynb")


def worker_devices(device: str, count: int | None) -> list[str]:
    """A device for each worker. By default there is one worker a visible GPU, or two on the CPU."""
    kind = pick_device(device).type
    if kind == "cuda" and ":" not in device:
        devices = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    elif kind == "cpu":
        devices = [device] * min(2, joblib.cpu_count())
    else:
        devices = [device]
    return [devices[index % len(devices)] for index in range(count or len(devices))]


def run_jobs(study: Study, jobs: dict[Job, str], devices: list[str]) -> dict[str, str]:
    """Do every job that can be done, and return why the others failed, by name."""
    waiting = iter(list(jobs))  # the workers share it, so each job goes to one of them
    devices = devices[: len(jobs)]
    failures: dict[str, str] = {}
    kernels: list[AsyncKernelManager] = []
    threads = str(max(joblib.cpu_count() // len(devices), 1))
    environment = {"OMP_NUM_THREADS": threads} | os.environ | {"TQDM_DISABLE": "1"}

    def work(device: str) -> None:
        kernel = AsyncKernelManager()
        for job in waiting:
            if not kernel.has_kernel:
                kernels.append(kernel)
                run_sync(kernel.start_kernel)(extra_arguments=KERNEL_OPTIONS, env=environment)
            failure = _try_job(study, job, device, kernel)
            if failure:
                failures[jobs[job]] = failure
                # It may be dead, or out of memory. After a mere restart, the connections of earlier jobs
                # would come back and take the next job's replies.
                run_sync(kernel.shutdown_kernel)(now=True)
                kernel = AsyncKernelManager()
            bar.update()
        if kernel.has_kernel:
            run_sync(kernel.shutdown_kernel)(now=True)

    with tqdm(None, "Jobs", len(jobs)) as bar, ThreadPoolExecutor(len(devices)) as pool:
        workers = [pool.submit(work, device) for device in devices]
        try:
            for worker in workers:
                worker.result()
        except BaseException:  # Ctrl-C reaches neither the threads nor the kernels
            list(waiting)  # so that no further job starts
            while wait(workers, timeout=1).not_done:  # again and again, as a kernel between cells ignores it
                for kernel in kernels:
                    with suppress(RuntimeError):  # it has ended
                        run_sync(kernel.interrupt_kernel)()
            raise
    return failures


def _try_job(study: Study, job: Job, device: str, kernel: AsyncKernelManager) -> str | None:
    """Why it failed, or None if it is done."""
    parameters = {
        "data": study.scans.source,
        "labels": study.labels,
        "settings": asdict(job.config) | {"device": device},
        "supervised": job.supervised,
        "out": str(job.folder.resolve()),
    }
    try:
        execute(nbformat.read(JOB, 4), job.folder / JOB.name, parameters, km=kernel)
    except RetilidError as error:
        return str(error)
    return None if job.done else "It was interrupted."
