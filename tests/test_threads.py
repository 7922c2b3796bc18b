"""Jobs that share a CPU's threads give the answers of jobs that take turns."""

import threading
from copy import deepcopy

import pytest
import torch

import retilid
from retilid.methods.encoders import Encoder
from retilid.methods.halves import InHalves
from retilid.threads import check_stop, sharing_threads, side_by_side
from retilid.training.pretraining import Pretraining

CPU, SMALL = torch.device("cpu"), torch.nn.Linear(1, 1)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_jobs_run_at_once_on_a_thread_each(threads):
    both = threading.Barrier(2, timeout=30)

    def job():
        both.wait()
        return torch.get_num_threads()

    with sharing_threads(SMALL, CPU, 2):
        assert side_by_side([job, job]) == [1, 1]
    assert torch.get_num_threads() == 2


def test_a_large_network_keeps_all_threads(threads):
    with sharing_threads(torch.nn.Linear(4000, 4000, device="meta"), CPU, 2):
        assert side_by_side([torch.get_num_threads] * 2) == [2, 2]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_one_job_s_failure_stops_the_other(threads, error):
    def long_job():
        for _ in range(3000):
            check_stop()
            threading.Event().wait(0.01)
        finished.append(True)

    def fail():
        raise error

    finished = []
    with pytest.raises(error), sharing_threads(SMALL, CPU, 2):
        side_by_side([long_job, fail])
    assert not finished and torch.get_num_threads() == 2


def test_halves_give_the_gradients_of_two_passes(threads, quick):
    encoder, views = Encoder(quick()), torch.rand(8, 1, 48, 112)
    plain = deepcopy(encoder)
    with sharing_threads(encoder, CPU, 2):
        InHalves(encoder)(views).cumsum(0).square().mean().backward()
    torch.cat([plain(views[:4]), plain(views[4:])]).cumsum(0).square().mean().backward()
    for found, expected in zip(encoder.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(found.grad, expected.grad, rtol=1e-3, atol=1e-4)


def test_folds_side_by_side_give_the_files_of_one_thread(threads, scans, quick, tmp_path):
    for count in (2, 1):
        threads(count)
        retilid.pretrain(scans, quick(epochs=0), tmp_path / str(count))
    for name in ("classifier.safetensors", "familiar.safetensors", "cv_predictions.csv"):
        assert (tmp_path / "2" / name).read_bytes() == (tmp_path / "1" / name).read_bytes(), name


def test_pretraining_in_halves_resumes_exactly(threads, scans, quick, tmp_path, monkeypatch):
    monkeypatch.setattr("retilid.training.checkpoints.SAVE_EVERY", 0)
    monkeypatch.setattr("retilid.training.checkpoints.WORK_PER_SAVE", 0)
    retilid.pretrain(scans, quick(), tmp_path / "whole", evaluate=False)

    def interrupt(objective):
        assert torch.get_num_threads() == 1 and "twin" in vars(objective.method.encode_both)
        if objective.clock.steps == 4:
            raise KeyboardInterrupt
        observe(objective)

    observe = Pretraining.observe
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Pretraining, "observe", interrupt)
        retilid.pretrain(scans, quick(), tmp_path / "broken", evaluate=False)
    retilid.pretrain(scans, quick(), tmp_path / "broken", evaluate=False)
    assert len({(tmp_path / name / "encoder.safetensors").read_bytes() for name in ("whole", "broken")}) == 1
