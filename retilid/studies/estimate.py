"""How long a study will take, from a few timed steps of each kind of network in it."""

import time
from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import torch

from retilid.classify.controls import LABEL_SHARES
from retilid.config import Config
from retilid.data.images import stored_shape
from retilid.devices import pick_device, place, reusing_memory
from retilid.methods.base import Clock
from retilid.recipes import own_method
from retilid.studies.jobs import Job
from retilid.training.pretraining import Pretraining

FORWARD = 1 / 3  # of the work of a training step
OVERHEAD = 3  # seconds a job, for probes, intervals and files


@cache
def _seconds_a_view(config: Config) -> float:
    """Two steps to warm up, then two on the clock, as LFR's steps differ by turns."""
    device = pick_device(config.device)
    whole_batch = device.type == "cuda" or own_method(config.method)  # a user's code may count on its size
    count = config.batch_size if whole_batch else min(config.batch_size, 8)
    method, rng = place(Pretraining(config).method, device), torch.Generator(device)
    scans = torch.randint(256, (count, *stored_shape(config)), dtype=torch.uint8, device=device)
    ends = []
    with reusing_memory(device):
        for step in range(1, 5):
            method(scans, rng, Clock(step))[0].backward()
            torch.zeros((), device=device).item()  # waits for the device
            ends.append(time.perf_counter())
    return (ends[3] - ends[1]) / (2 * count * config.views)


def _view_steps(job: Job, scans: int) -> float:
    """A job's work, in training steps on one view. Three label budgets, drawn three times, make nine
    classifiers.
    """
    config = job.config

    def tuning(share: float, epochs: int = config.finetune_epochs) -> float:
        return max(epochs * share * scans, 32 * config.finetune_steps)

    if job.supervised:
        return 3 * sum(tuning(share, config.epochs or config.finetune_epochs) for share in LABEL_SHARES)
    linear = FORWARD * config.linear_epochs * scans
    delivered = {"probe": 0, "linear": linear, "finetune": tuning(1)}[config.classifier]
    work = config.epochs * scans * config.views + 2 * delivered + 6 * FORWARD * scans
    if config.evaluation == "paper":
        work += 3 * sum(share * linear + tuning(share) for share in LABEL_SHARES)
    return work


def seconds(jobs: Iterable[Job], scans: int) -> float:
    """For these jobs, one after another with the whole machine, on so many training scans."""

    def simplified(config: Config) -> Config:
        """Without what hardly changes the time of a step."""
        return replace(config, seed=0, k=2, queue_size=2, beta=0, form="rms", epochs=1, weights="random")

    return sum(_view_steps(job, scans) * _seconds_a_view(simplified(job.config)) + OVERHEAD for job in jobs)
